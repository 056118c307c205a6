#!/bin/bash
# The second half of the manual's recipe for maintenance, after its reboot. Then the package is removed.
source /lab/common.sh
source /lab/jobs.sh

step "The drain has survived, and the resumed jobs wait"
eventually has_resumed alice
eventually has_resumed bob
same "$(gpulock status --json | jq --compact-output '[.gpus[].state, .bookings[].id]')" \
    "[\"unavailable\",\"unavailable\",\"$(</control/drain)\"]"
same "$(states alice)" "finishing:ok:1 first:waiting:0 second:waiting:0 third:waiting:0"
same "$(states bob)" "filler:waiting:1"
mentions "$(directly bob 'gpulock status')" "drained (new driver)"
same "$(<$STARTS)" ""

step "Test the driver, and end the drain"
touch /srv/hurry
mentions "$(recipe 2)" "passed on 2 of 2 GPUs"
directly alice 'gpulock wait --mine'
directly bob 'gpulock wait --mine'
same "$(grep --invert-match filler $STARTS | xargs)" "first second third"
same "$(states bob)" "filler:ok:2"
status_has '.bookings == []' >/dev/null

step "Remove the package"
dpkg --remove gpulock >/dev/null
same "$(find /etc/systemd -name 'gpulock*')" ""
same "$(systemctl list-units --failed --no-legend 'gpulock*' 2>&1)" ""
