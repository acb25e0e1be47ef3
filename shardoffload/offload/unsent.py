"""Gradients that backward has made, and that have yet to go to the sink."""

import torch
from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.offload.interfaces import GradientSink, Passes
from shardoffload.plan import Layout


class UnsentGradients:
    """Owns whole gradients from the moment that autograd hands them over until the sink has them.

    A bucket normally goes as soon as its gradients are done. If the sink allows it, two kinds wait. Small ones wait
    until there is enough to be worth an exchange. Those from a reentrant checkpoint wait until backward leaves the
    unit, because each checkpoint is a backward of its own, and the next may add to the same bucket.
    """

    def __init__(self, layout: Layout, sink: GradientSink, passes: Passes) -> None:
        self._layout = layout
        self._sink = sink
        self._passes = passes
        self._buckets: dict[int, GradBucket] = {}

    def of(self, bucket: int) -> GradBucket:
        """What has been collected for the bucket so far. Whatever is added to it will be sent."""
        if bucket not in self._buckets:
            layout = self._layout.buckets[bucket]
            self._buckets[bucket] = GradBucket.from_layout(layout, torch.empty(0), destination=bucket)
        return self._buckets[bucket]

    def receive(self, bucket: int, by_position: dict[int, Tensor], more_may_follow: bool) -> dict[int, Tensor]:
        """Takes a loan's gradients, and returns those that the sink wants autograd to pass on."""
        if not by_position and bucket not in self._buckets:
            return {}
        others = self._waiting_besides((bucket,))
        too_small = not self._are_worth_sending([*others, bucket])
        must_wait = self._sink.can_wait and (too_small or more_may_follow)
        if must_wait:
            self._sink.make_room()
        for position, gradient in by_position.items():
            # Autograd may pass the same tensor on as an activation's gradient, and a later kernel may overwrite it.
            self.of(bucket).check_in(position, gradient.clone() if must_wait else gradient)
        if not too_small:
            for other in others:
                self._send(other)
        return {} if must_wait else self._send(bucket)

    def deposit(self, bucket: int, position: int, gradient: Tensor) -> None:
        """Takes one gradient that came by no loan. It waits, since those of one bucket tend to come together."""
        for other in self._waiting_besides((bucket,)):
            self._send(other)
        self.of(bucket).check_in(position, gradient)

    def send_all_but(self, buckets: tuple[int, ...]) -> None:
        """Backward has come to the unit that has these buckets, so the others are as complete as they will get."""
        others = self._waiting_besides(buckets)
        if self._are_worth_sending(others):
            for other in others:
                self._send(other)

    def send_all(self) -> None:
        for bucket in sorted(self._buckets, reverse=True):
            self._send(bucket)

    def discard(self) -> None:
        self._buckets.clear()

    def _waiting_besides(self, buckets: tuple[int, ...]) -> list[int]:
        """Leaves out those that hold only deferred gradients, whose loans backward has yet to reach."""
        return [each for each, held in self._buckets.items() if each not in buckets and held.checked_in]

    def _are_worth_sending(self, buckets: list[int]) -> bool:
        return sum(self._layout.buckets[each].size for each in buckets) >= self._sink.worth_sending

    def _send(self, bucket: int) -> dict[int, Tensor]:
        self._passes.module_name = self._layout.buckets[bucket].units[0]
        return self._sink.receive(bucket, self._buckets.pop(bucket))
