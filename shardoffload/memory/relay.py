"""Arithmetic on the device, over tensors that stay on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from shardoffload.memory.device import Device
from shardoffload.plan.costs import RELAY_STREAMS, RELAY_TENSORS


class Relay:
    """Streams take tiles in turn, so one tile comes in while the last goes out. Any one thread may use it."""

    def __init__(self, device: Device, tile_bytes: int) -> None:
        self._tile_bytes = tile_bytes
        self._streams = [device.new_stream() for _ in range(RELAY_STREAMS)]
        self._buffers = [device.empty(RELAY_TENSORS * tile_bytes, torch.uint8) for _ in self._streams]
        for stream in self._streams:
            stream.wait_for_compute()  # Compute may still be using the buffers' memory for something else.

    def run(
        self, work: Callable[..., None], read: Sequence[Tensor], changed: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        """Calls `work` on a tile of each of the flat tensors at a time, and returns when the results are back."""
        try:
            self._issue(work, read, changed, written)
        finally:  # After a failure too, since the buffers may be dropped next.
            for stream in self._streams:
                stream.record_event().synchronize()

    def _issue(
        self, work: Callable[..., None], read: Sequence[Tensor], changed: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        tensors = [*read, *changed, *written]
        tile = self._tile_bytes // max(each.itemsize for each in tensors)
        turns = cycle(zip(self._streams, self._buffers, strict=True))
        for start, (stream, buffer) in zip(range(0, len(tensors[0]), tile), turns, strict=False):
            parts = [each[start : start + tile] for each in tensors]
            rows = buffer.split(self._tile_bytes)
            pairs = [(part, row.view(part.dtype)[: len(part)]) for part, row in zip(parts, rows, strict=False)]
            for part, staged in pairs[: len(read) + len(changed)]:
                stream.copy(staged, part)
            stream.run(partial(work, *(staged for _, staged in pairs)))
            for part, staged in pairs[len(read) :]:
                stream.copy(part, staged)
