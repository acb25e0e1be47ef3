"""Tensors over mapped pages, and a pool that reuses them."""

import math
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardoffload.memory.linux import MADV_WIPEONFORK, advise

# Called with fresh pages before their first use. What it returns is called before they are unmapped.
Pin = Callable[[Tensor], Callable[[], None]]


def anonymous_pages(nbytes: int, inherited: bool = True) -> mmap.mmap:
    """Zeros that cost nothing until touched, and go back to the system when dropped.

    If a forked process, such as a data loader's worker, inherits them, the next write to them makes a copy.
    """
    pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    advise(pages, mmap.MADV_HUGEPAGE)
    if not inherited:
        advise(pages, MADV_WIPEONFORK)
    return pages


def tensor_over(pages: Any, numel: int, dtype: torch.dtype, when_dropped: Callable[[], None]) -> Tensor:
    """A flat tensor on `pages`. `when_dropped` is called once it and all its views are gone."""
    view = memoryview(pages)
    weakref.finalize(view, when_dropped).atexit = False
    if not torch.is_inference_mode_enabled():  # Switching it off costs more than making the tensor.
        return torch.frombuffer(view, dtype=dtype, count=numel)
    with torch.inference_mode(False):
        return torch.frombuffer(view, dtype=dtype, count=numel)


def pinned(pages: mmap.mmap, pin: Pin | None) -> Callable[[], None]:
    """Pins the pages, if there is a device to pin them for, and returns the call that undoes it."""
    return pin(torch.frombuffer(pages, dtype=torch.uint8)) if pin else lambda: None


class Pool:
    """Lends host buffers, and takes each back when its last view dies.

    On a CPU, a fresh buffer's page faults cost more than the copy into it. Since nothing is ever
    freed by hand, a view that autograd or a user still holds can never see another unit's data.
    """

    def __init__(self, pin: Pin | None = None) -> None:
        self._pin = pin
        self._free: dict[int, list[mmap.mmap]] = {}  # by size
        self._lock = threading.Lock()
        self._unpin: dict[mmap.mmap, weakref.finalize] = {}
        self.nbytes = 0
        self.limit: float = math.inf  # beyond which free buffers are given up

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        with self._lock:  # Returns only append, so they need no lock and may come from the collector.
            # A buffer that is larger than need be is lent only if there is room to replace it.
            largest = max(nbytes, min(2 * nbytes, self.limit - self.nbytes))
            fitting = [size for size, idle in self._free.items() if idle and nbytes <= size <= largest]
            pages = self._free[min(fitting)].pop() if fitting else self._grow(nbytes)
        return tensor_over(pages, numel, dtype, lambda: self._free[len(pages)].append(pages))

    def _grow(self, nbytes: int) -> mmap.mmap:
        for size, idle in self._free.items():
            while idle and self.nbytes + nbytes > self.limit:
                self.nbytes -= size
                self._unpin.pop(idle.pop())()
        pages = anonymous_pages(nbytes, inherited=False)
        self._free.setdefault(len(pages), [])
        self._unpin[pages] = unpin = weakref.finalize(self, pinned(pages, self._pin))
        unpin.atexit = False
        self.nbytes += len(pages)
        return pages
