"""What the engine needs from whoever holds the weights and wants the gradients."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.buckets import GradBucket
from shardoffload.memory import Event
from shardoffload.offload.versions import VersionCounters


class Arrival:
    """A bucket's whole weights, on their way to the device.

    `cut` makes the members' views. `arrange`, if given, puts the values in the order that those views expect.
    In place of an event, `coming` may be the call that starts the copy, if starting it now would stop the host.
    """

    def __init__(
        self,
        buffer: Tensor,
        coming: Event | Callable[[], Event],
        cut: Callable[[], list[Tensor]],
        arrange: Callable[[], None] | None = None,
    ) -> None:
        self.buffer = buffer
        self._coming = coming
        self._cut = cut
        self._arrange = arrange

    def start(self) -> None:
        if not isinstance(self._coming, Event):
            self._coming = self._coming()

    def wait(self) -> None:
        """Orders compute after the copy, if it has started. Compute needs that before it drops the buffer, too."""
        if isinstance(self._coming, Event):
            self._coming.wait()

    def make_ready(self) -> None:
        """Compute that is issued after this may use the weights."""
        self.start()
        self.wait()
        if self._arrange:
            self._arrange()
            self._arrange = None

    @cached_property
    def views(self) -> list[Tensor]:
        """One for each member. Backward seldom asks for them."""
        with torch.inference_mode(False):
            return self._cut()

    @property
    def has_escaped(self) -> bool:
        """Whether anything but its own views shares the buffer's storage."""
        return torch_private.count_tensors_on_storage(self.buffer) > 1 + len(self.views)


class WeightSource(Protocol):
    def in_place(self, bucket: int) -> bool:
        """Whether compute reads these weights where they rest, so that dropping them frees nothing."""

    def fetch(self, bucket: int) -> Arrival:
        """Starts bringing the weights, unless that would stop the host. If not in place, they get their own storage."""

    def escaped_while_updating(self) -> list[int]:
        """The buckets in place that an update may still be writing, and of which the program has kept a view."""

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

    def expect_gradients(self) -> None:
        """Hears that a backward has begun."""

    def receive(self, bucket: int, gradients: GradBucket) -> dict[int, Tensor]:
        """Takes a bucket's gradients. Any that it returns, by position, flow on to their anchors."""

    def make_room(self) -> None:
        """Frees the device memory of the gradients that it has received so far."""


class Passes(Protocol):
    """Hears when a forward or a backward starts and ends. They may nest."""

    module_name: str  # where the pass has got to

    def enter(self, phase: str) -> None: ...

    def leave(self, failure: str | None = None) -> None: ...
