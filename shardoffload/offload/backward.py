"""Work that must follow a backward pass, even one that fails."""

import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from shardoffload import torch_private

_running = threading.local()  # `callbacks` are those of this thread's innermost backward.


def however_backward_ends(work: Callable[[], None], if_it_raises: Callable[[], None] | None = None) -> Callable:
    """Calls `work` when this backward ends, or another function if it raises. Returns a call that cancels both."""

    def callback() -> None:
        if dropped.detach():
            work()

    # When backward raises, the only sign is that its callbacks are dropped.
    dropped = weakref.finalize(callback, if_it_raises or work)
    dropped.atexit = False
    torch_private.call_when_backward_ends(callback)
    getattr(_running, "callbacks", []).append(callback)
    return dropped.detach


@cache
def expose_backward_errors() -> None:
    """From now on, `if_it_raises` finds the error in `sys.exception()`."""
    torch_private.wrap_backward(_run_holding_callbacks)


def _run_holding_callbacks(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Autograd drops its callbacks before Python knows of the error, so they are held until it does."""
    outer = vars(_running).copy()
    _running.callbacks = []
    try:
        return run(*args, **kwargs)
    finally:
        _running.callbacks.clear()
        del _running.callbacks
        vars(_running).update(outer)
