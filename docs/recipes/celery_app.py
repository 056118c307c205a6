"""A Celery app in which each prefork child keeps a GPU of its own.

Start it with one child for each GPU, and not under `gpulock run`:

    celery --app celery_app worker --concurrency 4

`gpulock run -- celery ...` alone would give every child the same GPU. A child that is killed or recycled is replaced on
the GPU that it left. Keep both hooks below. A task that gets no GPU fails with gpulock.Timeout, and its child tries
again at the next task.
"""

import logging
import os

from celery import Celery, Task
from celery.signals import worker_process_init

import gpulock

# Seconds that a task waits for a GPU, in a child that has none, before it fails.
GPU_WAIT = float(os.environ.get("GPU_WAIT", "30"))


@worker_process_init.connect
def claim_at_start(**_):
    try:
        gpulock.claim(timeout=0, note="Celery")
    except gpulock.Error as error:
        logging.getLogger(__name__).warning("this child starts without a GPU: %s", error)


class GpuTask(Task):
    def before_start(self, task_id, args, kwargs):
        # Celery ignores an error in a signal handler, and the task would then run on GPU 0. An error here fails it.
        # In a child that has its GPU, this returns at once.
        gpulock.claim(timeout=GPU_WAIT, note="Celery")


redis_url = os.environ.get("REDIS_URL", "redis://localhost")
app = Celery("celery_app", broker=redis_url, backend=redis_url, task_cls=GpuTask)
app.conf.update(
    # Celery kills a child that takes 4 s to start, and the NVIDIA driver alone can take longer.
    worker_proc_alive_timeout=90,
    worker_prefetch_multiplier=1,
)


@app.task
def which_gpu():
    # Your code goes here. To CUDA, this child's GPU is device 0.
    return gpulock.current_gpu()
