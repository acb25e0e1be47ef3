"""Mends what autograd's engine does wrong on a backend that is written in Python."""

from typing import Any

import torch

from shardoffload.testing.sim import storage, streams

lost_errors: list[BaseException] = []  # Hooks raised them, and the device guard took them. See `register_backend`.


class Engine:
    """Stands in front of autograd's engine.

    As with CUDA, backward runs on the engine's device thread. It runs on the calling thread instead if there is no
    such thread, or if a side stream is current, since the engine cannot carry our streams over to its own thread.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._has_device_thread = _has_device_thread()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        on_default_stream = streams.current_stream() is streams.default_stream()
        threaded = torch.autograd.is_multithreading_enabled() and self._has_device_thread and on_default_stream
        try:
            with torch.autograd.set_multithreading_enabled(threaded):
                return self._engine.run_backward(*args, **kwargs)
        except SystemError:  # The engine failed, and found no error to raise.
            if not lost_errors:
                raise
        raise lost_errors.pop()


def _has_device_thread() -> bool:
    """The engine starts its threads in a process's first backward, for the devices that exist then."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
        leaf = torch.zeros(0, device=storage.device(), requires_grad=True)  # It takes none of the capacity.
        try:
            leaf.clone().backward(leaf.detach())
        except RuntimeError:
            return False
    return True
