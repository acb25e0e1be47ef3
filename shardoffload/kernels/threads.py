"""Spreads a kernel that uses one thread over all of the rank's."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardoffload.kernels.forms import WORTH_COMPILING

_MOST_AT_A_TIME = 2**20  # elements, so that a busy core holds nobody up


def on_all_threads(kernel: Callable[..., Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Returns what the kernel does for each chunk."""
    threads = torch.get_num_threads()
    numel = len(tensors[0])
    chunk = min(max(numel // threads + 1, WORTH_COMPILING), _MOST_AT_A_TIME)
    if threads == 1 or chunk >= numel:
        return [kernel(*tensors)]
    chunks = [each.split(chunk) for each in tensors]
    return list(_pool(threads, os.getpid()).map(kernel, *chunks))


@cache
def _pool(threads: int, _process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(threads, thread_name_prefix="shardoffload-update")
