#!/bin/sh
# What gpulock replaces: run the command on the first GPU on which nvidia-smi lists no process.
for gpu in 0 1 2 3; do
    if [ -z "$(nvidia-smi --id=$gpu --query-compute-apps=pid --format=csv,noheader)" ]; then
        CUDA_VISIBLE_DEVICES=$gpu exec "$@"
    fi
done
exit 1
