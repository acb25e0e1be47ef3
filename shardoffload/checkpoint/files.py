"""Writes safetensors one tensor at a time, and maps ranges of files to read them back."""

import errno
import json
import math
import mmap
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest as checksum

from shardoffload.buckets import as_bytes
from shardoffload.errors import CheckpointError
from shardoffload.memory import linux

# By their names in safetensors.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_BATCH_BYTES = 2**23  # that pass through the page cache before it is told to let them go
# What file systems that cannot sync a folder answer, and what opening one that may only be entered does.
_FOLDER_CANNOT_BE_SYNCED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES}


@dataclass(frozen=True)
class Source:
    """A tensor that is fetched only when its turn comes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Source":
        return cls(tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def raw(tensor: Tensor) -> memoryview:
    """A tensor's bytes, with no copy if it is contiguous and on the host."""
    return as_bytes(tensor.detach().cpu().resolve_conj().contiguous()).numpy().data


def write_safetensors(
    path: Path, sources: Mapping[str, Source], progress: Callable[[], None] = lambda: None, **metadata: str
) -> dict[str, Any]:
    """Writes a new file durably. Returns its size, its header's checksum, and each tensor's with its offset."""
    # Widest first leaves every tensor aligned, without the gaps that the format forbids.
    sources = dict(sorted(sources.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _header(sources, metadata)
    placed, flushed = {}, 0
    with new_file(path) as file:
        size = file.write(header)
        for key, source in sources.items():
            data = raw(source.read().to(source.dtype))
            placed[key] = {"offset": size, "checksum": checksum(data)}
            size += file.write(data)
            del data  # Or two tensors would be alive during the next read.
            if size - flushed >= _BATCH_BYTES:  # The disk starts now, and not at the final sync.
                with suppress(OSError):  # It is only advice, which not every file system takes.
                    os.posix_fadvise(file.fileno(), flushed, size - flushed, os.POSIX_FADV_DONTNEED)
                flushed = size
                progress()
    return {"size": size, "header": {"size": len(header), "checksum": checksum(header)}, "tensors": placed}


def _header(sources: Mapping[str, Source], metadata: dict[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for key, source in sources.items():
        extent = [offset, offset := offset + source.nbytes]
        entries[key] = {"dtype": DTYPE_NAMES[source.dtype], "shape": source.shape, "data_offsets": extent}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that did not exist, and whose contents are on the disk when the block ends."""
    with path.open("xb") as file:
        yield file
        file.flush()
        sync(path)


def sync(path: Path) -> None:
    """Makes a file's contents survive a loss of power, or a folder's entries where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _FOLDER_CANNOT_BE_SYNCED or not path.is_dir():
            raise


def exists(path: Path) -> bool:
    """Whether a path exists, even if another host has only just made it.

    NFS remembers that a name was missing until the folder that holds it is opened again.
    """
    if os.path.lexists(path):
        return True
    if path.parent == path or not exists(path.parent):
        return False
    with suppress(OSError), os.scandir(path.parent) as entries:
        next(entries, None)
    return os.path.lexists(path)


def size_of(path: Path) -> int | None:
    """The size of a file that another host may have written, or `None` if it is missing.

    NFS answers `stat` from a cache for up to a minute, and asks the server when a file is opened.
    """
    if not exists(path):
        return None
    with open_regular(path) as file:
        return os.fstat(file.fileno()).st_size


def make_folder(folder: Path) -> None:
    if file := next((each for each in (folder, *folder.parents) if each.is_file()), None):
        raise CheckpointError(f"{file} is a file, and a folder is needed. Move it, or choose another path.")
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in created:
        sync(each.parent)


def open_regular(path: Path) -> BinaryIO:
    """Opens a file for reading, unless it is a link, which could lead anywhere, or a pipe, which could hang."""
    try:
        if not exists(path):
            raise FileNotFoundError
        if not stat.S_ISREG(path.lstat().st_mode):
            raise CheckpointError(f"{path} is a link or a special file. Copy the file itself into the folder.")
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW))
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"{path} is missing. Restore it, or use another checkpoint.") from None


class MappedFile:
    """Lends bytes where the page cache holds them, so that checking them costs no copy.

    It holds no descriptor, and stays readable if another job's save deletes the file.
    """

    def __init__(self, path: Path) -> None:
        flags = mmap.MAP_PRIVATE | linux.MAP_NORESERVE
        with open_regular(path) as file:
            self.size = os.fstat(file.fileno()).st_size
            self._pages = mmap.mmap(-1, max(self.size, 1), flags=flags | mmap.MAP_ANONYMOUS)
            linux.map_over(self._pages, flags, file.fileno(), 0)
        linux.advise(self._pages, mmap.MADV_HUGEPAGE)
        self._path = path
        self._resident = 0

    def release_pages(self) -> None:
        """Earlier views stay valid, but no longer count as this process's memory."""
        self._pages.madvise(mmap.MADV_DONTNEED)
        self._resident = 0

    def view(self, offset: int, nbytes: int) -> memoryview:
        if self._resident >= _BATCH_BYTES:
            self.release_pages()
        self._resident += nbytes
        skipped = offset % mmap.PAGESIZE
        try:  # A failing disk raises here, where a page fault would kill the process.
            self._pages.madvise(linux.MADV_POPULATE_READ, offset - skipped, skipped + nbytes)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Linux before 5.14
                raise CheckpointError(f"{self._path} cannot be read ({error}). Check the disk.") from error
        return memoryview(self._pages)[offset : offset + nbytes]
