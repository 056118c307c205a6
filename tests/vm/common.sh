# Sourced by the scripts that run in the virtual machine.
set -euo pipefail
trap '(($? == 0)) || echo "The last command was: $BASH_COMMAND" >&2' EXIT

step() {
    printf -- '-- [%ds] %s\n' $SECONDS "$*"
}

fail() {
    echo "FAILED: $*"
    gpulock status || true
    exit 1
}

# as USER LINE: runs the line in a login shell, over ssh.
as() {
    ssh -n "$1@localhost" "bash --login -c ${2@Q}"
}

# same GOT WANTED
same() {
    [[ $1 == "$2" ]] || fail "line ${BASH_LINENO[0]} got '$1', not '$2'"
}

# mentions TEXT PHRASE...
mentions() {
    local phrase
    for phrase in "${@:2}"; do
        [[ $1 == *"$phrase"* ]] || fail "line ${BASH_LINENO[0]} lacks '$phrase' in: $1"
    done
}

eventually() {
    local deadline=$((SECONDS + 150))
    until "$@" >/dev/null; do
        ((SECONDS < deadline)) || fail "line ${BASH_LINENO[0]} never held: $*"
        sleep 0.3
    done
}

# These two take a condition in jq's language.
status_has() {
    gpulock status --json | jq --exit-status "$1"
}

history_has() {
    gpulock history --json | jq --exit-status "any(.entries[]; $1)"
}

runs() {
    status_has "any(.reservations[]; .note == \"$1\")"
}

is_gone() {
    status_has "all(.reservations[], .queue[]; .note != \"$1\")"
}

# Once logind has done all that it does at a user's last logout.
has_logged_out() {
    [[ $(loginctl show-user "$1" --property=State --value 2>/dev/null) != @(active|online|opening) ]]
}

# gate NAME: prints a command that waits until `open_gate NAME`, and then leaves the file /tmp/NAME.passed.
gate() {
    mkfifo -m 666 "/tmp/$1"
    echo "sh -c 'read line </tmp/$1 && touch /tmp/$1.passed'"
}

open_gate() {
    timeout 60 sh -c "echo >/tmp/$1" || fail "nothing waits at the gate $1"
    eventually test -e "/tmp/$1.passed"
}

# take_turns NOTE: alice has every GPU, and bob waits for her.
take_turns() {
    local alice bob
    as alice "gpulock run --gpus all --note $1-alice -- $(gate "$1")" &
    alice=$!
    eventually runs "$1-alice"
    as bob "gpulock run --quiet --note $1-bob -- printenv GPU_ASSIGNED_ID" >/tmp/bobs-gpu &
    bob=$!
    eventually status_has "any(.queue[]; .user == \"bob\" and .note == \"$1-bob\")"
    same "$(</tmp/bobs-gpu)" ""
    open_gate "$1"
    wait $alice
    wait $bob
    [[ $(</tmp/bobs-gpu) == [01] ]] || fail "bob got no GPU"
    are_recorded "$1"
}

are_recorded() {
    local user
    for user in alice bob; do
        eventually history_has ".user == \"$user\" and .note == \"$1-$user\" and .ended != null"
    done
}

check_setup() {
    same "$(stat --format='%a %U' /run/lock/gpulock{,/v1/held} /var/lib/gpulock | uniq)" "1777 root"
    same "$(stat --format='%a %U' /run/lock/gpulock/*.lock | xargs)" "1666 root 1666 root"
    same "$(systemctl is-active gpulock-guard.timer)" active
    same "$(as bob 'printenv CUDA_VISIBLE_DEVICES')" use-gpulock
}
# recipe N: runs the gpulock lines of the Nth block under "Maintenance" in the manual, with a start that is soon.
recipe() {
    local lines
    lines=$(awk -v n="$1" '/^## / { inside = $2 == "Maintenance" } inside && /^```sh/ { block++ } inside && block == n && /^sudo gpulock/' \
        /lab/admin.md | sed -e 's/^sudo //' -e 's/--from "[^"]*"/--from 10s/' -e "s/ ID / $(cat /control/drain 2>/dev/null) /")
    [[ $lines ]] || fail "the manual has no such recipe"
    bash -ec "$lines"
}
