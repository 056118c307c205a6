#!/bin/sh
# A Slurm batch script that gives each of its tasks GPUs of its own.
#
#   sbatch --gres=gpu:1 slurm-job.sh -- python train.py
#   sbatch --gres=gpu:4 --ntasks=4 slurm-job.sh -- python sweep.py
#   sbatch slurm-job.sh --gpus 2 -- python train.py       (where Slurm knows nothing of GPUs)
#   sbatch --gres=shard:1 slurm-job.sh --share 1/2 -- python eval.py       (shard jobs share a GPU)
#
# Under ConstrainDevices every one-GPU job sees GPU 0. Locks go by UUID, so they do not collide.
#
#SBATCH --job-name=gpulock
#SBATCH --output=%x-%j.out

# srun comes first: it replaces CUDA_VISIBLE_DEVICES, and a lock counts only on the node that takes it.
exec srun gpulock run --note "Slurm job $SLURM_JOB_ID" "$@"
