"""Lets fp32 inputs and buffers meet weights of the `compute_dtype`.

Casting a model's arguments would round its labels and timesteps too. So they arrive as they were given, and a tensor
is cast only where an operation that needs one dtype gets several. Unlike autocast, this leaves every other operation
alone: a model that runs in the compute dtype by itself gives the same bits.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardoffload import torch_private
from shardoffload.offload import Engine
from shardoffload.sharding.casts import Casts, cast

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
        return Casts(self.compute_dtype)

    def _is_of_another_dtype(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != self.compute_dtype


class _CastsOfTheRunningModel(TorchFunctionMode):
    """For a backward among models of several compute dtypes: the one that is being recomputed decides."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        running = [each for each in _needed_in_backward if each.engine.active]
        model = max(running, key=lambda each: each.engine.in_a_call, default=None)
        if model is None or model.compute_dtype is None:
            return function(*args, **(kwargs or {}))
        return Casts(model.compute_dtype).__torch_function__(function, types, args, kwargs)


def _cast_sequences(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def cast_one(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, nn.utils.rnn.PackedSequence) else cast(value, dtype)

    return tuple(map(cast_one, args)), {key: cast_one(value) for key, value in kwargs.items()}


@cache
def _cover_recomputation() -> None:
    torch_private.wrap_backward(_run_with_casts)


def _run_with_casts(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A checkpoint runs parts of a forward again in backward, and they need the same casts there."""
    dtypes = {each.compute_dtype for each in _needed_in_backward if each.compute_dtype}
    if not dtypes:
        return run(*args, **kwargs)
    with Casts(*dtypes) if len(dtypes) == 1 else _CastsOfTheRunningModel():
        return run(*args, **kwargs)
