"""Takes a reduced gradient from an accelerator to its shard, in one pass that also sums its squares."""

from enum import Enum, auto
from functools import partial

from torch import Tensor

from shardoffload.kernels.sums import land, sum_of_squares
from shardoffload.memory import Access, Allocator, Device, Executors, Slab, Stream, Sweep, Transfers
from shardoffload.memory.slabs import Storage
from shardoffload.meter import Meter
from shardoffload.plan import Layout, MemoryPlan, Tier, schedule
from shardoffload.sharding.shards.gradient import GradientShard
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.shards.squares import SquareSums


class Route(Enum):
    ON_DEVICE = auto()  # The shard rests there.
    COPIED = auto()  # It is copied over the shard as it is.
    STREAMED = auto()  # The shard's tiles visit the device to be added to.
    BY_CORES = auto()  # It is copied to a pinned buffer, from which the cores widen it, add it or write it to disk.


class Landing:
    """Chooses each gradient's route, and owns the pinned buffers of those that wait for the cores.

    No route stops the host, unless the cores have fallen behind.
    """

    def __init__(
        self, layout: Layout, device: Device, allocator: Allocator, executors: Executors, meter: Meter
    ) -> None:
        self._layout = layout
        self._device = device
        self._allocator = allocator
        self._executors = executors
        self._meter = meter
        self._staged = Transfers(device)
        self._streamed: tuple[MemoryPlan, frozenset[int]] | None = None

    def prepare(self, shard: Shard, place: GradientShard) -> None:
        """Allocates what the gradient needs to land, before the ranks vote to reduce it."""
        place.reserve(shard.layout.compute_dtype)
        if self._route(shard, place, accumulate=bool(place.live)) is Route.STREAMED:
            self._executors.streamer()

    def land(self, shard: Shard, place: GradientShard, used: set[int], mean: Tensor, stream: Stream) -> None:
        """Queues the work behind whatever is making `mean` on `stream`. Once that stream is done, so is `mean`."""
        accumulate = place.begin_landing(used)
        route = self._route(shard, place, accumulate)
        if route is Route.BY_CORES:
            self._by_cores(place, mean, accumulate, stream)
            return
        self._follow_earlier_uses(place, stream)  # The slab is about to forget them, even if the landing raises.
        try:
            if route is Route.COPIED:
                self._copy(place, mean, stream)
            elif route is Route.ON_DEVICE:
                self._on_device(place, self._sweep(place, self._passing(mean, "device"), accumulate), stream)
            else:
                self._stream(place, self._sweep(place, self._passing(mean, "device"), accumulate), stream)
        finally:
            place.landing_slab.written_until(stream.record_event())

    def _route(self, shard: Shard, place: GradientShard, accumulate: bool) -> Route:
        slab = place.landing_slab
        if slab.tier == "device":
            return Route.ON_DEVICE
        if slab.tier == "cpu" and slab.dtype == shard.layout.compute_dtype and not accumulate:
            return Route.COPIED
        streamed = slab.storage.pinned and shard.layout.index in self._streamed_buckets()
        return Route.STREAMED if streamed else Route.BY_CORES

    def _streamed_buckets(self) -> frozenset[int]:
        plan = self._allocator.plan
        if not self._streamed or self._streamed[0] is not plan:
            self._streamed = plan, schedule.streamed_gradients(self._layout, plan.tiers, plan.machine)
        return self._streamed[1]

    def _copy(self, place: GradientShard, mean: Tensor, stream: Stream) -> None:
        def sum_squares() -> None:
            terms.extend([sum_of_squares(mean[span.start : span.stop])] for span in place.summed_ranges)

        terms: list[list[Tensor]] = []
        with self._device.one_kernel(mean.nbytes):
            stream.run(sum_squares)
        place.squares = SquareSums(terms, [stream.record_event()])
        stream.copy(place.landing_slab.storage.view(slice(None), read_ahead=False), mean)
        self._meter.traffic["to_host"] += mean.nbytes

    def _on_device(self, place: GradientShard, sweep: Sweep, stream: Stream) -> None:
        def add() -> None:
            for tile in sweep.tiles(place.landing_slab.numel):
                with self._device.one_kernel(sweep.nbytes(tile)):
                    terms[tile.part].append(sweep.kernel(tile)(*sweep.views(tile)))

        terms: list[list[Tensor]] = [[] for _ in sweep.parts]
        stream.run(add)
        place.squares = SquareSums(terms, [stream.record_event()])

    def _stream(self, place: GradientShard, sweep: Sweep, stream: Stream) -> None:
        """A tile may go up before the gradient is ready. Only the addition has to wait for it."""
        streamer = self._executors.streamer()
        reduced = stream.record_event()
        earlier_uses = sweep.hazards()
        terms: list[list[Tensor]] = [[] for _ in sweep.parts]
        try:
            for tile in sweep.tiles(streamer.tile_elements(sweep)):
                squares, _ = streamer.issue(sweep, tile, before_copies=earlier_uses, before_kernel=[reduced])
                terms[tile.part].append(squares)
        finally:
            for event in streamer.record_all():
                stream.run(event.wait)
        place.squares = SquareSums(terms, [stream.record_event()])
        slab, access = sweep.operands[1]
        nbytes = slab.numel * slab.dtype.itemsize
        self._meter.traffic.update(to_host=nbytes, to_device=nbytes * (Access.READ in access))

    def _by_cores(self, place: GradientShard, mean: Tensor, accumulate: bool, stream: Stream) -> None:
        self._staged.let_go(keep=1)
        slab = place.landing_slab
        for event in slab.hazards(writing=True):
            if event.would_stop_the_host:  # A job that goes first in the queue must not wait for one behind it.
                slab.wait(writing=True)
        if slab.tier == "disk" and not accumulate:
            slab.discard()
        staged = self._device.host_pool.empty(len(mean), mean.dtype)
        stream.copy(staged, mean)
        addend = self._passing(staged, "cpu")
        addend.written_until(stream.record_event())
        (job,) = self._executors.start([self._sweep(place, addend, accumulate)], first=True)
        self._staged.hold([staged], on_host=True, until=job)
        place.squares = SquareSums(job.results, [job])
        self._meter.traffic["to_host"] += mean.nbytes

    def _follow_earlier_uses(self, place: GradientShard, stream: Stream) -> None:
        for event in place.landing_slab.hazards(writing=True):
            with self._meter.waiting(event.reason):
                stream.run(event.wait)

    def _passing(self, values: Tensor, tier: Tier) -> Slab:
        return Slab(Storage(values, tier), "buffers", self._meter)

    def _sweep(self, place: GradientShard, addend: Slab, accumulate: bool) -> Sweep:
        operands = [(addend, Access.READ), (place.landing_slab, Access.UPDATE if accumulate else Access.WRITE)]
        kernel = partial(land, accumulate=accumulate)
        return Sweep(operands, [(span, kernel) for span in place.summed_ranges], reason="copy", beside_backward=True)
