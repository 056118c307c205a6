# Written by `gpulock setup --hide`. CUDA shows a login shell no GPU until it reserves one.
# A scheduler's job keeps what the scheduler gave it, even if that is no mask at all.
if [ -z "${CUDA_VISIBLE_DEVICES+x}${SLURM_JOB_ID+x}${PBS_JOBID+x}${LSB_JOBID+x}${SGE_TASK_ID+x}${_CONDOR_JOB_AD+x}" ]; then
    export CUDA_VISIBLE_DEVICES=use-gpulock
fi
