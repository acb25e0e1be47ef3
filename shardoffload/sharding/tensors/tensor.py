"""A tensor that has the whole shape, and holds one rank's flat range of the values.

Every aten operation on it takes the first of these routes that fits:

    views        make another ShardedTensor over the same piece, and move nothing
    elementwise  run on the piece, if all operands' pieces line up
    norms        run on the piece, and combine one number across ranks
    the rest     gather whole tensors, run plainly, and store back whatever was written

The last two need every rank, and say so if one does not come.

Note [The device that a sharded tensor reports]
It reports the compute device, wherever its piece rests, as the tensors of a plain model on that device would. So
autograd expects its gradients there, and whole results go there. Elementwise work stays where the piece is.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.offload import map_tensors, tensors_in
from shardoffload.sharding.tensors.norms import global_norm
from shardoffload.sharding.tensors.piece import Home, Piece, Private, StockState
from shardoffload.sharding.tensors.sameness import require_same_operands, require_same_write

aten = torch.ops.aten

_ALLOCATING = {"clone", "empty_like", "full_like", "ones_like", "zeros_like"}  # how optimizers make state
_ALSO_ELEMENTWISE = _ALLOCATING | {"_to_copy", "copy_", "fill_", "masked_fill_", "zero_"}
_LIST_REDUCTIONS = {"_foreach_max", "_foreach_norm", "_foreach_powsum"}
_NORM_DEFAULTS: tuple[Any, ...] = (2, None, False)  # ord, dim and keepdim, which dispatch leaves out


class ShardedTensor(Tensor):
    """Owns no values: its piece says where they are. Its shape and strides are those within the whole tensor."""

    piece: Piece

    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(cls: Any, piece: Piece, like: Tensor, device: torch.device) -> Any:  # type: ignore[misc]
        """`like` gives the dtype, and the shape and strides within the whole flat tensor."""
        tensor = torch_private.make_wrapper(cls, like, device)
        torch_private.forbid_raw_access(tensor)
        tensor.piece = piece
        return tensor

    def __init__(self, *_: Any) -> None: ...

    @classmethod
    def over(cls, piece: Piece, dtype: torch.dtype) -> Any:
        """A tensor in the shape of the piece's parameter."""
        shape = piece.split.bucket.members[piece.split.position].shape
        with torch.inference_mode(False):
            return cls(piece, torch.empty(shape, dtype=dtype, device="meta"), piece.split.ranks.device)

    @property
    def span(self) -> range:
        """This rank's range of the flattened tensor."""
        return self._whole_piece().split.span

    def local(self) -> Tensor:
        """The values of `span`, flat and where they rest. Change them only through `write_local`."""
        return self._whole_piece().load()

    def write_local(self, values: Tensor) -> None:
        self._whole_piece().store(values.detach())

    def whole(self) -> Tensor:
        """A plain copy of the whole tensor, on the CPU unless it rests on the device. Every rank must ask for it."""
        return self._cut_from(self.piece.gather())

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        within_reach = values.is_cpu or values.device == self.device
        if (values.shape, values.dtype) != (self.shape, self.dtype) or not within_reach:
            raise RuntimeError(
                f"'{self.piece.split.name}' is sharded, so its shape, dtype and device are fixed. Resize or cast "
                "the model before wrapping it, and choose `device` and `compute_dtype` when you do."
            )
        if values is not self:
            self._replace_values(values)

    def _replace_values(self, values: Tensor) -> None:
        """After `kept = p.data; p.data = other`, a plain tensor's `kept` still has the old values."""
        if isinstance(values, ShardedTensor) and values.piece is self.piece and values.stride() == self.stride():
            return  # This is how `p.data += other` ends.
        require_same_operands(self.piece, [values])
        replaced = weakref.ref(self.piece)
        self.piece = Piece(self.piece.split, self.piece.home)
        if piece := replaced():
            piece.move_out()
        self.detach().copy_(values.detach())
        self.piece.home.note_assigned(self.piece.split, values)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        split = self.piece.split  # Printing reads no values, so one rank may do it at any time.
        held = f"elements {split.span.start}:{split.span.stop} of '{split.name}' on rank {split.ranks.rank}"
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {held})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().cpu().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"'{self.piece.split.name}' is sharded, and a shard cannot stand for it in a file or in memory. On "
            "every rank, call model.export(), model.full_state_dict(), save_checkpoint() or summon_full_params()."
        )

    __reduce_ex__ = __dlpack__ = data_ptr = untyped_storage = share_memory_ = _refuse

    @classmethod
    @torch_private.never_compile
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch_private.without_torch_function():
            return _route(operation)(operation, args, kwargs or {})

    def _covers_its_piece(self) -> bool:
        return self.numel() == self.piece.split.numel and self.is_contiguous()

    def _whole_piece(self) -> Piece:
        if not self._covers_its_piece():
            raise ValueError("Only a whole tensor has a local range. This is a view of part of one.")
        return self.piece

    def _cut_from(self, flat: Tensor) -> Tensor:
        with torch_private.without_torch_function():
            return flat.as_strided(self.shape, self.stride(), self.storage_offset())


