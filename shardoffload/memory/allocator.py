"""Lasting memory on each tier, counted against the plan's limits."""

import os
import weakref
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import cycle

import torch
from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError
from shardoffload.memory.device import Device
from shardoffload.memory.disk import Scratch
from shardoffload.memory.pages import Pin, anonymous_pages, pinned, tensor_over
from shardoffload.memory.slabs import ALL, DiskStorage, Slab, Storage
from shardoffload.meter import Meter
from shardoffload.plan import Kind, MemoryPlan, Tier
from shardoffload.plan.costs import DISK_STRETCH, Bytes, total

# An update walks several slabs in step. If they all start on a huge page, they compete for the same cache
# entries, which halves its speed. So each kind starts at its own multiple of this many bytes.
STAGGER = 69 * 64
_STARTS = {"params": [0], "masters": [1], "grads": [2], "optimizer": [3, 4, 5], "buffers": [0]}


class Allocator:
    """Makes one model's slabs, moves them between tiers, and keeps count of all that the model holds."""

    def __init__(
        self, device: Device, plan: MemoryPlan, disk_path: str | os.PathLike[str] | None, meter: Meter
    ) -> None:
        self.plan = plan
        self.optimizer_state: dict[int, weakref.WeakSet[Slab]] = defaultdict(weakref.WeakSet)  # by bucket
        self._device = device
        self._meter = meter
        self._charged: Bytes = Counter()
        self._starts = {kind: cycle(starts) for kind, starts in _STARTS.items()}
        self._scratch = None if disk_path is None else Scratch(disk_path, plan.disk_space, plan.disk_window)
        self._limit_the_pool()

    def follow(self, plan: MemoryPlan) -> None:
        """Takes the limits of a new plan."""
        self.plan = plan
        self._limit_the_pool()

    def held(self) -> Bytes:
        """Passing buffers count at their peak."""
        passing = self._device.host_pool.nbytes + (self._scratch.window.peak if self._scratch else 0)
        return self._charged + Counter({("cpu", "buffers"): passing, ("device", "buffers"): self._device.buffer_peak})

    def charged_on(self, tier: Tier) -> int:
        return total(self._charged.copy(), tier)  # Another thread may add a key meanwhile.

    def allocate(self, tier: Tier, kind: Kind, numel: int, dtype: torch.dtype) -> Slab:
        """A slab of zeros. State that the plan did not foresee goes to a slower tier rather than over the budget."""
        nbytes = numel * dtype.itemsize
        tier = self.tier_with_room(tier, kind, nbytes)
        if tier == "cpu" and self._scratch and not self._fits(tier, nbytes):
            tier = "disk"
        self.require_room(tier, kind, nbytes)
        return self.adopt(self._new_storage(tier, kind, numel, dtype), kind)

    def tier_with_room(self, tier: Tier, kind: Kind, nbytes: int) -> Tier:
        """State that was only promoted to the device stays on the host if the device has turned out to be full."""
        promoted = tier == "device" and kind in self.plan.promoted_kinds
        return "cpu" if promoted and not self._fits(tier, nbytes) else tier

    def adopt(self, storage: Storage, kind: Kind) -> Slab:
        """A slab over bytes that exist already."""
        self._charge_storage(storage, kind)
        return Slab(storage, kind, self._meter)

    def move(self, slab: Slab, tier: Tier) -> None:
        """Changes the slab's tier and keeps its values. If that raises, the slab is as it was."""
        if slab.tier == tier or self.tier_with_room(tier, slab.kind, slab.numel * slab.dtype.itemsize) != tier:
            return
        slab.wait(writing=True)
        moved = self._new_storage(tier, slab.kind, slab.numel, slab.dtype)
        # Only a window of the disk may be in memory at once.
        stretches = [slice(at, at + DISK_STRETCH) for at in range(0, slab.numel, DISK_STRETCH)]
        for part in stretches if "disk" in (tier, slab.tier) else [ALL]:
            moved.view(part, read_ahead=False).copy_(slab.read(part))
        self._charge_storage(moved, slab.kind)
        slab.storage = moved

    def require_room(self, tier: Tier, kind: Kind, nbytes: int) -> None:
        if not self._fits(tier, nbytes):
            raise MemoryBudgetError(
                f"{format_size(nbytes, binary=True)} more of {kind} would exceed this rank's "
                f"{format_size(self.plan.limits[tier], binary=True)} of {tier} memory. {_REMEDIES.get(kind, _MORE)}"
            )

    def charge(self, owner: object, tier: Tier, kind: Kind, nbytes: int) -> None:
        """Counts `nbytes` as held for as long as `owner` lives."""
        self._count(tier, kind, nbytes)
        weakref.finalize(owner, self._count, tier, kind, -nbytes).atexit = False

    def _new_storage(self, tier: Tier, kind: Kind, numel: int, dtype: torch.dtype) -> Storage:
        if not numel:  # A rank may hold none of a tensor, and no tensor can be made over zero bytes of pages.
            where = self._device.torch_device if tier == "device" else "cpu"
            return Storage(torch.empty(0, dtype=dtype, device=where), tier)
        if tier == "device":
            return Storage(self._device.allocate(numel, dtype).zero_(), tier)
        if tier == "disk" and self._scratch:
            return DiskStorage(self._scratch, numel, dtype)
        machine = self.plan.machine
        copied_in_passes = kind == "params" or (kind == "grads" and dtype in self.plan.compute_dtypes)
        if copied_in_passes or (machine.streams_updates and not machine.cores_update):
            return self._on_host(kind, numel, dtype, self._device.pin)
        if machine.streams_updates:
            with suppress(MemoryBudgetError):  # The cores take on whatever cannot be pinned.
                return self._on_host(kind, numel, dtype, self._device.pin)
        return self._on_host(kind, numel, dtype, pin=None)

    def _on_host(self, kind: Kind, numel: int, dtype: torch.dtype, pin: Pin | None) -> Storage:
        inherited = kind == "params" and not pin  # A CPU computes on these without asking the slab.
        start = next(self._starts[kind]) * STAGGER
        pages = anonymous_pages(start + numel * dtype.itemsize, inherited)
        if pin:  # Pinning touches fresh pages from one thread. Touching them from all first is three times as fast.
            torch.frombuffer(pages, dtype=torch.uint8).zero_()
        tensor = tensor_over(memoryview(pages)[start:], numel, dtype, pinned(pages, pin))
        return Storage(tensor, "cpu", inherited, pinned=bool(pin) or not self._device.pin)

    def _charge_storage(self, storage: Storage, kind: Kind) -> None:
        self.charge(storage, storage.tier, kind, storage.numel * storage.dtype.itemsize)

    def _count(self, tier: Tier, kind: Kind, nbytes: int) -> None:
        self._charged[tier, kind] += nbytes
        self._limit_the_pool()

    def _limit_the_pool(self) -> None:
        """It may have what is left by the rest, as planned or as held, whichever is more."""
        planned = total(self.plan.planned, "cpu") - self.plan.pool
        held = self.charged_on("cpu") + self.plan.disk_window
        self._device.host_pool.limit = self.plan.limits["cpu"] - max(planned, held)

    def _fits(self, tier: Tier, nbytes: int) -> bool:
        plan = self.plan
        if tier not in plan.limits:
            return True
        # Passing buffers come and go without asking, so their room is set aside.
        set_aside = plan.pool + plan.disk_window if tier == "cpu" else plan.planned["device", "buffers"]
        return self.charged_on(tier) + set_aside + nbytes <= plan.limits[tier]


_MORE = "Unfreezing weights needs more than was planned. Raise the budget, or give Placement a disk_path."
_REMEDIES = {
    "grads": "Micro-batches add up in fp32, and unfrozen weights need gradients too. Raise the budget, or give "
    "Placement a disk_path.",
    "optimizer": "A stock optimizer's state cannot go to disk. Use shardoffload.AdamW, with a disk_path if need be, "
    "or raise the budget.",
}
