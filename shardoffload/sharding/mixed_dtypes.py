"""Lets fp32 inputs and buffers meet weights of the `compute_dtype`.

Casting a model's arguments would round its labels and timesteps too. So they arrive as they were given, and a tensor
is cast only where an operation that needs one dtype gets several. Unlike autocast, this leaves every other operation
alone: a model that runs in the compute dtype by itself gives the same bits.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardoffload import torch_private
from shardoffload.offload import Engine

# These run in the compute dtype.
_PRODUCTS = {
    *("linear", "bilinear", "linear_cross_entropy", "matmul", "__matmul__", "__rmatmul__", "einsum", "tensordot"),
    *("mm", "addmm", "mv", "addmv", "bmm", "baddbmm", "addbmm", "dot", "inner", "prelu", "embedding_bag"),
    *("linalg_matmul", "linalg_multi_dot", "linalg_vecdot", "vdot", "_sparse_mm", "_sparse_addmm", "spmm", "smm"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
# These run in the widest of their operands' dtypes, so that no label or coordinate is rounded.
_COMPARISONS = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "cross_entropy", "nll_loss", "soft_margin_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cdist", "grid_sample", "lerp"),
}
# These run in the widest too, and give the compute dtype, as the layers around them do.
_NORMS_WITH_STATISTICS = {"batch_norm", "instance_norm"}
_NORMS = _NORMS_WITH_STATISTICS | {"layer_norm", "group_norm", "rms_norm"}
# These write into their first operand, whose dtype the others take.
_SCATTERS = {
    *("__setitem__", "index_put", "index_put_", "index_add", "index_add_", "index_copy", "index_copy_", "lerp_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
    *("masked_scatter", "masked_scatter_", "addmm_", "addmv_", "baddbmm_", "addbmm_"),
}
_CAST = _PRODUCTS | _COMPARISONS | _NORMS | _SCATTERS

_needed_in_backward: weakref.WeakSet["MixedDtypes"] = weakref.WeakSet()


def is_written_for_16_bits(module: nn.Module) -> bool:
    """Whether it is a transformers model, or a wrapper of one such as PEFT's."""
    return hasattr(module, "_keep_in_fp32_modules_strict")


class MixedDtypes:
    """Decides for one model which calls need the casts. They cost a few microseconds for each operation.

    A transformers model is written to run in 16 bits, so it needs none unless it is given tensors of another dtype.
    """

    def __init__(self, module: nn.Module, compute_dtype: torch.dtype | None, engine: Engine) -> None:
        self.compute_dtype = compute_dtype
        self.engine = engine
        # Rotary tables are fp32 in any 16-bit model, and their modules cast what they make of them.
        buffers = (buffer for name, buffer in module.named_buffers() if "inv_freq" not in name)
        self._always = not is_written_for_16_bits(module) or any(map(self._is_of_another_dtype, buffers))
        for each in module.modules():
            if compute_dtype and isinstance(each, nn.RNNBase):  # It checks its input before any operation sees it.
                each.register_forward_pre_hook(partial(_cast_sequences, compute_dtype), with_kwargs=True)

    def allowed_for(self, inputs: list[Tensor]) -> AbstractContextManager[Any]:
        """The context that a call with these inputs runs in."""
        if not self.compute_dtype or not (self._always or any(map(self._is_of_another_dtype, inputs))):
            return nullcontext()
        _cover_recomputation()
        _needed_in_backward.add(self)
        return _Casts(self.compute_dtype)

    def _is_of_another_dtype(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != self.compute_dtype


class _Casts(TorchFunctionMode):
    def __init__(self, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self._compute_dtype = compute_dtype

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name not in _CAST:
            return function(*args, **kwargs)
        dtypes = _floating_dtypes([*args, *kwargs.values()])
        if self._compute_dtype not in dtypes or all(each == self._compute_dtype for each in dtypes):
            return function(*args, **kwargs)
        if name in _NORMS and dtypes[0] == self._compute_dtype:  # Such kernels take wider weights as they are.
            return function(*args, **kwargs)

        # What the operation writes keeps its dtype, or the write would go to a copy.
        if isinstance(kwargs.get("out"), Tensor):
            dtype = kwargs["out"].dtype
        elif name in _PRODUCTS or (name in _NORMS_WITH_STATISTICS and set(dtypes[1:]) == {self._compute_dtype}):
            dtype = self._compute_dtype
        elif name in _SCATTERS:
            dtype = dtypes[0]
        else:
            dtype = reduce(torch.promote_types, dtypes)
        result = function(*_cast(args, dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})
        narrows = name in _NORMS and not torch.is_autocast_enabled(result.device.type)
        return result.to(self._compute_dtype) if narrows else result


class _CastsOfTheRunningModel(TorchFunctionMode):
    """For a backward among models of several compute dtypes: the one that is being recomputed decides."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        running = [each for each in _needed_in_backward if each.engine.active]
        model = max(running, key=lambda each: each.engine.in_a_call, default=None)
        if model is None or model.compute_dtype is None:
            return function(*args, **(kwargs or {}))
        return _Casts(model.compute_dtype).__torch_function__(function, types, args, kwargs)


# The compiler traces this file, and cannot follow `map_tensors` out of it.


def _floating_dtypes(value: Any) -> list[torch.dtype]:
    if isinstance(value, Tensor):
        return [value.dtype] if value.is_floating_point() else []
    return [dtype for each in value for dtype in _floating_dtypes(each)] if type(value) in (list, tuple) else []


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value
    return type(value)([_cast(each, dtype) for each in value]) if type(value) in (list, tuple) else value


def _cast_sequences(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, nn.utils.rnn.PackedSequence) else _cast(value, dtype)

    return tuple(map(cast, args)), {key: cast(value) for key, value in kwargs.items()}


@cache
def _cover_recomputation() -> None:
    torch_private.wrap_backward(_run_with_casts)


def _run_with_casts(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A checkpoint runs parts of a forward again in backward, and they need the same casts there."""
    dtypes = {each.compute_dtype for each in _needed_in_backward if each.compute_dtype}
    if not dtypes:
        return run(*args, **kwargs)
    with _Casts(*dtypes) if len(dtypes) == 1 else _CastsOfTheRunningModel():
        return run(*args, **kwargs)
