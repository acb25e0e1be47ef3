"""Writes to weights that are made inside a forward or backward.

There each rank writes its own temporary copy. The result is set aside, so that the rest of the pass sees it. When the
region ends the ranks compare results, and either all of them change their shards, or none does.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor

from shardoffload.buckets import digest
from shardoffload.comm import Ranks
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.piece import Split

# What the ranks wrote to one weight: how many of them did, and the digest of each shard's range, if all got the same.
Outcome = dict[str, Any]


class PassWrites:
    """Owns, on the host, the whole new values of the weights that this rank has written in the open region."""

    def __init__(self, shards: list[Shard], ranks: Ranks, written_for_16_bits: bool) -> None:
        self._shards = shards
        self._ranks = ranks
        self._written_for_16_bits = written_for_16_bits
        self._values: dict[int, dict[int, Tensor]] = defaultdict(dict)  # by bucket and position

    def __bool__(self) -> bool:
        return bool(self._values)

    def keep(self, bucket: int, position: int, values: Tensor) -> None:
        self._values[bucket][position] = values.to("cpu", copy=True).contiguous()

    def keep_uncounted(self, bucket: int) -> None:
        """No counter sees a write by NumPy, or through a view's `.data`. On shared weights it leaves private pages."""
        shard = self._shards[bucket]
        shared = shard.weights.shared
        if not shared or not shared.has_private_writes():
            return
        self._values.setdefault(bucket, {})  # Even if no value has changed, the pages must follow the shards again.
        for position, member in enumerate(shard.layout.members):
            span = slice(member.span.start, member.span.stop)
            if digest(shared.private[span]) != digest(shared.values[span]):
                self.keep(bucket, position, shared.private[span])

    def apply_to(self, bucket: int, flat: Tensor) -> None:
        """Repeats the writes on weights that have been gathered again."""
        for position, values in self._values.get(bucket, {}).items():
            span = self._shards[bucket].layout.members[position].span
            flat[span.start : span.stop].copy_(values.view(-1))

    def settle(self) -> None:
        """Every rank must call it. A write that only some made is accepted if it changed nothing."""
        mine = {
            f"{bucket} {position}": {"writers": 1, "digests": self._digests(self._shards[bucket].splits[position], new)}
            for bucket, by_position in self._values.items()
            for position, new in by_position.items()
        }
        outcomes = self._ranks.meet("compare the weights that were written", mine, _merge)
        splits = {key: self._split(key) for key in sorted(outcomes)}
        for split in splits.values():
            self._require_enough_precision(split)
        disputed = [split.name for key, split in splits.items() if not self._is_agreed(split, outcomes[key])]
        disputed = self._ranks.meet("accept the weights that were written", disputed, lambda a, b: a or b)
        if disputed:
            raise RuntimeError(
                f"'{disputed[0]}' was modified in place during a forward or backward, and not in the same way on all "
                "ranks, so no weight was changed. Make the same write on every rank, or keep such values in a buffer."
            )
        for bucket, by_position in self._values.items():
            shard = self._shards[bucket]
            for position, values in by_position.items():
                split = shard.splits[position]
                shard.weights.store_changes(split, values.view(-1)[split.span.start : split.span.stop])

    def forget(self, failed: bool) -> None:
        for bucket in self._values:
            self._shards[bucket].weights.reset_copies(undo=failed)
        self._values.clear()

    def _split(self, key: str) -> Split:
        bucket, position = map(int, key.split())
        return self._shards[bucket].splits[position]

    def _require_enough_precision(self, split: Split) -> None:
        """A frozen weight that a forward writes is usually a moving average, whose small steps would round away."""
        bucket = split.bucket
        frozen = not self._shards[bucket.index].parameters[split.position].requires_grad
        if frozen and bucket.compute_dtype.itemsize < bucket.dtype.itemsize and not self._written_for_16_bits:
            raise RuntimeError(
                f"The frozen '{split.name}' was written during a forward, where it is a {bucket.compute_dtype} copy "
                "in which small changes are lost, so no weight was changed. Write it between steps, keep it in a "
                "buffer, or pass compute_dtype=None and use autocast."
            )

    def _digests(self, split: Split, values: Tensor) -> list[int]:
        spans = map(split.span_on, range(self._ranks.shard_size))
        return [digest(values.view(-1)[span.start : span.stop]) for span in spans]

    def _is_agreed(self, split: Split, outcome: Outcome) -> bool:
        if outcome["digests"] is None or outcome["writers"] == self._ranks.size:
            return outcome["digests"] is not None
        present = self._shards[split.bucket.index].weights.load(split, writing=False).to(split.bucket.compute_dtype)
        return digest(present) == outcome["digests"][self._ranks.shard_rank]


def _merge(mine: dict[str, Outcome], theirs: dict[str, Outcome]) -> dict[str, Outcome]:
    merged = mine | theirs
    for key in mine.keys() & theirs.keys():
        digests = mine[key]["digests"] if mine[key]["digests"] == theirs[key]["digests"] else None
        merged[key] = {"writers": mine[key]["writers"] + theirs[key]["writers"], "digests": digests}
    return merged
