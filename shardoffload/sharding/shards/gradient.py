"""One rank's shard of one bucket's gradient."""

import math
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, auto

import torch
from torch import Tensor

from shardoffload.interrupts import uninterruptible
from shardoffload.kernels.sums import sum_of_squares
from shardoffload.kernels.threads import on_all_threads
from shardoffload.memory import Device, Slab
from shardoffload.meter import Meter
from shardoffload.plan import Tier
from shardoffload.sharding.shards.assigned import AssignedTensors
from shardoffload.sharding.shards.squares import SquareSums
from shardoffload.sharding.shards.weights import WeightShard
from shardoffload.sharding.tensors.norms import local_norm_part, sum_of_powers
from shardoffload.sharding.tensors.piece import Home, Piece, Split, assign
from shardoffload.sharding.tensors.tensor import ShardedTensor


class _State(Enum):
    COMPLETE = auto()
    REPLICAS_DIFFER = auto()  # It is the mean over this replica's ranks only.
    HALF_FINISHED = auto()  # The backward that was adding to it raised.


class GradientShard(Home):
    """Owns the reduced gradient, from when it lands until it is cleared. Its slab knows who is still using it.

    A member's gradient is its range of the slab times its entry in `scales`, so clipping and unscaling touch no
    memory. Clearing touches none either: it marks the range as left over, and the next backward overwrites it.
    """

    holds = "the gradient of"

    def __init__(self, splits: list[Split], tier: Tier, weights: WeightShard, device: Device, meter: Meter) -> None:
        self.assigned = AssignedTensors("grad")
        self.present: set[int] = set()  # positions whose `.grad` is not None
        self.live: set[int] = set()  # those of `present` that have not been zeroed
        self.scales = [1.0] * len(splits)
        self.squares: SquareSums | None = None  # of the slab, if they are known
        self.micro_batches = 0  # how many have been added up since it was last overwritten
        self._splits = splits
        self._layout = splits[0].bucket
        self._ranks = splits[0].ranks
        self._allocator = splits[0].allocator
        self._planned_tier = tier
        self._weights = weights
        self._device = device
        self._meter = meter
        self._slab: Slab | None = None
        self._state = _State.COMPLETE
        self._left_over: set[int] = set()
        self._sums_by_member = False  # Stock clipping asks for each member's norm, and will ask again.
        self._tensors: dict[int, ShardedTensor] = {}

    @property
    def tier(self) -> Tier:
        return self._slab.tier if self._slab else self._planned_tier

    @property
    def is_widened(self) -> bool:
        return bool(self._slab and self._slab.dtype != self._layout.compute_dtype)

    def move(self, tier: Tier) -> None:
        if self._slab:
            self._allocator.move(self._slab, tier)
        self._planned_tier = tier

    # What backward does

    def reserve(self, dtype: torch.dtype) -> Slab:
        """Allocates what a gradient of this dtype needs to land, and changes no value."""
        if not self._slab:
            self._slab = self._allocate(dtype)
        elif self.live:
            self._widen_and_scale()
        return self._slab

    def begin_landing(self, used: set[int]) -> bool:
        """Follows `reserve`, and says whether the slab holds something to add to. The caller sets `squares`."""
        assert self._slab
        accumulate = bool(self.live)
        if accumulate:
            self._widen_and_scale()  # Waiting for its turn, this rank may have served a reduction of the same bucket.
        self._left_over.clear()
        self.present |= used
        self.live |= used
        self.scales = [1.0] * len(self.scales)
        self.squares = None
        self.micro_batches = self.micro_batches * accumulate + 1
        if self._state is not _State.HALF_FINISHED and self._ranks.replicas > 1:
            self._state = _State.REPLICAS_DIFFER
        return accumulate

    def add_on_host(self, used: set[int], reduce: Callable[[Tensor, bool], Iterator[Tensor]]) -> None:
        """`reduce(out, accumulate)` writes or adds the mean, and yields each chunk as it is done."""
        accumulate = self.begin_landing(used)
        is_blank = not accumulate and self.landing_slab.discard()
        chunks = reduce(self.landing_slab.write(read_ahead=not is_blank), accumulate)
        self.squares = SquareSums([[torch.stack([sum_of_powers(chunk) for chunk in chunks]).sum()]])

    @property
    def landing_slab(self) -> Slab:
        assert self._slab
        return self._slab

    @property
    def summed_ranges(self) -> list[range]:
        """The ranges of the shard that `squares` should have a sum for."""
        if self._sums_by_member:
            return [range(split.in_shard.start, split.in_shard.stop) for split in self._splits]
        return [range(self._layout.shard_size)]

    def spoil(self) -> None:
        """Backward raised, so what is here is only part of a gradient."""
        if self.live:
            self._state = _State.HALF_FINISHED

    # What optimizers and clipping do

    @uninterruptible
    def slab(self) -> Slab:
        """The whole shard, before `scales`, perhaps in 16 bits. Members without a gradient are zero."""
        if self._state is _State.HALF_FINISHED:
            raise RuntimeError("The last backward raised before it finished. Call zero_grad() before going on.")
        self.assigned.require_unedited()
        self._zero_left_overs()
        if self._state is _State.REPLICAS_DIFFER:  # Done as late as this, it is done once for all micro-batches.
            purpose = f"average the gradient of '{self._layout.members[0].name}'"
            values = self.landing_slab.write()
            self._ranks.meet(purpose)
            with self._ranks.sequencer.past_the_vote(purpose):
                self._ranks.average_replicas(values)
            self._state = _State.COMPLETE
            self.squares = None
        return self.landing_slab

    def multiply(self, factor: float) -> None:
        for position in self.live:
            self.scales[position] *= factor

    def is_finite(self) -> bool:
        """Whether the slab's sum of squares is, not counting `scales`."""
        return math.isfinite(self._square_sums().total(self._meter))

    def norm_part(self, order: float) -> float:
        """This shard's contribution to the norm."""
        scales = {self.scales[position] for position in self.live}
        if len(scales) > 1:
            parts = [self.piece_norm_part(self._splits[position], order) for position in sorted(self.live)]
            return torch.tensor(parts).max().item() if order == math.inf else math.fsum(parts)
        if order == 2:
            unscaled = self._square_sums().total(self._meter)
        else:
            unscaled = local_norm_part(self.slab().read(read_ahead=True), order)
        return unscaled * abs(min(scales, default=1.0)) ** (1 if order == math.inf else order)

    def piece_norm_part(self, split: Split, order: float) -> float:
        if order != 2 or not self._device.accelerator:
            return super().piece_norm_part(split, order)
        self._sums_by_member = True
        if self.squares and len(self.squares.terms) != len(self._splits):
            self.squares = None
        return self._square_sums().of_range(split.position, self._meter) * self.scales[split.position] ** 2

    def multiply_later(self, split: Split, factor: float | Tensor) -> bool:
        # Two pending factors would be multiplied first, which rounds otherwise than PyTorch does.
        if not self._device.accelerator or split.position not in self.live or self.scales[split.position] != 1:
            return False
        self.slab()
        self.scales[split.position] = float(factor)
        return True

    def _square_sums(self) -> SquareSums:
        slab = self.slab()
        if not self.squares:
            values = slab.read(read_ahead=True)
            terms = [self._terms(values[span.start : span.stop]) for span in self.summed_ranges]
            self.squares = SquareSums(terms, [self._device.record_event()])
        return self.squares

    def _terms(self, values: Tensor) -> list[Tensor]:
        if not self._device.accelerator:
            return [sum_of_powers(values)]
        return on_all_threads(sum_of_squares, [values]) if values.is_cpu else [sum_of_squares(values)]

    # What users do

    def tensor(self, position: int) -> ShardedTensor | None:
        if position in self.present and position not in self._tensors:
            self._tensors[position] = self._new_tensor(position)
        return self._tensors.get(position)

    def replace(self, position: int, gradient: Tensor) -> None:
        self._slab = self._slab or self._allocate(self._weights.master.dtype)
        self._new_tensor(position).copy_(gradient)

    def drop(self, position: int) -> None:
        """Sets a gradient to `None`. Someone who kept the old `.grad` keeps its values."""
        if position in self._tensors:
            handed_out = weakref.ref(self._tensors.pop(position).piece)
            piece = handed_out()
            if piece and self._state is not _State.HALF_FINISHED:
                piece.move_out()
        self.assigned.note(self._splits[position], None)
        self.present.discard(position)
        self._clear(position)

    def reset(self, position: int, set_to_none: bool) -> None:
        """What `zero_grad` does."""
        (self.drop if set_to_none else self._clear)(position)

    def load(self, split: Split, writing: bool) -> Tensor:
        master = self._weights.master
        if self.slab().dtype != master.dtype and not writing:
            widened = self.landing_slab.read()[split.in_shard].to(master.device, master.dtype)
            return widened.mul_(self.scales[split.position])
        self._widen_and_scale()
        values = self.landing_slab.write() if writing else self.landing_slab.read()
        return values[split.in_shard].to(master.device)

    def store(self, split: Split, values: Tensor | None) -> None:
        self.present.add(split.position)
        if values is None:
            self._clear(split.position)
            return
        self.slab()
        self._widen_and_scale()
        assign(self.landing_slab.write()[split.in_shard], values)
        self.live.add(split.position)
        self.squares = None

    def note_assigned(self, split: Split, values: Tensor) -> None:
        self.assigned.note(split, values)

    def _new_tensor(self, position: int) -> ShardedTensor:
        return ShardedTensor.over(Piece(self._splits[position], self), self._weights.master.dtype)

    def _clear(self, position: int) -> None:
        self.scales[position] = 1.0
        if position in self.live:
            self.live.remove(position)
            self._left_over.add(position)
            self.squares = None
        if not self.live:
            self._state = _State.COMPLETE

    def _widen_and_scale(self) -> None:
        """Makes the slab hold the gradient itself, in the master's dtype."""
        self._zero_left_overs()
        if self.landing_slab.dtype != self._weights.master.dtype:
            wide = self._allocate(self._weights.master.dtype)
            wide.write().copy_(self.landing_slab.write())
            self._slab = wide
        for position in self.live:
            if self.scales[position] != 1:
                self.landing_slab.write()[self._splits[position].in_shard].mul_(self.scales[position])
                self.scales[position] = 1.0
                self.squares = None

    def _zero_left_overs(self) -> None:
        while self._left_over:
            self.landing_slab.write()[self._splits[self._left_over.pop()].in_shard].zero_()

    def _allocate(self, dtype: torch.dtype) -> Slab:
        return self._allocator.allocate(self._planned_tier, "grads", self._layout.shard_size, dtype)
