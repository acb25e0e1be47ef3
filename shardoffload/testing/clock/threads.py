"""Runs real threads one at a time, in the order of virtual time."""

import gc
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from shardoffload import torch_private
from shardoffload.collector import collector_paused
from shardoffload.testing.clock.hardware import Hardware, Resource, Task


class DeadlockError(RuntimeError):
    """Every thread waits for another one, and the device has nothing left to do."""


class HostThread:
    """What the scheduler knows of one thread."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.waits_for = "its start"
        self.last_launch: Task | None = None
        self.turn = threading.Lock()  # Released to let the thread run.
        self.turn.acquire()


class Scheduler:
    """Owns the turn. A thread keeps it until it waits, and time moves only when no thread is ready to take it.

    Launches do not give up the turn, so they are safe under any lock. They are queued as delays, and the thread
    catches up with them before it does anything that another thread can see.
    """

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._main = HostThread("the main thread")
        self._main_id = threading.get_ident()
        self._background: dict[int, HostThread] = {}  # by thread id
        self._ready: deque[HostThread] = deque()
        self._deadlocked = False
        self._last_failure: BaseException | None = None

    def current(self) -> HostThread:
        thread_id = threading.get_ident()
        if thread_id in self._background:
            return self._background[thread_id]
        # Autograd's device thread runs only while the caller of backward is stopped, so it stands in for that one.
        if thread_id == self._main_id or torch_private.in_backward():
            return self._main
        raise RuntimeError(
            f"The thread '{threading.current_thread().name}' used a device with a clock, which cannot time it. "
            "Start it with device.cores.start_thread."
        )

    def start(self, name: str, work: Callable[[], None]) -> None:
        self.catch_up()
        thread = HostThread(name)
        # Nothing gives a waiting thread the turn once the main thread has ended, so it must not hold up the exit.
        real = threading.Thread(target=self._run, args=(thread, [work], gc.isenabled()), name=name, daemon=True)
        real.start()
        assert real.ident is not None
        self._background[real.ident] = thread
        self.wake(thread)

    def launch(self, seconds: float) -> Task:
        """The calling thread spends this long on issuing an operation, after those that it has issued before."""
        thread = self.current()
        thread.last_launch = self._hardware.add(Resource.DELAY, seconds, [thread.last_launch])
        return thread.last_launch

    def catch_up(self) -> None:
        """Waits until the calling thread's launches have had their time."""
        self._wait_for_task(self.current().last_launch)

    def wait_for(self, task: Task | None) -> None:
        self.catch_up()
        self._wait_for_task(task)

    def move(self, nbytes: float, threads: int = 1) -> None:
        """Waits while this many threads, the calling one among them, share the reading and writing of `nbytes`."""
        self.catch_up()
        loops = [self._hardware.add(Resource.CORES, nbytes / threads) for _ in range(threads)]
        self._wait_for_task(loops[-1])

    def wait_in(self, waiters: list[HostThread], waits_for: str) -> None:
        """Joins a list, and waits until another thread takes this one off it and wakes it."""
        thread = self.current()
        with collector_paused():
            waiters.append(thread)
            try:
                self._suspend(thread, waits_for)
            except DeadlockError:
                waiters.remove(thread)
                raise

    def wake(self, thread: HostThread) -> None:
        self._ready.append(thread)

    def _wait_for_task(self, task: Task | None) -> None:
        with collector_paused():
            if task is not None and not task.done:
                thread = self.current()
                task.when_done.append(partial(self.wake, thread))
                self._suspend(thread, "the hardware")

    def _suspend(self, thread: HostThread, waits_for: str) -> None:
        thread.waits_for = waits_for
        self._pass_the_turn()
        thread.turn.acquire()
        if self._deadlocked:
            self._deadlocked = False
            waits = [f"{each.name} waits for {each.waits_for}" for each in (self._main, *self._background.values())]
            raise DeadlockError(f"No thread can go on: {'; '.join(waits)}.") from self._last_failure

    def _pass_the_turn(self) -> None:
        while not self._ready:
            if not self._hardware.advance():
                self._deadlocked = True
                self.wake(self._main)  # It raises, since its errors reach the user.
        self._ready.popleft().turn.release()

    def _run(self, thread: HostThread, work: list[Callable[[], None]], collects: bool) -> None:
        """`work` comes in a list so that what it holds is freed before the thread gives up its last turn."""
        thread.turn.acquire()
        if collects:
            gc.enable()  # The thread that passed the turn had switched it off.
        try:
            work.pop()()
        except BaseException as error:
            self._last_failure = error
            raise
        finally:
            gc.disable()  # The thread that takes the turn restores it.
            del self._background[threading.get_ident()]
            self._pass_the_turn()
