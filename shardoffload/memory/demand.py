"""What `device_memory="auto"` knows about the memory that passes need on one device."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from weakref import WeakValueDictionary

from torch import Tensor

from shardoffload.memory.device import Device
from shardoffload.memory.input_sizes import InputSizes, size_of

# The headroom covers fragmentation, and inputs that are a little larger than any before.
_HEADROOM_OF_DEVICE = 0.04
_HEADROOM_OF_NEED = 0.16
_TOLERANCE = 1 + _HEADROOM_OF_NEED / 2  # how far the need may pass what was assumed before anything moves
_LEAST_GROWTH = 1.3  # Room is made in steps of at least this, so that a need that creeps up moves state seldom.
STEPS_REMEMBERED = 32  # at first. Room that no pass has used for so long is filled.
_WORTH_REFILLING = 0.1  # of the device


class Awaited(Enum):
    """What must end before the need is known again."""

    NOTHING = auto()
    FORWARD = auto()
    BACKWARD = auto()


class _Record:
    """The calls of some stretch of time, and the largest need among them."""

    def __init__(self) -> None:
        self.sizes = InputSizes()
        self.need = 0


class Demand:
    """Measures the need: the device's peak, less the lasting state of the models that have a budget on it.

    `assumed` is the need that the present plans should leave room for. It is an overestimate while a pass is awaited.
    """

    def __init__(self, device: Device) -> None:
        self.assumed: float = math.inf
        self.usable: int | None = None  # as it was when the need last settled
        self.has_trained = False
        self._device = device
        self._awaited = Awaited.FORWARD
        self._has_had_a_backward = False  # since one was last awaited
        self._forwards: Counter[Hashable] = Counter()  # by kind, that await a backward
        self._least = 0  # what an optimizer's step needs
        self._lasting: int | None = None  # when the present measurement began
        self._remembered = _Record()
        self._recent = _Record()
        self._period = STEPS_REMEMBERED
        self._steps = 0  # that `_recent` covers
        self._steps_since_forgetting: float = math.inf

    @staticmethod
    def of(device: Device) -> "Demand":
        """It lasts for as long as someone holds it."""
        return _demands.setdefault(device.identity, Demand(device))

    @staticmethod
    def if_any(device: Device) -> "Demand | None":
        return _demands.get(device.identity)

    # Measuring

    def observe(self, lasting: int) -> None:
        """Reads the peak. It is not known how much state there was at the peak if that has changed meanwhile."""
        if self._lasting is not None and (lasting == self._lasting or self._awaited is not Awaited.NOTHING):
            need = self._device.peak_bytes() - min(lasting, self._lasting)
            for record in (self._remembered, self._recent):
                record.need = max(record.need, need)
        if lasting != self._lasting:
            self.restart(lasting)

    def restart(self, lasting: int) -> None:
        self._device.reset_peak()
        self._lasting = lasting

    # What the program does

    def before_call(
        self, kind: Hashable, inputs: Sequence[Tensor], counts: Sequence[int], trains: bool, outermost: bool
    ) -> None:
        """Makes room for a call that may need more than any before, or fills the room that an earlier one left."""
        self._forwards[kind] += trains  # The activations of all of them are kept until the backward.
        size = size_of(inputs, [*counts, self._forwards[kind]])
        self._recent.sizes.note(kind, size)
        growth = self._remembered.sizes.note(kind, size)
        if outermost and growth < math.inf and self._is_time_to_fill(trains):
            self._settle()
        self.has_trained |= trains
        self._expect(growth, Awaited.BACKWARD if trains else Awaited.FORWARD)

    def before_another_model(self) -> None:
        self._expect(math.inf, Awaited.FORWARD)

    def after_backward(self) -> None:
        self._has_had_a_backward = True
        self._forwards.clear()

    def after_failure(self) -> None:
        """A pass that ran out of memory says nothing about the next. Each kind of call is measured again."""
        self._remembered = _Record()
        self._recent = _Record()
        self._forwards.clear()
        self._awaited = Awaited.BACKWARD if self.has_trained else Awaited.FORWARD
        self._has_had_a_backward = False
        self._lasting = None  # The exception still holds the pass's tensors, so measuring starts at the next call.

    def before_step(self, temporaries: int) -> None:
        """The optimizer's own step needs this many bytes."""
        self._least = max(self._least, temporaries)
        self._steps += 1
        self._steps_since_forgetting += 1
        if self._awaited is Awaited.BACKWARD and not self._has_had_a_backward:
            return
        if self._steps >= self._period:
            self._forget_what_has_not_recurred()
        if self._awaited is not Awaited.NOTHING or self._need > self.assumed * _TOLERANCE:
            self._settle()

    # Deciding

    @property
    def _need(self) -> int:
        return max(self._remembered.need, self._least)

    def _is_time_to_fill(self, trains: bool) -> bool:
        """Evaluation and generation go on for a while, with needs that vary, so they keep the room that they have."""
        if self._awaited is Awaited.BACKWARD:
            return self._has_had_a_backward
        only_infers = not self.has_trained and self.assumed == math.inf
        return self._awaited is Awaited.FORWARD and (trains or only_infers)

    def _expect(self, growth: float, awaited: Awaited) -> None:
        expected = math.inf if growth == math.inf else self._remembered.need * growth
        if expected > self.assumed * _TOLERANCE:
            self.assumed = max(expected, self.assumed * _LEAST_GROWTH)
            if self._steps_since_forgetting < 4 * self._period:  # Filling that room did not repay the moves.
                self._period *= 2
            self._steps_since_forgetting = math.inf
        elif self._awaited is Awaited.NOTHING or growth <= 1:
            return
        if awaited is Awaited.BACKWARD:
            self._has_had_a_backward = False
        if self._awaited is not Awaited.BACKWARD:
            self._awaited = awaited

    def _settle(self) -> None:
        self._awaited = Awaited.NOTHING
        self.assumed = self._need
        self.usable = self._device.usable_bytes()

    def _forget_what_has_not_recurred(self) -> None:
        unused = self._remembered.need - self._recent.need
        if self._recent.need and unused > _WORTH_REFILLING * (self.usable or math.inf):
            self._remembered = self._recent
            self._steps_since_forgetting = 0
            self._settle()
        self._recent = _Record()
        self._steps = 0
        self._device.reset_peak()


def budget_beside(need: float, usable: int | None) -> int:
    """What is usable, less headroom."""
    if usable is None:
        return 2**60
    return max(int(usable * (1 - _HEADROOM_OF_DEVICE) - need * _HEADROOM_OF_NEED), 1)


_demands: WeakValueDictionary[Hashable, Demand] = WeakValueDictionary()
