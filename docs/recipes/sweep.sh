#!/bin/sh
# Queues COMMAND once for each learning rate and seed, prints the jobs' ids, and returns.
#
#   sweep.sh python train.py >sweep.ids
#
# --preemptible lets the sweep use every idle GPU, and give one back when someone else needs it. The run that
# gives way starts again later, so it should resume from a checkpoint. Leave the option out if it cannot.
set -eu
: "${1:?give a command}"
mkdir -p logs
for rate in ${RATES:-0.1 0.01 0.001}; do
    for seed in ${SEEDS:-1 2 3}; do
        gpulock submit --preemptible --retries 1 --log "logs/lr$rate-seed$seed.log" -- "$@" --lr "$rate" --seed "$seed"
    done
done
