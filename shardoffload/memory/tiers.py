"""Long-lived memory on each tier, counted against the plan's limits."""

import os
import weakref
from collections import Counter
from itertools import cycle

import torch
from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError
from shardoffload.memory.device import Device
from shardoffload.memory.disk import Scratch
from shardoffload.memory.pages import Pin, anonymous_pages, pinned, tensor_over
from shardoffload.memory.relay import Relay
from shardoffload.memory.slabs import DiskSlab, Slab
from shardoffload.plan import Kind, MemoryPlan, Tier
from shardoffload.plan.costs import Bytes, total

# An update walks several slabs in step. If they all start on a huge page, they compete for the same cache
# entries, which halves its speed. So each kind starts at its own multiple of this many bytes.
STAGGER = 69 * 64
_STARTS = {"params": [0], "masters": [1], "grads": [2], "optimizer": [3, 4, 5], "buffers": [0]}


class Tiers:
    def __init__(self, device: Device, plan: MemoryPlan, disk_path: str | os.PathLike[str] | None) -> None:
        self._device = device
        self._plan = plan
        self._charged: Bytes = Counter()
        self._starts = {kind: cycle(starts) for kind, starts in _STARTS.items()}
        self._scratch = None if disk_path is None else Scratch(disk_path, plan.disk_space, plan.disk_window)
        # Passing buffers come and go without asking, so their room is set aside.
        self._set_aside = {"cpu": plan.pool + plan.disk_window, "device": plan.planned["device", "buffers"]}
        self._limit_the_pool()
        self.relay = Relay(device, plan.relay_tile) if plan.relay_tile else None

    def held(self) -> Bytes:
        """Passing buffers count at their peak."""
        passing = self._device.host_pool.nbytes + (self._scratch.window.peak if self._scratch else 0)
        return self._charged + Counter({("cpu", "buffers"): passing, ("device", "buffers"): self._device.buffer_peak})

    def allocate(self, tier: Tier, kind: Kind, numel: int, dtype: torch.dtype, pin: bool = False) -> Slab:
        """State that the plan did not foresee goes to disk, if there is one, rather than over the budget."""
        nbytes = numel * dtype.itemsize
        if tier == "cpu" and self._scratch and not self._fits(tier, nbytes):
            tier = "disk"
        self.require_room(tier, kind, nbytes)
        if tier == "device":
            slab = Slab(self._device.allocate(numel, dtype).zero_(), tier)
        elif tier == "disk" and self._scratch:
            slab = DiskSlab(self._scratch, numel, dtype)
        else:
            slab = self._on_host(kind, numel, dtype, self._device.pin if pin or self.relay else None)
        self.charge(slab, tier, kind, nbytes)
        return slab

    def _on_host(self, kind: Kind, numel: int, dtype: torch.dtype, pin: Pin | None) -> Slab:
        inherited = kind == "params" and not pin  # A CPU computes on these without opening them.
        start = next(self._starts[kind]) * STAGGER
        pages = anonymous_pages(start + numel * dtype.itemsize, inherited)
        return Slab(tensor_over(memoryview(pages)[start:], numel, dtype, pinned(pages, pin)), "cpu", inherited)

    def require_room(self, tier: Tier, kind: Kind, nbytes: int) -> None:
        if not self._fits(tier, nbytes):
            raise MemoryBudgetError(
                f"{format_size(nbytes, binary=True)} more of {kind} would exceed this rank's "
                f"{format_size(self._plan.limits[tier], binary=True)} of {tier} memory. {_REMEDIES.get(kind, _MORE)}"
            )

    def charge(self, owner: object, tier: Tier, kind: Kind, nbytes: int) -> None:
        """Counts `nbytes` as held for as long as `owner` lives."""
        self._count(tier, kind, nbytes)
        weakref.finalize(owner, self._count, tier, kind, -nbytes).atexit = False

    def _count(self, tier: Tier, kind: Kind, nbytes: int) -> None:
        self._charged[tier, kind] += nbytes
        self._limit_the_pool()

    def _limit_the_pool(self) -> None:
        """It may have what is left by the rest, as planned or as held, whichever is more."""
        planned = total(self._plan.planned, "cpu") - self._plan.pool
        held = self._charged_on("cpu") + self._plan.disk_window
        self._device.host_pool.limit = self._plan.limits["cpu"] - max(planned, held)

    def _charged_on(self, tier: Tier) -> int:
        return total(self._charged.copy(), tier)  # Another thread may add a key meanwhile.

    def _fits(self, tier: Tier, nbytes: int) -> bool:
        limit = self._plan.limits.get(tier)
        return limit is None or self._charged_on(tier) + self._set_aside[tier] + nbytes <= limit


_MORE = "Unfreezing weights needs more than was planned. Raise the budget, or give Placement a disk_path."
_REMEDIES = {
    "grads": "Micro-batches add up in fp32, and unfrozen weights need gradients too. Raise the budget, or give "
    "Placement a disk_path.",
    "optimizer": "A stock optimizer's state cannot be moved to another tier. Use shardoffload.AdamW, with a "
    "disk_path if need be, or raise the budget.",
}
