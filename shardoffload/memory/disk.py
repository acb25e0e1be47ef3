"""The disk tier: mapped scratch space, of which only a bounded window is in memory.

A mapped tensor is always valid, and the kernel knows which of its pages have changed. So nothing here
can give a wrong value: reading ahead and writing behind only decide when the disk does its work.
"""

import ctypes
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError

_libc = ctypes.CDLL(None)  # Python lacks some of these calls, and holds the interpreter's lock during others.
_MADV_POPULATE_READ, _FALLOC_FL_ZERO_RANGE = 22, 16
_START_WRITING, _FINISH_WRITING = 2, 7  # sync_file_range's flags
_FILLED_SHARE = 2 / 3  # of the window. The rest is for what is being written behind.
_BLOCK_BYTES = 2**22


class Block:
    """What enters and leaves memory in one piece."""

    def __init__(self, pages: memoryview, offset: int) -> None:
        self.nbytes = len(pages)
        self.in_memory = ctypes.byref(ctypes.c_char.from_buffer(pages)), ctypes.c_size_t(len(pages))
        self.in_file = ctypes.c_int64(offset), ctypes.c_int64(_whole_pages(len(pages)))
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the storages that have asked for it


Blocks = tuple[Block, ...]


class Extent:
    """A range of the scratch file that starts on a page."""

    def __init__(self, pages: memoryview, offset: int) -> None:
        self.pages = pages
        starts = range(0, len(pages), _BLOCK_BYTES)
        self.blocks = tuple(Block(pages[start : start + _BLOCK_BYTES], offset + start) for start in starts)

    def blocks_over(self, start: int, stop: int) -> Blocks:
        return self.blocks[start // _BLOCK_BYTES : -(-stop // _BLOCK_BYTES)]


class Scratch:
    """One nameless file, so that it vanishes with the process, even after a kill."""

    def __init__(self, directory: str | os.PathLike[str], planned: int, window: int) -> None:
        self._directory, self._window = directory, window
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        except OSError as error:
            raise ValueError(f"disk_path={directory} is not a folder that can be written: {error.strerror}.") from None
        weakref.finalize(self, self._file.close).atexit = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shardoffload-disk")
        self._lock = threading.RLock()
        self._end, self._unused = 0, memoryview(b"")
        self._free: dict[int, list[Extent]] = defaultdict(list)
        self._resident: dict[Block, None] = {}  # least recently used first
        self._leaving: deque[tuple[list[Block], Future]] = deque()
        self._last_reads: tuple[Blocks, Blocks] = ((), ())
        self._read_after: dict[tuple[Blocks, Blocks], Blocks] = {}
        self.peak = 0
        if planned:
            self._grow(planned)

    def allocate(self, nbytes: int) -> Extent:
        """An extent of zeros."""
        with self._lock:
            if extent := next((each for each in self._free[nbytes] if not _in_use(each.blocks)), None):
                self._free[nbytes].remove(extent)
                for block in extent.blocks:
                    self.use((block,))
                    _libc.bzero(*block.in_memory)
                return extent
            if len(self._unused) < nbytes:
                self._grow(nbytes)
            extent = Extent(self._unused[:nbytes], self._end - len(self._unused))
            self._unused = self._unused[_whole_pages(nbytes) :]
            return extent

    def free(self, extent: Extent) -> None:
        self._free[len(extent.pages)].append(extent)

    def use(self, blocks: Blocks, reading: bool = False) -> None:
        """Makes room for the blocks in the window, and waits if the disk is behind with its writing."""
        with self._lock:
            wanted = self._with_successors(blocks) if reading else blocks
            absent = [block for block in wanted if block not in self._resident]
            self._admit(wanted)
            for block in absent if reading else ():
                self._thread.submit(_libc.madvise, *block.in_memory, _MADV_POPULATE_READ)
            while self._leaving and (self._leaving[0][1].done() or _size(self._in_memory()) > self._window):
                self._leaving.popleft()[1].result()
            self.peak = max(self.peak, _size(self._in_memory()))

    def discard(self, extent: Extent) -> None:
        """It is about to be overwritten, so the disk need not read it. Some file systems still will."""
        with self._lock:
            for block in set(extent.blocks) - self._in_memory():
                _libc.fallocate(self._file.fileno(), _FALLOC_FL_ZERO_RANGE, *block.in_file)

    def _with_successors(self, blocks: Blocks) -> Blocks:
        """Adds what was read next last time, as far as there is room. Two reads tell forward from backward."""
        self._read_after[self._last_reads] = blocks
        self._last_reads = pair = (self._last_reads[1], blocks)
        room = self._window * _FILLED_SHARE - _size(_in_use({*self._resident, *blocks}))
        wanted, seen = dict.fromkeys(blocks), set()
        while pair not in seen and (following := self._read_after.get(pair)):
            if (room := room - _size(following)) < 0:
                break
            seen.add(pair)
            wanted |= dict.fromkeys(following)
            pair = (pair[1], following)
        return tuple(wanted)

    def _admit(self, wanted: Blocks) -> None:
        """Sends the idle blocks that were used longest ago to disk."""
        for block in wanted:
            self._resident[block] = self._resident.pop(block, None)
        excess, going = _size(self._resident) - self._window * _FILLED_SHARE, []
        for block in list(self._resident)[: -len(wanted) or None]:
            if excess > 0 and not block.users:
                del self._resident[block]
                going.append(block)
                excess -= block.nbytes
        if going:
            self._leaving.append((going, self._thread.submit(self._write_out, going)))

    def _write_out(self, blocks: list[Block]) -> None:
        for block in blocks:  # The disk is given all of them before any is waited for.
            _libc.madvise(*block.in_memory, mmap.MADV_DONTNEED)  # The file keeps the values.
            _libc.sync_file_range(self._file.fileno(), *block.in_file, _START_WRITING)
        for block in blocks:
            if _libc.sync_file_range(self._file.fileno(), *block.in_file, _FINISH_WRITING):
                raise OSError(f"Writing to {self._directory} failed, so state is lost. Resume from a checkpoint.")
            _libc.posix_fadvise(self._file.fileno(), *block.in_file, os.POSIX_FADV_DONTNEED)

    def _in_memory(self) -> set[Block]:
        return set(self._resident).union(*(blocks for blocks, _ in self._leaving))

    def _grow(self, nbytes: int) -> None:
        """Reserves first, because writing to a mapped page that the disk has no room for kills the process."""
        nbytes = _whole_pages(nbytes)
        try:
            os.posix_fallocate(self._file.fileno(), self._end, nbytes)
        except OSError as error:
            self._file.truncate(self._end)  # A failed reservation may keep what it got.
            free = format_size(shutil.disk_usage(self._directory).free, binary=True)
            raise MemoryBudgetError(
                f"Each rank needs {format_size(self._end + nbytes, binary=True)} in {self._directory}, which has "
                f"{free} free ({error.strerror}). Free some space, or choose another disk_path."
            ) from None
        pages = mmap.mmap(self._file.fileno(), nbytes, offset=self._end)
        with suppress(OSError):  # Large pages only save faults, and not every kernel has them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._end, self._unused = self._end + nbytes, memoryview(pages)


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _in_use(blocks: Iterable[Block]) -> list[Block]:
    return [block for block in blocks if block.users]
