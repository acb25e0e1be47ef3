"""A checkpoint on disk, as one process sees it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardoffload.checkpoint.files import DTYPES, MappedFile, checksum
from shardoffload.checkpoint.manifest import MANIFEST, OWN_FILE, first_incomplete, is_replaced, read_manifest
from shardoffload.checkpoint.values import decode
from shardoffload.errors import CheckpointError

Piece = dict[str, Any]

ATTEMPTS = 20  # to read a folder whose checkpoint another job keeps replacing

_RESIDENT_FILES = 8


class Checkpoint:
    """Reads any flat range of any tensor, however the ranks that saved it had cut it up. It writes nothing.

    It keeps each file that it has opened, so it goes on reading one save while another job replaces it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path)
        self.manifest = read_manifest(self.folder)
        self.files: dict[str, Any] = self.manifest["files"]
        self.tensors: dict[str, Any] = self.manifest["tensors"]
        self._open: dict[str, MappedFile] = {}
        self._resident: list[MappedFile] = []  # those whose pages may be in this process's memory, oldest first
        if key := first_incomplete(self.tensors):
            raise self._unsound(MANIFEST, f"does not cover all of {key}")

    @classmethod
    def held_open(cls, path: str | os.PathLike[str], rank: int = 0, size: int = 1) -> "Checkpoint":
        """The folder's checkpoint, with a rank's share of its files open. An unsound one raises when it is read."""
        for _ in range(ATTEMPTS):
            checkpoint = cls(path)
            try:
                checkpoint.verify_share(rank, size)
            except CheckpointError:
                if checkpoint.is_replaced():
                    continue
            break
        return checkpoint

    def is_replaced(self) -> bool:
        return is_replaced(self.folder, self.manifest["id"])

    def verify_share(self, rank: int, size: int) -> None:
        """Between them, the ranks check every file. Each also opens rank 0's, which holds what they have in common."""
        names = list(self.files)
        for name in [*names[:1], *names[rank::size]]:
            self.verify_file(name)

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.tensors[key]["shape"])

    def dtype(self, key: str) -> torch.dtype:
        return DTYPES[self.tensors[key]["dtype"]]

    def verify_file(self, name: str) -> None:
        """Checks that a file is there, whole and from this save, by its size and header alone."""
        if name in self._open:
            return
        file = MappedFile(self._path(name))
        expected = self.files[name]
        if file.size != expected["size"]:
            raise self._unsound(name, f"is truncated or replaced: it has {file.size} bytes, not {expected['size']}")
        if checksum(file.view(0, min(expected["header"]["size"], file.size))) != expected["header"]["checksum"]:
            raise self._unsound(name, "is from another save, or its header is damaged")
        file.release_pages()
        self._open[name] = file

    def verify(self, key: str, span: range | None = None) -> None:
        """Checks the pieces that hold a range of a tensor, or all of it."""
        for piece, data in self._pieces(key, span):
            if checksum(data) != piece["checksum"]:
                raise self._unsound(piece["file"], f"is damaged where it holds {key}")

    def read_into(self, destination: Tensor, key: str, span: range) -> None:
        for piece, data in self._pieces(key, span):
            values = torch.frombuffer(data, dtype=self.dtype(key))
            start, stop = max(piece["start"], span.start), min(piece["stop"], span.stop)
            wanted = values[start - piece["start"] : stop - piece["start"]]
            destination[start - span.start : stop - span.start].copy_(wanted)

    def read(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        """A whole tensor, verified."""
        self.verify(key)
        whole = torch.empty(self.shape(key), dtype=dtype or self.dtype(key), device="cpu")
        self.read_into(whole.view(-1), key, range(whole.numel()))
        return whole

    def value(self, node: Any) -> Any:
        """What an encoded value in the manifest stands for, with its tensors whole."""
        return decode(node, self.read)

    def _pieces(self, key: str, span: range | None) -> Iterator[tuple[Piece, memoryview]]:
        itemsize = self.dtype(key).itemsize
        for piece in self.tensors[key]["pieces"]:
            if span is None or max(piece["start"], span.start) < min(piece["stop"], span.stop):
                file, nbytes = self._mapped(piece["file"]), (piece["stop"] - piece["start"]) * itemsize
                if not 0 <= piece["offset"] <= file.size - nbytes:
                    raise self._unsound(piece["file"], f"is truncated where it held {key}")
                yield piece, file.view(piece["offset"], nbytes)

    def _mapped(self, name: str) -> MappedFile:
        self.verify_file(name)
        file = self._open[name]
        if file not in self._resident:
            if len(self._resident) == _RESIDENT_FILES:
                self._resident.pop(0).release_pages()
            self._resident.append(file)
        return file

    def _path(self, name: str) -> Path:
        if not OWN_FILE.fullmatch(name):
            raise self._unsound(MANIFEST, f"names {name!r}, which is not a file of a checkpoint")
        return self.folder / name

    def _unsound(self, name: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.folder / name} {fault}. Restore it, or use another checkpoint.")
