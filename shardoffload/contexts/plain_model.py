"""What the weight contexts check and change on a plain model, besides the engine's hooks."""

from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import eq
from typing import Any, NoReturn

import torch
from torch import nn

from shardoffload import torch_private
from shardoffload.offload.structure import Structure, replace_buffers


class Signature:
    """Which parameters a model had, and their forms, which `module.to()` changes in place."""

    def __init__(self, model: nn.Module) -> None:
        self._structure, self._parameters = Structure(model), list(model.parameters())
        self._forms = list(map(_form, self._parameters))

    def still_holds(self) -> bool:
        return self._structure.is_unchanged() and all(map(eq, self._forms, map(_form, self._parameters)))


def _form(parameter: nn.Parameter) -> tuple:
    return type(parameter), parameter.size(), parameter.dtype, parameter.device


class _Borrowing(UserDict):
    """A module's parameters, which fetch a weight that is read without calling its module."""

    def __init__(self, slots: dict[str, Any], borrow: Callable[[Any], Any]) -> None:
        self.data, self._borrow = slots, borrow

    def __getitem__(self, key: str) -> Any:
        return self._borrow(self.data[key])

    def items(self) -> Any:
        return self.data.items()  # Listing the parameters is no reason to fetch them all.

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise RuntimeError("Leave the offload context before copying or pickling a model, or save its state_dict().")


@contextmanager
def reading_through(borrow: Callable[[Any], Any], modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside, `module.weight` gives what `borrow` makes of the parameter."""
    originals = list(map(torch_private.parameter_slots, modules))
    try:
        for module, slots in zip(modules, originals, strict=True):
            torch_private.set_parameter_slots(module, _Borrowing(slots, borrow))
        yield
    finally:
        for module, slots in zip(modules, originals, strict=True):
            torch_private.set_parameter_slots(module, slots)


def are_already_offloaded(modules: Sequence[nn.Module]) -> bool:
    """The outermost context on a model is in charge of it."""
    taken = {type(torch_private.parameter_slots(module)) is _Borrowing for module in modules}
    if len(taken) > 1:
        raise ValueError("Part of this model is inside another offload context. Enter the whole model's first.")
    return taken.pop()


def require_plain(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.layout != torch.strided:
            raise ValueError(
                f"'{name}' is not a plain, dense nn.Parameter with values, so it cannot be offloaded. Load a lazy "
                "or meta model first. A ShardedOffloadModel offloads by itself: see its `placement`."
            )


def move_buffers(model: nn.Module, device: torch.device) -> None:
    replace_buffers(model, {buffer: buffer.to(device) for buffer in model.buffers() if buffer.device != device})
