"""The flat tensors that hold long-lived state, in memory or on disk."""

import os
import weakref

import torch
from torch import Tensor

from shardoffload.memory.disk import Scratch
from shardoffload.memory.pages import tensor_over
from shardoffload.plan import Tier

_ALL = slice(None)


class Slab:
    """A flat tensor that starts as zeros and stays on its tier."""

    def __init__(self, tensor: Tensor, tier: Tier, inherited: bool = True) -> None:
        self._tensor = tensor
        self._only_in = None if inherited else os.getpid()
        self.tier = tier
        self.dtype = tensor.dtype
        self.device = tensor.device

    def open(self, part: slice = _ALL) -> Tensor:
        """Ask again for each use, because the disk tier keeps a part in memory for as long as it is held."""
        self._refuse_if_forked()
        return self._tensor if part is _ALL else self._tensor[part]

    def read(self, part: slice = _ALL) -> Tensor:
        """Opens a part to read all of it, in an order that every step repeats."""
        return self.open(part)

    def discard(self) -> None:
        """Says that the values are about to be overwritten."""

    def _refuse_if_forked(self) -> None:
        if self._only_in and self._only_in != os.getpid():
            raise RuntimeError("A forked process cannot use a sharded model's state. Use it in the rank itself.")


class DiskSlab(Slab):
    def __init__(self, scratch: Scratch, numel: int, dtype: torch.dtype) -> None:
        super().__init__(torch.empty(0, dtype=dtype, device="cpu"), "disk", inherited=False)
        self._scratch, self._extent, self._numel = scratch, scratch.allocate(numel * dtype.itemsize), numel
        weakref.finalize(self, scratch.free, self._extent).atexit = False

    def open(self, part: slice = _ALL, reading: bool = False) -> Tensor:
        self._refuse_if_forked()
        tensor = tensor_over(self._extent.pages, self._numel, self.dtype, lambda: None)
        blocks = self._extent.blocks_over(*(at * self.dtype.itemsize for at in part.indices(self._numel)[:2]))
        for block in blocks:
            block.users.add(tensor.untyped_storage())
        self._scratch.window.use(blocks, reading)
        return tensor[part]

    def read(self, part: slice = _ALL) -> Tensor:
        return self.open(part, reading=True)

    def discard(self) -> None:
        self._scratch.window.discard(self._extent.blocks)
