"""A job that tells the test what it was given, and then does as the test says."""

import json
import os
import socket
import sys


def start_cuda():
    """Opens a context on device 0 of the stand-in driver, which then lists this process."""
    import ctypes

    cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    assert cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
    assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, device) == 0


def work(*args):
    """Returns the status that the test gives, or 1 if the test hangs up."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["TEST_DOOR"])
        with connection.makefile("rw") as line:
            hello = {"pid": os.getpid(), "parent": os.getppid(), "args": args, "env": dict(os.environ)}
            print(json.dumps(hello), file=line, flush=True)
            while (order := line.readline()) == "cuda\n":
                start_cuda()
                print("started", file=line, flush=True)
    return int(order or 1)


if __name__ == "__main__":
    status = work(*sys.argv[1:])
    print("gpu-job is done")
    sys.exit(status)
