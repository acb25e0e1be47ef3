"""torch.autocast("sim"), with the casts that the CPU's autocast makes.

torch does not publish which operator gets which casts. So for each new combination of operator and dtypes, the CPU's
autocast is run on empty stand-ins, and stopped when it passes them on.
"""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardoffload.testing.sim import private, storage

_this_thread = threading.local()


class AutocastKernel:
    """Casts one operator's arguments, and calls it with autocast off."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._casts: dict[tuple, list[torch.dtype]] = {}  # The tensors' dtypes after autocast, by those before.

    def run(self, *args: Any, **kwargs: Any) -> Any:
        op = private.operator(self._name)
        lower = torch.get_autocast_dtype(storage.NAME)
        with private.without_torch_function(), private.without_autocast():
            arguments = [*args, *kwargs.values()]
            signature = (lower, *((each.dtype, each.is_cpu) for each in _tensors_in(arguments)))
            if signature not in self._casts:
                self._casts[signature] = _ask_the_cpu(op, lower, args, kwargs)
            dtypes = iter(self._casts[signature])
            # C++ casts the last argument first, and the order of the casts decides that of sums in backward.
            pairs = [(each, next(dtypes)) for each in _tensors_in(arguments)]
            cast = iter([_cast(tensor, dtype, lower) for tensor, dtype in reversed(pairs)][::-1])
            return op(*_replace(args, cast), **dict(zip(kwargs, _replace(kwargs.values(), cast), strict=True)))


def kernel_for(name: str) -> Any:
    private.never_trace(AutocastKernel.run)
    return AutocastKernel(name).run


def clear_cache_with_torchs() -> None:
    """Our cache of cast weights ends when torch's does, on leaving the outermost autocast."""
    clear_torchs = torch.clear_autocast_cache

    def clear_autocast_cache() -> None:
        vars(_this_thread).pop("cast_weights", None)
        clear_torchs()

    torch.clear_autocast_cache = clear_autocast_cache


def _cast(tensor: Tensor, dtype: torch.dtype, lower: torch.dtype) -> Tensor:
    if tensor.dtype == dtype or tensor.is_cpu:
        return tensor
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and private.is_plain_leaf(tensor)
    if not (is_weight and dtype == lower and torch.is_autocast_cache_enabled()) or torch.is_inference_mode_enabled():
        return tensor.to(dtype)
    cast_weights = vars(_this_thread).setdefault("cast_weights", {})
    if id(tensor) not in cast_weights:
        cast_weights[id(tensor)] = (tensor, tensor.to(dtype))  # The weight is kept so that its id stays its own.
    return cast_weights[id(tensor)][1]


class _Stopped(Exception):
    """Carries the dtypes that autocast gave an operator."""


class _StopAt(private.TorchDispatchMode):
    def __init__(self, op: private.Operator) -> None:
        super().__init__()
        self._op = op

    def __torch_dispatch__(self, op: private.Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is self._op:
            raise _Stopped([each.dtype for each in _tensors_in([*args, *kwargs.values()])])
        return op(*args, **kwargs)


def _ask_the_cpu(op: private.Operator, lower: torch.dtype, args: Any, kwargs: dict[str, Any]) -> list[torch.dtype]:
    # In inference mode a dispatch mode sees even composite operators whole.
    with private.without_dispatch_modes(), torch.inference_mode():
        tensors = _tensors_in([*args, *kwargs.values()])
        stand_ins = iter([torch.empty(0, dtype=each.dtype, device="cpu") for each in tensors])
        args = _replace(args, stand_ins)
        kwargs = dict(zip(kwargs, _replace(kwargs.values(), stand_ins), strict=True))
        try:
            with torch.autocast("cpu", lower), _StopAt(op):
                op(*args, **kwargs)
        except _Stopped as stopped:
            return stopped.args[0]
    raise RuntimeError(f"The CPU's autocast never called {op}, so its casts are unknown.")


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _replace(values: Any, tensors: Iterator[Tensor]) -> list[Any]:
    """`values` with the next of `tensors` in place of each tensor."""
    replaced = []
    for value in values:
        if isinstance(value, Tensor):
            value = next(tensors)
        elif isinstance(value, list | tuple):
            value = _replace(value, tensors)
        replaced.append(value)
    return replaced
