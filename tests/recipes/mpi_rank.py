"""A rank of a real MPI program. MPI_Init returns only once every rank has called it."""

import ctypes
import sys

import gpu_job

mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
print("waiting for the other ranks", flush=True)
assert mpi.MPI_Init(None, None) == 0
print("all ranks are here", flush=True)
status = gpu_job.work(*sys.argv[1:])
assert mpi.MPI_Finalize() == 0
sys.exit(status)
