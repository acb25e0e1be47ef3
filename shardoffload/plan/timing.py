"""Predicts how long a step takes beside an accelerator, from the schedule and the machine's rates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardoffload.plan import costs, loads, schedule
from shardoffload.plan.costs import BucketTiers, Machine
from shardoffload.plan.layout import Layout
from shardoffload.plan.loads import Load, UpdatePart

_STREAMED_SHARES = [tenths / 10 for tenths in range(11)]


@dataclass(frozen=True)
class Workload:
    """What one rank computes in a step. The defaults stand in until a step has been seen."""

    tokens: int = 2048  # in a micro-batch
    micro_batches: int = 1
    recomputes: bool = True  # whether backward runs the forward again
    trains: bool = True
    flops_per_token: float | None = None  # of a forward. Default: two for each weight that is more than a table.


@dataclass(frozen=True)
class Phase:
    """A stretch of a step in which everything overlaps, and that occurs `times` in it."""

    name: str
    times: int
    load: Load
    busy: dict[str, float]  # seconds by resource

    @property
    def seconds(self) -> float:
        return self.times * max(self.busy.values())

    @property
    def limit(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


@dataclass(frozen=True)
class Prediction:
    phases: list[Phase]
    compute_seconds: float  # of forward and backward alone

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def traffic(self) -> Load:
        return +loads.added(loads.scaled(phase.load, phase.times) for phase in self.phases)


def predict(
    layout: Layout, tiers: Sequence[BucketTiers], machine: Machine, workload: Workload, replicas: int = 1
) -> Prediction:
    """One rank's step with `shardoffload.AdamW`."""
    machine = replace(machine, accumulates=workload.micro_batches > 1)
    forward_seconds, backward_seconds = _compute_seconds(layout, machine, workload)

    last_share = _share_of_the_last_unit(layout)

    def phase(name: str, times: int, load: Load, compute_seconds: float) -> Phase:
        # Nothing is left to bring while forward is at the last unit, and no gradient is ready while backward is.
        idle = compute_seconds * last_share
        busy = loads.seconds_by_resource(load, machine.rates, compute_seconds - idle)
        return Phase(name, times, load, {resource: idle + seconds for resource, seconds in busy.items()})

    forward = loads.added(loads.gather(each, tiers[each.index], machine) for each in layout.buckets)
    if not (workload.trains and any(bucket.trainable for bucket in layout.buckets)):
        return Prediction([phase("forward", workload.micro_batches, forward, forward_seconds)], forward_seconds)

    first_backward = schedule.backward_load(layout, tiers, machine, adding=False)
    alone = phase("", 1, first_backward, backward_seconds).seconds
    core_bandwidth = machine.rates.cores((first_backward["to_device"] + first_backward["to_host"]) / alone)
    deferred = schedule.deferred_buckets(layout, tiers, machine, alone, max(core_bandwidth, 1.0))
    updates, commits = _update_loads(layout, tiers, machine, deferred)
    # The cores and the link take tiles as they come free, which settles on the share that ends soonest.
    shared_out = (phase("update and forward", 1, forward + each, forward_seconds) for each in updates)
    phases = [min(shared_out, key=lambda each: each.seconds)]
    phases.append(phase("backward", 1, first_backward + commits, backward_seconds))
    if workload.micro_batches > 1:
        later_backward = schedule.backward_load(layout, tiers, machine, adding=True)
        phases.append(phase("later forwards", workload.micro_batches - 1, forward, forward_seconds))
        phases.append(phase("later backwards", workload.micro_batches - 1, later_backward, backward_seconds))
    phases += _unhidden(layout, tiers, machine, replicas, workload.micro_batches)
    return Prediction(phases, workload.micro_batches * (forward_seconds + backward_seconds))


def _compute_seconds(layout: Layout, machine: Machine, workload: Workload) -> tuple[float, float]:
    """Of one forward and one backward. Backward multiplies once for the inputs, and once for trainable weights."""
    multiplied = [bucket for bucket in layout.buckets if bucket.read_in_backward] or list(layout.buckets)
    weights = sum(bucket.size for bucket in multiplied)
    trainable_share = sum(bucket.size for bucket in multiplied if bucket.trainable) / weights
    forward = workload.tokens * (workload.flops_per_token or 2 * weights) / machine.rates.flops
    return forward, forward * (1 + trainable_share + workload.recomputes)


def _share_of_the_last_unit(layout: Layout) -> float:
    multiplied = [bucket for bucket in layout.buckets if bucket.read_in_backward]
    last = sum(bucket.size for bucket in multiplied if layout.last_unit in bucket.units)
    return last / max(sum(bucket.size for bucket in multiplied), 1)


def _update_loads(
    layout: Layout, tiers: Sequence[BucketTiers], machine: Machine, deferred: frozenset[int]
) -> tuple[list[Load], Load]:
    """The load before and during forward, for each share that could be streamed, and that of the commits."""
    fixed: Load = Counter()
    by_cores: Load = Counter()
    by_device: Load = Counter()
    commits: Load = Counter()
    trainable = [bucket.index for bucket in layout.buckets if bucket.trainable]
    for index, part in schedule.order_of_updates(trainable, deferred):
        bucket = layout.buckets[index]
        placed = tiers[index]
        if part is UpdatePart.COMMIT:
            commits.update(loads.update(bucket, placed, machine, part, on_device=False))
        elif placed.optimizer == "device" or not machine.cores_update:
            fixed.update(loads.update(bucket, placed, machine, part, on_device=True))
        elif "disk" in (placed.params, placed.grads, placed.optimizer) or not machine.streams_updates:
            fixed.update(loads.update(bucket, placed, machine, part, on_device=False))
        else:
            by_cores.update(loads.update(bucket, placed, machine, part, on_device=False))
            by_device.update(loads.update(bucket, placed, machine, part, on_device=True))
    shares = _STREAMED_SHARES if by_cores else [0]
    return [fixed + loads.scaled(by_device, share) + loads.scaled(by_cores, 1 - share) for share in shares], commits


def _unhidden(
    layout: Layout, tiers: Sequence[BucketTiers], machine: Machine, replicas: int, micro_batches: int
) -> list[Phase]:
    """What has no compute beside it: the last gradient's way to the host, and averaging the replicas."""
    trainable = [bucket for bucket in layout.buckets if bucket.trainable]
    last = loads.backward(layout, trainable[0], tiers[trainable[0].index], machine, adding=False, streamed=True)
    link_seconds = last["to_host"] / machine.rates.link
    phases = [Phase("the last gradient", micro_batches, Counter(), {"the link": link_seconds})] if link_seconds else []
    if replicas > 1:
        gradients = sum(each.shard_size * costs.gradient_dtype(each, machine).itemsize for each in trainable)
        load = Counter(between_replicas=2 * gradients * (replicas - 1) // replicas)
        phases.append(Phase("averaging the replicas", 1, load, loads.seconds_by_resource(load, machine.rates)))
    return phases
