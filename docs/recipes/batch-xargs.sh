#!/bin/sh
# Runs COMMAND once for each line of input, with the line as its last argument and a GPU of its own.
#
#   ls scans/*.mrc | batch-xargs.sh python denoise.py
#
# JOBS is how many tasks run or queue at once. Make it at least the number of GPUs; more does no harm.
exec xargs --delimiter='\n' --no-run-if-empty --max-args=1 --max-procs="${JOBS:-16}" \
    gpulock run --quiet -- "${@:?give a command}"
