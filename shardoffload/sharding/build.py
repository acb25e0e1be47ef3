"""Plans a model's memory, allocates its shards, and fills them from rank 0."""

import logging
import mmap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import cast, get_args

import torch
from torch import Tensor, nn

from shardoffload.comm import GlooMailboxes, Ranks, SharedMailboxes, SharedRegion, map_shared
from shardoffload.errors import MemoryBudgetError
from shardoffload.interrupts import hold_interrupts_back
from shardoffload.memory import Allocator, Device, Executors
from shardoffload.memory.host import HEADROOM, available_memory, keep_freed_memory, return_freed_memory, staying_on
from shardoffload.memory.pages import in_whole_pages, pinned, tensor_over
from shardoffload.memory.slabs import Storage
from shardoffload.meter import Meter
from shardoffload.offload import Engine, SavedTensorOffloadContext
from shardoffload.offload.structure import replace_buffers
from shardoffload.plan import Layout, Machine, MemoryPlan, Placement, Rates, Tier
from shardoffload.plan.costs import all_mailbox_bytes, mailbox_bytes, resting_dtype, total
from shardoffload.plan.sharing import Claim
from shardoffload.sharding.agreement import together
from shardoffload.sharding.autograd_hooks import hook_into_autograd
from shardoffload.sharding.deferred import defer_large_gradients
from shardoffload.sharding.exchange import Exchange
from shardoffload.sharding.landing import Landing
from shardoffload.sharding.mixed_dtypes import is_written_for_16_bits
from shardoffload.sharding.mover import Mover
from shardoffload.sharding.parameter import ShardedParameter
from shardoffload.sharding.pass_writes import PassWrites
from shardoffload.sharding.placer import Placer, make_room_for, room_for, unallocated_host_bytes
from shardoffload.sharding.readiness import Readiness
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.shards.weights import WeightShard
from shardoffload.sharding.tensors.batches import broadcast_batch, in_batches
from shardoffload.sharding.tensors.piece import Split
from shardoffload.sharding.transports import DeviceTransport, HostTransport, Transport
from shardoffload.sharding.updater import Updater

_log = logging.getLogger("shardoffload")


@dataclass(frozen=True)
class Sharded:
    """The parts of a sharded model that the wrapper talks to."""

    allocator: Allocator
    placer: Placer
    shards: list[Shard]
    engine: Engine
    readiness: Readiness  # The engine holds it only weakly.

    @property
    def plan(self) -> MemoryPlan:
        return self.allocator.plan


def shard_model(
    module: nn.Module,
    layout: Layout,
    placement: Placement,
    ranks: Ranks,
    device: Device,
    shared_memory: bool,
    meter: Meter,
) -> Sharded:
    """Everything that can fail comes first, so that a refused model is left as it was."""
    machine = _survey(module, placement, ranks, device, shared_memory)
    claim = Claim(layout, placement, machine, device.identity)
    plan = _plan_beside_other_models(claim, ranks)
    regions = _map_shared_regions(layout, plan, ranks, device)
    if regions is None:
        if ranks.rank == 0:
            _log.warning("shardoffload: the ranks cannot share memory here, so they will use the process group.")
        claim = replace(claim, machine=replace(machine, shared_memory=False))
        plan = _plan_beside_other_models(claim, ranks)
        regions = {}
    boxes = regions.pop(_MAILBOXES, None)
    shared = regions

    with _making_room(module, plan, device):
        shards = _allocate_shards(claim, plan, shared, ranks, device, meter)
    allocator = shards[0].allocator
    executors = Executors(device, allocator)
    updater = Updater(layout, device, allocator, executors, meter)
    if device.accelerator:
        landing = Landing(layout, device, allocator, executors, meter)
        transport: Transport = DeviceTransport(ranks, device, landing, meter)
    else:
        transport = _on_host(layout, boxes, ranks, allocator)
    writes = PassWrites(shards, ranks, is_written_for_16_bits(module))
    exchange = Exchange(shards, ranks, device, transport, writes, updater, meter)
    kept = [index for index, placed in enumerate(plan.tiers) if placed.keep_gathered]
    offloading = placement.activations == "cpu" and device.accelerator
    hooks = SavedTensorOffloadContext(device=device) if offloading else None
    engine = Engine(module, layout, exchange, exchange, ranks.sequencer, meter, kept, saved_tensor_hooks=hooks)
    with staying_on(device.cores.near):
        _distribute_parameters(module, shards, ranks, engine)
    _distribute_buffers(module, ranks, device)
    if not device.accelerator:
        defer_large_gradients(module)
        keep_freed_memory()
    hook_into_autograd(engine, device)
    readiness = Readiness(module, shards)
    engine.attach(module, readiness.check)
    engine.guard_calls(module)
    # "auto" plans again before micro-batches start to add up, so it need not leave room for that.
    claim = replace(claim, may_start_accumulating=not claim.is_automatic)
    claim = replace(claim, machine=replace(claim.machine, shared_buckets=frozenset(shared)))
    mover = Mover(shards, allocator, executors, exchange, engine)
    placer = Placer(claim, shards, ranks, device, exchange, engine, mover, updater)
    placer.watch_calls(module)
    hold_interrupts_back()
    return_freed_memory()
    return Sharded(allocator, placer, shards, engine, readiness)


