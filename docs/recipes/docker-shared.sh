#!/bin/sh
# Starts a container that sees every GPU and reserves from inside, in the same queue as the host's jobs.
#
#   docker-shared.sh IMAGE [REQUEST] -- COMMAND [ARG]...
#
# The lock folder must exist: run `sudo gpulock setup` once. Mount the whole of it, read-write.
# HISTORY_DIR is the host's history_dir, if that is set.
# The image needs a glibc that is new enough for the host's gpulock. It needs no --init: as PID 1, gpulock passes on
# signals and the exit status.
set -eu

image=${1:?give an image}
shift
exec docker run --rm --gpus all \
    --mount "type=bind,source=${GPULOCK_DIR:-/run/lock/gpulock},target=/run/lock/gpulock" \
    --mount "type=bind,source=${HISTORY_DIR:-/var/lib/gpulock},target=/var/lib/gpulock,readonly" \
    --mount "type=bind,source=$(command -v gpulock),target=/usr/local/bin/gpulock,readonly" \
    --entrypoint /usr/local/bin/gpulock "$image" run "$@"
