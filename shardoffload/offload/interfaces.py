"""What the engine needs from whoever holds the weights and wants the gradients."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.memory import Event
from shardoffload.offload.versions import VersionCounters


class Arrival:
    """A bucket's whole weights, on their way to the device.

    `cut` makes the members' views. `arrange`, if given, puts the values in the order that those views expect.
    """

    def __init__(
        self, buffer: Tensor, event: Event, cut: Callable[[], list[Tensor]], arrange: Callable[[], None] | None = None
    ) -> None:
        self.buffer = buffer
        self.event = event  # Compute waits for it before it drops the buffer, too.
        self._cut = cut
        self._arrange = arrange

    def make_ready(self) -> None:
        """Compute that is issued after this may use the weights."""
        self.event.wait()
        if self._arrange:
            self._arrange()
            self._arrange = None

    @cached_property
    def views(self) -> list[Tensor]:
        """One for each member. Backward seldom asks for them."""
        with torch.inference_mode(False):
            return self._cut()


class WeightSource(Protocol):
    def in_place(self, bucket: int) -> bool:
        """Whether compute reads these weights where they rest, so that dropping them frees nothing."""

    def fetch(self, bucket: int) -> Arrival:
        """Starts bringing the weights. Unless they are in place, they get a storage of their own."""

    def edition(self, bucket: int) -> object:
        """Two are equal only if the weights were not written in between."""

    def versions(self, bucket: int) -> VersionCounters: ...

    def keep_write(self, bucket: int, position: int, values: Tensor, count: int) -> None:
        """A lent weight was written `count` times, and now has these values. Later fetches must bring them."""


class GradientSink(Protocol):
    can_wait: bool  # whether gradients may come later than autograd made them. If so, they leave its graph for good.
    worth_sending: int  # elements. Smaller buckets wait for the next ones.

    def anchors(self, bucket: int) -> Sequence[Tensor]:
        """For each member, the tensor that autograd should think its lent weights came from."""

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        """Takes a bucket's gradients. Any that it returns, by position, flow on to their anchors."""

    def make_room(self) -> None:
        """Frees the device memory of the gradients that it has received so far."""


class Passes(Protocol):
    """Hears when a forward or a backward starts and ends. They may nest."""

    module_name: str  # where the pass has got to

    def enter(self, phase: str) -> None: ...

    def leave(self, failure: str | None = None) -> None: ...
