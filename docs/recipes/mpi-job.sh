#!/bin/sh
# Runs an MPI program on this host. All its ranks see the same GPUs, numbered from 0.
#
#   GPUS=2 RANKS=4 mpi-job.sh ./solver input.dat
#
# Reserve once, around mpirun. Ranks that each reserve can wait for each other for ever.
gpus=${GPUS:-1}
exec gpulock run --gpus "$gpus" -- mpirun -n "${RANKS:-$gpus}" "${@:?give a command}"
