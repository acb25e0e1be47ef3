"""The discrete-event model: tasks that follow each other, and the resources that they compete for."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum
from functools import partial

from shardoffload.collector import collector_paused
from shardoffload.plan.rates import Rates

_ROUNDING = 1e-9  # Tasks whose remaining times differ by less than this share end together.


class Resource(Enum):
    """What a task needs, which also decides the unit of its work."""

    DELAY = "delay"  # seconds, whatever else runs
    COMPUTE = "compute"  # seconds with the device to itself. Concurrent kernels share it equally.
    UPLOAD = "upload"  # bytes. Each direction takes one copy at a time, in the order that they become ready.
    DOWNLOAD = "download"
    CORES = "cores"  # bytes that one host thread reads and writes


class Task:
    """Some work on one resource. It starts when the tasks that it comes after are done."""

    __slots__ = ("done", "ended_at", "prerequisites_left", "resource", "when_done", "work_left")

    def __init__(self, resource: Resource, work: float) -> None:
        self.resource = resource
        self.work_left = work
        self.prerequisites_left = 0
        self.done = False
        self.ended_at = 0.0
        self.when_done: list[Callable[[], None]] = []


class Hardware:
    """Owns the time and the tasks that have started. Speeds are constant between one task's end and the next's."""

    def __init__(self, rates: Rates) -> None:
        self.now = 0.0
        self.busy_seconds = dict.fromkeys(Resource, 0.0)
        self._rates = rates
        self._rates_by_threads = [replace(rates, threads=count) for count in range(rates.threads + 1)]
        self._started: dict[Resource, list[Task]] = {resource: [] for resource in Resource}

    def add(self, resource: Resource, work: float, after: Iterable[Task | None] = ()) -> Task:
        task = Task(resource, work)
        with collector_paused():
            for earlier in after:
                if earlier is not None and not earlier.done:
                    task.prerequisites_left += 1
                    earlier.when_done.append(partial(self._count_down, task))
            if not task.prerequisites_left:
                self._started[resource].append(task)
        return task

    def join(self, tasks: Iterable[Task | None]) -> Task:
        """A task that is done as soon as all of these are."""
        return self.add(Resource.DELAY, 0.0, tasks)

    def advance(self) -> bool:
        """Moves time to the next end of a task. Returns False if there is none."""
        running = self._running()
        if not running:
            return False
        seconds = min(task.work_left / speed for task, speed in running if speed)
        self.now += seconds
        for resource, tasks in self._started.items():
            if tasks:
                self.busy_seconds[resource] += seconds
        for task, speed in running:
            if speed and task.work_left / speed <= seconds * (1 + _ROUNDING):
                self._finish(task)
            else:
                task.work_left -= speed * seconds
        return True

    def _running(self) -> list[tuple[Task, float]]:
        """Each task that has its resource, and the work that it does per second."""
        kernels = self._started[Resource.COMPUTE]
        copies = self._started[Resource.UPLOAD][:1] + self._started[Resource.DOWNLOAD][:1]
        loops = self._started[Resource.CORES]

        # Copies take their part of the host's bandwidth first, and the cores get by on the rest.
        link_traffic = min(len(copies) * self._rates.link, self._rates.host_bandwidth)
        busy_threads = min(len(loops), self._rates.threads)
        core_traffic = self._rates_by_threads[busy_threads].cores(link_traffic)

        running = [(task, 1.0) for task in self._started[Resource.DELAY]]
        running += [(task, 1.0 / len(kernels)) for task in kernels]
        running += [(task, link_traffic / len(copies)) for task in copies]
        running += [(task, core_traffic / len(loops)) for task in loops]
        return running

    def _finish(self, task: Task) -> None:
        self._started[task.resource].remove(task)
        task.done = True
        task.ended_at = self.now
        for callback in task.when_done:
            callback()
        task.when_done.clear()

    def _count_down(self, task: Task) -> None:
        task.prerequisites_left -= 1
        if not task.prerequisites_left:
            self._started[task.resource].append(task)
