#!/bin/sh
# Runs a RELION refinement with one worker rank for each GPU. Leave out --gpu: this adds it.
#
#   GPUS=2 relion.sh relion_refine_mpi --i particles.star --o Refine3D/run ...
gpus=${GPUS:-2}

# RELION counts within CUDA_VISIBLE_DEVICES, so two GPUs are always 0:1, whichever cards they are.
devices=$(seq --separator=: 0 $((gpus - 1)))

# The extra rank is the leader, which uses no GPU.
exec gpulock run --gpus "$gpus" --note RELION -- mpirun -n $((gpus + 1)) "${@:?give a command}" --gpu "$devices"
