"""Tensors as views of one flat buffer."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from xxhash import xxh3_128_intdigest

from shardoffload import torch_private
from shardoffload.plan import BucketLayout

DeviceLike = torch.device | str | int | None
# Adds a flat range of a gradient, times a factor, to a tensor.
Deferred = Callable[[range, Tensor, float], None]

_SMALL = 2**14  # elements. Below this, starting an operation on a gradient costs more than copying it.


def default_device(device: DeviceLike) -> torch.device:
    """`None` means the GPU if there is one, else the CPU. A GPU always comes back with its index."""
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    return torch.empty(0, device=device).device


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor, which `view` would refuse for one element with an odd stride."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def digest(tensor: Tensor) -> int:
    """Equal for tensors with the same bytes."""
    return xxh3_128_intdigest(as_bytes(tensor.detach().cpu().contiguous()).numpy().data)


@cache
def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


class Bucket:
    """A flat `buffer` of zeros, with a range for each member."""

    def __init__(self, size: int, dtype: torch.dtype, device: DeviceLike) -> None:
        self.buffer = torch.zeros(size, dtype=dtype, device=default_device(device))
        self._size = size
        self._slots: list[tuple[int, tuple[int, ...]]] = []  # each member's offset and shape
        self._params: dict[Tensor, None] = {}
        self._fill = 0

    @classmethod
    def from_layout(cls, layout: BucketLayout, buffer: Tensor, **keywords: Any) -> Self:
        """A bucket over existing memory, whose ranges are the planned ones."""
        bucket = cls(0, buffer.dtype, buffer.device, **keywords)
        bucket.buffer, bucket._size, bucket._fill = buffer, layout.size, layout.size
        bucket._slots = [(member.offset, member.shape) for member in layout.members]
        return bucket

    def views(self) -> list[Tensor]:
        """Each member's range of the buffer, in the member's shape."""
        return [self._view(*slot) for slot in self._slots]

    def to(
        self,
        device: DeviceLike,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        keep_param_alignment: bool = True,
    ) -> Self:
        """Moves or casts the buffer. With alignment kept, the members become views of the new one."""
        self.buffer = self.buffer.to(default_device(device), dtype, non_blocking)
        if keep_param_alignment:
            self._point_members_at_buffer()
        return self

    def _view(self, offset: int, shape: tuple[int, ...]) -> Tensor:
        return self.buffer.as_strided(shape, _contiguous_strides(shape), self.buffer.storage_offset() + offset)

    def _point_members_at_buffer(self) -> None:
        for param, slot in zip(self._params, self._slots, strict=False):
            self._point(param, self._view(*slot))

    def _point(self, param: Tensor, view: Tensor) -> None:
        raise NotImplementedError

    def _add(self, param: Tensor, value: Tensor | None) -> None:
        if param in self._params:
            raise ValueError("This parameter is already in the bucket. Add each one once.")
        if (param.dtype, param.device) != (self.buffer.dtype, self.buffer.device):
            raise ValueError(
                f"The bucket holds {self.buffer.dtype} on {self.buffer.device}, but the parameter is "
                f"{param.dtype} on {param.device}. Use one bucket for each dtype and device."
            )
        if param.numel() > self._size - self._fill:
            raise ValueError(
                f"The parameter has {param.numel()} elements, but the bucket has room for "
                f"{self._size - self._fill}. Use a larger bucket."
            )
        view = self._view(self._fill, param.shape)
        self._point(param, view.zero_() if value is None else view.copy_(value.detach()))
        self._params[param] = None
        self._slots.append((self._fill, param.shape))
        self._fill += param.numel()


class ParamBucket(Bucket):
    """Parameters as views of one buffer, so that one copy or collective moves them all."""

    def add_param(self, param: Tensor) -> None:
        """The parameter keeps its value and becomes a view of the next free range."""
        self._add(param, param)

    def _point(self, param: Tensor, view: Tensor) -> None:
        param.data = view


class GradBucket(Bucket):
    """Gradients on their way to `destination`.

    They are either views of the buffer (`add_grad`), or handed over as autograd made them
    (`check_in`), which spares a transport that reads them piecewise from copying them first.
    """

    def __init__(self, size: int, dtype: torch.dtype, device: DeviceLike, destination: int) -> None:
        super().__init__(size, dtype, device)
        self.destination = destination
        self.params_checked_in = 0
        self.sent = True
        self.callback: Callable[..., Any] | None = None
        self.positions: set[int] = set()  # of the members that have a gradient here
        self.checked_in: dict[int, Tensor] = {}
        self._deferred: list[tuple[int, Deferred]] = []
        self._runs: list[tuple[int, Tensor]] = []  # flat gradients that `pack` has taken over, by offset
        self._collapsed = False

    @property
    def all_checked_in(self) -> bool:
        return self.params_checked_in == len(self._slots)

    @property
    def nbytes_checked_in(self) -> int:
        return sum(each.nbytes for each in self.checked_in.values() if not each.is_sparse)

    def reset_checked_in(self) -> None:
        self.params_checked_in = 0
        self.sent = False
        self.positions, self.checked_in, self._deferred, self._runs = set(), {}, [], []

    def check_in(self, position: int, gradient: Tensor) -> None:
        """Holds a member's gradient, added to any that came before."""
        earlier = self.checked_in.get(position)
        self.checked_in[position] = gradient if earlier is None else earlier.to_dense() + gradient
        self.positions.add(position)

    def defer(self, position: int, gradient: Deferred) -> None:
        """Like `check_in`, for a gradient that is computed only as `pack` needs it."""
        self._deferred.append((position, gradient))
        self.positions.add(position)

    def pack(self, span: range, out: Tensor, scale: float = 1.0, onto: Tensor | None = None) -> Tensor:
        """`out = onto + scale * gradients[span]` in one pass. `onto` may be `out`, and is zero by default."""
        for where, piece in self._pieces(span):
            if piece is None:
                out[where] = 0 if onto is None else onto[where]
            elif onto is not None:
                torch.add(onto[where], piece, alpha=scale, out=out[where])
            elif piece.dtype == out.dtype:
                torch.mul(piece, scale, out=out[where])
            else:
                out[where].copy_(piece).mul_(scale)
        for position, add in self._deferred:
            offset, shape = self._slots[position]
            where, part = _overlap(offset, math.prod(shape), span)
            if part:
                add(part, out[where], scale)
        return out

    def _pieces(self, span: range) -> Iterator[tuple[slice, Tensor | None]]:
        """Covers a range with the checked-in gradients, and with `None` between them."""
        if self.checked_in:
            self._runs = _flat_runs([(self._slots[at][0], self.checked_in.pop(at)) for at in sorted(self.checked_in)])
        reached = 0
        for offset, flat in self._runs:
            where, part = _overlap(offset, flat.numel(), span)
            if part:
                if reached < where.start:
                    yield slice(reached, where.start), None
                yield where, flat[part.start : part.stop]
                reached = where.stop
        if reached < len(span):
            yield slice(reached, len(span)), None

    def can_add_grad_view(self, param: Tensor) -> bool:
        return param.numel() <= self._size - self._fill and param not in self._params

    def add_grad(self, param: Tensor) -> None:
        """`param.grad` keeps its value, or starts at zero, and becomes a view of the next free range."""
        self.rebuild()
        self._add(param, param.grad)

    def zero(self) -> None:
        self.buffer.zero_()

    def shrink(self) -> None:
        """Cuts the buffer to what is filled, and keeps the values."""
        self._size = self._fill
        if not self._collapsed:
            self.buffer = self.buffer[: self._fill].clone()
            self._point_members_at_buffer()

    def collapse(self) -> None:
        """Frees the buffer and sets the gradients to `None`, until `rebuild`."""
        for param in self._params:
            param.grad = None
        self.buffer = self.buffer.new_empty(0)
        self.params_checked_in = 0
        self._collapsed = True

    def rebuild(self) -> None:
        if self._collapsed:
            self.buffer = self.buffer.new_zeros(self._size)
            self._collapsed = False
            for param, view in zip(self._params, self.views(), strict=False):
                self._point(param, view if param.grad is None else view.copy_(param.grad.detach()))

    def to(
        self,
        device: DeviceLike,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
        keep_param_alignment: bool = True,
    ) -> Self:
        self.rebuild()
        return super().to(device, dtype, non_blocking, keep_param_alignment)

    def _point(self, param: Tensor, view: Tensor) -> None:
        # Assigning `.grad` would refuse a view whose dtype or device is no longer the parameter's.
        if param.grad is None:
            param.grad = param.new_empty(()).expand(param.shape)
        param.grad.data = view


def _flat_runs(gradients: list[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
    """Flattens gradients that are sorted by offset, and joins small neighbours, with zeros between them."""
    runs: list[tuple[int, list[Tensor]]] = []
    end_of_small = -_SMALL
    for offset, gradient in gradients:
        dense = gradient.to_dense() if gradient.is_sparse else gradient
        numel, gap = dense.numel(), offset - end_of_small
        if numel >= _SMALL or gap >= _SMALL:
            runs.append((offset, [dense]))
        else:
            runs[-1][1].extend([dense.new_zeros(gap), dense] if gap else [dense])
        end_of_small = offset + numel if numel < _SMALL else -_SMALL
    return [(offset, torch_private.flatten_all(parts)) for offset, parts in runs]


def _overlap(offset: int, length: int, span: range) -> tuple[slice, range]:
    """What a member shares with a range of its bucket, counted from the range's start and from its own."""
    start, stop = max(offset, span.start), min(offset + length, span.stop)
    return slice(start - span.start, stop - span.start), range(start - offset, stop - offset)
