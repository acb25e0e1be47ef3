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
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError

_libc = ctypes.CDLL(None)  # Python lacks some of these calls, and holds the interpreter's lock during others.
_MADV_POPULATE_READ, _SYNC_FILE_RANGE_WRITE_AND_WAIT, _FALLOC_FL_ZERO_RANGE = 22, 7, 16
_FILLED_SHARE = 3 / 4  # of the window. The rest is for what is being written behind.


class Region:
    """A range of the scratch file that starts on a page."""

    def __init__(self, pages: memoryview, offset: int) -> None:
        self.pages, self.offset, self.nbytes = pages, offset, len(pages)
        self.address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # the storages over it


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
        self._free: dict[int, list[Region]] = defaultdict(list)
        self._resident: dict[Region, None] = {}  # least recently used first
        self._leaving: deque[tuple[Region, Future]] = deque()
        self._last_read: tuple[Region | None, Region | None] = (None, None)
        self._read_after: dict[tuple[Region | None, Region | None], Region] = {}
        self.peak = 0
        if planned:
            self._grow(planned)

    def allocate(self, nbytes: int) -> Region:
        """A region of zeros."""
        with self._lock:
            if region := next((each for each in self._free[nbytes] if not each.users), None):
                self._free[nbytes].remove(region)
                self.use(region)
                ctypes.memset(region.address, 0, nbytes)
                return region
            if len(self._unused) < nbytes:
                self._grow(nbytes)
            region = Region(self._unused[:nbytes], self._end - len(self._unused))
            self._unused = self._unused[_whole_pages(nbytes) :]
            return region

    def free(self, region: Region) -> None:
        self._free[region.nbytes].append(region)

    def use(self, region: Region) -> None:
        """Makes room for the region in the window, and waits if the disk is behind with its writing."""
        with self._lock:
            self._admit(region, spared=[region])
            while self._leaving and (self._leaving[0][1].done() or self._in_memory() > self._window):
                self._leaving.popleft()[1].result()
            self.peak = max(self.peak, self._in_memory())

    def read_ahead(self, region: Region) -> None:
        """Starts reading the regions that followed this one last time. Two tell forward from backward."""
        with self._lock:
            self._read_after[self._last_read] = region
            self._last_read = pair = (self._last_read[1], region)
            coming, room = [region], self._window * _FILLED_SHARE - self._bytes_in_use()
            while (following := self._read_after.get(pair)) and following not in coming:
                if (room := room - following.nbytes) < 0:
                    break
                coming.append(following)
                pair = (pair[1], following)
            for each in coming:
                if self._admit(each, spared=coming):
                    self._thread.submit(_libc.madvise, each.address, ctypes.c_size_t(each.nbytes), _MADV_POPULATE_READ)

    def discard(self, region: Region) -> None:
        """The region is about to be overwritten, so the disk need not read it. Some file systems still will."""
        if region not in self._resident and all(region is not each for each, _ in list(self._leaving)):
            _libc.fallocate(self._file.fileno(), _FALLOC_FL_ZERO_RANGE, *_file_range(region))

    def _admit(self, region: Region, spared: list[Region]) -> bool:
        """Sends idle regions to disk to make room, and says whether this one has yet to be read."""
        arriving = self._resident.pop(region, True) is True
        self._resident[region] = None
        excess = sum(each.nbytes for each in self._resident) - self._window * _FILLED_SHARE
        for idle in [each for each in self._resident if not each.users and each not in spared]:
            if excess > 0:
                del self._resident[idle]
                self._leaving.append((idle, self._thread.submit(self._write_out, idle)))
                excess -= idle.nbytes
        return arriving

    def _write_out(self, region: Region) -> None:
        _libc.madvise(region.address, ctypes.c_size_t(region.nbytes), mmap.MADV_DONTNEED)  # The file keeps the values.
        if _libc.sync_file_range(self._file.fileno(), *_file_range(region), _SYNC_FILE_RANGE_WRITE_AND_WAIT):
            raise OSError(f"Writing to {self._directory} failed, so state is lost. Resume from a checkpoint.")
        os.posix_fadvise(self._file.fileno(), region.offset, _whole_pages(region.nbytes), os.POSIX_FADV_DONTNEED)

    def _in_memory(self) -> int:
        return sum(region.nbytes for region in {*self._resident, *(each for each, _ in self._leaving)})

    def _bytes_in_use(self) -> int:
        return sum(region.nbytes for region in self._resident if region.users)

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


def _file_range(region: Region) -> tuple[ctypes.c_int64, ctypes.c_int64]:
    return ctypes.c_int64(region.offset), ctypes.c_int64(_whole_pages(region.nbytes))
