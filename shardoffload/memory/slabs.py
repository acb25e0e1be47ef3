"""The flat tensors that hold lasting state. Each knows where its bytes are, and who is still using them."""

import os
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from shardoffload.memory.device import Event
from shardoffload.memory.disk import Scratch
from shardoffload.memory.pages import tensor_over
from shardoffload.meter import Meter
from shardoffload.plan import Kind, Tier

ALL = slice(None)


class Storage:
    """A flat tensor's bytes, in the memory of the host or of the device."""

    def __init__(self, tensor: Tensor, tier: Tier, inherited: bool = True, pinned: bool = False) -> None:
        self._tensor = tensor
        self._only_in = None if inherited else os.getpid()
        self.tier = tier
        self.pinned = pinned
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.numel = tensor.numel()

    def view(self, part: slice, read_ahead: bool) -> Tensor:
        return self._tensor if part is ALL else self._tensor[part]

    def discard(self) -> bool:
        """Hears that the values are about to be overwritten. Returns whether there is nothing left to read ahead."""
        return True

    def refuse_if_forked(self) -> None:
        if self._only_in and self._only_in != os.getpid():
            raise RuntimeError("A forked process cannot use a sharded model's state. Use it in the rank itself.")


class DiskStorage(Storage):
    """A range of the scratch file. A part of it stays in memory for as long as a view of that part is held."""

    def __init__(self, scratch: Scratch, numel: int, dtype: torch.dtype) -> None:
        super().__init__(torch.empty(0, dtype=dtype, device="cpu"), "disk", inherited=False)
        self.numel = numel
        self._scratch = scratch
        self._extent = scratch.allocate(numel * dtype.itemsize)
        weakref.finalize(self, scratch.free, self._extent).atexit = False

    def view(self, part: slice, read_ahead: bool) -> Tensor:
        tensor = tensor_over(self._extent.pages, self.numel, self.dtype, lambda: None)
        start, stop, _ = part.indices(self.numel)
        blocks = self._extent.blocks_over(start * self.dtype.itemsize, stop * self.dtype.itemsize)
        for block in blocks:
            block.users.add(tensor.untyped_storage())
        self._scratch.window.use(blocks, read_ahead)
        return tensor[part]

    def discard(self) -> bool:
        return self._scratch.window.discard(self._extent.blocks)


class Slab:
    """The one owner of a flat tensor's place and of its unfinished uses.

    Whoever starts a copy or a background job on it first takes `hazards` into account, and then says when that use
    ends. Everyone else calls `read` or `write`, which wait for those uses. So a read follows the last write, and a
    write follows the reads since then too. `Allocator.move` changes its tier.

    Ask again for each use, because a tensor that was handed out earlier knows of neither later uses nor moves.
    """

    def __init__(self, storage: Storage, kind: Kind, meter: Meter) -> None:
        self.storage = storage
        self.kind = kind
        self.dtype = storage.dtype
        self.numel = storage.numel
        self._meter = meter
        self._last_write: list[Event] = []
        self._reads: dict[Hashable, Event] = {}

    @property
    def tier(self) -> Tier:
        return self.storage.tier

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def would_stop_a_reader(self) -> bool:
        return any(event.would_stop_the_host for event in self._last_write)

    def read(self, part: slice = ALL, read_ahead: bool = False) -> Tensor:
        """With `read_ahead`, the caller reads all of the part, in an order that every step repeats."""
        self.wait(writing=False)
        return self.storage.view(part, read_ahead)

    def write(self, read_ahead: bool = False) -> Tensor:
        self.wait(writing=True)
        return self.storage.view(ALL, read_ahead)

    def discard(self) -> bool:
        """Gives up the values, which are about to be overwritten. Returns whether there is nothing to read ahead."""
        self.wait(writing=True)
        return self.storage.discard()

    def wait(self, writing: bool) -> None:
        """Orders compute after the hazards, or the host if the bytes are there. A job that failed raises each time."""
        self.storage.refuse_if_forked()
        for event in self.hazards(writing):
            with self._meter.waiting(event.reason):
                if self.tier == "device":
                    event.wait()
                else:
                    event.synchronize()
        self._last_write = []
        if writing:
            self._reads.clear()

    # For uses that go on after the call that started them

    def hazards(self, writing: bool) -> list[Event]:
        """The ends of the uses that a new one must follow."""
        return [*self._last_write, *self._reads.values()] if writing else self._last_write

    def read_until(self, event: Event, reader: Hashable) -> None:
        """A reader's uses end in order, so only its last one is remembered."""
        self._reads[reader] = event

    def written_until(self, event: Event) -> None:
        self._last_write = [event]
        self._reads.clear()
