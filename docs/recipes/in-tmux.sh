#!/bin/sh
# Queues and runs a job in a new, detached tmux session. See it with `tmux attach -t NAME`.
#
#   in-tmux.sh NAME --gpus 2 -- python train.py
#
# The GPUs are freed when the job ends or the session is killed.
name=${1:?give a name for the session}
shift

# A tmux server that already runs has variables of its own, perhaps an old job's. Use this shell's in their place.
# Add any others that the job needs to the env line.
# remain-on-exit keeps the output on show after the job, whose GPUs are free by then.
exec tmux new-session -d -s "$name" -c "$PWD" -- \
    env -u CUDA_VISIBLE_DEVICES -u GPULOCK_ID -u GPULOCK_PARENTS "PATH=$PATH" \
    ${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"} ${GPULOCK_ID+"GPULOCK_ID=$GPULOCK_ID"} \
    gpulock run "$@" \; set-option -w remain-on-exit on
