"""Keeps autograd from holding on to gathered weights between forward and backward.

Note [Saved weights]
Autograd saves views of the weights that it will need, and a buffer lives as long as its views. So each
such view is swapped for a note of where it lay in its bucket, and is cut again from a fresh copy in
backward. Where other hooks hide a view from these, it keeps its buffer alive: wasteful, never wrong.
"""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardoffload import torch_private

Unpack = Callable[[], Tensor]
# A tensor, its version, and how to get its values back if it has been emptied.
Packed = tuple[Tensor, int, Unpack | None]

_lenders: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], Tensor]] = weakref.WeakKeyDictionary()


def mark_as_lent(buffer: Tensor, fetch_again: Callable[[], Tensor]) -> None:
    _lenders[buffer.untyped_storage()] = fetch_again


class SavedTensorHooks(torch.autograd.graph.saved_tensors_hooks):
    """Drops saved weights. A subclass may `stow` the other saved tensors elsewhere."""

    def __init__(self) -> None:
        super().__init__(self._pack, _unpack)

    def stow(self, tensor: Tensor) -> Unpack | None:
        """How to get the tensor back, or `None` to keep it where it is."""
        return None

    def _pack(self, saved: Tensor) -> Packed:
        tensor = saved.detach()  # An output that held its own node would never be freed.
        unpack: Unpack | None = None
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            if fetch_again := _lenders.get(tensor.untyped_storage()):
                geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
                unpack = partial(_cut_again, fetch_again, tensor.dtype, geometry)
            elif not isinstance(torch_private.viewed(saved), nn.Parameter):  # Stowing one would free nothing.
                unpack = self.stow(tensor)
        if unpack:
            tensor = torch_private.sharing_version(tensor, tensor.new_empty(0))
        return tensor, torch_private.version(tensor), unpack


def _unpack(packed: Packed) -> Tensor:
    tensor, saved_at, unpack = packed
    if torch_private.version(tensor) != saved_at:  # Autograd stops checking this once hooks are set.
        raise RuntimeError(
            "A tensor needed for gradient computation has been modified by an inplace operation since "
            "forward. If it is a weight, step the optimizer after backward; otherwise clone it first."
        )
    return unpack() if unpack else tensor


def _cut_again(fetch_again: Callable[[], Tensor], dtype: torch.dtype, geometry: tuple) -> Tensor:
    buffer = fetch_again()
    return (buffer if buffer.dtype == dtype else buffer.view(dtype)).as_strided(*geometry)
