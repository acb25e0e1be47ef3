"""Frameworks call the module, or its parts, without the wrapper. Their inputs must meet the weights too."""

from collections.abc import Callable
from typing import Any

from torch import nn

from shardoffload import torch_private
from shardoffload.offload import tensors_in
from shardoffload.sharding.mixed_dtypes import MixedDtypes


def cover_direct_calls(model: nn.Module, mixed_dtypes: MixedDtypes) -> None:
    engine = mixed_dtypes.engine

    def covered(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if engine.active or torch_private.in_backward():  # An outer call has decided.
            return call(*args, **kwargs)
        with mixed_dtypes.allowed_for(tensors_in((args, kwargs))):
            return call(*args, **kwargs)

    if mixed_dtypes.compute_dtype:
        for module in engine.hooked_modules(model).values():
            torch_private.wrap_call(module, covered)
