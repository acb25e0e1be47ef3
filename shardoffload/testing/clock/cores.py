"""The `Cores` of a device with a clock: threads, conditions and host loops in virtual time."""

import threading
from collections.abc import Callable

from shardoffload.memory.cores import Cores
from shardoffload.testing.clock.hardware import Hardware
from shardoffload.testing.clock.threads import HostThread, Scheduler
from shardoffload.testing.sim import timing


class ClockedCondition(threading.Condition):
    """A condition whose waits, for a notification or for its reentrant lock, let virtual time pass."""

    def __init__(self, scheduler: Scheduler) -> None:
        # The base class's constructor is left out, since it would bind `acquire` and `release` to a real lock.
        self._scheduler = scheduler
        self._owner: HostThread | None = None
        self._depth = 0
        self._awaiting_lock: list[HostThread] = []
        self._awaiting_notification: list[HostThread] = []

    def __repr__(self) -> str:
        return f"<ClockedCondition with {len(self._awaiting_notification)} waiting>"

    def __enter__(self) -> bool:
        self._scheduler.catch_up()
        self._take_lock()
        self._depth += 1
        return True

    def __exit__(self, *exception: object) -> None:
        if self._owner is not self._scheduler.current():
            return  # A DeadlockError has ended a wait, which had given the lock up.
        self._scheduler.catch_up()
        self._depth -= 1
        if not self._depth:
            self._give_up_lock()

    def wait(self, timeout: float | None = None) -> bool:
        if timeout is not None:
            raise ValueError("A wait on a device with a clock cannot have a timeout. Leave it out.")
        self._require_lock()
        self._scheduler.catch_up()
        depth = self._depth
        self._give_up_lock()
        self._scheduler.wait_in(self._awaiting_notification, "a notification")
        self._take_lock()
        self._depth = depth
        return True

    def notify(self, n: int = 1) -> None:
        self._require_lock()
        self._wake(self._awaiting_notification, n)

    def notify_all(self) -> None:
        self.notify(len(self._awaiting_notification))

    def _take_lock(self) -> None:
        thread = self._scheduler.current()
        while self._owner is not None and self._owner is not thread:
            self._scheduler.wait_in(self._awaiting_lock, f"a lock that {self._owner.name} holds")
        self._owner = thread

    def _give_up_lock(self) -> None:
        self._depth = 0
        self._owner = None
        self._wake(self._awaiting_lock, 1)

    def _require_lock(self) -> None:
        if self._owner is not self._scheduler.current():
            raise RuntimeError("A thread must hold a condition's lock to wait on it or to notify it.")

    def _wake(self, waiters: list[HostThread], count: int) -> None:
        for _ in range(min(count, len(waiters))):
            self._scheduler.wake(waiters.pop(0))


class ClockedCores(Cores):
    """The simulated machine's cores, however many the real one has."""

    def __init__(self, count: int, hardware: Hardware, scheduler: Scheduler, timer: timing.Timer) -> None:
        super().__init__()
        self._count = count
        self._hardware = hardware
        self._scheduler = scheduler
        self._timer = timer

    @property
    def count(self) -> int:
        return self._count

    def start_thread(self, name: str, work: Callable[[], None]) -> None:
        def work_on_this_clock() -> None:
            timing.bind_this_thread(self._timer)
            work()

        self._scheduler.start(f"shardoffload-{name}", work_on_this_clock)

    def new_condition(self) -> threading.Condition:
        return ClockedCondition(self._scheduler)

    def now(self) -> float:
        self._scheduler.catch_up()
        return self._hardware.now

    def moved(self, nbytes: int) -> None:
        self._scheduler.move(nbytes)
