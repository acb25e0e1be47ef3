"""A parameter that knows it is a shard."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardoffload import torch_private
from shardoffload.offload import Engine, map_tensors
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.piece import Piece
from shardoffload.sharding.tensors.tensor import ShardedTensor

# Questions that a parameter answers without its values, and those whose answer differs inside a pass.
_ABOUT_THE_SHAPE = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__", "layout"),
    *("stride", "storage_offset", "is_contiguous", "is_floating_point", "is_complex", "is_sparse", "is_meta"),
    *("is_leaf", "grad_fn", "is_nested", "is_quantized", "is_inference", "backward"),
}
_ABOUT_THE_PLACE = {"dtype", "device", "is_cuda", "is_cpu", "element_size", "itemsize", "get_device"}

_AUTOGRADS_GRAD: Any = Tensor.grad  # which `ShardedParameter.grad` hides


class ShardedParameter(ShardedTensor, nn.Parameter):
    """Between passes it is its master: optimizers read and write the local range.

    Inside a pass a module normally sees lent plain tensors instead. If code reaches this object
    anyway, such as a loss that takes `lm_head.weight`, the weight is borrowed on the spot.
    """

    shard: Shard
    position: int
    engine: Engine
    summoned: Tensor | None  # the whole tensor that stands in for it inside `summon_full_params`
    _as_computed: Tensor  # empty, with the compute dtype and device
    _catches_stray_gradients: bool

    @classmethod
    def take_over(cls, parameter: Any, shard: Shard, position: int, engine: Engine, device: torch.device) -> None:
        """Turns a parameter into its shard in place, so that optimizers and ties keep pointing at it."""
        trainable, (gradient_hooks, accumulated_hooks) = (parameter.requires_grad, torch_private.user_hooks(parameter))
        master, shard.splits[position].engine = shard.weights.master, weakref.ref(engine)
        sharded = cls.over(Piece(shard.splits[position], shard.weights), master.dtype, master.device)
        torch_private.become(parameter, sharded)
        as_computed = torch.empty(0, dtype=shard.layout.compute_dtype, device=device)
        vars(parameter).update(piece=sharded.piece, shard=shard, position=position, engine=engine, summoned=None)
        vars(parameter).update(_as_computed=as_computed, _catches_stray_gradients=False)
        parameter.requires_grad = trainable
        for hook in gradient_hooks:
            parameter.register_hook(hook)
        for hook in accumulated_hooks:
            parameter.register_post_accumulate_grad_hook(hook)

    @classmethod
    @torch_private.never_compile
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if function is torch.autograd.grad:
            raise RuntimeError(
                "torch.autograd.grad would return whole, unreduced gradients of sharded parameters. "
                "Call backward() and read .grad, or use GradientMonitor."
            )

        def stand_in(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, ShardedParameter):
                return tensor
            if tensor.summoned is not None:
                return tensor.summoned
            if not tensor.engine.active:
                return tensor
            if name in _ABOUT_THE_PLACE:
                return tensor._as_computed
            return tensor.engine.borrow(tensor.shard.layout.index, tensor.position)

        with torch_private.without_torch_function():
            if name not in _ABOUT_THE_SHAPE:
                args, kwargs = map_tensors(stand_in, (args, kwargs))
            return function(*args, **(kwargs or {}))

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
                Tensor.register_post_accumulate_grad_hook(self, _pass_on_stray_gradient)
                self._catches_stray_gradients = True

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
        self.shard.gradient.drop(self.position)
        if gradient is not None:
            with torch_private.without_torch_function():
                self._become_trainable()
            self.shard.gradient.replace(self.position, gradient.detach())

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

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

    def _replace_values(self, values: Tensor) -> None:
        if self.summoned is None and not self.engine.active:
            # After `kept = p.data; p.data = other`, a plain parameter's `kept` still has the old values.
            replaced, self.piece = weakref.ref(self.piece), Piece(self.piece.split, self.piece.home)
            if piece := replaced():
                piece.move_out()
        super()._replace_values(values)

    def _become_trainable(self) -> None:
        """Unfreezing gives the whole bucket a master, whose dtype and device its parameters then report."""
        weights = self.shard.weights
        weights.allocate_master(self.shard.placed, self.shard.tiers)
        if (self.dtype, self.device) != (weights.master.dtype, weights.master.device):
            for each in self.shard.parameters:
                if isinstance(each, ShardedParameter):
                    wider = ShardedTensor.over(each.piece, weights.master.dtype, weights.master.device)
                    Tensor.data.__set__(each, wider)  # type: ignore[attr-defined]


def _pass_on_stray_gradient(parameter: Any) -> None:
    """Autograd gave the parameter itself a whole gradient: it was used outside a pass, as in a penalty."""
    with torch_private.without_torch_function():
        if (gradient := _AUTOGRADS_GRAD.__get__(parameter)) is None:
            return
        _AUTOGRADS_GRAD.__set__(parameter, None)
    whole = gradient.whole() if isinstance(gradient, ShardedTensor) else gradient
    parameter.engine.deposit(parameter.shard.layout.index, parameter.position, whole.to(parameter._as_computed.device))


def _add_hook(hooks: Any, hook: Callable) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
