"""The disk tier: mapped scratch space, of which only a bounded window is resident."""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from pathlib import Path

from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError


class Scratch:
    """One nameless file, so that it vanishes with the process, even after a kill."""

    def __init__(self, directory: str | os.PathLike[str], planned: int, window: int) -> None:
        Path(directory).mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._end = 0
        self._window = window
        self._resident: OrderedDict[mmap.mmap, None] = OrderedDict()
        self._resident_bytes = 0
        self._lock = threading.RLock()
        self._reserve(0, planned)

    def map(self, nbytes: int) -> mmap.mmap:
        with self._lock:
            offset = self._end
            self._reserve(offset, nbytes)
            self._end += -(-nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(self._file.fileno(), nbytes, offset=offset)
        pages.madvise(mmap.MADV_SEQUENTIAL)
        return pages

    def touch(self, pages: mmap.mmap) -> None:
        """Starts reading the pages ahead, and hands the least recently used back to be written behind."""
        with self._lock:
            if pages not in self._resident:
                pages.madvise(mmap.MADV_WILLNEED)
                self._resident[pages] = None
                self._resident_bytes += len(pages)
            self._resident.move_to_end(pages)
            while self._resident_bytes > self._window and len(self._resident) > 1:
                oldest, _ = self._resident.popitem(last=False)
                oldest.madvise(mmap.MADV_DONTNEED)  # The file keeps the values.
                self._resident_bytes -= len(oldest)

    def _reserve(self, offset: int, nbytes: int) -> None:
        """Writing to a mapped page that the disk has no room for would kill the process."""
        try:
            os.posix_fallocate(self._file.fileno(), offset, max(nbytes, 1))
        except OSError as error:
            free = format_size(shutil.disk_usage(self._directory).free, binary=True)
            raise MemoryBudgetError(
                f"Each rank needs {format_size(offset + nbytes, binary=True)} in {self._directory}, which has "
                f"{free} free ({error.strerror}). Free some space, or choose another disk_path."
            ) from None
