#!/bin/sh
# Runs an unattended job on a GPU, behind everyone else in the queue and for six hours at most.
# If no GPU comes free within WAIT (0, 30m, 4h), it says so and succeeds. So does a job that itself exits 75.
#
# cron does not read GPULOCK_DIR from your profile. If the host has another lock folder, set dir in /etc/gpulock.toml.
set -u

if [ $# -lt 2 ]; then
    echo "usage: nightly.sh WAIT COMMAND [ARG]..." >&2
    exit 2
fi
wait=$1
shift

gpulock run --timeout "$wait" --priority -1 --time-limit 6h --note nightly -- "$@"
status=$?
if [ "$status" -eq 75 ]; then
    echo "$(date '+%F %T') skipped $1: no GPU was free"
    exit 0
fi
exit "$status"
