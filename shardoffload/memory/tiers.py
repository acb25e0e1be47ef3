"""Long-lived memory on each tier, counted against the plan's limits."""

import os
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from humanfriendly import format_size
from torch import Tensor

from shardoffload.errors import MemoryBudgetError
from shardoffload.memory.device import Device
from shardoffload.memory.disk import Scratch
from shardoffload.memory.pages import anonymous_pages, pinned, tensor_over
from shardoffload.plan import Kind, MemoryPlan, Tier


class Slab:
    """A flat tensor that starts as zeros and stays on its tier."""

    def __init__(self, tensor: Tensor, tier: Tier, touch: Callable[[], None] = lambda: None) -> None:
        self._tensor = tensor
        self._touch = touch
        self.tier = tier
        self.dtype = tensor.dtype
        self.device = tensor.device

    def open(self) -> Tensor:
        """The tensor. Ask again for each use, so that the disk tier knows what to keep resident."""
        self._touch()
        return self._tensor


class Tiers:
    def __init__(self, device: Device, plan: MemoryPlan, disk_path: str | os.PathLike[str] | None) -> None:
        self._device = device
        self._plan = plan
        self.held: Counter[tuple[Tier, Kind]] = Counter()
        self._on_tier: Counter[Tier] = Counter({tier: plan.planned[tier, "buffers"] for tier in plan.limits})
        on_disk = sum(count for (tier, _), count in plan.planned.items() if tier == "disk")
        self._scratch = None if disk_path is None else Scratch(disk_path, on_disk, plan.disk_window)

    def allocate(self, tier: Tier, kind: Kind, numel: int, dtype: torch.dtype, pin: bool = False) -> Slab:
        """State that the plan did not foresee goes to disk, if there is one, rather than over the budget."""
        nbytes = numel * dtype.itemsize
        if tier == "cpu" and self._scratch and not self._fits(tier, nbytes):
            tier = "disk"
        self.require_room(tier, kind, nbytes)
        if tier == "device":
            slab = Slab(self._device.empty(numel, dtype).zero_(), tier)
        elif tier == "disk" and (scratch := self._scratch):
            mapped = scratch.map(nbytes)
            slab = Slab(tensor_over(mapped, numel, dtype, lambda: None), tier, lambda: scratch.touch(mapped))
        else:
            pages = anonymous_pages(nbytes)
            slab = Slab(tensor_over(pages, numel, dtype, pinned(pages, self._device.pin if pin else None)), tier)
        self.charge(slab, tier, kind, nbytes)
        return slab

    def require_room(self, tier: Tier, kind: Kind, nbytes: int) -> None:
        if not self._fits(tier, nbytes):
            raise MemoryBudgetError(
                f"{format_size(nbytes, binary=True)} more of {kind} would exceed this rank's "
                f"{format_size(self._plan.limits[tier], binary=True)} of {tier} memory. Unfreezing weights, "
                "accumulating 16-bit gradients and a stock optimizer's state can need more than was planned. "
                "Raise the budget, give Placement a disk_path, or use shardoffload.AdamW."
            )

    def charge(self, owner: object, tier: Tier, kind: Kind, nbytes: int) -> None:
        """Counts `nbytes` as held for as long as `owner` lives."""
        self._count(tier, kind, nbytes)
        weakref.finalize(owner, self._count, tier, kind, -nbytes).atexit = False

    def _count(self, tier: Tier, kind: Kind, nbytes: int) -> None:
        self.held[tier, kind] += nbytes
        self._on_tier[tier] += nbytes

    def _fits(self, tier: Tier, nbytes: int) -> bool:
        return tier not in self._plan.limits or self._on_tier[tier] + nbytes <= self._plan.limits[tier]