@cache
def _route(operation: Any) -> Callable[[Any, Any, dict], Any]:
    name = operation.overloadpacket.__name__
    if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        # Autograd would have broken it up, but for inference mode. `to` and `reshape` only claim to be views.
        return lambda operation, args, kwargs: operation.decompose(*args, **kwargs)
    if "c10d" in operation.namespace:  # They write without declaring it, so the result would be lost.
        return _collective
    if torch.Tag.inplace_view in operation.tags or operation is aten.view.dtype:
        return _unsupported
    if operation.is_view:
        return _view
    if name.startswith("new_"):
        return lambda operation, args, kwargs: operation(_nothing_like(args[0]), *args[1:], **kwargs)
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale
    if name in ("linalg_vector_norm", "_foreach_norm"):
        return _norm
    if name.startswith(("_foreach_", "_fused_")) and name not in _LIST_REDUCTIONS and "dropout" not in name:
        return _elementwise_on_lists
    if name in _ALSO_ELEMENTWISE or (torch.Tag.pointwise in operation.tags and name != "equal"):
        return _elementwise
    return _on_whole_tensors


def _unsupported(operation: Any, args: Any, kwargs: dict) -> NoReturn:
    raise RuntimeError(f"{operation} cannot act on a sharded tensor. Use it inside model.summon_full_params().")


def _collective(operation: Any, args: Any, kwargs: dict) -> NoReturn:
    raise RuntimeError(
        "A sharded weight or gradient cannot go to torch.distributed, and need not: ranks start from rank 0's "
        "weights, and backward averages the gradients. Remove the call, or pass tensor.whole()."
    )


