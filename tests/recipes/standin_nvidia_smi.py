"""Answers `nvidia-smi --id=N --query-compute-apps=pid --format=csv,noheader` from the stand-in driver."""

import ctypes
import sys


class Process(ctypes.Structure):
    _fields_ = [("pid", ctypes.c_uint), ("memory", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2)]


option, index = sys.argv[1].split("=")
assert [option, *sys.argv[2:]] == ["--id", "--query-compute-apps=pid", "--format=csv,noheader"]

nvml = ctypes.CDLL("libnvidia-ml.so.1")
gpu, count, processes = ctypes.c_void_p(), ctypes.c_uint(64), (Process * 64)()
assert nvml.nvmlInit_v2() == 0
assert nvml.nvmlDeviceGetHandleByIndex_v2(int(index), ctypes.byref(gpu)) == 0
assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(gpu, ctypes.byref(count), processes) == 0
for process in processes[: count.value]:
    print(process.pid)
