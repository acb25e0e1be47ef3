"""Arithmetic on the device, over tensors that stay on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from shardoffload.memory.device import Device
from shardoffload.plan.costs import RELAY_LANES, RELAY_TENSORS


class Relay:
    """Lanes take tiles in turn, so one tile comes in while the last goes out. Any one thread may use it."""

    def __init__(self, device: Device, tile_bytes: int) -> None:
        self._tile_bytes = tile_bytes
        self._lanes = [device.lane() for _ in range(RELAY_LANES)]
        self._buffers = [device.empty(RELAY_TENSORS * tile_bytes, torch.uint8) for _ in self._lanes]
        for lane in self._lanes:
            lane.follow()  # Compute may still be using the buffers' memory for something else.

    def run(
        self, work: Callable[..., None], read: Sequence[Tensor], changed: Sequence[Tensor], written: Sequence[Tensor]
    ) -> None:
        """Calls `work` on a tile of each of the flat tensors at a time, and returns when the results are back."""
        tensors = [*read, *changed, *written]
        tile = self._tile_bytes // max(each.itemsize for each in tensors)
        turns = cycle(zip(self._lanes, self._buffers, strict=True))
        for start, (lane, buffer) in zip(range(0, len(tensors[0]), tile), turns, strict=False):
            parts = [each[start : start + tile] for each in tensors]
            rows = buffer.split(self._tile_bytes)
            pairs = [(part, row.view(part.dtype)[: len(part)]) for part, row in zip(parts, rows, strict=False)]
            for part, staged in pairs[: len(read) + len(changed)]:
                lane.copy(staged, part)
            lane.run(partial(work, *(staged for _, staged in pairs)))
            for part, staged in pairs[len(read) :]:
                lane.copy(part, staged)
        for lane in self._lanes:
            lane.mark().synchronize()
