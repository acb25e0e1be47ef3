"""What every hook context has in common."""

from contextlib import ExitStack
from typing import Self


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
