#!/bin/bash
# After a clean reboot: the host is set up, nothing is stuck, and the users resume by hand. It ends in a power cut.
source /lab/common.sh
source /lab/jobs.sh

step "What the reboot left"
check_shutdown_was_quick
check_setup
same "$(gpulock status --json | jq --compact-output '[.gpus[].state, .reservations, .queue]')" '["free","free",[],[]]'
are_recorded before
history_has '.note == "polite" and .running == false and .outcome == null' >/dev/null
same "$(states alice)" "polite:interrupted:1 scoped:interrupted:1 alice-1:paused:0 alice-2:paused:0 follower:paused:0"
same "$(states bob)" \
    "plain:interrupted:1 bob-1:paused:0 bob-2:paused:0 spared:interrupted:1 no-bus:interrupted:1 no-logins:interrupted:1"
same "$(sort $STARTS | xargs)" "no-bus no-logins plain polite scoped spared"
same "$(field alice polite exit_status)" 0
mentions "$(directly alice 'gpulock wait --mine 2>&1; echo "status $?"')" \
    "was interrupted" "is paused" '`gpulock resume` would queue again: 3 paused, 1 interrupted' "status 125"

step "Two users take turns"
take_turns after
mentions "$(as bob 'gpulock history --by user')" alice bob

step "Resume by hand"
touch /srv/hurry
: >$STARTS
as alice 'gpulock resume && gpulock wait --mine' >/dev/null
same "$(xargs <$STARTS)" "polite alice-1 alice-2 follower"
same "$(states alice)" "polite:ok:2 scoped:interrupted:1 alice-1:ok:1 alice-2:ok:1 follower:ok:1"
as bob 'gpulock wait $(gpulock resume)'
same "$(states bob)" "plain:interrupted:1 bob-1:ok:1 bob-2:ok:1 spared:interrupted:1 no-bus:ok:2 no-logins:ok:2"
rm /srv/hurry

step "A host that is closed to logins is not shutting down"
echo "System is going down." >/run/nologin
directly bob 'gpulock wait $(gpulock submit --quiet --log /dev/null -- true)'
rm /run/nologin

step "setup --resume, for all but bob"
gpulock setup --quiet --resume
same "$(systemd-analyze verify --man=no gpulock-resume.service gpulock-resume@1000.service 2>&1)" ""
systemctl --quiet mask "gpulock-resume@$(id --user bob).service"

step "Leave work, and cut the power"
loginctl disable-linger alice
usermod --append --groups video alice
directly alice 'gpulock jobs --quiet --clear && mkdir work gone'
directly bob 'gpulock jobs --quiet --clear'
: >$STARTS
sync
as alice "cd work && umask 027 && export TOKEN=hush-variable &&
    $(submit long 'saves hush-argument' --devices 0 --retries 2) && $(submit brief saves --gpus 0 --retries 1) &&
    (cd ../gone && $(submit homeless 'ends hush-argument' --devices 0)) && $(submit behind ends --devices 0) &&
    rm -r ../gone && sync .."
as bob "$(submit plain stays --devices 1) && $(submit bob-1 ends --devices 1)"
eventually have_started brief long plain
directly bob "$(submit bob-2 ends --devices 1 --quiet)"
cp /tmp/ids.* /control
cut_power
