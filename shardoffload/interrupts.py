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
_BOOKKEEPING_PACKAGES = ("shardoffload.offload", "shardoffload.sharding")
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


def must_wait(frame: FrameType | None) -> bool:
    """Whether an interrupt in this frame would leave something half done, or be lost."""
    frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
    if any(each.f_code in _uninterruptible or _is_a_finalizer(each) for each in frames):
        return True
    # Between its calls to the model, the code that opens and ends a pass has no moment that is safe.
    innermost = next((_module_of(each) for each in frames if _module_of(each) != "contextlib"), "")
    return innermost.startswith(_BOOKKEEPING_PACKAGES)


def _is_a_finalizer(frame: FrameType) -> bool:
    """Python prints and ignores whatever one raises."""
    return frame.f_code.co_name == "__del__" or _module_of(frame) in _FINALIZING_MODULES


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _handle(_: int, frame: FrameType | None) -> None:
    global _held_since, _retry
    now = time.monotonic()
    since = now if _held_since is None else _held_since
    if _retry:
        _retry.cancel()
    if not must_wait(frame) or now - since > LONGEST_DELAY_SECONDS:
        _held_since = None
        raise KeyboardInterrupt
    _held_since = since
    _retry = threading.Timer(_RETRY_SECONDS, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    _retry.daemon = True
    _retry.start()
