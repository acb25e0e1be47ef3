"""Stand-ins for the threads that write files, whose work happens at a chosen moment instead of by chance."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch


class LateExecutor(ThreadPoolExecutor):
    """Runs a job only when someone waits for it or for a later one, so the caller overtakes all the others."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._held = deque()

    def submit(self, job, *arguments):
        future = _HeldFuture(self)
        self._held.append((future, job, arguments))
        return future

    def run_until_done(self, awaited):
        while not awaited.done():
            future, job, arguments = self._held.popleft()
            finished = super().submit(job, *arguments)
            if finished.exception():
                future.set_exception(finished.exception())
            else:
                future.set_result(finished.result())


class _HeldFuture(Future):
    def __init__(self, executor):
        super().__init__()
        self._executor = executor

    def result(self, timeout=None):
        self._executor.run_until_done(self)
        return super().result(timeout)


@contextmanager
def starting_when_joined(name):
    """A new thread of this name does not start until someone joins it. Yields the list of such threads."""
    held = []

    class Thread(threading.Thread):
        def start(self):
            if self.name == name:
                held.append(self)
            else:
                super().start()

        def join(self, timeout=None):
            if self.ident is None:
                super().start()
            super().join(timeout)

    with patch.object(threading, "Thread", Thread):
        yield held
