"""Which blocks of a mapped file are in memory: those in use, those read ahead, and those being written behind.

A mapped tensor is always valid, and the kernel knows which of its pages have changed. So nothing here
can give a wrong value: reading ahead and writing behind only decide when the disk does its work.
"""

import ctypes
import mmap
import os
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import IO

from shardoffload.memory import linux
from shardoffload.memory.linux import libc

_FILLED_SHARE = 2 / 3  # of the window. The rest is for what is being written behind.
# The kernel fills a discarded page with zeros on the thread that writes it, while a read takes no core.
_FASTER_THAN_ZEROING = 0.6e9  # bytes per second
_READS_AHEAD = 64  # keep any disk busy, and bound the cost of a read where the window holds many small ones


def whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


class Block:
    """What enters and leaves memory in one piece."""

    def __init__(self, pages: memoryview, offset: int) -> None:
        self.nbytes = len(pages)
        self.in_memory = ctypes.byref(ctypes.c_char.from_buffer(pages)), ctypes.c_size_t(len(pages))
        self.in_file = ctypes.c_int64(offset), ctypes.c_int64(whole_pages(len(pages)))
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the storages that have asked for it


Blocks = tuple[Block, ...]


class Window:
    """Owns the thread that reads ahead and writes behind, and keeps what is in memory within `nbytes`."""

    def __init__(self, file: IO[bytes], directory: str | os.PathLike[str], nbytes: int) -> None:
        self._file, self._directory, self._nbytes = file, directory, nbytes
        weakref.finalize(self, file.close).atexit = False  # Queued writes keep the window alive until then.
        # One thread does both, so that blocks have left before those that take their room are read.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shardoffload-disk")
        self._bytes_read = 0
        self._seconds_reading = 0.0
        self._lock = threading.RLock()
        # The update reads beside the forward. Each repeats its own order, but not how the two interleave.
        self._forecasts: dict[str, _Forecast] = defaultdict(_Forecast)  # by the name of the thread
        self._in_use: set[Block] = set()
        self._resident = _Tally()  # least recently used first
        self._leaving: deque[tuple[list[Block], Future]] = deque()
        self._in_memory = _Tally()  # resident or leaving, or both
        self.peak = 0

    def use(self, blocks: Blocks, reading: bool = False) -> None:
        """Makes room for the blocks, and waits if the disk is behind with its writing."""
        with self._lock:
            self._in_use = {block for block in (*self._in_use, *blocks) if block.users}
            wanted = self._with_successors(blocks) if reading else blocks
            absent = [block for block in wanted if block not in self._resident]
            for block in absent:
                self._resident.add(block)
                self._in_memory.add(block)
            self._evict_all_but(wanted)
            for block in absent if reading else ():
                self._thread.submit(self._read_in, block)
            self._wait_for_room()
            self.peak = max(self.peak, self._in_memory.nbytes)

    def discard(self, blocks: Blocks) -> bool:
        """They are about to be overwritten, so a slow disk need not read them. Returns whether it was spared that."""
        if self._bytes_read > self._seconds_reading * _FASTER_THAN_ZEROING:
            return False
        with self._lock:
            for block in blocks:
                if block not in self._in_memory:
                    libc.fallocate(self._file.fileno(), linux.FALLOC_FL_ZERO_RANGE, *block.in_file)
        return True

    def _with_successors(self, blocks: Blocks) -> Blocks:
        forecast = self._forecasts[threading.current_thread().name]
        forecast.record(blocks)
        room, wanted = self._nbytes * _FILLED_SHARE - _size(self._in_use), dict.fromkeys(blocks)
        for following in islice(forecast, _READS_AHEAD):
            if (room := room - _size(following)) < 0:
                break
            wanted |= dict.fromkeys(following)
        return tuple(wanted)

    def _evict_all_but(self, wanted: Blocks) -> None:
        """Sends the idle blocks that were used longest ago to disk, as far as need be."""
        for block in wanted:
            self._resident.counts.move_to_end(block)
        excess, going = self._resident.nbytes - self._nbytes * _FILLED_SHARE, []
        for block in islice(self._resident.counts, len(self._resident.counts) - len(wanted)):
            if excess <= 0:
                break
            if not block.users:
                going.append(block)
                excess -= block.nbytes
        for block in going:
            self._resident.remove(block)
        if going:
            self._leaving.append((going, self._thread.submit(self._write_out, going)))

    def _wait_for_room(self) -> None:
        while self._leaving and (self._leaving[0][1].done() or self._in_memory.nbytes > self._nbytes):
            gone, written = self._leaving.popleft()
            for block in gone:
                self._in_memory.remove(block)
            written.result()

    def _read_in(self, block: Block) -> None:
        started = time.perf_counter()
        libc.madvise(*block.in_memory, linux.MADV_POPULATE_READ)
        self._seconds_reading += time.perf_counter() - started
        self._bytes_read += block.nbytes

    def _write_out(self, blocks: list[Block]) -> None:
        for block in blocks:  # The disk is given all of them before any is waited for.
            libc.madvise(*block.in_memory, mmap.MADV_DONTNEED)  # The file keeps the values.
            libc.sync_file_range(self._file.fileno(), *block.in_file, linux.START_WRITING)
        for block in blocks:
            if libc.sync_file_range(self._file.fileno(), *block.in_file, linux.FINISH_WRITING):
                raise OSError(f"Writing to {self._directory} failed, so state is lost. Resume from a checkpoint.")
            libc.posix_fadvise(self._file.fileno(), *block.in_file, os.POSIX_FADV_DONTNEED)


class _Forecast:
    """The reads that followed the last two when those last occurred. Two tell forward from backward."""

    def __init__(self) -> None:
        self._last_two: tuple[Blocks, Blocks] = ((), ())
        self._after: dict[tuple[Blocks, Blocks], Blocks] = {}

    def record(self, read: Blocks) -> None:
        self._after[self._last_two] = read
        self._last_two = (self._last_two[1], read)

    def __iter__(self) -> Iterator[Blocks]:
        pair, seen = self._last_two, set()
        while pair not in seen and (following := self._after.get(pair)):
            yield following
            seen.add(pair)
            pair = (pair[1], following)


class _Tally:
    """Blocks, and the bytes that they take. One that was added twice stays until it is removed twice."""

    def __init__(self) -> None:
        self.counts: OrderedDict[Block, int] = OrderedDict()
        self.nbytes = 0

    def __contains__(self, block: Block) -> bool:
        return block in self.counts

    def add(self, block: Block) -> None:
        if block not in self.counts:
            self.nbytes += block.nbytes
        self.counts[block] = self.counts.get(block, 0) + 1

    def remove(self, block: Block) -> None:
        self.counts[block] -= 1
        if not self.counts[block]:
            del self.counts[block]
            self.nbytes -= block.nbytes


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.nbytes for block in blocks)
