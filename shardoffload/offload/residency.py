"""Which buckets are on the device: the ones in use, the ones that stay, and the ones that came next last time."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto
from itertools import groupby, pairwise

from torch import UntypedStorage

from shardoffload.meter import Meter
from shardoffload.offload.interfaces import Arrival, WeightSource
from shardoffload.plan import Layout

Buckets = tuple[int, ...]


class Phase(Enum):
    """Why a pass has come to a unit."""

    FORWARD = auto()
    RECOMPUTATION = auto()  # A checkpoint runs the unit's forward again, inside backward.
    BACKWARD = auto()  # Autograd needs a weight that the unit saved.


Stop = tuple[str, Phase]  # a unit's name, and why the pass has come to it


class Parked:
    """Weights left on the device between forward and backward. The graph owns them, so they go with it."""

    def __init__(self, arrivals: dict[int, Arrival]) -> None:
        self.arrivals = arrivals


class Residency:
    """Owns the gathered buffers. Besides those that stay, it holds the current unit's and the next one's.

    Buckets that are `kept` stay from their first use to the end of backward. So do `resident` ones, which also
    make no others leave when their unit starts.
    """

    def __init__(
        self, layout: Layout, source: WeightSource, meter: Meter, kept: Collection[int], resident: Collection[int]
    ) -> None:
        self._layout = layout
        self._source = source
        self._meter = meter
        self._asked_to_reside = resident
        self.keep(kept)
        self._neighbours: dict[tuple[str, ...], Buckets] = defaultdict(tuple)
        for bucket in layout.buckets:
            self._neighbours[bucket.units] += (bucket.index,)

        self._arrivals: dict[int, Arrival] = {}
        self._successors: dict[Stop | None, Buckets] = {}
        self._stop: Stop | None = None
        self.current: Buckets = ()  # those of the unit that the pass last moved to
        self._fetched: weakref.WeakKeyDictionary[UntypedStorage, tuple[int, object]]  # bucket and edition
        self._fetched = weakref.WeakKeyDictionary()
        self._parked: weakref.WeakSet[Parked] = weakref.WeakSet()

    def keep(self, kept: Collection[int]) -> None:
        """Works out which buckets stay, from `kept` and from where the source has them now."""
        self._resident = {*self._asked_to_reside, *filter(self._source.in_place, range(len(self._layout.buckets)))}
        self._kept = self._resident.union(kept)
        # One loan for all uses of a tied weight means one gradient, and one reduction.
        self._kept_in_forward = self._kept.union(bucket.index for bucket in self._layout.buckets if bucket.tied)

    def becomes_a_copy(self, bucket: int) -> None:
        """Weights that were in place are about to move. A view that has escaped will need refreshing like any other."""
        storage = self._source.fetch(bucket).buffer.untyped_storage()
        self._fetched[storage] = bucket, self._source.edition(bucket)

    def expect(self, module_names: Iterable[str]) -> None:
        """Guesses that units run in this order, so that the first pass can prefetch too."""
        self._successors.clear()
        units = self._layout.units
        moves = (name for name in module_names if self.is_a_move(units.get(name, ())))
        forward = [(buckets, list(names)) for buckets, names in groupby(moves, units.__getitem__)]
        for (_, names), (following, _) in pairwise(forward):
            self._successors.update({(name, Phase.FORWARD): following for name in names})

        backward: dict[Buckets, str] = {}
        for buckets, names in reversed(forward):
            for bucket in (self._layout.buckets[index] for index in buckets if index not in self._resident):
                # Of a tied weight's uses, backward is taken to need only the last, such as a head's.
                if bucket.read_in_backward and bucket.units[-1] in names:
                    unit, needed = self.needed_with(bucket.index)
                    backward[needed] = unit
        for here, following in pairwise(backward):
            self._successors[backward[here], Phase.RECOMPUTATION] = following
            self._successors[backward[here], Phase.BACKWARD] = following

    def needed_with(self, bucket: int) -> tuple[str, Buckets]:
        """The unit that a pass has come to when it asks for this bucket, and all that it will ask for there."""
        units = self._layout.buckets[bucket].units
        return units[-1], self._neighbours[units]

    def take(self, bucket: int) -> Arrival:
        """The weights, ready for compute."""
        with self._meter.waiting("gather"):
            arrival = self._fetch(bucket)
            arrival.make_ready()
        return arrival

    def is_a_move(self, buckets: Buckets) -> bool:
        return buckets != self.current and not self._resident.issuperset(buckets)

    def staying(self, phase: Phase) -> set[int]:
        return self._kept_in_forward if phase is Phase.FORWARD else self._kept

    def move_to(self, stop: Stop, buckets: Buckets, keep: Collection[int]) -> None:
        """Drops all but `keep`, then fetches this stop's buckets and prefetches its successor's."""
        self._successors[self._stop] = buckets
        self._stop = stop
        self.current = buckets
        with self._meter.waiting("gather"):
            self._drop_all_but(keep)
            for bucket in buckets:
                self._fetch(bucket).start()
            for bucket in self._successors.get(stop, ()):
                self._fetch(bucket)

    def finish(self, keep: Collection[int]) -> None:
        self._successors.pop(self._stop, None)
        self._stop = None
        self.current = ()
        self._drop_all_but(keep)

    def park(self) -> Parked:
        """Sets aside what stays for backward, and the last unit's weights, which it needs first."""
        wanted = self._kept_in_forward.union(self.current)
        parked = Parked({bucket: arrival for bucket, arrival in self._arrivals.items() if bucket in wanted})
        self._parked.add(parked)
        return parked

    def unpark(self, keep: Callable[[Arrival], bool]) -> None:
        """Takes the parked weights from their graphs. Those that the new pass does not need go at its first move."""
        for parked in self._parked:
            for bucket, arrival in parked.arrivals.items():
                if keep(arrival):
                    self._arrivals.setdefault(bucket, arrival)
            parked.arrivals = {}
        self._parked.clear()

    def is_up_to_date(self, arrival: Arrival) -> bool:
        """Whether this is a gathered copy of weights that have not been written since."""
        fetched = self._fetched.get(arrival.buffer.untyped_storage())
        return fetched is not None and fetched[1] == self._source.edition(fetched[0])

    def refresh_escaped(self) -> None:
        """A model may have kept a weight, or a view of one, from an earlier pass. Those get the present values."""
        for bucket in self._source.escaped_while_updating():
            self.take(bucket)
        for storage, (bucket, edition) in list(self._fetched.items()):
            present = self._source.edition(bucket)
            if edition != present:
                with self._meter.waiting("gather"):
                    arrival = self._source.fetch(bucket)
                    arrival.make_ready()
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
            self._arrivals[bucket].wait()
            del self._arrivals[bucket]
