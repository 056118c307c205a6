"""What the module raises. Each class gives its module as ``gpulock``, the name that tracebacks and pickles use."""


class Error(Exception):
    """gpulock failed or refused. The text is its message."""

    __module__ = "gpulock"


class Timeout(Error, TimeoutError):
    """No GPU came free in time."""

    __module__ = "gpulock"


class CudaStartedWarning(RuntimeWarning):
    """CUDA has already chosen this process's GPUs, and will not follow a change of reservation."""

    __module__ = "gpulock"
