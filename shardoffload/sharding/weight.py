"""What a sharded weight turns into when code computes with it.

A unit's own forward sees lent plain tensors, and never comes here. Other code holds the sharded parameter, or a view
of it such as `weight.T`, and gets the first of these that applies:

    inside summon_full_params()                    the whole copy that stands in for it
    written before a method has begun its pass     its fp32 master, so that loaded values are not rounded
    inside a forward or backward                   the lent weight, which the engine fetches on the spot
    in a layer's operation, with activations       the lent weight, in a forward of its own
    anywhere else                                  its fp32 master, by the routes of `tensors/tensor.py`
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.offload import map_tensors, tensors_in
from shardoffload.offload.lent import counting_data
from shardoffload.sharding.strays import deposit_early
from shardoffload.sharding.tensors.tensor import ShardedTensor

# Questions that a weight answers without its values.
_ABOUT_THE_SHAPE = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "__hash__", "layout"),
    *("storage_offset", "is_floating_point", "is_complex", "is_sparse", "is_meta"),
    *("is_leaf", "grad_fn", "is_nested", "is_quantized", "is_inference", "backward"),
}
# Those that need no values either, but whose answer inside a pass is the lent weight's.
_ABOUT_THE_FORM = {
    *("dtype", "element_size", "itemsize", "stride", "is_contiguous"),
    *("device", "is_cuda", "is_cpu", "get_device"),
}
# Operations that apply a weight to activations, and so need both in one dtype.
_LAYERS = {
    *("linear", "bilinear", "linear_cross_entropy", "layer_norm", "rms_norm", "group_norm"),
    *("matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "mv", "addmv", "bmm", "baddbmm", "einsum", "tensordot"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}

NO_AUTOGRAD_GRAD = (
    "torch.autograd.grad would return whole, unreduced gradients of sharded parameters. "
    "Call backward() and read .grad, or use GradientMonitor."
)
_WHOLE_COPY = "shardoffload.whole_copy"  # the key that marks one in its autograd node's metadata


class ShardedWeight(ShardedTensor):
    """A view of a sharded parameter, and the base class of the parameter itself."""

    _viewed: Callable[[], Any]  # a weak reference to the parameter

    def parameter(self) -> Any:
        """The parameter whose values and gradient this tensor shares, or `None` if they have parted."""
        parameter = self._viewed()
        if parameter is None or parameter.piece is not self.piece:
            return None
        has_its_own_gradient = self.requires_grad and torch_private.viewed(self) is not parameter
        return None if has_its_own_gradient else parameter

    @classmethod
    @torch_private.never_compile
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        kwargs = kwargs or {}
        with torch_private.without_torch_function():
            if name in _ABOUT_THE_SHAPE:
                return function(*args, **kwargs)
            if name in _ABOUT_THE_FORM:
                return function(_form_of(args[0]), *args[1:], **kwargs)
            operands = tensors_in((args, kwargs))
            if function is torch.autograd.grad and any(map(_is_parameter, operands)):
                raise RuntimeError(NO_AUTOGRAD_GRAD)
            if name in _LAYERS and "out" not in kwargs and _meet_activations(operands):
                return _call_with_lent_weights(function, args, kwargs)
            if _is_a_write(name) and operands and _is_before_its_pass(operands[0]):
                return _call_with_masters(function, args, kwargs)
            # Borrowing a second operand must not end the first one's loan, or a write to that would go unnoticed.
            first = next(filter(_is_parameter, operands), None)
            args, kwargs = map_tensors(lambda each: _stand_in(each, keep_others=each is not first), (args, kwargs))
            return counting_data(_call_with_masters(function, args, kwargs))

    # These never reach `__torch_function__`, or must not be taken for plain writes.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        with torch_private.without_torch_function():
            if _is_before_its_pass(self):
                return _call_with_masters(Tensor.detach, (self,), {})
        stand_in = self._stand_in()
        return self.detach() if stand_in is self else stand_in.data

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is self:  # `module.to()` assigns even when it has nothing to change.
            return
        with torch_private.without_torch_function():
            stand_in = self if _is_before_its_pass(self) and values.dtype == self.dtype else _stand_in(self)
            if stand_in is self:
                ShardedTensor.data.__set__(self, values)  # type: ignore[attr-defined]
                return
        stand_in.data = values

    def set_(self, source: Any, *geometry: Any) -> "ShardedWeight":  # type: ignore[override]
        if geometry or not isinstance(source, Tensor):
            self._refuse()
        self.data = source
        return self

    def data_ptr(self) -> int:  # type: ignore[override]
        """Kernels such as Triton's take a weight by its address, which it has only inside a pass."""
        stand_in = self._stand_in()
        return super().data_ptr() if stand_in is self else stand_in.data_ptr()

    def _stand_in(self) -> Tensor:
        with torch_private.without_torch_function():
            return _stand_in(self)


