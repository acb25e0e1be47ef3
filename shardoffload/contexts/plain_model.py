"""What the weight contexts check and change on a plain model, besides the engine's hooks."""

from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap, zip_longest
from operator import eq
from typing import Any, NoReturn

import torch
from torch import nn

from shardoffload import torch_private


class Signature:
    """Which parameters a model had, and their forms."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._then = model, list(_parameter_facts(model))

    def still_holds(self) -> bool:
        """Asked before each forward, so it keeps nothing that the garbage collector would have to visit."""
        return all(starmap(eq, zip_longest(self._then, _parameter_facts(self._model))))


def _parameter_facts(model: nn.Module) -> Iterator[tuple]:
    for name, module in model.named_modules(remove_duplicate=False):
        for key, each in torch_private.parameter_slots(module).items():
            if each is not None:
                yield name, key, id(each), type(each), each.size(), each.dtype, each.device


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
    copies = {buffer: buffer.to(device) for buffer in model.buffers() if buffer.device != device}
    for owner in model.modules() if copies else ():
        for key, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, key, copies.get(buffer, buffer))
