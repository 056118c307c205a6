# Written by `gpulock setup --hide`. CUDA shows a login shell no GPU until it reserves one.
# A scheduler's job keeps what the scheduler gave it, even if that is no mask at all.
if (! ($?CUDA_VISIBLE_DEVICES || $?SLURM_JOB_ID || $?PBS_JOBID || $?LSB_JOBID || $?SGE_TASK_ID || $?_CONDOR_JOB_AD)) then
    setenv CUDA_VISIBLE_DEVICES use-gpulock
endif
