"""Everything that one rank holds of one bucket."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardoffload.comm import Ranks
from shardoffload.memory import Allocator, Device
from shardoffload.meter import Meter
from shardoffload.plan import BucketLayout, BucketTiers
from shardoffload.sharding.shards.gradient import GradientShard
from shardoffload.sharding.shards.weights import WeightShard
from shardoffload.sharding.tensors.piece import Piece, Private, Split
from shardoffload.sharding.tensors.tensor import ShardedTensor


class Shard:
    """One bucket's weights and gradient on this rank, the parameters that stand for them, and users' hooks on those."""

    def __init__(
        self,
        layout: BucketLayout,
        placed: BucketTiers,
        weights: WeightShard,
        ranks: Ranks,
        allocator: Allocator,
        device: Device,
        meter: Meter,
    ) -> None:
        self.layout = layout
        self.placed = placed
        self.weights = weights
        self.ranks = ranks
        self.allocator = allocator
        self.beside_accelerator = device.accelerator
        self.splits = [Split(layout, position, ranks, allocator) for position in range(len(layout.members))]
        self._device = device
        self._meter = meter
        self.gradient = self._new_gradient()
        self.parameters: list[Tensor] = []
        self.placer: Any = None  # It belongs to a higher layer, which reads it with `placer_of`.
        # Users' hooks by position, and this backward's own gradient, kept apart until they have seen it.
        self.gradient_hooks: list[OrderedDict[int, Callable]] = [OrderedDict() for _ in layout.members]
        self.accumulated_hooks: list[OrderedDict[int, Callable]] = [OrderedDict() for _ in layout.members]
        self._unseen: GradientShard | None = None

    def wait(self) -> None:
        """Lets its updates end. Each of them reads or writes the master."""
        self.weights.master.wait(writing=True)

    def move(self, placed: BucketTiers) -> None:
        """Follows `wait`, and puts all its state on these tiers with no change. If it raises, moving back is safe."""
        for slab in list(self.allocator.optimizer_state[self.layout.index]):
            self.allocator.move(slab, placed.optimizer)
        self.gradient.move(placed.grads)
        self.weights.move(placed)
        self.placed = placed

    def _new_gradient(self) -> GradientShard:
        return GradientShard(self.splits, self.placed.grads, self.weights, self._device, self._meter)

    @property
    def has_hooks(self) -> bool:
        return any(self.gradient_hooks) or any(self.accumulated_hooks)

    def landing_place(self) -> GradientShard:
        """Where backward should put the reduced gradient."""
        if not self.has_hooks:
            return self.gradient
        self._unseen = self._unseen or self._new_gradient()
        return self._unseen

    @torch.no_grad()
    def finish_backward(self, failed: bool) -> None:
        """Shows users' hooks the mean gradient, as the reference's would see it, and accumulates it."""
        unseen, self._unseen = self._unseen, None
        if failed:
            self.gradient.spoil()
        if failed or not unseen:
            return
        positions = sorted(unseen.present, reverse=True)
        for position in positions:
            self._accumulate(position, self._through_hooks(position, unseen.tensor(position)))
            for hook in list(self.accumulated_hooks[position].values()):
                hook(self.parameters[position])
        for position in positions:
            unseen.drop(position)  # A gradient that a hook kept must not keep the whole slab.

    def _through_hooks(self, position: int, gradient: Any) -> ShardedTensor:
        """Each hook sees a sharded gradient, whatever the one before it returned."""
        split = self.splits[position]
        for hook in list(self.gradient_hooks[position].values()):
            if (changed := hook(gradient)) is None:
                continue
            if changed.shape != gradient.shape:
                raise RuntimeError(f"A hook returned shape {tuple(changed.shape)} for the gradient of '{split.name}'.")
            lined_up = isinstance(changed, ShardedTensor) and changed.piece.split is split and changed.is_contiguous()
            if lined_up:
                gradient = changed
            else:
                home = Private(torch.empty_like(gradient.local()), gradient.piece.home.tier)
                gradient = ShardedTensor.over(Piece(split, home), gradient.dtype).copy_(changed)
        return gradient

    def _accumulate(self, position: int, gradient: ShardedTensor) -> None:
        """On local values, since a sharded operation costs more than a small gradient's arithmetic."""
        split, total = self.splits[position], self.gradient
        if position in total.present:
            total.store(split, total.load(split, writing=True).add_(gradient.local()))
        elif total.present:
            total.store(split, gradient.local())
        else:
            total.replace(position, gradient)  # There may be no slab yet.
