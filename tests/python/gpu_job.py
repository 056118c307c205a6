"""A job that tells the test what it was given, and then does as the test says."""

import json
import os
import socket
import sys


def start_cuda(number=0):
    """Opens a context on a device of the stand-in driver, which then lists this process."""
    import ctypes

    cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    count = ctypes.c_int()
    # Unlike the real driver, the stand-in reads the mask again at each cuInit.
    if cuda.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        assert cuda.cuInit(0) == 0
    assert cuda.cuDeviceGet(ctypes.byref(device), number) == 0
    assert cuda.cuCtxCreate_v2(ctypes.byref(context), 0, device) == 0


def work(*args):
    """Returns the status that the test gives, or 1 if the test hangs up."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["TEST_DOOR"])
        with connection.makefile("rw") as line:
            hello = {"pid": os.getpid(), "parent": os.getppid(), "args": args, "env": dict(os.environ)}
            print(json.dumps(hello), file=line, flush=True)
            while (order := line.readline()).startswith("cuda "):
                start_cuda(int(order.split()[1]))
                print("started", file=line, flush=True)
    return int(order or 1)


if __name__ == "__main__":
    status = work(*sys.argv[1:])
    print("gpu-job is done")
    sys.exit(status)
