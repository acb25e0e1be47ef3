"""A parameter that knows it is a shard."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardoffload import torch_private
from shardoffload.offload import Engine
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.strays import deposit_accumulated
from shardoffload.sharding.tensors.piece import Piece
from shardoffload.sharding.tensors.sameness import require_same_operands
from shardoffload.sharding.tensors.tensor import ShardedTensor
from shardoffload.sharding.weight import ShardedWeight


class ShardedParameter(ShardedWeight, nn.Parameter):
    """The user's parameter, after wrapping. Between passes it is its master: optimizers read and write the local range.

    Its `.grad` and its hooks live in its shard. `weight.py` says what happens when code computes with it.
    """

    shard: Shard
    position: int
    engine: Engine
    summoned: Tensor | None  # the whole tensor that stands in for it inside `summon_full_params`
    _catches_stray_gradients: bool

    @classmethod
    def take_over(cls, parameter: Any, shard: Shard, position: int, engine: Engine) -> None:
        """Turns a parameter into its shard in place, so that optimizers and ties keep pointing at it."""
        trainable = parameter.requires_grad
        gradient_hooks, accumulated_hooks = torch_private.user_hooks(parameter)
        split = shard.splits[position]
        split.engine = weakref.ref(engine)
        sharded = cls.over(Piece(split, shard.weights), shard.weights.master.dtype)
        torch_private.become(parameter, sharded)
        vars(parameter).update(piece=sharded.piece, shard=shard, position=position, engine=engine, summoned=None)
        vars(parameter).update(_catches_stray_gradients=False)
        parameter.requires_grad = trainable
        for hook in gradient_hooks:
            parameter.register_hook(hook)
        for hook in accumulated_hooks:
            parameter.register_post_accumulate_grad_hook(hook)

    def parameter(self) -> "ShardedParameter":
        return self

    def borrow(self, keep_others: bool = False) -> Tensor:
        """The whole weight on the device, as the pass that is under way computes with it."""
        return self.engine.borrow(self.shard.layout.index, self.position, keep_others)

    @cached_property
    def as_lent(self) -> Tensor:
        """Has the lent weight's dtype, device and strides, to answer questions about those without fetching it."""
        layout = self.shard.layout
        member = layout.members[self.position]
        with torch_private.without_dispatch_modes():
            like = torch.empty_strided(member.shape, member.strides, dtype=layout.compute_dtype, device="meta")
            return ShardedTensor(Piece(self.piece.split, self.piece.home), like, self.shard.ranks.device)

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        with torch_private.without_torch_function():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, trainable: bool) -> None:
        with torch_private.without_torch_function():
            if trainable and self.is_floating_point():
                self._become_trainable()
            Tensor.requires_grad_(self, trainable)
            if trainable and not self._catches_stray_gradients:
                Tensor.register_post_accumulate_grad_hook(self, deposit_accumulated)
                self._catches_stray_gradients = True
        self.engine.follow_requires_grad(self.shard.layout.index, self.position)

    def requires_grad_(self, requires_grad: bool = True) -> "ShardedParameter":
        self.requires_grad = requires_grad
        return self

    @property  # type: ignore[override]
    def grad(self) -> ShardedTensor | None:
        return self.shard.gradient.tensor(self.position)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None and gradient is self.grad:
            return
        if gradient is not None and gradient.shape != self.shape:
            raise RuntimeError(f"A gradient of shape {tuple(gradient.shape)} does not fit {self!r}.")
        split = self.piece.split
        if gradient is not None:  # Before the old one is dropped.
            require_same_operands(Piece(split, self.shard.gradient), [gradient])
        self.shard.gradient.drop(self.position)
        if gradient is not None:
            with torch_private.without_torch_function():
                self._become_trainable()
            self.shard.gradient.replace(self.position, gradient.detach())
            self.shard.gradient.note_assigned(split, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]  # torch's older name for it

    def register_hook(self, hook: Callable) -> RemovableHandle:
        """The hook sees the mean gradient of each backward, sharded, when that backward ends."""
        return _add_hook(self.shard.gradient_hooks[self.position], hook)

    def register_post_accumulate_grad_hook(self, hook: Callable) -> RemovableHandle:
        return _add_hook(self.shard.accumulated_hooks[self.position], hook)

    def __deepcopy__(self, memo: dict) -> NoReturn:
        raise RuntimeError(
            "A sharded model cannot be deep-copied. Copy it before wrapping, or build and wrap a second "
            "one and call second.load_state_dict(first.state_dict())."
        )

    def _become_trainable(self) -> None:
        """Unfreezing gives the whole bucket a master, whose dtype its parameters then report."""
        weights = self.shard.weights
        weights.allocate_master(self.shard.placed)
        if self.dtype != weights.master.dtype:
            for each in self.shard.parameters:
                if isinstance(each, ShardedParameter):
                    wider = ShardedTensor.over(each.piece, weights.master.dtype)
                    torch_private.set_data(each, wider)


def _add_hook(hooks: Any, hook: Callable) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
