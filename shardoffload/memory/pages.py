"""Tensors over mapped pages, and a pool that reuses them."""

import math
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from shardoffload.memory.linux import MADV_WIPEONFORK, advise

# Called with fresh pages before their first use. What it returns is called before they are unmapped.
Pin = Callable[[Tensor], Callable[[], None]]

# NVIDIA's drivers from 580 on refuse 512 GiB in one call, however much they take in several.
MOST_BYTES_PINNED_AT_ONCE = 2**36


def in_whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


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


def pinned(pages: mmap.mmap, pin: Pin | None, regions: Sequence[int] = ()) -> Callable[[], None]:
    """Pins all the pages or none, if there is a device to pin them for, and returns the call that undoes it.

    `regions` are the sizes, in whole pages, of consecutive parts that no copy reaches out of. A huge range is pinned
    in pieces, and is cut only between regions, because CUDA may refuse a copy that spans two pieces.
    """
    if pin is None:
        return lambda: None
    pieces: list[int] = []
    for nbytes in regions or [len(pages)]:
        if pieces and pieces[-1] + nbytes <= MOST_BYTES_PINNED_AT_ONCE:
            pieces[-1] += nbytes
        else:
            pieces.append(nbytes)
    with ExitStack() as undo:
        for piece in torch.frombuffer(pages, dtype=torch.uint8).split(pieces):
            undo.callback(pin(piece))
        return undo.pop_all().close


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
