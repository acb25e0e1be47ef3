"""Tensors that pass for loaded ones, and are read only when their values are needed.

They let transformers and PEFT rename, fuse, cast, tie and copy the weights of a model that does not fit
in memory. Operations that only rearrange values are noted for later. Any other reads its inputs and
gives a plain result, so whatever is done to them, the values are the ones plain tensors would have.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardoffload import torch_private
from shardoffload.offload import map_tensors, tensors_in

Read = Callable[[], Tensor]

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.clone, aten.cat, aten.stack, aten._unsafe_view)
_set_data = Tensor.data.__set__  # type: ignore[attr-defined]


@dataclass
class _Storage:
    """What a tensor shares with its views."""

    read: Read
    edited: bool = False


class Deferred(Tensor):
    __torch_function__ = torch_private.no_torch_function

    _storage: _Storage
    _view: Callable[[Tensor], Tensor]  # from the storage's values to this tensor's
    _uncast: Read | None  # if this tensor is only a cast, what it was cast from

    def __new__(cls, like: Tensor, read: Read) -> "Deferred":
        """`like` gives the shape, strides and dtype that `read` will return."""
        self = torch_private.make_wrapper(cls, like, torch.device("cpu"))
        self._storage, self._view, self._uncast = _Storage(read), lambda values: values, None
        return self

    @property
    def edited(self) -> bool:
        """Whether it was written to, and so holds its values in memory."""
        return self._storage.edited

    def read(self) -> Tensor:
        return self._view(self._storage.read())

    def read_range(self, span: range) -> Tensor:
        """A flat range. If the tensor is as its file has it but for the dtype, nothing else is read."""
        read = self._uncast if self._uncast and not self.edited else self.read
        return read().reshape(-1)[span.start : span.stop].to(self.dtype)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, Deferred):
            plain = values.detach()
            values = Deferred(plain, lambda: plain)
            values._storage.edited = True
        _set_data(self, values)
        self._storage, self._view, self._uncast = values._storage, values._view, values._uncast

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def run(stand_in: Callable[[Deferred], Tensor], **overrides: Any) -> Any:
            positional, named = map_tensors(
                lambda each: stand_in(each) if isinstance(each, Deferred) else each, (args, kwargs)
            )
            return operation(*positional, **named | overrides)

        if torch.Tag.inplace_view in operation.tags:
            raise NotImplementedError(f"{operation} would reshape an unread weight in place. Assign a new one.")
        if operation.is_view:
            return _views(args[0], lambda base: operation(base, *args[1:], **kwargs))
        inputs = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        on_host = kwargs.get("device") in (None, torch.device("cpu"))
        if operation.overloadpacket in _COPIES and on_host and all(map(_is_on_disk, inputs)):
            # Edits replace a storage's reader, so those taken now keep giving today's values.
            readers = {id(each): _reader(each) for each in inputs}
            like = run(_geometry, **({"device": torch.device("meta")} if "device" in kwargs else {}))
            copy = Deferred(like, lambda: run(lambda each: readers[id(each)]()))
            copy._uncast = readers[id(inputs[0])] if operation.overloadpacket is aten._to_copy else None
            return copy
        for at, name in torch_private.written_arguments(operation):
            for written in filter(_is_on_disk, tensors_in(args[at] if at < len(args) else kwargs.get(name))):
                _bring_into_memory(written)
        return run(Deferred.read)


class ReadOnAssignment(TorchFunctionMode):
    """`plain.data = deferred` bypasses dispatch and would leave `plain` without memory. Here it reads."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _set_data and isinstance(args[1], Deferred) and not isinstance(args[0], Deferred):
            _bring_into_memory(args[1])
            args = (args[0], args[1].read())
        return function(*args, **kwargs or {})


def _views(base: Deferred, take: Callable[[Tensor], Any]) -> Any:
    outer = base._view

    def view(like: Tensor, pick: Callable[[Any], Tensor]) -> Deferred:
        result = Deferred(like, base.read)
        result._storage, result._view = base._storage, lambda values: pick(take(outer(values)))
        if (like.shape, like.stride(), like.dtype) == (base.shape, base.stride(), base.dtype):
            result._uncast = base._uncast
        return result

    likes = take(_geometry(base))
    if isinstance(likes, Tensor):
        return view(likes, lambda only: only)
    return [view(like, itemgetter(index)) for index, like in enumerate(likes)]


def _reader(tensor: Deferred) -> Read:
    view, read = tensor._view, tensor._storage.read
    return lambda: view(read())


def _geometry(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_on_disk(tensor: Any) -> bool:
    return isinstance(tensor, Deferred) and not tensor.edited


def _bring_into_memory(tensor: Any) -> None:
    if not tensor.edited:
        values = tensor._storage.read().clone()
        tensor._storage.read, tensor._storage.edited = lambda: values, True
