#!/bin/bash
# After a clean reboot that ended resumed jobs: both users' jobs were resumed at boot. Then the package is removed.
source /lab/common.sh
source /lab/jobs.sh

step "Resumed at boot, after a clean reboot"
check_shutdown_was_quick
eventually has_resumed alice
eventually has_resumed bob
mentions "$(</home/alice/work/long.log)" "is interrupted: the host shut down"
# Each resume uses a retry, and brief had only one.
mentions "$(states alice)" "brief:interrupted:2 homeless:paused:0"
eventually grep --line-regexp long $STARTS
same "$(field alice long tries)" 3
directly alice "gpulock cancel --quiet $(field alice long id) && gpulock wait $(field alice behind id)"
directly bob 'gpulock wait --mine'
same "$(states bob)" "bob-3:ok:1 bob-4:ok:1"
same "$(sort $STARTS | xargs)" "behind bob-3 bob-4 long"
same "$(grep --invert-match bob $STARTS | xargs)" "long behind"

step "Remove the package"
dpkg --remove gpulock >/dev/null
same "$(find /etc/systemd -name 'gpulock*')" ""
same "$(systemctl list-units --failed --no-legend 'gpulock*' 2>&1)" ""
