"""The ways to spend a device's spare memory that the planner compares."""

from collections.abc import Iterator
from dataclasses import replace

from shardoffload.plan import costs
from shardoffload.plan.costs import BucketTiers
from shardoffload.plan.layout import BucketLayout
from shardoffload.plan.ledger import Ledger
from shardoffload.plan.placement import Tier

_WHOLE = ("params", "grads", "optimizer")
# Byte for byte, weights and gradients save traffic in every micro-batch, and a whole bucket saves its update. Each
# way first promotes these kinds for a share of the buckets, and then as many whole buckets as still fit.
_FIRST_CHOICES: list[tuple[tuple[str, ...], float]] = [
    ((), 0.0),
    (("params",), 1.0),
    (("params",), 0.5),
    (("grads",), 1.0),
    (("grads",), 0.5),
    (("params", "grads"), 1.0),
]
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_Stage = tuple[tuple[str, ...], list[BucketLayout]]  # the kinds to promote, and of which buckets


def promotions(start: Ledger, limit: int) -> Iterator[Ledger]:
    """Placements that each hold at most `limit` bytes on the device, unless `start` holds more already."""
    layout = start.layout
    everything = Ledger(layout, [_promoted(start, bucket, _WHOLE) for bucket in layout.buckets], start.machine)
    if everything.total("device") <= limit:
        keep_gathered(everything, "device", limit)
        yield everything
        return
    # Any first few of these are spread evenly over the model, so that the others' copies have compute to hide behind.
    spread = sorted(layout.buckets, key=lambda bucket: bucket.index * _GOLDEN_RATIO % 1)
    leftovers = [(("params",), spread), (("grads",), spread)]
    ways: list[list[_Stage]] = [
        [(kinds, spread[: round(share * len(spread))]), (_WHOLE, spread), *leftovers] for kinds, share in _FIRST_CHOICES
    ]
    # A bucket that is split between the device and the host needs buffers on both, which a small host may not have.
    ways.append([(_WHOLE, spread)])
    for stages in ways:
        ledger = Ledger(layout, start.tiers, start.machine)
        for kinds, buckets in stages:
            for bucket in buckets:
                _move_if_it_fits(ledger, bucket, _promoted(ledger, bucket, kinds), "device", limit)
        keep_gathered(ledger, "device", limit)
        yield ledger


def keep_gathered(ledger: Ledger, tier: Tier, limit: int) -> None:
    """Fills the tier where compute runs with weights that backward would otherwise gather again."""
    for bucket in reversed(ledger.layout.buckets):
        placed = ledger.tiers[bucket.index]
        if costs.gathers(ledger.layout, bucket, placed, ledger.machine) > 1:
            _move_if_it_fits(ledger, bucket, replace(placed, keep_gathered=True), tier, limit)


def can_move(ledger: Ledger, bucket: BucketLayout, kind: str) -> bool:
    """Weights that have been put in shared memory stay there, because other ranks read them."""
    return kind != "params" or bucket.index not in (ledger.machine.shared_buckets or ())


def _promoted(ledger: Ledger, bucket: BucketLayout, kinds: tuple[str, ...]) -> BucketTiers:
    if not bucket.trainable and kinds != _WHOLE:  # Its other kinds take no room, and would mislead if it is unfrozen.
        kinds = _WHOLE if "params" in kinds else ()
    moved = {kind: "device" for kind in kinds if can_move(ledger, bucket, kind)}
    return replace(ledger.tiers[bucket.index], **moved)  # type: ignore[arg-type]


def _move_if_it_fits(ledger: Ledger, bucket: BucketLayout, placed: BucketTiers, tier: Tier, limit: int) -> None:
    before = ledger.tiers[bucket.index]
    if placed != before:
        ledger.move(bucket, placed)
        if ledger.total(tier) > limit:
            ledger.move(bucket, before)