def call_with_plain_weights(function: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a function that runs its own kernels on its arguments, and makes their whole gradients."""
    with torch_private.without_torch_function():
        operands = tensors_in((args, kwargs))
        lend = _meet_activations(operands) or any(each.engine.active for each in _parameters_behind(operands))
    if lend:
        return _call_with_lent_weights(function, args, kwargs)
    copies: list[tuple[Tensor, Tensor]] = []

    def whole_copy(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedWeight):
            return tensor
        if _is_parameter(tensor) and tensor.parameter().summoned is not None:
            return tensor.parameter().summoned
        copy: Any = torch.view_copy(tensor, tensor.shape)  # Unlike `clone`, it never stays sharded.
        if copy.grad_fn:
            copy.grad_fn.metadata[_WHOLE_COPY] = True
        copies.append((tensor, copy))
        return copy

    args, kwargs = map_tensors(whole_copy, (args, kwargs))
    result = function(*args, **kwargs)
    with torch.no_grad():
        for weight, copy in copies:
            if not copy.is_inference() and torch_private.version(copy):
                weight.copy_(copy)
    return result


def is_whole_copy(value: Any) -> bool:
    """Whether `call_with_plain_weights` made it, so that whoever holds it takes it for the parameter."""
    node: Any = value.grad_fn if isinstance(value, Tensor) else None
    return node is not None and _WHOLE_COPY in node.metadata


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedWeight) and tensor.parameter() is tensor


def _is_a_write(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _is_before_its_pass(tensor: Any) -> bool:
    """A method that is given tensors may only mean to load them, so until it computes, its writes go to the masters."""
    return _is_parameter(tensor) and tensor.summoned is None and not tensor.engine.in_a_pass


def _parameters_behind(operands: list[Tensor]) -> list[Any]:
    parameters = (each.parameter() for each in operands if isinstance(each, ShardedWeight))
    return [each for each in parameters if each is not None]


def _form_of(tensor: Any) -> Tensor:
    if not _is_parameter(tensor):
        return tensor
    if tensor.summoned is not None:
        return tensor.summoned
    return tensor.as_lent if tensor.engine.active else tensor


def _stand_in(tensor: Any, keep_others: bool = False) -> Tensor:
    if not _is_parameter(tensor):
        return tensor
    if tensor.summoned is not None:
        return tensor.summoned
    return tensor.borrow(keep_others) if tensor.engine.active else tensor


def _meet_activations(operands: list[Tensor]) -> bool:
    """Whether the weights come with a plain tensor such as a forward would give them."""
    parameters = _parameters_behind(operands)
    in_a_gradient_hook = torch_private.in_backward() and not torch_private.in_backward_node()
    if not parameters or in_a_gradient_hook or any(each.summoned is not None for each in parameters):
        return False
    lent = parameters[0].as_lent
    casts = torch.is_autocast_enabled(lent.device.type)
    plain = (each for each in operands if not isinstance(each, ShardedTensor) and each.device == lent.device)
    return any(each.ndim and each.is_floating_point() and (casts or each.dtype == lent.dtype) for each in plain)


def _call_with_lent_weights(function: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    """Between passes, this one call is a forward of each model whose weights it takes."""
    outputs: list[Any] = []
    with ExitStack() as passes:
        with torch_private.without_torch_function():
            parameters = _parameters_behind(tensors_in((args, kwargs)))
            for engine in dict.fromkeys(each.engine for each in parameters):
                if not engine.active:
                    passes.enter_context(engine.calling(outputs))
            args, kwargs = map_tensors(_lent, (args, kwargs))
        outputs.append(function(*args, **kwargs))
    return outputs[0]


def _lent(tensor: Tensor) -> Tensor:
    parameter = tensor.parameter() if isinstance(tensor, ShardedWeight) else None
    if parameter is None:
        return tensor
    weight = parameter.borrow()
    if parameter is tensor:
        return weight
    weight = (weight if tensor.grad_fn else weight.detach()).contiguous()
    return weight.as_strided(tensor.shape, tensor.stride(), weight.storage_offset() + tensor.storage_offset())


def _call_with_masters(function: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs)
    operands = tensors_in((args, kwargs))
    if parameters := _parameters_behind(operands):
        map_tensors(partial(_follow, operands, parameters), result)
    return result


def _follow(operands: list[Tensor], parameters: list[Any], result: Any) -> Tensor:
    """Keeps track of what an operation made of some parameters: a view of one, or a result to differentiate."""
    if not isinstance(result, ShardedTensor):
        deposit_early(result, operands, parameters)
    elif type(result) is ShardedTensor:
        for parameter in parameters:
            if parameter.piece is result.piece:
                result.__class__ = ShardedWeight
                vars(result)["_viewed"] = weakref.ref(parameter)
    return result
