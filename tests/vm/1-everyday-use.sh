#!/bin/bash
# Installs the package, and uses it as two users would. It leaves jobs running and waiting for a clean reboot.
source /lab/common.sh
source /lab/jobs.sh
DRIVER=/opt/driver

step "Install the stand-in driver and the package, on Linux $(uname -r)"
install -D driver.so $DRIVER/libnvidia-ml.so.1
install driver.so $DRIVER/libcuda.so.1
install -m 666 /dev/null $DRIVER/calls
install -d -m 1777 $DRIVER/contexts
for row in 0 1; do
    echo "gpu GPU-0${row}c0ffee-1111-2222-3333-444455556666 $row 81559 0 0 0 0 0 -1 NVIDIA H100"
done >/tmp/cards
install -m 644 /tmp/cards $DRIVER/host
echo $DRIVER >/etc/ld.so.conf.d/driver.conf
ldconfig
dpkg --install gpulock.deb >/dev/null
gpulock setup --quiet --hide --guard
check_setup
same "$(ssh -n bob@localhost 'echo ${CUDA_VISIBLE_DEVICES-none}')" none

step "doctor --test"
mentions "$(as alice 'gpulock doctor --test')" "passed on 2 of 2 GPUs" "Linux 6.15" "RemoveIPC=no" "outlive a logout"

step "Two users take turns"
take_turns before

# It fires within a minute, and is looked at further down. Until then a GPU is always free, so it has no wait to report.
echo '* * * * * (gpulock run --note cron-run -- true && gpulock submit --note cron-submit -- true) >>cron.out 2>>cron.err' |
    crontab -u bob -

step "Outcomes on a kernel that tells only the parent"
as alice 'gpulock run --note plain -- false; test $? = 1'
as alice 'gpulock wait $(gpulock submit --note good -- true)'
as alice 'gpulock wait --quiet $(gpulock submit --note bad -- sh -c "exit 3"); test $? = 3'
eventually history_has '.note == "plain" and .ended != null and .outcome == null and .exit_status == null'
eventually history_has '.note == "good" and .outcome == "ok" and .exit_status == 0'
eventually history_has '.note == "bad" and .outcome == "failed" and .exit_status == 3'
mentions "$(COLUMNS=200 gpulock history | grep '# plain')" "outcome unknown"

step "A logout, with the default settings"
same "$(as alice "gpulock submit --note stays -- $(gate stays) 2>&1 >/dev/null")" ""
eventually has_logged_out alice
runs stays >/dev/null
open_gate stays
eventually history_has '.note == "stays" and .outcome == "ok"'

step "A user's service"
as bob 'systemd-run --user --quiet --wait gpulock run --note service -- true'
eventually history_has '.note == "service" and .user == "bob" and .ended != null'
warning=$(as bob 'systemd-run --user --quiet --wait --pipe gpulock submit --note doomed -- sleep 1000 2>&1')
mentions "$warning" "will be killed when the service" "systemd-run --user --scope" "root may have to"
eventually is_gone doomed

step "Cron, whose service leaves its jobs alone"
eventually history_has '.note == "cron-submit" and .user == "bob" and .outcome == "ok"'
crontab -u bob -r
history_has '.note == "cron-run" and .ended != null' >/dev/null
same "$(</home/bob/cron.err)" ""

step "The guard, and a job whose keeper is killed"
id=$(as alice 'gpulock submit --devices 0 --note watched -- sleep 1000')
eventually status_has 'any(.reservations[]; .note == "watched" and .keeper_pid != null)'
intruder=$(as bob 'sleep 1000 >/dev/null 2>&1 & echo $!')
echo "proc 0 $intruder 500 C" >>$DRIVER/host
systemctl start gpulock-guard.service
eventually sh -c "journalctl --unit gpulock-guard | grep 'reserved by alice, but in use by bob (sleep, pid $intruder)'"
mentions "$(gpulock guard --kill-after 0)" "sent SIGTERM"
cp /tmp/cards $DRIVER/host
kill -KILL "$(gpulock status --json | jq '.reservations[] | select(.note == "watched") | .keeper_pid')"
as alice "gpulock cancel $id && gpulock wait --quiet $id; test \$? = 143"
is_gone watched >/dev/null

step "hidepid"
mount -o remount,hidepid=invisible /proc
mentions "$(as bob 'gpulock doctor && gpulock run true')" hidepid "MPS server"
mount -o remount,hidepid=off /proc

step "A logout, with KillUserProcesses"
printf '[Login]\nKillUserProcesses=yes\n' | install -D -m 644 /dev/stdin /etc/systemd/logind.conf.d/lab.conf
systemctl restart systemd-logind
mentions "$(as alice 'gpulock doctor')" "kills a user's processes at logout" "root may have to"
as alice 'gpulock submit --note killed -- sleep 1000' >/dev/null
eventually is_gone killed
history_has '.note == "killed" and .outcome == "ok"' >/dev/null && fail "a job that was killed counts as a success"

step "The way out that doctor and submit name"
loginctl enable-linger alice
escape="systemd-run --user --quiet --scope gpulock submit"
same "$(as alice "$escape --note from-login -- $(gate from-login) 2>&1 >/dev/null")" ""
as alice "systemd-run --user --quiet --wait $escape --note from-service -- $(gate from-service)"
eventually has_logged_out alice
open_gate from-login
open_gate from-service

step "Leave work for the reboot"
rm /etc/systemd/logind.conf.d/lab.conf
systemctl restart systemd-logind
install job.sh /usr/local/bin/job
install during-shutdown.sh /usr/local/bin/during-shutdown
install -m 666 /dev/null $STARTS
mkfifo -m 666 /srv/{no-bus,no-logins}
scope="systemd-run --user --quiet --scope"
as alice "gpulock jobs --quiet --clear && $(submit polite saves --devices 0 --retries 3) &&
    $scope $(submit scoped saves --gpus 0)"
as bob "gpulock jobs --quiet --clear && $(submit plain stays --devices 1) && $(submit bob-1 ends --gpus all)"
as alice "$(submit alice-1 ends --gpus all) && $scope $(submit alice-2 ends --gpus all)"
as alice "$(submit follower ends --after "$(field alice polite id),$(field alice alice-2 id)")"
# These get no signal until the very end, so they have to find out for themselves.
like_cron bob "$(submit bob-2 ends --gpus all) && $(submit spared stays --gpus 0) &&
    $(submit no-bus fails --gpus 0 --retries 3) && $(submit no-logins fails --gpus 0 --retries 3)"
eventually have_started no-bus no-logins plain polite scoped spared
# Units stop in the reverse of their order. Without the bus, a user cannot ask systemd anything.
at_shutdown no-bus --property={Before=dbus.service,After=systemd-user-sessions.service}
at_shutdown no-logins --property={Before=sysinit.target,After=local-fs.target}
begin_shutdown
