"""Decides which processor runs a sweep, and owns the threads that run it in the background.

                          ┌─▶ cores    many threads, each with a tile at a time
    queue of jobs ─ tiles ┼─▶ streamed one thread, which sends tiles through the device
                          └─▶ disk     one thread, which reads in an order that the disk can foresee

Whoever is free takes the next tile that it may, so the cores and the link share the work with no calibration. All of
them compute the same bits. The threads start when there is work, and end when there is none.
"""

from collections import Counter, deque
from collections.abc import Sequence
from enum import Enum
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from shardoffload.kernels.threads import on_all_threads
from shardoffload.memory.allocator import Allocator
from shardoffload.memory.device import Device, Event
from shardoffload.memory.streaming import Streamer
from shardoffload.memory.sweeps import Access, Job, Sweep, Tile
from shardoffload.plan.costs import DISK_STRETCH, STREAMING_STREAMS


class Executor(Enum):
    CORES = "cores"
    STREAMED = "streamed"
    DISK = "disk"


class _Started(NamedTuple):
    """A tile whose copies may still be in flight, with the host buffers that they use."""

    job: Job
    copies: Sequence[Event] = ()
    buffers: Sequence[Tensor] = ()
    error: BaseException | None = None


class Executors:
    """Runs one model's sweeps. A job starts only after the earlier uses of its slabs, and the slabs know of it."""

    def __init__(self, device: Device, allocator: Allocator) -> None:
        self._device = device
        self._allocator = allocator
        self._cores = device.cores
        self._condition = self._cores.new_condition()
        self._queues: dict[Executor, deque[Job]] = {executor: deque() for executor in Executor}
        self._threads: Counter[Executor] = Counter()
        self._streamer: Streamer | None = None
        self._staging_stream = device.new_stream()

    def streamer(self) -> Streamer:
        """Its buffers are allocated at the first call, and kept."""
        if not self._streamer:
            self._streamer = Streamer(self._device, self._allocator.plan.streaming_buffer)
        return self._streamer

    def drop_streamer(self) -> None:
        """A new plan may want other buffers. No job may be left."""
        for event in self._streamer.record_all() if self._streamer else ():
            event.wait()
        self._streamer = None

    @property
    def device_bytes(self) -> int:
        return STREAMING_STREAMS * self._allocator.plan.streaming_buffer if self._streamer else 0

    def runs_at_once(self, sweep: Sweep) -> bool:
        """Whether all its operands are where compute runs, so that there is nothing to overlap."""
        here = "device" if self._device.accelerator else "cpu"
        return all(slab.tier == here for slab, _ in sweep.operands)

    def run(self, sweep: Sweep) -> None:
        """Runs it as compute, from the calling thread."""
        for slab, access in sweep.operands:
            slab.wait(writing=Access.WRITE in access)
        on_disk = any(slab.tier == "disk" for slab, _ in sweep.operands)
        for tile in sweep.tiles(DISK_STRETCH if on_disk else sweep.operands[0][0].numel):
            if self._device.accelerator:
                with self._device.one_kernel(sweep.nbytes(tile)):
                    sweep.kernel(tile)(*sweep.views(tile))
            else:
                self._spread(sweep, tile, sweep.views(tile))

    def start(self, sweeps: Sequence[Sweep], first: bool = False) -> list[Job]:
        """Queues the sweeps in this order. They may go `first` only if they need not wait for any other job."""
        if any(Executor.STREAMED in self._executors_of(sweep) for sweep in sweeps):
            self.streamer()  # Running out of memory here leaves everything as it was.
        computed = self._device.record_event()
        jobs = []
        with self._condition:
            for sweep in sweeps:
                # Compute tells no slab of its uses, so a job follows all of it.
                on_device = any(slab.tier == "device" for slab, _ in sweep.operands)
                job = Job(sweep, sweep.hazards() + [computed] * on_device, self._condition)
                jobs.append(job)
                if job.has_tiles:
                    sweep.runs_until(job)
                    for executor in self._executors_of(sweep):
                        self._queues[executor].insert(0 if first else len(self._queues[executor]), job)
            needed = [executor for executor in Executor for _ in range(self._threads_missing(executor))]
            self._threads.update(needed)
        self._start_threads(needed)
        return jobs

    def _start_threads(self, needed: list[Executor]) -> None:
        """If the system refuses one, the queued jobs fail. Otherwise their waiters might wait for ever."""
        for started, executor in enumerate(needed):
            try:
                self._cores.start_thread(executor.value, partial(self._work, executor))
            except Exception as error:
                with self._condition:
                    self._threads.subtract(needed[started:])
                    for job in chain(*self._queues.values()):
                        if job.has_tiles:
                            job.take(1)
                            job.finish(error)
                raise

    # Who may do what

    def _executors_of(self, sweep: Sweep) -> list[Executor]:
        machine = self._allocator.plan.machine
        updates_on_device = any(slab.tier == "device" and access is Access.UPDATE for slab, access in sweep.operands)
        if updates_on_device or not (machine.cores_update or sweep.beside_backward):
            return [Executor.STREAMED]
        if any(slab.tier == "disk" for slab, _ in sweep.operands):
            return [Executor.DISK]
        can_be_copied = all(slab.tier == "device" or slab.storage.pinned for slab, _ in sweep.operands)
        if machine.streams_updates and can_be_copied and not sweep.beside_backward:
            return [Executor.STREAMED, Executor.CORES]
        return [Executor.CORES]

    def _tile_elements(self, executor: Executor, sweep: Sweep) -> int:
        if executor is Executor.STREAMED:
            return self.streamer().tile_elements(sweep)
        return DISK_STRETCH if executor is Executor.DISK else self._allocator.plan.core_tile

    def _threads_missing(self, executor: Executor) -> int:
        waiting = sum(len(span) for job in self._queues[executor] if job.has_tiles for span, _ in job.sweep.parts)
        tiles = -(-waiting // self._allocator.plan.core_tile)
        most = self._cores.count if executor is Executor.CORES else 1
        return max(min(tiles, most) - self._threads[executor], 0)

    # A background thread

    def _work(self, executor: Executor) -> None:
        in_flight: deque[_Started] = deque()
        while True:
            taken = self._take(executor, may_end=not in_flight)
            if not taken and not in_flight:
                return
            # The job that this one waits for may be waiting for this thread's tiles.
            if not taken or any(event.would_stop_the_host for event in taken[0].after):
                self._finish(in_flight, keep=0)
            if taken:
                in_flight.append(self._start_tile(executor, *taken))
                overlapping = STREAMING_STREAMS - 1 if executor is Executor.STREAMED else 1
                self._finish(in_flight, keep=overlapping if in_flight[-1].copies else 0)

    def _take(self, executor: Executor, may_end: bool) -> tuple[Job, Tile] | None:
        """The next tile. If there is none and the thread `may_end`, it counts as ended."""
        queue = self._queues[executor]
        with self._condition:
            while queue and not queue[0].has_tiles:
                queue.popleft()
            if queue:
                return queue[0], queue[0].take(self._tile_elements(executor, queue[0].sweep))
            self._threads[executor] -= may_end
            return None

    def _start_tile(self, executor: Executor, job: Job, tile: Tile) -> _Started:
        try:
            for event in job.after:
                event.synchronize()
            job.after = []
            if executor is Executor.STREAMED:
                _, done = self.streamer().issue(job.sweep, tile)
                return _Started(job, [done])
            return self._compute_on_host(executor, job, tile)
        except BaseException as error:
            return _Started(job, error=error)

    def _compute_on_host(self, executor: Executor, job: Job, tile: Tile) -> _Started:
        """An operand that rests on the device passes through a pinned buffer."""
        sweep = job.sweep
        on_host = sweep.views(tile)
        downloads = []
        uploads = []
        for number, (slab, access) in enumerate(sweep.operands):
            if slab.tier == "device":
                resting = on_host[number]
                room = min(self._tile_elements(executor, sweep), slab.numel)  # Buffers of few sizes are reused.
                on_host[number] = self._device.host_pool.empty(room, slab.dtype)[: len(resting)]
                if access is Access.READ:
                    downloads.append((on_host[number], resting))
                else:
                    uploads.append((resting, on_host[number]))
        for event in self._copy(downloads):
            event.synchronize()

        started = self._cores.now()
        results = self._spread(sweep, tile, on_host) if executor is Executor.DISK else [sweep.kernel(tile)(*on_host)]
        self._cores.moved(sweep.nbytes(tile))
        with self._condition:
            job.results[tile.part] += results
            job.core_bytes += sweep.nbytes(tile)
            job.core_seconds += self._cores.now() - started
        return _Started(job, self._copy(uploads), [source for _, source in uploads])

    def _spread(self, sweep: Sweep, tile: Tile, tensors: list[Tensor]) -> list[Any]:
        kernel = sweep.kernel(tile)
        return [kernel(*tensors)] if sweep.threaded else on_all_threads(kernel, tensors)

    def _copy(self, pairs: list[tuple[Tensor, Tensor]]) -> list[Event]:
        for destination, source in pairs:
            self._staging_stream.copy(destination, source)
        return [self._staging_stream.record_event()] if pairs else []

    def _finish(self, in_flight: deque[_Started], keep: int) -> None:
        while len(in_flight) > keep:
            job, copies, _buffers, error = in_flight.popleft()
            try:
                for event in copies:
                    event.synchronize()
            except BaseException as failure:
                error = failure
            with self._condition:
                job.finish(error)
