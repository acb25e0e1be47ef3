"""Work that must follow a backward pass, even one that fails."""

import weakref
from collections.abc import Callable

from shardoffload import torch_private


def however_backward_ends(work: Callable[[], None], if_it_raises: Callable[[], None] | None = None) -> Callable:
    """Calls `work` when this backward ends, or another function if it raises. Returns a call that cancels both."""

    def callback() -> None:
        if dropped.detach():
            work()

    # When backward raises, the only sign is that its callbacks are dropped.
    dropped = weakref.finalize(callback, if_it_raises or work)
    dropped.atexit = False
    torch_private.call_when_backward_ends(callback)
    return dropped.detach
