"""Turns the `device` that a user names into the one that the library drives."""

import os

import torch

from shardoffload.buckets import DeviceLike, default_device
from shardoffload.memory.cuda import CudaDevice
from shardoffload.memory.device import Device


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


def open_ranks_device(device: Device | DeviceLike, pin_memory: bool) -> Device:
    """Opens the device that this rank trains on, and makes a GPU the current one."""
    if device in (None, "cuda", torch.device("cuda")) and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        device = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    opened = open_device(device, pin_memory)
    if opened.torch_device.type == "cuda":
        torch.cuda.set_device(opened.torch_device)
    return opened
