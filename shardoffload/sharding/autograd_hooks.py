"""The changes to autograd that sharded models need. They are made for the whole process, at the first wrapping."""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from shardoffload import torch_private
from shardoffload.memory import Device
from shardoffload.offload import Engine
from shardoffload.sharding.weight import NO_AUTOGRAD_GRAD, ShardedWeight, call_with_plain_weights, is_whole_copy

_on_accelerators: weakref.WeakSet[Engine] = weakref.WeakSet()


def hook_into_autograd(engine: Engine, device: Device) -> None:
    _install()
    if device.accelerator:
        _on_accelerators.add(engine)


@cache
def _install() -> None:
    torch_private.wrap_backward(_run_on_the_calling_thread)
    torch_private.wrap_backward(_refuse_gradients_of_copies)
    torch_private.wrap_function_apply(_apply_to_plain_weights)


def _run_on_the_calling_thread(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Autograd would run a device's nodes on another thread than the host's, and then two threads could vote.

    The switch belongs to a thread and `inference_mode` resets it, so it is set anew for each backward.
    """
    if not _on_accelerators:
        return run(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return run(*args, **kwargs)


def _refuse_gradients_of_copies(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A function that asks for a parameter's gradient by its copy would be told that there is none."""
    inputs = args[4]
    if any(map(is_whole_copy, inputs)):
        raise RuntimeError(NO_AUTOGRAD_GRAD)
    return run(*args, **kwargs)


def _apply_to_plain_weights(function_class: Any, *args: Any, **kwargs: Any) -> Any:
    """`apply` skips `__torch_function__`, so a fused loss would get the sharded parameter itself.

    Its kernels could not read that, and a gradient made with `zeros_like(weight)` would be sharded too.
    """
    takes_a_weight = any(isinstance(each, ShardedWeight) for each in args)
    if not takes_a_weight or getattr(function_class, "takes_sharded_parameters", False):
        return torch_private.apply_function(function_class, *args, **kwargs)
    return call_with_plain_weights(partial(torch_private.apply_function, function_class), args, kwargs)
