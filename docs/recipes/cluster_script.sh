#!/bin/bash
# cryoSPARC's template for a Slurm lane. Add your partition, account and time limit.
# Where Slurm knows nothing of GPUs, delete the line that asks for them.
# gpulock must be on the PATH of the account that runs the jobs; otherwise give its full path.
# A job that needs no GPU starts at once, and sees none. The others see their GPUs as devices 0 and up.
#
#SBATCH --job-name=cryosparc_{{ project_uid }}_{{ job_uid }}
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task={{ num_cpu }}
#SBATCH --mem={{ (ram_gb * 1024) | int }}M
#SBATCH --output="{{ job_dir_abs }}/slurm.out"
{%- if num_gpu > 0 %}
#SBATCH --gres=gpu:{{ num_gpu }}
{%- endif %}

# The command can end in shell redirections, so it is not quoted.
gpulock run --gpus {{ num_gpu }} --note "cryoSPARC {{ project_uid }} {{ job_uid }}" -- {{ run_cmd }}