def _plan_beside_other_models(claim: Claim, ranks: Ranks) -> MemoryPlan:
    """All ranks leave the other models as much as any of them has to, and so make the same plan."""
    if not (claim.placement.host_memory or claim.placement.device_memory):
        return claim.plan({})
    try:
        mine, refusal = room_for(claim), None
    except MemoryBudgetError as error:
        mine, refusal = {}, f"The models of a process share one budget. {error}"
    by_rank = ranks.gather("share the budgets with other models", [mine, refusal])
    for _, refusal in by_rank:
        if refusal:
            raise MemoryBudgetError(refusal)
    return claim.plan({tier: max(taken.get(tier, 0) for taken, _ in by_rank) for tier in get_args(Tier)})


def _survey(module: nn.Module, placement: Placement, ranks: Ranks, device: Device, shared_memory: bool) -> Machine:
    """All ranks plan for the poorest of them, and so make the same plan."""
    about_to_be_freed = sum(parameter.nbytes for parameter in module.parameters() if parameter.is_cpu)
    host_memory = available_memory(0 if placement.host_memory else HEADROOM) // ranks.on_this_host + about_to_be_freed
    # A frozen model is there to serve an earlier one that trains. Of two that could train, one may be only an average.
    if not any(parameter.requires_grad for parameter in module.parameters()):
        host_memory -= unallocated_host_bytes()
    if placement.host_memory:
        host_memory = min(host_memory, cast(int, placement.host_memory) // ranks.on_this_host)
    mine = {
        "host_memory": host_memory,
        "ranks_per_host": ranks.on_this_host,
        "device_capacity": device.capacity or 0,
        "peer_access": device.peer_access,
        "tile_elements": device.tile_elements,
        "can_stream": device.copies_beside_the_host,
        **vars(device.rates),
        "threads": device.cores.count,
        "host_bandwidth": device.rates.host_bandwidth / ranks.on_this_host,
    }
    least = ranks.meet("survey the machines", mine, lambda a, b: {key: min(a[key], b[key]) for key in a})
    rates = Rates(**{name: least.pop(name) for name in vars(device.rates)})
    can_share = shared_memory and ranks.shard_size > 1 and ranks.each_replica_is_on_one_host()
    return Machine(device.accelerator, shared_memory=can_share, replicated=ranks.replicas > 1, rates=rates, **least)


_MAILBOXES = -1  # the key of their region, among those of the buckets


def _map_shared_regions(
    layout: Layout, plan: MemoryPlan, ranks: Ranks, device: Device
) -> dict[int, SharedRegion] | None:
    wanted = {
        bucket.index: (bucket.size, resting_dtype(bucket))
        for bucket, placed in zip(layout.buckets, plan.tiers, strict=True)
        if placed.shared(bucket, plan.machine)
    }
    if plan.machine.shared_memory and not device.accelerator:
        wanted[_MAILBOXES] = (SharedMailboxes.bytes_needed(ranks.shard_size, mailbox_bytes(layout)), torch.uint8)
    if not wanted:
        return {}
    sizes = [in_whole_pages(numel * dtype.itemsize) for numel, dtype in wanted.values()]
    mappings = map_shared(ranks, sum(sizes))
    if mappings is None:
        return None
    shared, private = mappings
    with together(ranks, "pin shared memory"):
        everything = tensor_over(shared, sum(sizes), torch.uint8, pinned(shared, device.pin, sizes))
    regions = {}
    for (key, (numel, dtype)), start, size in zip(wanted.items(), accumulate([0, *sizes]), sizes, strict=False):
        regions[key] = SharedRegion(
            values=everything[start : start + size].view(dtype)[:numel].data,
            private=tensor_over(memoryview(private)[start:], numel, dtype, lambda: None),
            drop_private_writes=partial(private.madvise, mmap.MADV_DONTNEED, start, size),
        )
    return regions


def _on_host(layout: Layout, shared: SharedRegion | None, ranks: Ranks, allocator: Allocator) -> HostTransport:
    box_bytes = mailbox_bytes(layout)
    mailboxes = GlooMailboxes(ranks, box_bytes) if shared is None else SharedMailboxes(ranks, box_bytes, shared.values)
    allocator.charge(mailboxes, "cpu", "buffers", all_mailbox_bytes(layout))
    return HostTransport(ranks, mailboxes)


@contextmanager
def _making_room(module: nn.Module, plan: MemoryPlan, device: Device) -> Iterator[None]:
    """A model that is already on the device has the memory that its shards need, so that much of it moves to the host.

    It moves back if the shards cannot be allocated.
    """
    needed = total(plan.planned, "device")
    moved = []
    try:
        for parameter in module.parameters():
            if needed > 0 and not parameter.is_cpu and parameter.device == device.torch_device:
                parameter.data = parameter.data.cpu()
                moved.append(parameter)
                needed -= parameter.nbytes
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They hold the shards that did fit.
        for parameter in moved:
            parameter.data = parameter.data.to(device.torch_device)
        raise


def _allocate_shards(
    claim: Claim, plan: MemoryPlan, shared: dict[int, SharedRegion], ranks: Ranks, device: Device, meter: Meter
) -> list[Shard]:
    shards = []
    with together(ranks, "allocate its shards"), staying_on(device.cores.near):
        make_room_for(claim, plan, device)
        allocator = Allocator(device, plan, claim.placement.disk_path, meter)
        for bucket, placed in zip(claim.layout.buckets, plan.tiers, strict=True):
            if bucket.index in shared:
                own = ranks.own_shard(shared[bucket.index].values)
                resting = allocator.adopt(Storage(own, "cpu", pinned=True), "params")
            else:
                resting = allocator.allocate(placed.params, "params", bucket.shard_size, resting_dtype(bucket))
            weights = WeightShard(bucket, resting, shared.get(bucket.index), ranks.sequencer, allocator)
            if bucket.trainable:
                weights.allocate_master(placed, filled=False)
            shards.append(Shard(bucket, placed, weights, ranks, allocator, device, meter))
            ranks.report_progress()
    return shards


def _distribute_parameters(module: nn.Module, shards: list[Shard], ranks: Ranks, engine: Engine) -> None:
    """One batch at a time, freeing each as it goes, so that no rank needs more than its shards and one."""
    parameters = dict(module.named_parameters())
    on_meta = set(ranks.meet("load rank 0's weights", [name for name, each in parameters.items() if each.is_meta]))
    for shard in shards:
        shard.parameters = [parameters[member.name] for member in shard.layout.members]
        shard.weights.unfilled.update(split.position for split in shard.splits if split.name in on_meta)
        for batch in in_batches(shard.splits, lambda split: split.numel * split.bucket.dtype.itemsize):
            _distribute_values(shard, [split for split in batch if split.name not in on_meta])
            for split in batch:
                parameter = shard.parameters[split.position]
                ShardedParameter.take_over(parameter, shard, split.position, engine)
            ranks.report_progress()
        if shard.layout.size >= 2**18:  # The holes that large ones leave can add up to the whole model.
            return_freed_memory()


def _distribute_values(shard: Shard, splits: list[Split]) -> None:
    wholes = _from_first_rank([shard.parameters[split.position] for split in splits], shard.ranks)
    for split, whole in zip(splits, wholes, strict=True):
        shard.weights.store(split, whole.view(-1)[split.span.start : split.span.stop])


def _distribute_buffers(module: nn.Module, ranks: Ranks, device: Device) -> None:
    """Buffers start as rank 0's, live whole on the device, and are each rank's own from then on."""
    buffers = dict(module.named_buffers())
    on_meta = set(ranks.meet("load rank 0's buffers", [name for name, each in buffers.items() if each.is_meta]))
    present = [buffer for name, buffer in buffers.items() if name not in on_meta]
    # A sparse buffer has no size that the ranks are known to share.
    moved = {each: each.to(device.torch_device, copy=True) for each in present if each.layout != torch.strided}
    for batch in in_batches([each for each in present if each not in moved], lambda each: each.nbytes):
        for buffer, values in zip(batch, _from_first_rank(batch, ranks), strict=True):
            moved[buffer] = values.to(device.torch_device, copy=True)
    replace_buffers(module, moved)


def _from_first_rank(batch: list[Tensor], ranks: Ranks) -> list[Tensor]:
    if ranks.rank == 0:
        values = [tensor.detach().cpu().contiguous() for tensor in batch]
    else:
        values = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in batch]
    broadcast_batch(ranks.broadcast_from_first, values, sending=ranks.rank == 0)
    return values
