"""Copies from the device to the host that run beside compute."""

from collections import deque
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from shardoffload.buckets import DeviceLike
from shardoffload.memory import Device, Event, open_device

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


class Downloads:
    """Holds the sources of the last `depth` downloads. See Note [Streams and events]."""

    def __init__(self, device: Device, depth: int) -> None:
        self.stream = device.new_stream()
        self._depth = depth
        self._leaving: deque[tuple[Sequence[Tensor], Event]] = deque()

    def start(self, destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> Event:
        self.stream.wait_for_compute()
        try:
            for destination, source in zip(destinations, sources, strict=True):
                self.stream.copy(destination, source)
        finally:  # A copy that needs a temporary may run out of memory while the earlier ones are running.
            copied = self.stream.record_event()
            self._leaving.append((sources, copied))
        self.let_go(keep=self._depth)
        return copied

    def let_go(self, keep: int = 0) -> None:
        while len(self._leaving) > keep:
            self._leaving[0][1].wait()
            self._leaving.popleft()
