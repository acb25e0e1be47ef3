"""Which buckets are on the device: the ones in use, and the ones that came next last time."""

import weakref
from collections.abc import Collection, Hashable
from itertools import pairwise

from shardoffload.offload.interfaces import Arrival, WeightSource


class Parked:
    """Weights left on the device between forward and backward. The graph owns them, so they go with it."""

    def __init__(self, arrivals: dict[int, Arrival]) -> None:
        self.arrivals = arrivals


class Residency:
    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._arrivals: dict[int, Arrival] = {}
        self._successors: dict[Hashable, tuple[int, ...]] = {}
        self._stop: Hashable = None
        self._parked: weakref.WeakSet[Parked] = weakref.WeakSet()
        self.current: tuple[int, ...] = ()

    def fetch(self, bucket: int) -> Arrival:
        if bucket not in self._arrivals:
            self._arrivals[bucket] = self._source.fetch(bucket)
        return self._arrivals[bucket]

    def move_to(self, stop: Hashable, buckets: tuple[int, ...], keep: Collection[int]) -> None:
        """Drops all but `keep`, then fetches this stop's buckets and prefetches its successor's."""
        self._successors[self._stop] = self.current = buckets
        self._stop = stop
        self._drop_all_but(keep)
        for bucket in (*buckets, *self._successors.get(stop, ())):
            self.fetch(bucket)

    def expect(self, route: list[tuple[Hashable, tuple[int, ...]]]) -> None:
        """Guesses the stops of a first pass, which would otherwise prefetch nothing."""
        self._successors.update((stop, buckets) for (stop, _), (_, buckets) in pairwise(route))

    def finish(self, keep: Collection[int]) -> None:
        self._successors.pop(self._stop, None)
        self._stop, self.current = None, ()
        self._drop_all_but(keep)

    def park(self, buckets: Collection[int]) -> Parked:
        self._parked.add(parked := Parked({each: self._arrivals[each] for each in buckets if each in self._arrivals}))
        return parked

    def unpark(self, keep: bool) -> None:
        """Backward keeps what was parked for it. Another forward needs the room, and may see new weights."""
        for parked in self._parked:
            if keep:
                self._arrivals = parked.arrivals | self._arrivals
            parked.arrivals = {}
        self._parked.clear()

    def _drop_all_but(self, keep: Collection[int]) -> None:
        for bucket in [each for each in self._arrivals if each not in keep]:
            self._arrivals.pop(bucket).wait()
