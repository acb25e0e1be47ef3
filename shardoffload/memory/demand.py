"""What `device_memory="auto"` knows about the memory that passes need on one device."""

import math
from collections.abc import Hashable
from enum import Enum, auto
from weakref import WeakValueDictionary

from shardoffload.memory.device import Device

# The headroom covers fragmentation, and inputs that are a little larger than any before.
_HEADROOM_OF_DEVICE = 0.04
_HEADROOM_OF_NEED = 0.16
_TOLERANCE = 1 + _HEADROOM_OF_NEED / 2  # how far the need may pass what was assumed before anything moves
_LEAST_GROWTH = 1.3  # Room is made in steps of at least this, so that a need that creeps up moves state seldom.


class Awaited(Enum):
    """What must end before the need is known again."""

    NOTHING = auto()
    FORWARD = auto()
    BACKWARD = auto()


class Demand:
    """Measures the need: the device's peak, less the lasting state of the models on it.

    `assumed` is the need that the present plans leave room for. It is an overestimate while something is `awaited`.
    """

    def __init__(self, device: Device) -> None:
        self.measured = 0
        self.assumed: float = math.inf
        self.awaited = Awaited.FORWARD
        self.usable: int | None = None  # as it was when the need last settled
        self.has_trained = False
        self._device = device
        self._lasting: int | None = None  # when the present measurement began

    @staticmethod
    def of(device: Device) -> "Demand":
        return _demands.setdefault(device.identity, Demand(device))

    def observe(self, lasting: int) -> None:
        """Reads the peak. It is not known how much state there was at the peak if that has changed meanwhile."""
        if self._lasting is not None and (lasting == self._lasting or self.awaited is not Awaited.NOTHING):
            self.measured = max(self.measured, self._device.peak_bytes() - min(lasting, self._lasting))
        if lasting != self._lasting:
            self.restart(lasting)

    def restart(self, lasting: int) -> None:
        self._device.reset_peak()
        self._lasting = lasting

    def expect(self, growth: float, awaited: Awaited) -> None:
        """A call is coming that may need `growth` times as much as any before. It is infinite for a new kind."""
        self.has_trained |= awaited is Awaited.BACKWARD
        expected = math.inf if growth == math.inf else self.measured * growth
        if expected > self.assumed * _TOLERANCE:
            self.assumed = max(expected, self.assumed * _LEAST_GROWTH)
        elif self.awaited is Awaited.NOTHING or growth <= 1:
            return
        if self.awaited is not Awaited.BACKWARD:
            self.awaited = awaited

    def settle(self) -> None:
        """The awaited pass has been measured, so the room that was made for it can be filled."""
        if self.awaited is not Awaited.NOTHING or self.measured > self.assumed * _TOLERANCE:
            self.awaited = Awaited.NOTHING
            self.assumed = self.measured
            self.usable = self._device.usable_bytes()


def budget_beside(need: float, usable: int | None) -> int:
    """What is usable, less headroom."""
    if usable is None:
        return 2**60
    return max(int(usable * (1 - _HEADROOM_OF_DEVICE) - need * _HEADROOM_OF_NEED), 1)


_demands: WeakValueDictionary[Hashable, Demand] = WeakValueDictionary()
