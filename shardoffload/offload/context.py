"""What every hook context has in common."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from shardoffload import torch_private


class HookContext:
    """Installs its hooks on entry, and removes them on exit. Inside itself, it changes nothing."""

    def __init__(self) -> None:
        self._entries: list[ExitStack] = []

    def _install(self, undo: ExitStack) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            if not self._entries:
                self._install(undo)
            self._entries.append(undo.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entries.pop().close()


def however_backward_ends(work: Callable[[], None]) -> None:
    """Calls `work` when this backward ends. If it raises, the only sign is that its callbacks are dropped."""

    def callback() -> None:
        once()

    once = weakref.finalize(callback, work)
    once.atexit = False
    torch_private.call_when_backward_ends(callback)
