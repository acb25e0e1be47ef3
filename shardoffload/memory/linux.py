"""The calls and flags of Linux that Python lacks."""

import ctypes
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

libc = ctypes.CDLL(None)  # Unlike `mmap`'s methods, its calls let go of the interpreter's lock.

MADV_WIPEONFORK, MADV_POPULATE_READ = 18, 22
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt's settings
MAP_NORESERVE = 0x4000
MAP_FIXED = 0x10
FALLOC_FL_ZERO_RANGE = 16
FALLOC_FL_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE, which it needs
START_WRITING, FINISH_WRITING = 2, 7  # sync_file_range's flags

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_mmap.restype = ctypes.c_void_p


def advise(pages: mmap.mmap, advice: int, *start_and_length: int) -> None:
    """For advice that only saves time or memory, and that not every kernel takes."""
    with suppress(OSError):
        pages.madvise(advice, *start_and_length)


def map_over(pages: mmap.mmap, flags: int, descriptor: int, offset: int) -> None:
    """Puts a range of a file in the place of `pages`. Unlike `mmap.mmap`, it takes no descriptor of its own."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if _mmap(address, len(pages), protection, flags | MAP_FIXED, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def punch_hole(descriptor: int, offset: int, nbytes: int) -> None:
    """Gives the memory of a range of a file back to the system."""
    libc.fallocate(descriptor, FALLOC_FL_PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(nbytes))


def has_written_pages(address: int, nbytes: int) -> bool:
    """Whether this process has written a copy-on-write mapping of a file. Some sandboxes do not tell."""
    entries = b""
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as file:
        entries = os.pread(file.fileno(), -(-nbytes // mmap.PAGESIZE) * 8, address // mmap.PAGESIZE * 8)
    flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)  # "in memory", "swapped out" and "still the file's"
    return bool(((flags == 0b100) | (flags == 0b010)).any())
