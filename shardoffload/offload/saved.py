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

_lenders: weakref.WeakKeyDictionary[torch.UntypedStorage, Callable[[], Tensor]] = weakref.WeakKeyDictionary()


def mark_as_lent(buffer: Tensor, fetch_again: Callable[[], Tensor]) -> None:
    _lenders[buffer.untyped_storage()] = fetch_again


class SavedTensorHooks(torch.autograd.graph.saved_tensors_hooks):
    """Drops saved weights. A subclass may `stow` the other saved tensors elsewhere."""

    def __init__(self) -> None:
        super().__init__(self._pack, lambda unpack: unpack())

    def stow(self, tensor: Tensor) -> Unpack:
        return lambda: tensor

    def _pack(self, saved: Tensor) -> Unpack:
        tensor = saved.detach()  # An output that held its own node would never be freed.
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return _checked(tensor, lambda: tensor)
        if fetch_again := _lenders.get(tensor.untyped_storage()):
            unpack = _cut_again(tensor, fetch_again)
        elif isinstance(torch_private.viewed(saved), nn.Parameter):
            unpack = partial(Tensor.detach, tensor)  # It rests where it is, so stowing it would free nothing.
        else:
            unpack = self.stow(tensor)
        return _checked(torch_private.sharing_version(tensor, tensor.new_empty(0)), unpack)


def _cut_again(view: Tensor, fetch_again: Callable[[], Tensor]) -> Unpack:
    dtype, geometry = view.dtype, (view.shape, view.stride(), view.storage_offset())
    return lambda: fetch_again().view(dtype).as_strided(*geometry)


def _checked(probe: Tensor, unpack: Unpack) -> Unpack:
    """Autograd stops checking for in-place changes once hooks are set."""
    saved_at = torch_private.version(probe)

    def checked() -> Tensor:
        if torch_private.version(probe) != saved_at:
            raise RuntimeError(
                "A tensor needed for gradient computation has been modified by an inplace operation since "
                "forward. If it is a weight, step the optimizer after backward; otherwise clone it first."
            )
        return unpack()

    return checked
