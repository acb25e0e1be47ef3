"""A thread per rank that spreads bad news, and ends a process that would otherwise hang on it."""

import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize

from shardoffload.comm.links import Link

GRACE_SECONDS = 10  # for the main thread to raise and clean up, once the job has failed
_ROLL_CALL_SECONDS = 1
_ANSWERS_SHOWN = 8


class Watchdog:
    """Owns its links and its thread. Both go once this rank, or each of its neighbours, has said goodbye.

    A link that ends without a goodbye is a failure. The process is then stopped, unless it `has_finished` with
    the process group by the end of the grace period.
    """

    def __init__(
        self, rank: int, links: list[Link], whereabouts: Callable[[], str | None], has_finished: Callable[[], bool]
    ) -> None:
        self.failure: str | None = None
        self.last_progress = 0.0
        self._rank = rank
        self._links = links
        self._whereabouts = whereabouts
        self._answers: list[str] | None = None
        self._has_finished = has_finished
        self._has_left = False
        self._sending = threading.RLock()  # The collector may call `leave` on a thread that is sending.
        for link in links:
            link.keep_alive()
        threading.Thread(target=self._watch, name="shardoffload-watchdog", daemon=True).start()
        # Unlike atexit, it also runs in forked ranks.
        self._at_exit = Finalize(None, self._say_goodbye_at_exit, exitpriority=0)

    def leave(self) -> None:
        """Says goodbye, and leaves it to the neighbours to hang up.

        Closing a socket with unread messages would reset the connection, which could lose the goodbye.
        """
        self._at_exit.cancel()
        self._has_left = True
        with self._sending:
            self._tell_neighbours("goodbye", "")
            for link in self._links:
                with suppress(OSError):
                    link.socket.shutdown(socket.SHUT_WR)

    def fail(self, reason: str) -> str:
        """Tells every rank that the job cannot go on. The first reason stands, and is returned."""
        self._handle("failure", reason)
        return self.failure or reason

    def report_progress(self) -> None:
        if time.monotonic() - self.last_progress > 0.1:
            self._handle("progress", "")

    def roll_call(self) -> str:
        """Asks the ranks that are holding the others up where they are."""
        self._handle("roll call", "")
        time.sleep(_ROLL_CALL_SECONDS)
        return "; ".join(sorted(self._answers or [], key=lambda text: "waits for" in text)[:_ANSWERS_SHOWN])

    def _watch(self) -> None:
        poller = select.poll()
        listening = {link.socket.fileno(): link for link in self._links}
        for descriptor in listening:
            poller.register(descriptor, select.POLLIN)
        while listening:
            for descriptor, _ in poller.poll():
                if not self._hear(listening[descriptor]):
                    poller.unregister(descriptor)
                    with self._sending:  # Its descriptor's number may be another file's as soon as it is closed.
                        listening.pop(descriptor).socket.close()

    def _hear(self, link: Link) -> bool:
        """Handles what has arrived, and says whether the peer is still there."""
        try:
            link.read_some()
        except OSError:
            if not self._has_left:
                self.fail(f"Rank {link.peer} was killed, or its host fell silent.")
            return False
        while link.has_message():
            kind, text = link.receive()
            if kind == "goodbye":
                return False
            self._handle(kind, text, source=link)
        return True

    def _handle(self, kind: str, text: str, source: Link | None = None) -> None:
        if (kind == "failure" and self.failure) or (kind == "roll call" and self._answers is not None):
            return
        self._tell_neighbours(kind, text, but=source)
        if kind == "failure":
            self.failure = text
            timer = threading.Timer(GRACE_SECONDS, self._stop_process)
            timer.daemon = True
            timer.start()
        elif kind == "progress":
            self.last_progress = time.monotonic()
        elif kind == "roll call":
            self._answers = []
            if whereabouts := self._whereabouts():
                self._handle("answer", f"rank {self._rank} {whereabouts}")
        elif self._answers is not None:
            self._answers.append(text)

    def _tell_neighbours(self, kind: str, text: str, but: Link | None = None) -> None:
        with self._sending:
            for link in self._links:
                with suppress(OSError):  # A dead neighbour is noticed by reading.
                    if link is not but:
                        link.send([kind, text])

    def _stop_process(self) -> None:
        if not self._has_finished():
            print(f"shardoffload: stopping rank {self._rank}. {self.failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _say_goodbye_at_exit(self) -> None:
        if not self.failure and (error := getattr(sys, "last_value", None)):
            summary = traceback.format_exception_only(error)[-1].strip()
            self._tell_neighbours("failure", f"Rank {self._rank} raised {summary}")
        self._tell_neighbours("goodbye", "")
