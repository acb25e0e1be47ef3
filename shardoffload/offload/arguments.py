"""Brings a call's arguments to the compute device, and changes nothing else about them, not even their dtype."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.offload.nested import map_tensors


@contextmanager
def moved_to(device: torch.device, arguments: Any) -> Iterator[Any]:
    """Yields the arguments with their tensors on the device.

    Moving a tensor copies it, and so the container that holds it. What the call does to those copies, such as
    appending to a list, is done to the caller's own objects afterwards.
    """
    move = _Move(device)
    try:
        yield map_tensors(move.tensor, arguments, move.note_container)
    finally:
        move.write_back()


class _Move:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: dict[Tensor, Tensor] = {}  # each original's copy
        self._containers: list[tuple[Any, Any]] = []  # each original with its copy

    def tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            return tensor
        if tensor not in self._tensors:
            records = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(records):  # An inference tensor has no version.
                self._tensors[tensor] = tensor.to(self._device)
        return self._tensors[tensor]

    def note_container(self, original: Any, copy: Any) -> None:
        self._containers.append((original, copy))

    def write_back(self) -> None:
        originals = {id(copy): original for original, copy in (*self._tensors.items(), *self._containers)}
        for original, copy in self._tensors.items():
            if torch_private.version(copy):
                original.detach().copy_(copy.detach())
        for original, copy in self._containers:
            if isinstance(original, list):
                original[:] = [originals.get(id(each), each) for each in copy]
            elif isinstance(original, MutableMapping):
                _update(original, copy, originals)
            elif hasattr(original, "__dict__") and not isinstance(original, tuple):
                _update(vars(original), vars(copy), originals)


def _update(original: MutableMapping, copy: MutableMapping, originals: dict[int, Any]) -> None:
    for key in original.keys() - copy.keys():
        del original[key]
    for key, value in copy.items():
        restored = originals.get(id(value), value)
        if key not in original or original[key] is not restored:
            original[key] = restored
