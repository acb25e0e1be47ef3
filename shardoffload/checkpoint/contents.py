"""Turns a run's state into JSON for the manifest and flat pieces for this rank's file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from shardoffload.checkpoint.files import DTYPE_NAMES, Source, checksum, raw
from shardoffload.checkpoint.state import ModelState, Parameter, fingerprint, fingerprint_share, random_state
from shardoffload.checkpoint.values import encode
from shardoffload.errors import CheckpointError
from shardoffload.sharding import ShardedModule, ShardedTensor
from shardoffload.sharding.module import original_name

# Bounds what is staged from a device at once, and what a reader must check beyond its own range.
PIECE_BYTES = 2**24


class Piece(NamedTuple):
    key: str
    span: range

    def __str__(self) -> str:
        return f"{self.key}[{self.span.start}:{self.span.stop}]"


class Contents:
    def __init__(self, model: ShardedModule) -> None:
        self._model, self._ranks = model, model.ranks
        self._first_replica = model.ranks.first_of_replica == 0
        self._tensors: dict[str, Any] = {}  # as the manifest describes them
        self._plain: dict[str, str] = {}  # keys by digest
        self._pieces: dict[Piece, Source] = {}
        self._fingerprint_shares: dict[str, int] = {}

    def collect(self, optimizers: list[Optimizer], extra: Any, frozen: bool | list[str]) -> dict[str, Any]:
        """Returns this rank's announcement: what the others need to know of its state."""
        state = ModelState(self._model)
        state.require_values()
        kept = _weights_to_keep(state, optimizers, frozen)
        self._common: dict[str, Any] = {
            "architecture": state.architecture(),
            "parameters": {name: self._parameter(name, each, name in kept) for name, each in state.parameters.items()},
            "optimizers": [self._optimizer(f"optimizers/{at}", each, state) for at, each in enumerate(optimizers)],
        }
        own = {
            "buffers": {key: encode(each, f"buffers/{key}", self._store) for key, each in state.buffers.items()},
            "random": encode(random_state(self._model.device), "random", self._store),
            "extra": encode(extra, "extra", self._store),
            "outside": [encode(state.outside(each), "outside", self._store) for each in optimizers],
        }
        sharded = sorted((key, each["shape"], each["dtype"]) for key, each in self._tensors.items() if each["sharded"])
        return {
            "own": own,
            "plain": {key: self._tensors[key] for key in self._plain.values()},
            "sharded": checksum(repr(sharded).encode()),
            "fingerprint_shares": self._fingerprint_shares,
        }

    def manifest(self, announcements: list[dict[str, Any]]) -> dict[str, Any]:
        """All of it but the tensors' pieces, whose places are known once they are written."""
        if len({each["sharded"] for each in announcements}) > 1:
            raise CheckpointError("The ranks would save different tensors. Pass the same arguments on every rank.")
        for name in self._fingerprint_shares:
            shares = (each["fingerprint_shares"][name] for each in announcements)
            self._common["parameters"][name]["fingerprint"] = fingerprint(shares)
        plain = {key: tensor for each in announcements for key, tensor in each["plain"].items()}
        return {**self._common, "ranks": [each["own"] for each in announcements], "tensors": self._tensors | plain}

    def pieces(self, announcements: list[dict[str, Any]]) -> dict[Piece, Source]:
        """This rank's to write. What several ranks hold is written by the first of them."""
        taken = {key for each in announcements[: self._ranks.rank] for key in each["plain"]}
        return {piece: source for piece, source in self._pieces.items() if piece.key not in taken}

    def _parameter(self, name: str, parameter: Parameter, kept: bool) -> dict[str, Any]:
        tensor = parameter.tensor
        entry = {"names": parameter.names, "shape": parameter.shape, "dtype": DTYPE_NAMES[parameter.dtype]}
        if kept:
            return {**entry, "tensor": self._store(f"parameters/{name}", tensor)}
        share = fingerprint_share(tensor.local(), tensor.span.start) if self._first_replica else 0
        self._fingerprint_shares[name] = share
        self._ranks.report_progress()
        return entry

    def _optimizer(self, where: str, optimizer: Optimizer, model: ModelState) -> dict[str, Any]:
        packed = optimizer.state_dict()
        groups, state = [], {}
        for names, group in zip(model.groups(optimizer), packed["param_groups"], strict=True):
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            groups.append({"parameters": list(names), "options": encode(options, f"{where}/options", self._store)})
            for name, index in zip(names, group["params"], strict=True):
                if index in packed["state"]:
                    state[name] = encode(packed["state"][index], f"{where}/{name}", self._store)
        # Some optimizers keep state that belongs to no parameter.
        indices = {index for group in packed["param_groups"] for index in group["params"]}
        rest = {key: value for key, value in packed.items() if key != "param_groups"}
        rest["state"] = {key: value for key, value in packed["state"].items() if key not in indices}
        return {
            "class": type(optimizer).__name__,
            "groups": groups,
            "state": state,
            "rest": encode(rest, where, self._store),
        }

    def _store(self, where: str, tensor: Tensor) -> str:
        if sharded := isinstance(tensor, ShardedTensor):
            key = where if where not in self._tensors else f"{where}#{len(self._tensors)}"
        else:  # Named by its contents, so that equal ones, such as step counts, are written once.
            digest = checksum(f"{tensor.dtype} {tensor.shape} {checksum(raw(tensor))}".encode())
            if digest in self._plain:
                return self._plain[digest]
            key = self._plain[digest] = f"{where}#{digest}"
        self._tensors[key] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "sharded": sharded}
        if self._first_replica or not sharded:
            self._pieces.update(_cut(key, tensor))
        return key


def _weights_to_keep(state: ModelState, optimizers: list[Optimizer], frozen: bool | list[str]) -> set[str]:
    """One that an optimizer has stepped could not be had again, even if it is frozen for now."""
    known = {name for each in state.parameters.values() for name in each.names}
    asked = known if frozen is True else set(map(original_name, frozen or ()))
    if unknown := sorted(asked - known):
        raise CheckpointError(f"frozen names {unknown[0]}, which is no parameter's key in the model's state_dict().")
    stepped = {id(each) for optimizer in optimizers for each, kept in optimizer.state.items() if kept}
    return {
        name
        for name, each in state.parameters.items()
        if each.tensor.requires_grad or id(each.tensor) in stepped or not asked.isdisjoint(each.names)
    }


def _cut(key: str, tensor: Tensor) -> Iterator[tuple[Piece, Source]]:
    flat: Callable[[], Tensor]
    if isinstance(tensor, ShardedTensor):
        held, flat = tensor.span, tensor.piece.load
    else:
        held, flat = range(tensor.numel()), tensor.detach().reshape(-1).detach
    dtype = tensor.dtype
    length = PIECE_BYTES // dtype.itemsize

    def read(at: int) -> Tensor:
        return flat()[at : at + length]

    for at in range(0, len(held), length):
        span = held[at : at + length]
        yield Piece(key, span), Source((len(span),), dtype, partial(read, at))
