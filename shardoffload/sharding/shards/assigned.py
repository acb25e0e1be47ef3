"""Notices when a program relies on `.data` or `.grad` sharing memory with the tensor that was assigned to it."""

import weakref
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from shardoffload.buckets import digest
from shardoffload.sharding.tensors.piece import Split


@dataclass(frozen=True)
class _Assigned:
    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype
    geometry: tuple
    digest: int  # Versions cannot tell an edit, since `vector_to_parameters` assigns an alias that has its own.

    def was_edited(self, storage: torch.UntypedStorage) -> bool:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)
        return digest(tensor) != self.digest


class AssignedTensors:
    """The plain tensors that were assigned to one attribute of a bucket's members, while the program holds them.

    A plain parameter would share their memory. A shard can only copy its range, so where the difference would
    show, this raises, once.
    """

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute
        self._by_split: dict[Split, _Assigned] = {}

    def note(self, split: Split, tensor: Tensor | None) -> None:
        self._by_split.pop(split, None)
        if type(tensor) is Tensor and tensor.layout == torch.strided:
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            storage = weakref.ref(tensor.untyped_storage())
            self._by_split[split] = _Assigned(storage, tensor.dtype, geometry, digest(tensor))

    def require_unedited(self, only: Split | None = None) -> None:
        for split, storage in self._still_held(only):
            if self._by_split[split].was_edited(storage):
                self._refuse(split, "has been edited since, and the edit did not reach it", "Assign it again")

    def require_let_go(self) -> None:
        for split, _ in self._still_held(None):
            self._refuse(split, "is still held, and backward would not add to it", "Assign a clone of it")

    def _still_held(self, only: Split | None) -> list[tuple[Split, torch.UntypedStorage]]:
        held = []
        for split in list(self._by_split) if only is None else self._by_split.keys() & {only}:
            storage = self._by_split[split].storage()
            if storage is None:
                del self._by_split[split]
            else:
                held.append((split, storage))
        return held

    def _refuse(self, split: Split, problem: str, remedy: str) -> NoReturn:
        self._by_split.clear()
        raise RuntimeError(
            f"'{split.name}' is sharded, so assigning to its .{self._attribute} made a copy. The tensor that was "
            f"assigned {problem}. {remedy}, and use .{self._attribute} itself from then on."
        )
