"""Which buckets are on the device: the ones in use, the ones that stay, and the ones that came next last time."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import pairwise

from torch import UntypedStorage

from shardoffload.meter import Meter
from shardoffload.offload.interfaces import Arrival, WeightSource
from shardoffload.plan import Layout

Buckets = tuple[int, ...]
Stop = tuple[str, bool]  # a unit, and whether it is backward that has come to it


class Parked:
    """Weights left on the device between forward and backward. The graph owns them, so they go with it."""

    def __init__(self, arrivals: dict[int, Arrival]) -> None:
        self.arrivals = arrivals


class Residency:
    """Buckets that are `kept` stay from their first use to the end of backward.

    So do `resident` ones, which also make no others leave when their unit starts.
    """

    def __init__(
        self, layout: Layout, source: WeightSource, meter: Meter, kept: Collection[int], resident: Collection[int]
    ) -> None:
        self._layout, self._source, self._meter = layout, source, meter
        self._resident = {*resident, *filter(source.in_place, range(len(layout.buckets)))}
        self._kept = self._resident.union(kept)
        # One loan for all uses of a tied weight means one gradient, and one reduction.
        self._kept_in_forward = self._kept.union(bucket.index for bucket in layout.buckets if bucket.tied)
        self._neighbours: dict[tuple[str, ...], Buckets] = defaultdict(tuple)
        for bucket in layout.buckets:
            self._neighbours[bucket.units] += (bucket.index,)

        self._arrivals: dict[int, Arrival] = {}
        self._successors: dict[Stop | None, Buckets] = {}
        self._stop: Stop | None = None
        self._current: Buckets = ()
        self._fetched: weakref.WeakKeyDictionary[UntypedStorage, tuple[int, object]]  # bucket and edition
        self._fetched = weakref.WeakKeyDictionary()
        self._parked: weakref.WeakSet[Parked] = weakref.WeakSet()

    def expect(self, module_names: Iterable[str]) -> None:
        """Guesses that units run in this order, so that the first pass can prefetch too."""
        forward: dict[Buckets, Stop] = {}
        for name in module_names:
            if self.is_a_move(buckets := self._layout.units.get(name, ())):
                forward.setdefault(buckets, (name, False))
        backward: dict[Buckets, Stop] = {}
        for bucket in (self._layout.buckets[index] for buckets in reversed(forward) for index in buckets):
            if bucket.read_in_backward and not bucket.tied and bucket.index not in self._resident:
                unit, buckets = self.needed_with(bucket.index)
                backward[buckets] = unit, True
        for route in forward, backward:
            self._successors.update((route[here], following) for here, following in pairwise(route))

    def needed_with(self, bucket: int) -> tuple[str, Buckets]:
        """The unit that backward has come to when it asks for this bucket, and all that it will ask for there."""
        units = self._layout.buckets[bucket].units
        return units[-1], self._neighbours[units]

    def take(self, bucket: int) -> Arrival:
        """The weights, ready for compute."""
        with self._meter.waiting("gather"):
            (arrival := self._fetch(bucket)).wait()
        return arrival

    def is_a_move(self, buckets: Buckets) -> bool:
        return buckets != self._current and not self._resident.issuperset(buckets)

    def staying(self, in_backward: bool) -> set[int]:
        return self._kept if in_backward else self._kept_in_forward

    def move_to(self, stop: Stop, buckets: Buckets, keep: Collection[int]) -> None:
        """Drops all but `keep`, then fetches this stop's buckets and prefetches its successor's."""
        self._successors[self._stop] = self._current = buckets
        self._stop = stop
        with self._meter.waiting("gather"):
            self._drop_all_but(keep)
            for bucket in (*buckets, *self._successors.get(stop, ())):
                self._fetch(bucket)

    def finish(self, keep: Collection[int]) -> None:
        self._successors.pop(self._stop, None)
        self._stop, self._current = None, ()
        self._drop_all_but(keep)

    def park(self) -> Parked:
        """Sets aside what stays for backward, and the last unit's weights, which it needs first."""
        wanted = self._kept_in_forward.union(self._current)
        self._parked.add(parked := Parked({at: each for at, each in self._arrivals.items() if at in wanted}))
        return parked

    def unpark(self, keep: bool) -> None:
        """Backward keeps what was parked for it. Another forward needs the room, and may see new weights."""
        for parked in self._parked:
            if keep:
                self._arrivals = parked.arrivals | self._arrivals
            parked.arrivals = {}
        self._parked.clear()

    def refresh_escaped(self) -> None:
        """A model may have kept a weight, or a view of one, from an earlier pass. Those get the present values."""
        for storage, (bucket, edition) in list(self._fetched.items()):
            if edition != (present := self._source.edition(bucket)):
                with self._meter.waiting("gather"):
                    (arrival := self._source.fetch(bucket)).wait()
                    storage.copy_(arrival.buffer.untyped_storage())
                self._fetched[storage] = bucket, present

    def _fetch(self, bucket: int) -> Arrival:
        if bucket not in self._arrivals:
            self._arrivals[bucket] = arrival = self._source.fetch(bucket)
            if not self._source.in_place(bucket):
                self._fetched[arrival.buffer.untyped_storage()] = bucket, self._source.edition(bucket)
        return self._arrivals[bucket]

    def _drop_all_but(self, keep: Collection[int]) -> None:
        for bucket in [each for each in self._arrivals if each not in keep]:
            self._arrivals.pop(bucket).wait()
