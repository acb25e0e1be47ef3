"""`torch.sim`, the counterpart of `torch.cuda`. There is one device, so arguments that choose one are ignored."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shardoffload.testing.sim import random, streams
from shardoffload.testing.sim.streams import Event, Stream, current_stream, set_stream, stream, synchronize

__all__ = ["Event", "Stream", "current_stream", "set_stream", "stream", "synchronize"]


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


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def manual_seed(seed: int) -> None:
    random.generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Any = None) -> Tensor:
    return random.generator.get_state()


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    random.generator.set_state(new_state)
