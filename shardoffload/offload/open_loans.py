"""The loans that are open in one model."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from torch import Tensor, nn

from shardoffload import torch_private
from shardoffload.offload.interfaces import GradientSink, WeightSource
from shardoffload.offload.lent import Lender, LentWeight
from shardoffload.offload.loan import Loan, Slot, reclaim, slots_of, track
from shardoffload.plan import BucketLayout, Layout

# It is given a bucket, whether its loan was made for a recomputation, and that loan's gradients by position.
Receive = Callable[[int, bool, dict[int, Tensor]], dict[int, Tensor]]


class OpenLoans:
    """Owns at most one loan of each bucket. When one ends, the source hears of what was written during it.

    A loan outlasts its unit's call, so that neighbours in one bucket share it.
    """

    def __init__(
        self, model: nn.Module, layout: Layout, source: WeightSource, sink: GradientSink, receive: Receive
    ) -> None:
        self._source = source
        self._sink = sink
        self._receive = receive
        self._slots = [slots_of(model, bucket) for bucket in layout.buckets]
        self.lenders = [self._lenders_of(model, bucket) for bucket in layout.buckets]
        self._loans: dict[int, Loan] = {}
        self._taken_slots: list[Slot] = []  # by `torch.func.functional_call`, when their loans ended

    def __contains__(self, bucket: int) -> bool:
        return bucket in self._loans

    def weight(self, bucket: int, position: int) -> LentWeight:
        return self._loans[bucket].weights[position]

    def open(self, bucket: int, views: Sequence[Tensor], for_a_call: bool) -> None:
        # A loop over `parameters()` would meet a tied weight twice if borrowing it changed what its other slots hold.
        slots = [slot for slot in self._slots[bucket] if for_a_call or not slot.is_tied]
        self._loans[bucket] = Loan(self.lenders[bucket], views, slots)
        self._track(bucket, *self._loans[bucket].weights)

    def held(self, ignoring: Collection[int]) -> list[int]:
        """The buckets whose weights the program holds. Ending their loans would free nothing, and hide its writes."""
        return [bucket for bucket, loan in self._loans.items() if bucket not in ignoring and loan.is_held()]

    def end_all_but(self, keep: Collection[int]) -> None:
        ended = {bucket: self._loans.pop(bucket) for bucket in list(self._loans) if bucket not in keep}
        for loan in ended.values():
            self._taken_slots += loan.end()
        for bucket, loan in ended.items():
            for position, count in loan.writes().items():
                self._source.keep_write(bucket, position, loan.weights[position].detach(), count)

    def reclaim_slots(self) -> None:
        """Once no call is in progress, whatever took a slot has given it back."""
        while self._taken_slots:
            reclaim(self._taken_slots.pop())

    def _lenders_of(self, model: nn.Module, bucket: BucketLayout) -> list[Lender]:
        versions = self._source.versions(bucket.index)
        track_in_bucket = partial(self._track, bucket.index)
        return [
            Lender(member.name, model.get_parameter(member.name), position, versions, track_in_bucket)
            for position, member in enumerate(bucket.members)
        ]

    def _track(self, bucket: int, *weights: LentWeight) -> None:
        track(weights, self._sink.anchors(bucket), partial(self._receive, bucket, torch_private.in_backward()))
