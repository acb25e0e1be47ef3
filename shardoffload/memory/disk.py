"""The disk tier: mapped scratch space, of which only a bounded window is in memory."""

import mmap
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

from humanfriendly import format_size

from shardoffload.errors import MemoryBudgetError
from shardoffload.memory.linux import advise, libc
from shardoffload.memory.window import Block, Blocks, Window, whole_pages

_BLOCK_BYTES = 2**22


class Extent:
    """A range of the scratch file that starts on a page."""

    def __init__(self, pages: memoryview, offset: int) -> None:
        self.pages = pages
        starts = range(0, len(pages), _BLOCK_BYTES)
        self.blocks = tuple(Block(pages[start : start + _BLOCK_BYTES], offset + start) for start in starts)

    @property
    def in_use(self) -> bool:
        return any(block.users for block in self.blocks)

    def blocks_over(self, start: int, stop: int) -> Blocks:
        return self.blocks[start // _BLOCK_BYTES : -(-stop // _BLOCK_BYTES)]


class Scratch:
    """One nameless file, so that it vanishes with the process, even after a kill."""

    def __init__(self, directory: str | os.PathLike[str], planned: int, window: int) -> None:
        self._directory = directory
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        except OSError as error:
            raise ValueError(f"disk_path={directory} is not a folder that can be written: {error.strerror}.") from None
        self.window = Window(self._file, directory, window)
        self._lock = threading.RLock()
        self._end, self._unused = 0, memoryview(b"")
        self._free: dict[int, list[Extent]] = defaultdict(list)
        if planned:
            self._grow(planned)

    def allocate(self, nbytes: int) -> Extent:
        """An extent of zeros."""
        with self._lock:
            if extent := next((each for each in self._free[nbytes] if not each.in_use), None):
                self._free[nbytes].remove(extent)
                for block in extent.blocks:
                    self.window.use((block,))
                    libc.bzero(*block.in_memory)
                return extent
            if len(self._unused) < nbytes:
                self._grow(nbytes)
            extent = Extent(self._unused[:nbytes], self._end - len(self._unused))
            self._unused = self._unused[whole_pages(nbytes) :]
            return extent

    def free(self, extent: Extent) -> None:
        self._free[len(extent.pages)].append(extent)

    def _grow(self, nbytes: int) -> None:
        """Reserves first, because writing to a mapped page that the disk has no room for kills the process."""
        nbytes = whole_pages(nbytes)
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
        advise(pages, mmap.MADV_HUGEPAGE)
        self._end, self._unused = self._end + nbytes, memoryview(pages)
