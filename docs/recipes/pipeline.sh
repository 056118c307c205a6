#!/bin/sh
# Queues `COMMAND prepare`, a sweep of `COMMAND train`, and `COMMAND evaluate`. Prints the last job's id, and returns.
#
#   pipeline.sh python experiment.py
#
# Each step starts only if all before it have succeeded. The message comes even if the evaluation is skipped.
set -eu
: "${1:?give a command}"
mkdir -p logs

prepare=$(gpulock submit --gpus 0 --log logs/prepare.log -- "$@" prepare)

trainings=
for rate in ${RATES:-0.1 0.01 0.001}; do
    id=$(gpulock submit --after "$prepare" --log "logs/lr$rate.log" -- "$@" train --lr "$rate")
    trainings="$trainings $id"
done

# In single quotes, so that the variables are read when the job has ended. Any other notifier will do in place of mail.
# shellcheck disable=SC2016
tell='tail "$GPULOCK_LOG" | mail -s "Evaluation $GPULOCK_JOB: $GPULOCK_STATE" "$(id -un)"'
gpulock submit --after "$trainings" --on-end "$tell" --log logs/evaluate.log -- "$@" evaluate
