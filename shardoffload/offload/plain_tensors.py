"""What the offload contexts need to know about a plain tensor and its device before they copy it."""

from functools import cache

import torch
from torch import Tensor

from shardoffload.buckets import DeviceLike
from shardoffload.memory import Device, open_device

_open_once = cache(open_device)


def shared_device(device: Device | DeviceLike) -> Device:
    """Contexts are often built anew for each step, so those on one GPU share its pinned pool."""
    if isinstance(device, Device):
        return device
    indexed = isinstance(device, torch.device) and device.index is not None
    return _open_once(device if indexed else open_device(device).torch_device)


def is_plain_on(device: Device, tensor: Tensor) -> bool:
    """Whether the tensor is in the device's own memory, and a stream can copy it. A stream records no graph."""
    if not device.accelerator or type(tensor) is not Tensor or tensor.layout != torch.strided:
        return False
    return tensor.device == device.torch_device and not tensor.requires_grad and tensor.numel() > 0


def laid_out_like(tensor: Tensor, memory: Tensor, start: int = 0) -> Tensor:
    """Flat `memory` from `start` on, in the tensor's shape and memory format, such as channels-last."""
    dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    return memory.as_strided(dense.shape, dense.stride(), int(memory.storage_offset()) + start)
