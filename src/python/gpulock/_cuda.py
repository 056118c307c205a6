"""Asks the CUDA driver which GPUs this process sees. Nothing here opens a context."""

from __future__ import annotations

import os

from ._errors import Error

_LIBRARY = "libcuda.so.1"


def has_started() -> bool:
    """Whether CUDA has started in this process.

    The driver's library is asked only if it is loaded already. Before cuInit, it refuses to count the GPUs.
    """
    try:
        import ctypes

        count = ctypes.c_int(0)
        refused = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(count))
    except (ImportError, OSError, AttributeError):
        return False
    return not refused and count.value > 0


def device_number(gpu: str, uuid: str) -> int:
    """CUDA's number for a GPU in this process.

    The mask cannot tell us. CUDA may have read an earlier mask, and by default it puts the fastest card first.
    """
    try:
        if uuid.endswith("sim"):
            return _simulated_number(gpu, uuid)
        return _visible_uuids().index(uuid.replace("-", "").lower()[-32:])
    except ValueError:
        raise Error(
            f"CUDA in this process cannot see GPU {gpu}: it started with another CUDA_VISIBLE_DEVICES, "
            "or numbers the cards in another order\n"
            "Use the GPU in a subprocess with environment(), or start again with CUDA_DEVICE_ORDER=PCI_BUS_ID "
            "and leave the mask as it is."
        ) from None


def _simulated_number(gpu: str, uuid: str) -> int:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return int(gpu)
    return [entry.strip() in (gpu, uuid) for entry in mask.split(",")].index(True)


def _visible_uuids() -> list[str]:
    """The UUIDs of the GPUs that CUDA sees, in its order, as 32 hex digits each. Starts CUDA if it has not started."""
    remedy = "See `gpulock doctor`, or use the GPU in a subprocess with environment()."
    try:
        import ctypes

        cuda = ctypes.CDLL(_LIBRARY)
    except (ImportError, OSError) as error:
        raise Error(f"cannot ask CUDA for its devices: {error}\n{remedy}") from error

    def call(name: str, *arguments: object) -> None:
        code = getattr(cuda, name)(*arguments)
        if code:
            raise Error(f"cannot ask CUDA for its devices: {name} failed with error {code}\n{remedy}")

    if not has_started():
        call("cuInit", 0)
    # Only the newer call tells a MIG slice from its card.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuDeviceGetCount", ctypes.byref(count))
    uuids = []
    for number in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), number)
        call(get_uuid, uuid, device)
        uuids.append(uuid.raw.hex())
    return uuids
