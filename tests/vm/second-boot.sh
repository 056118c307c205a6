#!/bin/bash
# After the reboot: the host is set up, nothing is stuck, the history is whole, and jobs queue as before.
source /lab/common.sh

step "What the reboot left"
check_setup
same "$(gpulock status --json | jq --compact-output '[.gpus[].state, .reservations, .queue]')" '["free","free",[],[]]'
are_recorded before
history_has '.note == "interrupted" and .running == false and .outcome != "ok"' >/dev/null

step "Two users take turns"
take_turns after
mentions "$(as bob 'gpulock history --by user')" alice bob
