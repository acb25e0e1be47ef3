"""Keeps autograd from holding on to gathered weights between forward and backward.

Note [Saved weights]
Autograd saves views of the weights that it will need, and a buffer lives as long as its views. So each such view
is swapped for a note of where it lay in its bucket, and is cut again from a fresh copy in backward.

Autograd calls only the innermost pair of saved-tensor hooks. When a unit is called under someone else's, such as a
checkpoint's or `save_on_cpu`, ours go inside them, take the weights, and pass everything else on. A checkpoint
inside a unit does see the unit's weights, but it holds them only from its recomputation to its backward.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardoffload import torch_private

Unpack = Callable[[], Tensor]

# For each storage of gathered weights, the call that gathers them again.
_lenders: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], Tensor]] = weakref.WeakKeyDictionary()


def mark_as_lent(buffer: Tensor, fetch_again: Callable[[], Tensor]) -> None:
    _lenders[buffer.untyped_storage()] = fetch_again


class SavedTensorHooks(torch.autograd.graph.saved_tensors_hooks):
    """Drops saved weights, and gives other tensors to the `outer` hooks. A subclass may `stow` those elsewhere."""

    def __init__(self, outer: tuple[Callable, Callable] | None = None) -> None:
        super().__init__(self._pack, _unpack)
        self._outer = outer

    def stow(self, tensor: Tensor) -> Unpack | None:
        """How to get the tensor back, or `None` to keep it where it is."""
        return None

    def _pack(self, saved: Tensor) -> Unpack:
        tensor = saved.detach()  # An output that held its own node would never be freed.
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        fetch_again = _lenders.get(tensor.untyped_storage()) if is_plain else None
        restore: Unpack | None = None
        if fetch_again:
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            restore = partial(_cut_again, fetch_again, tensor.dtype, geometry)
        elif self._outer:
            outer_pack, outer_unpack = self._outer
            return partial(outer_unpack, outer_pack(saved))
        elif is_plain and not isinstance(torch_private.viewed(saved), nn.Parameter):  # Stowing one frees nothing.
            restore = self.stow(tensor)
        if restore:
            tensor = torch_private.sharing_version(tensor, tensor.new_empty(0))
        return partial(_if_unchanged, tensor, torch_private.version(tensor), restore)


def hooks_that_drop_weights() -> SavedTensorHooks | None:
    """Hooks to enter inside the active ones, or `None` if the active ones already drop weights."""
    active = torch_private.active_saved_tensor_hooks()
    return None if active and active[1] is _unpack else SavedTensorHooks(outer=active)


def _unpack(packed: Any) -> Tensor:
    return packed()


def _if_unchanged(tensor: Tensor, saved_version: int, restore: Unpack | None) -> Tensor:
    """Autograd stops checking versions once hooks are set, so this does. With `restore`, `tensor` is empty."""
    if torch_private.version(tensor) != saved_version:
        raise RuntimeError(
            "A tensor needed for gradient computation has been modified by an inplace operation since "
            "forward. If it is a weight, step the optimizer after backward; otherwise clone it first."
        )
    return restore() if restore else tensor


def _cut_again(fetch_again: Callable[[], Tensor], dtype: torch.dtype, geometry: tuple) -> Tensor:
    buffer = fetch_again()
    return (buffer if buffer.dtype == dtype else buffer.view(dtype)).as_strided(*geometry)
