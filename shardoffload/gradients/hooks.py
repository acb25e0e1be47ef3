"""Hooks on a set of parameters. A sharded parameter's hook sees the mean over ranks, still sharded."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Generic, TypeVar

from torch import Tensor

NamedParameters = Iterable[tuple[str, Tensor]]
Owner = TypeVar("Owner")


def by_name(named_parameters: NamedParameters) -> dict[str, Tensor]:
    pairs = list(named_parameters)
    if not pairs or not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("Expected (name, parameter) pairs. Pass a fresh model.named_parameters().")
    return dict(pairs)


def hook_all(parameters: dict[str, Tensor], hook_for: Callable[[str], Callable]) -> ExitStack:
    """Hooks each trainable parameter, until the result is closed."""
    with ExitStack() as hooks:
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(hook_for(name)))
        return hooks.pop_all()


class Hooked(Generic[Owner]):
    """A context that can be entered again and again, and gives its owner."""

    def __init__(self, owner: Owner, install: Callable[[], ExitStack]) -> None:
        self._owner, self._install = owner, install
        self._entries: list[ExitStack] = []

    def __enter__(self) -> Owner:
        self._entries.append(self._install())
        return self._owner

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()
