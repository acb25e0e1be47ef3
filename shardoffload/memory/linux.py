"""The calls and flags of Linux that Python lacks."""

import ctypes
import mmap
from contextlib import suppress

libc = ctypes.CDLL(None)  # Unlike `mmap`'s methods, its calls let go of the interpreter's lock.

MADV_WIPEONFORK, MADV_POPULATE_READ = 18, 22
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt's settings
MAP_NORESERVE = 0x4000
FALLOC_FL_ZERO_RANGE = 16
START_WRITING, FINISH_WRITING = 2, 7  # sync_file_range's flags


def advise(pages: mmap.mmap, advice: int, *start_and_length: int) -> None:
    """For advice that only saves time or memory, and that not every kernel takes."""
    with suppress(OSError):
        pages.madvise(advice, *start_and_length)
