"""What each part of a step asks of the machine's resources, bucket by bucket."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

from shardoffload.plan import costs
from shardoffload.plan.costs import BucketTiers, Machine
from shardoffload.plan.layout import BucketLayout, Layout, master_dtype
from shardoffload.plan.rates import Rates

# Bytes by route: "to_device", "to_host", "sent", "between_replicas", "disk_read" and "disk_written". Also "cores" and
# "device", the bytes that each processor's kernels read and write.
Load = Counter[str]


class UpdatePart(Enum):
    """See Note [Deferred commits]."""

    WHOLE = auto()
    URGENT = auto()
    COMMIT = auto()


def added(loads: Iterable[Load]) -> Load:
    total: Load = Counter()
    for load in loads:
        total.update(load)
    return total


def scaled(load: Load, factor: float) -> Load:
    return Counter({route: round(nbytes * factor) for route, nbytes in load.items()})


def seconds_by_resource(load: Load, rates: Rates, compute_seconds: float = 0.0) -> dict[str, float]:
    """How long each resource is busy. They work side by side, so the longest is the time that it all takes."""
    copied = load["to_device"] + load["to_host"]
    return {
        "compute": compute_seconds + load["device"] / rates.device_bandwidth,
        "the link": max(load["to_device"], load["to_host"]) / rates.link,
        # This is the time in which `Rates.cores` moves those bytes beside those copies.
        "the host's cores and memory": load["cores"] / rates.cores() + copied / rates.host_bandwidth,
        "the network": (load["sent"] + load["between_replicas"]) / rates.network,
        "the disk": (load["disk_read"] + load["disk_written"]) / rates.disk,
    }


def gather(bucket: BucketLayout, placed: BucketTiers, machine: Machine) -> Load:
    """Bringing the weights once."""
    if placed.in_place(bucket, machine):
        return Counter()
    load = Counter(costs.gather_traffic(bucket, placed, machine))
    resting = bucket.shard_size * costs.resting_dtype(bucket).itemsize
    if placed.params == "disk":
        load["disk_read"] += resting
    if load["to_device"] and (placed.params == "disk" or resting != costs.shard_bytes(bucket)):
        load["cores"] += resting + load["to_device"]  # They are cast into a pinned buffer first.
    return load


def backward(
    layout: Layout, bucket: BucketLayout, placed: BucketTiers, machine: Machine, adding: bool, streamed: bool
) -> Load:
    """Bringing the weights again, and landing the gradient. A `streamed` one is widened and added on the device."""
    load = scaled(gather(bucket, placed, machine), costs.gathers(layout, bucket, placed, machine) > 1)
    if not bucket.trainable:
        return load
    narrow = costs.shard_bytes(bucket)
    resting = bucket.shard_size * costs.gradient_dtype(bucket, machine).itemsize
    load["sent"] += narrow * (bucket.shards - 1)
    if placed.grads == "disk":
        load.update(disk_read=adding * resting, disk_written=resting)
    if placed.grads == "device" or not machine.accelerator:
        return load
    if placed.grads == "cpu" and resting == narrow and not adding:
        load["to_host"] += narrow
    elif placed.grads == "cpu" and streamed:
        load.update(to_device=adding * resting, to_host=resting)
    else:
        load.update(to_host=narrow, cores=narrow + (1 + adding) * resting)
    return load


def update(bucket: BucketLayout, placed: BucketTiers, machine: Machine, part: UpdatePart, on_device: bool) -> Load:
    """An AdamW step by the device or by the cores. Operands that rest on the other side cross the link."""
    wide = bucket.shard_size * master_dtype(bucket.dtype).itemsize
    gradient = bucket.shard_size * costs.gradient_dtype(bucket, machine).itemsize
    commits = part is not UpdatePart.URGENT
    # Each operand's tier, and the bytes of it that are read and written.
    operands = [(placed.grads, gradient, 0), (placed.optimizer, 2 * wide, commits * 2 * wide)]
    if not placed.needs_master(bucket):
        operands.append((placed.params, wide, wide))
    else:
        operands.append((placed.optimizer, wide, commits * wide))
        if part is not UpdatePart.COMMIT:
            recast = costs.shard_bytes(bucket)
            operands.append((placed.params, recast * (placed.params == "disk"), recast))  # The disk reads it first.
    inward, outward = ("to_device", "to_host") if on_device else ("to_host", "to_device")
    load: Load = Counter()
    for tier, read, written in operands:
        load["device" if on_device else "cores"] += read + written
        if tier == "disk":
            load.update(disk_read=read, disk_written=written)
        if (tier == "device") != on_device:
            load.update({inward: read, outward: written})
    return load
