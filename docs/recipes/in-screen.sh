#!/bin/sh
# Queues and runs a job in a new, detached screen session. See it with `screen -r NAME`, or in NAME.log.
#
#   in-screen.sh NAME --gpus 2 -- python train.py
name=${1:?give a name for the session}
shift
exec screen -L -Logfile "$name.log" -dmS "$name" gpulock run "$@"
