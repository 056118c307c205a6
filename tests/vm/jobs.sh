# Sourced by the scripts that take submitted jobs through a shutdown. The jobs run job.sh.
STARTS=/srv/starts

# submit NAME MANNER OPTION...: prints the command that submits such a job.
submit() {
    echo "gpulock submit --note $1 --log $1.log ${*:3} -- job $1 $2 >>/tmp/ids.\$USER"
}

# directly USER LINE: runs the line with no login, which is much quicker.
directly() {
    setpriv --reuid="$1" --regid="$1" --init-groups --reset-env bash -c "cd && $2"
}

# like_cron USER LINE: runs the line in a service that leaves its processes alone.
like_cron() {
    systemd-run --quiet --wait --pipe --uid="$1" --property=KillMode=process bash -c "cd && ${2//$/\$\$}" </dev/null
}

# at_shutdown NAME OPTION...: runs during-shutdown.sh at the point that the options give.
at_shutdown() {
    systemd-run --quiet --remain-after-exit --property={DefaultDependencies=no,{Conflicts,Before}=shutdown.target} \
        --property="ExecStop=/usr/local/bin/during-shutdown $1" "${@:2}" true
}

# states USER: prints NAME:STATE:TRIES for each of the user's jobs, oldest first. It fails on a damaged record.
states() {
    directly "$1" 'gpulock jobs --quiet --json 2>&1' | jq --raw-output '[.jobs[] | "\(.note):\(.state):\(.tries)"] | join(" ")'
}

# field USER NAME FIELD
field() {
    directly "$1" 'gpulock jobs --quiet --json' | jq --raw-output ".jobs[] | select(.note == \"$2\").$3"
}

# have_started NAME...: these, in the order of the alphabet, are all that have started.
have_started() {
    [[ $(sort $STARTS | xargs) == "$*" ]]
}

# has_resumed USER: the user's service has done its work.
has_resumed() {
    systemctl is-active "gpulock-resume@$(id --user "$1")"
}

begin_shutdown() {
    date +%s >/srv/shutdown-began
}

# systemd gives a process that will not end 90 s.
check_shutdown_was_quick() {
    local took=$(($(awk '/^btime/ { print $2 }' /proc/stat) - $(</srv/shutdown-began)))
    echo "The shutdown took $took s"
    ((took < 75)) || fail "the shutdown was held up"
}

# Ends the script well, and stops the machine with nothing more written to its disk.
cut_power() {
    echo 0 >/control/status
    echo b >/proc/sysrq-trigger
}
