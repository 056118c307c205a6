#!/bin/sh
# Runs COMMAND once for each line of input, with the line as its last argument and a GPU of its own.
# Run it again with the same input, and it repeats only the tasks that batch.log does not show as done.
#
#   ls scans/*.mrc | batch-parallel.sh python denoise.py
#
# JOBS is how many tasks run or queue at once. Make it at least the number of GPUs; more does no harm.
exec parallel --jobs "${JOBS:-16}" --joblog batch.log --resume-failed --quote \
    gpulock run --quiet -- "${@:?give a command}" {}
