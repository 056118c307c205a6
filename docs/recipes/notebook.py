# Cells for a notebook on an ordinary kernel, which holds a GPU only when it needs one.

# %% Before anything starts CUDA.
import gpulock


def need_gpu():
    # If CUDA is not started on the GPU within half an hour, the GPU goes back. Once it is, the limit stops counting.
    return gpulock.claim(timeout="10m", idle_limit="30m", note="notebook")


# %% Begin each cell that uses the GPU like this. If the reservation has ended, it reserves again.
need_gpu()
print("working on GPU", gpulock.current_gpu())

# %% When you are done. If CUDA has started, restart the kernel as well, to free its memory.
gpulock.release()
