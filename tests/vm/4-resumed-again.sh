#!/bin/bash
# After a clean reboot that ended resumed jobs: both users' jobs were resumed at boot. It ends with the first
# half of the manual's recipe for maintenance.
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

step "Drain at a set time"
directly alice 'gpulock jobs --quiet --clear && gpulock cancel --mine && gpulock jobs --quiet --clear'
directly bob 'gpulock jobs --quiet --clear'
: >$STARTS
like_cron alice "gpulock submit --note finishing --devices 0 -- $(gate finishing)" >/dev/null
like_cron bob "$(submit filler stays --preemptible)"
eventually have_started filler
recipe 1 >/control/drain &
draining=$!
eventually status_has '.bookings[0].note == "new driver"'
like_cron alice "$(submit first ends --devices 1) && $(submit second ends --devices 1) && $(submit third ends --devices 1)"

step "Wait until the host is empty"
eventually status_has '.gpus[1].state == "unavailable"'
same "$(states alice)" "finishing:running:1 first:waiting:0 second:waiting:0 third:waiting:0"
kill -0 $draining
open_gate finishing
wait $draining
eventually sh -c '! pgrep gpulock-driver'
same "$(states bob)" "filler:waiting:1"
: >$STARTS
