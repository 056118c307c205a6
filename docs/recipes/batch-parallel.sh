#!/bin/sh
# Runs COMMAND once for each line of input, with the line as its last argument and a GPU of its own.
#
#   ls scans/*.mrc | batch-parallel.sh python denoise.py
#
# JOBS is how many tasks run or queue at once. Make it at least the number of GPUs; more does no harm.
# With LOG=FILE, a second run repeats only the tasks that FILE does not show as done. They are known by their
# line numbers, so give each batch a file of its own.
exec parallel --jobs "${JOBS:-16}" ${LOG:+--joblog "$LOG" --resume-failed} --quote -I @@line@@ \
    gpulock run --quiet -- "${@:?give a command}" @@line@@
