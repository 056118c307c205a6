#!/bin/sh
# Reserves GPUs on the host, and starts a container that sees only those. The image needs no gpulock.
#
#   GPUS=2 docker-run.sh [DOCKER OPTION]... IMAGE [COMMAND]...
#
# Do not add --detach: the reservation lasts as long as the docker command does. If that gets SIGKILL, the container
# runs on unreserved, because it is the Docker daemon's child.

# The inner shell expands GPULOCK_UUIDS, once gpulock has set it. Docker needs quotes of its own around a list.
# GPULOCK_ID marks the container's processes as the job's.
# shellcheck disable=SC2016
exec gpulock run --gpus "${GPUS:-1}" --note docker -- \
    sh -c 'exec docker run --rm --init --env GPULOCK_ID --gpus "\"device=$GPULOCK_UUIDS\"" "$@"' sh "$@"
