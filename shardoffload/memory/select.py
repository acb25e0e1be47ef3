"""Turns the `device` that a user names into the one that the library drives."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from shardoffload import launchers
from shardoffload.buckets import DeviceLike, default_device
from shardoffload.memory.cuda import CudaDevice
from shardoffload.memory.device import Device

_gpu_we_set: int | None = None  # the GPU that `open_ranks_device` last made the current one


def open_device(device: Device | DeviceLike, pin_memory: bool = True) -> Device:
    if isinstance(device, Device):
        return device
    try:
        named = default_device(device)
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        raise ValueError(
            f"device={device!r} cannot be used here ({error}). Leave it out to choose automatically."
        ) from None
    if named.type not in ("cpu", "cuda"):
        raise ValueError(f"device={device!r} is not supported. Use 'cpu' or a CUDA device.")
    return CudaDevice(named, pin_memory) if named.type == "cuda" else Device()


def open_ranks_device(
    device: Device | DeviceLike, pin_memory: bool, script_has_set_any_gpu: Callable[[], bool] = lambda: False
) -> Device:
    """Opens the device that this rank trains on, and makes a GPU the current one.

    `script_has_set_any_gpu` says whether `script_has_set_gpu()` holds on any rank. It may wait for them.
    """
    global _gpu_we_set
    if device in (None, "cuda", torch.device("cuda")) and torch.cuda.is_available():
        device = _choose_gpu(script_has_set_any_gpu)
    opened = open_device(device, pin_memory)
    if opened.torch_device.type == "cuda":
        if not script_has_set_gpu() or opened.torch_device.index != torch.cuda.current_device():
            _gpu_we_set = opened.torch_device.index
        torch.cuda.set_device(opened.torch_device)
    return opened


def script_has_set_gpu() -> bool:
    """Whether the script or its framework has moved the current GPU away from torch's default of 0."""
    return torch.cuda.is_initialized() and torch.cuda.current_device() not in (0, _gpu_we_set)


def _choose_gpu(script_has_set_any_gpu: Callable[[], bool]) -> int:
    """The GPU that is already chosen, or else the one that has this rank's number on its host."""
    current = torch.cuda.current_device()
    if current != 0:
        return current
    if _gpu_we_set is not None:  # The current GPU is a setting of each thread, and this may be another one.
        return _gpu_we_set
    default = torch.get_default_device()
    if default.type == "cuda" and default.index:
        return default.index
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    if bound is not None:
        return bound.index
    # A rank that sees only its own GPU gets that one, and ranks that outnumber the GPUs share them.
    numbered = (launchers.local_rank() or 0) % torch.cuda.device_count()
    return 0 if numbered == 0 or script_has_set_any_gpu() else numbered
