"""How ranks fail together, and the checks that a model can be sharded and that all ranks brought the same."""

import hashlib
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from torch import nn

from shardoffload.comm import Ranks
from shardoffload.errors import CheckpointError, RankError
from shardoffload.plan import Layout
from shardoffload.sharding.parameter import ShardedParameter

Failure = dict[str, str] | None  # an error as other ranks hear of it


@contextmanager
def together(ranks: Ranks, purpose: str, make_error: Callable[[str], Exception] | None = None) -> Iterator[None]:
    """If the block raises on any rank, all ranks raise what `make_error` makes of the reasons.

    Without it, a rank that failed raises its own error, and the others `RankError`.
    """
    try:
        yield
    except RankError:  # Every rank has heard of it already.
        raise
    except Exception as error:
        reasons = explain(ranks.gather(purpose, describe(error)))
        if make_error:
            raise make_error(reasons) from error
        raise
    if reasons := explain(ranks.gather(purpose, None)):
        raise make_error(reasons) if make_error else RankError(f"Another rank could not {purpose}. {reasons}")


def describe(error: Exception) -> Failure:
    reason = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    return {"reason": reason, "host": socket.gethostname()}


def explain(failures: list[Failure]) -> str:
    """A line for each reason, with the ranks that gave it. Empty if no rank failed."""
    places = defaultdict(list)
    for rank, failure in enumerate(failures):
        if failure:
            places[failure["reason"]].append(f"rank {rank} on {failure['host']}")
    return "\n".join(f"{reason} [{', '.join(where)}]" for reason, where in places.items())


def require_shardable(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected an nn.Module to wrap, not {type(module).__name__}.")
    parameters = dict(module.named_parameters())
    if not parameters:
        raise ValueError("The module has no parameters, so there is nothing to shard.")
    starting_at: dict[int, str] = {}
    for name, parameter in parameters.items():
        if isinstance(parameter, ShardedParameter):
            raise ValueError(f"'{name}' is already sharded. Wrap a model once, at its root.")
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"'{name}' is lazy and has no shape yet. Run one forward before wrapping.")
        if type(parameter) is not nn.Parameter or parameter.is_complex() or parameter.is_sparse:
            raise TypeError(f"'{name}' cannot be sharded. Only plain, dense, real nn.Parameters can.")
        has_memory = parameter.numel() and not parameter.is_meta
        twin = starting_at.setdefault(parameter.data_ptr(), name) if has_memory else name
        if twin != name and (parameter.requires_grad or parameters[twin].requires_grad):
            raise ValueError(
                f"'{twin}' and '{name}' share memory, which sharding would undo. To tie them, use one Parameter "
                "in both places and transpose it in forward if need be. To keep them apart, clone one."
            )
    for name, each in module.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and (each.sparse or each.max_norm is not None):
            raise ValueError(f"'{name}' cannot be sharded with sparse=True or max_norm. Build it without them.")


def require_same(ranks: Ranks, module: nn.Module, layout: Layout, options: dict[str, Any]) -> None:
    """Ranks compare a digest, and whole descriptions only to explain a difference."""
    lines = [f"{name}={value}" for name, value in options.items()]
    lines += [
        f"'{name}' {tuple(p.shape)} {p.dtype}" + " frozen" * (not p.requires_grad)
        for name, p in module.named_parameters()
    ]
    lines += [f"buffer '{name}' {tuple(buffer.shape)} {buffer.dtype}" for name, buffer in module.named_buffers()]
    lines += [f"{member.names} in units {bucket.units}" for bucket in layout.buckets for member in bucket.members[:1]]
    members = (member for bucket in layout.buckets for member in bucket.members)
    lines += [f"'{each.name}' in {each.memory_format}" for each in members if len(each.shape) > 3]
    digests = ranks.gather("compare models", hashlib.sha256("\n".join(lines).encode()).hexdigest())
    if other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
        described = ranks.gather("describe models", lines if ranks.rank in (0, other) else None)
        pairs = zip_longest(described[0], described[other], fillvalue="nothing")
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        raise ValueError(
            f"The ranks are wrapping different things: rank 0 has {first} where rank {other} has {second}. "
            "Build the same model, with the same options, on every rank."
        )
