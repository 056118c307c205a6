# Written by `gpulock setup --hide`. CUDA shows a login shell no GPU until it reserves one.
# A scheduler's job keeps what the scheduler gave it, even if that is no mask at all.
if status is-login
    set -q CUDA_VISIBLE_DEVICES; or set -q SLURM_JOB_ID; or set -q PBS_JOBID; or set -q LSB_JOBID
    or set -q SGE_TASK_ID; or set -q _CONDOR_JOB_AD
    or set -gx CUDA_VISIBLE_DEVICES use-gpulock
end
