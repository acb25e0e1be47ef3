"""Holds Ctrl-C back while the library is in the middle of something, so that the program can still save.

An interrupt between a vote and its collective would end the job, and one in an update would leave it half done.
Nothing is paid for this until a signal comes: the handler looks at the stack, and tries again shortly.
"""

import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

LONGEST_DELAY_SECONDS = 5.0  # A rank that is stuck can still be interrupted.
_RETRY_SECONDS = 0.002
_FORWARDING_SECONDS = 1.0  # A launcher passes Ctrl-C on to one rank after another.
_FINALIZING_MODULES = ("weakref", "_weakrefset")

Function = TypeVar("Function", bound=Callable)

_uninterruptible: set[CodeType] = set()
_held_since: float | None = None
_retry: threading.Timer | None = None


def uninterruptible(function: Function) -> Function:
    """Marks a function that Ctrl-C must not cut short."""
    _uninterruptible.add(function.__code__)
    return function


def hold_interrupts_back() -> None:
    """Replaces Python's own handler of SIGINT. A program's handler stays."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle)


def raise_held_interrupt(expected: bool) -> None:
    """For a safe point that is about to raise something else, which the interrupt on another rank may have caused.

    If an interrupt is `expected`, this waits a moment for it.
    """
    global _held_since
    if threading.current_thread() is not threading.main_thread():
        return
    deadline = time.monotonic() + _FORWARDING_SECONDS
    while expected and _held_since is None and time.monotonic() < deadline:
        time.sleep(_RETRY_SECONDS)
    if _retry and _held_since is not None:
        _retry.cancel()
        _held_since = None
        raise KeyboardInterrupt


def _is_a_bad_moment(frame: FrameType) -> bool:
    """Python prints and ignores whatever a finalizer raises, so there the interrupt would be lost."""
    finalizing = frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") in _FINALIZING_MODULES
    return finalizing or frame.f_code in _uninterruptible


def _handle(_: int, frame: FrameType | None) -> None:
    global _held_since, _retry
    now = time.monotonic()
    since = now if _held_since is None else _held_since
    if _retry:
        _retry.cancel()
    busy = any(_is_a_bad_moment(each) for each, _ in traceback.walk_stack(frame))
    if not busy or now - since > LONGEST_DELAY_SECONDS:
        _held_since = None
        raise KeyboardInterrupt
    _held_since = since
    _retry = threading.Timer(_RETRY_SECONDS, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    _retry.daemon = True
    _retry.start()
