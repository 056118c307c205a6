#!/bin/bash
# After a power cut: bob resumes by hand, and alice's jobs were resumed at boot. It ends in a clean reboot.
source /lab/common.sh
source /lab/jobs.sh
unit=gpulock-resume@$(id --user alice).service

step "What the power cut left"
eventually has_resumed alice
for user in alice bob; do
    same "$(directly $user 'gpulock jobs --quiet --json' | jq --raw-output '.jobs[].id')" "$(</control/ids.$user)"
done
same "$(states bob)" "plain:interrupted:1 bob-1:paused:0 bob-2:paused:0"
# Nothing had the time to write another reason.
same "$(field bob plain reason)" "the host went down"

step "Resumed at boot, as their user"
same "$(states alice)" "long:running:2 brief:running:2 homeless:paused:0 behind:waiting:0"
mentions "$(directly alice "gpulock jobs $(field alice homeless id) 2>&1")" "gone has been deleted"
eventually pgrep --full '^sleep 1000'
pid=$(pgrep --oldest --full 'bin/job long')
same "$(ps -o ruser=,euser=,rgroup=,supgrp= "$pid" | xargs)" "alice alice alice video,alice"
same "$(readlink "/proc/$pid/cwd")" /home/alice/work
mentions "$(tr '\0' ' ' <"/proc/$pid/environ")" " TOKEN=hush-variable " " CUDA_VISIBLE_DEVICES=" " HOME=/home/alice "
mentions "$(<"/proc/$pid/status")" $'Umask:\t0027'
# A service ignores SIGPIPE, and a job must not.
((!(0x$(ps -o ignored= "$pid") & 1 << 12))) || fail "the job ignores SIGPIPE"
mentions "$(<"/proc/$pid/cgroup")" "/user-$(id --user alice).slice/$unit"
same "$(ps -e -o user=,unit:99= | awk '/gpulock-resume/ { print $1 }' | sort --unique)" alice
same "$(find /home/alice /var/lib/gpulock/jobs."$(id --user alice)".* ! -user alice)" ""

step "Secrets"
grep --quiet --recursive hush-variable /var/lib/gpulock || fail "no record has the secret"
same "$(journalctl --output=export | grep --text hush-)" ""
same "$(directly bob 'grep -rs hush- /var/lib/gpulock /run/lock/gpulock /var/log /proc/*/environ')" ""
shown=$(directly bob 'gpulock status --json && gpulock history --json')
[[ $shown == *'"long"'* && $shown != *hush-* ]] || fail "bob sees too little or too much: $shown"

step "Resume by hand"
: >$STARTS
as bob 'gpulock wait $(gpulock resume)'
same "$(xargs <$STARTS)" "bob-1 bob-2"

step "Leave more work"
systemctl --quiet unmask "gpulock-resume@$(id --user bob).service"
directly bob 'gpulock jobs --quiet --clear'
like_cron bob "$(submit bob-3 ends --devices 0)"
like_cron bob "$(submit bob-4 ends --gpus 0 --after "$(field bob bob-3 id)")"

step "Resumed jobs outlive a logout, even with KillUserProcesses"
printf '[Login]\nKillUserProcesses=yes\n' >/etc/systemd/logind.conf.d/lab.conf
systemctl restart systemd-logind
as alice true
eventually sh -c "! systemctl is-active user-runtime-dir@$(id --user alice) | grep -x -e active -e deactivating"
same "$(states alice)" "long:running:2 brief:running:2 homeless:paused:0 behind:waiting:0"
: >$STARTS
begin_shutdown
