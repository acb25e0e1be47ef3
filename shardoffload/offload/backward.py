"""Work that must follow a backward pass, even one that fails."""

import weakref
from collections.abc import Callable

from shardoffload import torch_private


def however_backward_ends(work: Callable[[], None]) -> None:
    """Calls `work` when this backward ends. If it raises, the only sign is that its callbacks are dropped."""

    def callback() -> None:
        once()

    once = weakref.finalize(callback, work)
    once.atexit = False
    torch_private.call_when_backward_ends(callback)
