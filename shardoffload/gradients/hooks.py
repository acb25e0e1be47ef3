"""Hooks on a set of parameters. A sharded parameter's hook sees the mean over ranks, still sharded."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Generic, TypeVar

from torch import Tensor

from shardoffload.contexts.hook_context import HookContext

NamedParameters = Iterable[tuple[str, Tensor]]
HookFor = Callable[[str], Callable]  # by parameter name
Tool = TypeVar("Tool")


def by_name(named_parameters: NamedParameters) -> dict[str, Tensor]:
    pairs = list(named_parameters)
    if not pairs or not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("Expected (name, parameter) pairs. Pass a fresh model.named_parameters().")
    return dict(pairs)


class GradientHooks(HookContext, Generic[Tool]):
    """On entry it calls `start`, hooks each trainable parameter as the result says, and gives the tool."""

    def __init__(self, tool: Tool, parameters: dict[str, Tensor], start: Callable[[], HookFor]) -> None:
        super().__init__()
        self._tool, self._parameters, self._start = tool, parameters, start

    def _install(self, undo: ExitStack) -> None:
        hook_for = self._start()
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                undo.enter_context(parameter.register_hook(hook_for(name)))

    def __enter__(self) -> Tool:  # type: ignore[override]
        super().__enter__()
        return self._tool
