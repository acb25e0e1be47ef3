"""Runs `torch.optim.LBFGS` on shards, inside the memory budget.

The stock `step` stays in charge. A hook shows it the mean loss over the ranks, by which it chooses its steps, and
gives it `ShardedVector`s in place of flat copies of the whole model, of which its history holds up to 200.

LBFGS keeps all its state under its first parameter. In a `state_dict()`, each parameter has its own part of every
vector instead, sharded like itself, so that a checkpoint loads on any number of ranks.
"""

import inspect
from typing import Any

import torch
from humanfriendly import format_size
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload import torch_private
from shardoffload.errors import MemoryBudgetError
from shardoffload.offload import map_tensors
from shardoffload.optim.vectors import ShardedVector, VectorSpace
from shardoffload.plan import Tier
from shardoffload.sharding import ShardedParameter

# Keys of the state.
_VECTORS = ("d", "prev_flat_grad")
_HISTORIES = ("old_dirs", "old_stps")

# The most vectors that a step holds at once besides the history, by its line search.
_WORKING_VECTORS = {None: 8, "strong_wolfe": 14}


@register_optimizer_step_pre_hook
def _prepare_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    parameters = optimizer.param_groups[0]["params"] if isinstance(optimizer, LBFGS) else []
    closure = next(iter([*args[1:], *kwargs.values()]), None)
    if closure is None or not any(isinstance(each, ShardedParameter) for each in parameters):
        return None
    space = VectorSpace(parameters)
    is_sharded = _can_shard(optimizer, space)
    if is_sharded:
        _shard(optimizer, space)
    has_room = False

    def mean_loss() -> Tensor:
        nonlocal has_room
        loss = torch.as_tensor(closure()).detach()
        if not has_room:  # The gradients count by now, and neither weights nor history have changed yet.
            _require_room(optimizer, space, is_sharded)
            has_room = True
        return torch.full_like(loss, sum(space.ranks.gather("average the loss", loss.item())) / space.ranks.size)

    return (optimizer, mean_loss), {}


def _can_shard(optimizer: Optimizer, space: VectorSpace) -> bool:
    """A subclass that changes the arithmetic may need real tensors, and sums run over one process group."""
    sharded = (each for each in space.parameters if isinstance(each, ShardedParameter))
    methods = ("step", *torch_private.LBFGS_FLATTENING_METHODS)
    return (
        all(inspect.unwrap(getattr(type(optimizer), name)) is inspect.unwrap(getattr(LBFGS, name)) for name in methods)
        and all(each.shard.ranks.sequencer is space.ranks.sequencer for each in sharded)
        and space.dtype.is_floating_point
    )


def _shard(optimizer: Optimizer, space: VectorSpace) -> None:
    def add_to_parameters(step_size: Tensor | float, update: ShardedVector) -> None:
        for parameter, part in zip(space.parameters, update.split(), strict=True):
            parameter.add_(_beside(parameter, part), alpha=float(step_size))

    def set_parameters(values: ShardedVector) -> None:
        for parameter, part in zip(space.parameters, values.split(), strict=True):
            parameter.copy_(part)

    is_new = torch_private.replace_lbfgs_flattening(
        optimizer,
        gather_gradients=lambda: space.join([each.grad for each in space.parameters]),
        add_to_parameters=add_to_parameters,
        clone_parameters=lambda: space.join(space.parameters),
        set_parameters=set_parameters,
    )
    if is_new:
        optimizer.register_state_dict_post_hook(_split_state, prepend=True)
    _join_state(optimizer, space)


def _beside(parameter: Tensor, part: Tensor) -> Tensor:
    return part if isinstance(parameter, ShardedParameter) else part.to(parameter.device)


def _split_state(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Gives each parameter in a `state_dict()` its views of the vectors."""
    indices = packed["param_groups"][0]["params"]
    first = packed["state"].get(indices[0], {})
    if not isinstance(first.get("d"), ShardedVector):
        return
    states = [dict(first), *({} for _ in indices[1:])]
    for key in _VECTORS:
        for state, part in zip(states, first[key].split(), strict=True):
            state[key] = part
    for key in _HISTORIES:
        history = [list(vector.split()) for vector in first[key]]
        for position, state in enumerate(states):
            state[key] = [parts[position] for parts in history]
    packed["state"].update(zip(indices, states, strict=True))


def _join_state(optimizer: Optimizer, space: VectorSpace) -> None:
    """Turns loaded state into vectors, one at a time. It is split by parameter, or flat as a plain LBFGS has it."""
    first = optimizer.state.get(space.parameters[0], {})
    if not isinstance(first.get("d"), Tensor):
        return
    states = [first, *(optimizer.state.pop(each) for each in space.parameters[1:] if each in optimizer.state)]

    def join(parts: list[Tensor]) -> ShardedVector:
        if len(parts) < len(space.parameters):
            parts = list(parts[0].split([each.numel() for each in space.parameters]))
        return space.join(parts)

    for key in _VECTORS:
        first[key] = join([state.pop(key) for state in states])
    for key in _HISTORIES:
        first[key] = [join([state[key].pop(0) for state in states]) for _ in range(len(first[key]))]
    first.update(map_tensors(Tensor.cpu, first))  # Loading has moved the scalars to the parameter's device.


def _require_room(optimizer: Optimizer, space: VectorSpace, is_sharded: bool) -> None:
    """Raises on all ranks unless each has room for all that this step may come to hold."""
    options = optimizer.param_groups[0]
    state = optimizer.state.get(space.parameters[0], {})
    pairs = len(state.get("old_dirs", ()))
    longest = max(pairs, min(pairs + options["max_iter"], options["history_size"]))
    working = _WORKING_VECTORS.get(options["line_search_fn"], max(_WORKING_VECTORS.values()))
    vectors = 2 * longest + working
    tier: Tier = "cpu"
    if is_sharded:
        nbytes = space.nbytes
        already_counted = 2 * pairs + sum(key in state for key in _VECTORS)
    else:  # Whole vectors are made where the parameters say that they are, and nothing counts them.
        nbytes = sum(each.numel() for each in space.parameters) * space.dtype.itemsize
        already_counted = 0
        tier = "cpu" if space.ranks.device.type == "cpu" else "device"
    shortage = None
    try:
        space.allocator.require_room(tier, "optimizer", (vectors - already_counted) * nbytes)
    except MemoryBudgetError:
        shortage = (
            f"LBFGS may hold {vectors} vectors of {format_size(nbytes, binary=True)} in this step, which would exceed "
            f"rank {space.ranks.rank}'s budget of {tier} memory. The weights are unchanged. Lower history_size, each "
            f"unit of which costs two vectors, or raise {'host_memory' if tier == 'cpu' else 'device_memory'}."
        )
    shortage = space.ranks.meet("make room for LBFGS", shortage, lambda mine, theirs: mine or theirs)
    if shortage:
        raise MemoryBudgetError(shortage)