def _view(operation: Any, args: Any, kwargs: dict) -> Any:
    base = args[0]
    if operation is aten.detach.default:
        like = base
    else:
        flat = torch.empty(base.piece.split.numel, dtype=base.dtype, device="meta")
        like = operation(base._cut_from(flat), *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # A view shares its base's version counter, or lack of one.
        return map_tensors(lambda view: ShardedTensor(base.piece, view, base.device), like)


def _elementwise(operation: Any, args: Any, kwargs: dict) -> Any:
    operands, written = tensors_in((args, kwargs)), _written(operation, args, kwargs)
    sharded = [each for each in operands if isinstance(each, ShardedTensor)]
    if not sharded:
        return operation(*args, **kwargs)
    name, first = operation.overloadpacket.__name__, sharded[0]
    split = first.piece.split
    lined_up = all(
        each._covers_its_piece() and each.shape == first.shape and each.piece.split.cuts == split.cuts
        for each in sharded
    )
    if written:
        stays_sharded = all(isinstance(each, ShardedTensor) for each in written)
    else:  # A plain or differentiable operand may differ from rank to rank, and so may the result.
        recorded = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        stays_sharded = len(sharded) == len(operands) and (name.endswith("_like") or not recorded)
    if not (lined_up and stays_sharded):
        return _on_whole_tensors(operation, args, kwargs)
    if name in ("zero_", "_foreach_zero_"):
        require_same_write(first.piece, [])
        first.piece.store(None)
        return args[0] if name == "zero_" else None

    for each in written:
        require_same_write(each.piece, [*args, *kwargs.values()])
    if name in ("mul_", "_foreach_mul_") and len(sharded) == 1 and _multiplies_later(first, args[1]):
        return args[0] if name == "mul_" else None
    pieces = {id(each): each.piece.load(writing=True) for each in written}
    leader = written[0] if written else first  # The work is done where this one's piece is.
    if not written:
        pieces[id(first)] = first.piece.load()
    place = pieces[id(leader)].device

    def local(operand: Tensor) -> Tensor:
        if id(operand) in pieces:
            values = pieces[id(operand)]
        elif isinstance(operand, ShardedTensor):
            values = operand.piece.load()
        elif operand.ndim:
            values = operand.expand(first.shape).reshape(-1)[split.span.start : split.span.stop]
        else:
            values = operand
        if values.device != place and id(operand) in pieces:
            pieces[id(operand)] = values = values.to(place)
        return values if values.device == place else values.to(place)

    reported = kwargs.get("device") or first.device
    if kwargs.get("device") == split.ranks.device:
        kwargs = kwargs | {"device": place}
    result = operation(*map_tensors(local, args), **map_tensors(local, kwargs))
    for each in written:
        each.piece.store(pieces[id(each)])
    if written:
        return map_tensors(lambda _: written[0], result)
    return map_tensors(lambda values: _adopt(values, first, reported, lasting=name in _ALLOCATING), result)


def _multiplies_later(tensor: ShardedTensor, factor: Any) -> bool:
    """This is how stock clipping scales a gradient. An optimizer can fold the factor into its own pass."""
    if isinstance(factor, Tensor):
        is_a_number = not isinstance(factor, ShardedTensor) and factor.ndim == 0 and factor.is_floating_point()
    else:
        is_a_number = isinstance(factor, int | float)
    return is_a_number and tensor.piece.home.multiply_later(tensor.piece.split, factor)


def _adopt(values: Tensor, like: ShardedTensor, device: torch.device, lasting: bool) -> ShardedTensor:
    split = like.piece.split
    home: Home = Private.beside(like.piece, values)
    if lasting:
        home = StockState(split, values, home.tier)
    return ShardedTensor(Piece(split, home), torch.empty(like.shape, dtype=values.dtype, device="meta"), device)


def _elementwise_on_lists(operation: Any, args: Any, kwargs: dict) -> Any:
    results = [_elementwise(operation, column, kwargs) for column in _columns(args)]
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _columns(args: Any) -> Iterator[list[Any]]:
    """The arguments of a list operation, one tensor at a time, so that only one is ever loaded."""
    for at in range(len(args[0])):
        yield [each[at : at + 1] if isinstance(each, list) else each for each in args]


def _norm(operation: Any, args: Any, kwargs: dict) -> Any:
    if isinstance(args[0], list):
        return [torch.linalg.vector_norm(each, *args[1:2], dtype=kwargs.get("dtype")) for each in args[0]]
    tensor, order, dimensions, keep_dimensions = tuple(args) + _NORM_DEFAULTS[len(args) - 1 :]
    if dimensions or keep_dimensions or order <= 0 or "out" in kwargs or not tensor._covers_its_piece():
        return _on_whole_tensors(operation, args, kwargs)
    split = tensor.piece.split
    part = tensor.piece.home.piece_norm_part(split, order)
    norm = global_norm(split.ranks, f"take the norm of '{split.name}'", [part], order)
    return torch.tensor(norm, dtype=kwargs.get("dtype") or tensor.dtype, device=tensor.device)


def _unscale(operation: Any, args: Any, kwargs: dict) -> None:
    gradients, found_inf, inverse_scale = args
    overflowed = False
    for gradient in gradients:
        sharded = isinstance(gradient, ShardedTensor)
        values = gradient.piece.load(writing=True) if sharded else gradient
        found = torch.zeros_like(found_inf, device=values.device)
        operation([values], found, inverse_scale.to(values.device))
        overflowed |= bool(found)
        if sharded:
            gradient.piece.store(values)
            ranks = gradient.piece.split.ranks
    found_inf.fill_(ranks.maximum("check for overflow", float(overflowed or bool(found_inf))))


def _on_whole_tensors(operation: Any, args: Any, kwargs: dict) -> Any:
    written = _written(operation, args, kwargs)
    operands = tensors_in((args, kwargs))
    place = _where_to_compute(operands, written, kwargs)
    flats: dict[Piece, Tensor] = {}

    def whole(operand: Tensor) -> Tensor:
        if not isinstance(operand, ShardedTensor):
            return operand.to(place) if operand.ndim or not operand.is_cpu else operand
        if operand.piece not in flats:
            flats[operand.piece] = operand.piece.gather().to(place)
        return operand._cut_from(flats[operand.piece])

    targets = [each for each in written if isinstance(each, ShardedTensor)]
    for each in targets:
        require_same_write(each.piece, [*args, *kwargs.values()], (each.storage_offset(), *each.shape, *each.stride()))
    changed = [each.piece for each in targets]
    result = operation(*map_tensors(whole, args), **map_tensors(whole, kwargs))
    if torch.Tag.nondeterministic_seeded in operation.tags:  # Ranks may be seeded differently.
        drawn = [flats[piece] for piece in changed]
        if operation.overloadpacket.__name__.endswith("_like"):
            result = result.contiguous()
            drawn = [result]
        for values in drawn:
            next(iter(flats)).split.ranks.broadcast_from_first(values)
    for piece in changed:
        piece.store(flats[piece][piece.split.span.start : piece.split.span.stop])
    return written[0] if written and isinstance(result, Tensor) else result


def _where_to_compute(operands: list[Tensor], written: list[Tensor], kwargs: dict) -> torch.device:
    """Where the caller's own tensors are, so that weights can meet CPU tensors too. Else the reported device."""
    if kwargs.get("generator"):
        return kwargs["generator"].device
    floating = [each for each in operands if each.ndim and each.is_floating_point()]
    plain = [each for each in (*written, *floating) if not isinstance(each, ShardedTensor)]
    if plain:
        return plain[0].device
    return kwargs.get("device") or next(each.device for each in operands if isinstance(each, ShardedTensor))


def _written(operation: Any, args: Any, kwargs: dict) -> list[Any]:
    arguments = _written_arguments(operation)
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in arguments])


@cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:
    """A fused optimizer's step counts are the same on all ranks, so they need no whole tensors."""
    return [(at, name) for at, name in torch_private.written_arguments(operation) if name != "state_steps"]


def _nothing_like(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
