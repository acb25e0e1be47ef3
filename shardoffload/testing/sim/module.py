"""`torch.sim`, the counterpart of `torch.cuda`. There is one device, so arguments that choose one are ignored."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

from shardoffload.testing.sim import random, storage, streams
from shardoffload.testing.sim.streams import Event, Stream, current_stream, set_stream, stream, synchronize

__all__ = ["Event", "Stream", "current_stream", "set_stream", "stream", "synchronize"]

_initialized = True  # Otherwise torch.utils.checkpoint does not restore the random state for its second forward.


def default_stream(device: Any = None) -> Stream:
    return streams.default_stream()


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    """The one device is always current."""


def device(device: Any) -> AbstractContextManager:
    return nullcontext()


def empty_cache() -> None:
    """Freed memory is never cached."""


def memory_allocated(device: Any = None) -> int:
    return storage.counter.allocated


def max_memory_allocated(device: Any = None) -> int:
    return storage.counter.peak


def reset_peak_memory_stats(device: Any = None) -> None:
    storage.counter.peak = storage.counter.allocated
    storage.counter.reset_peak()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """Free and total bytes. A device with no capacity has as much as the host."""
    capacity = storage.counter.capacity
    total = psutil.virtual_memory().total if capacity is None else capacity
    return total - storage.counter.allocated, total


get_memory_info = mem_get_info


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed(seed: int) -> None:
    random.generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> Tensor:
    return random.generator.get_state()


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    random.generator.set_state(new_state)
