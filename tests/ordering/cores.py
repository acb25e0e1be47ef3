"""Stand-ins for `device.cores`, whose background work happens at a chosen moment instead of by chance.

Their threads run one at a time. Background threads take turns, and each gives way whenever it leaves a lock.
"""

import threading
from collections import deque
from itertools import count

from shardoffload.memory.cores import Cores
from tests.ranks import DEADLINE_SECONDS

_unfinished = set()


class DeadlockError(Exception):
    """Every thread is waiting for another."""


class _Turn:
    """One thread's right to run."""

    def __init__(self):
        self.given = threading.Semaphore(0)
        self.is_ready = lambda: True
        self.locks_held = 0


class _CoresInTurns(Cores):
    caller_goes_first: bool

    def __init__(self, threads=1):
        super().__init__()
        self._threads = threads
        self._ticks = count()
        self._caller = _Turn()
        self._running = self._caller
        self._background = deque()

    @property
    def count(self):
        return self._threads

    @property
    def is_idle(self):
        return not self._background

    def now(self):
        return next(self._ticks)

    def new_condition(self):
        return _Condition(self)

    def start_thread(self, name, work):
        turn = _Turn()
        pending = [work]  # The thread lets go of the work before it gives way, so that memory is freed in its turn.

        def work_in_turns():
            turn.given.acquire()
            try:
                pending.pop()()
            finally:
                self._background.remove(turn)
                self._hand_over()

        self._background.append(turn)
        _unfinished.add(self)
        threading.Thread(target=work_in_turns, name=name, daemon=True).start()
        del work
        self.wait_for(lambda: True)

    def wait_for(self, is_ready):
        turn = self._running
        turn.is_ready = is_ready
        self._hand_over()
        if turn is self._caller:
            assert turn.given.acquire(timeout=DEADLINE_SECONDS)
        else:
            turn.given.acquire()
        turn.is_ready = lambda: True
        if not is_ready():
            raise DeadlockError

    def lock(self):
        self._running.locks_held += 1

    def unlock(self):
        self._running.locks_held -= 1
        if not self._running.locks_held and self._running is not self._caller:
            self.wait_for(lambda: True)

    def _hand_over(self):
        """If nobody is ready, the caller is woken to raise."""
        self._background.rotate(-1)
        order = [self._caller, *self._background] if self.caller_goes_first else [*self._background, self._caller]
        self._running = next((turn for turn in order if turn.is_ready()), self._caller)
        self._running.given.release()


class EarlyCores(_CoresInTurns):
    """Finishes each job as it is queued, so a job overtakes every copy that it does not wait for."""

    caller_goes_first = False


class LateCores(_CoresInTurns):
    """Works only while the caller waits for a job, so the caller overtakes every job that it does not wait for."""

    caller_goes_first = True


class _Condition:
    """It needs no lock and no notice, since one thread runs at a time and each hand-over asks who is ready."""

    def __init__(self, cores):
        self._cores = cores
        self.wait_for = cores.wait_for

    def __enter__(self):
        self._cores.lock()

    def __exit__(self, *_):
        self._cores.unlock()

    def notify_all(self):
        pass


def finish_background_work():
    """Lets the threads of all stand-ins run to their end."""
    while _unfinished:
        cores = _unfinished.pop()
        cores.wait_for(lambda cores=cores: cores.is_idle)
