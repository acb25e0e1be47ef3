"""One small all-reduce over the tree of ranks, which ends in a result or in an error that says why."""

import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardoffload.comm.links import Link, connect_trees
from shardoffload.comm.network import host_identity
from shardoffload.comm.watchdog import Watchdog
from shardoffload.errors import RankError

_POLL_SECONDS = 0.2


def is_destroyed(group: dist.ProcessGroup | None) -> bool:
    """`None` is what a weak reference to a destroyed group comes to give."""
    if group is None:
        return True
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


class Tree:
    """Owns this rank's links to its parent and children, and the watchdog with its own, until `close`."""

    def __init__(self, group: dist.ProcessGroup, position: Callable[[], str]) -> None:
        self.hosts: list[Any] = [None] * group.size()
        dist.all_gather_object(self.hosts, host_identity(), group)
        try:
            trees = connect_trees(group, one_host=len(set(self.hosts)) == 1, count=2)
        except OSError as error:
            raise RankError(
                f"Rank {group.rank()} could not connect to its neighbours ({error}). The hosts must reach "
                "each other by TCP on the network of MASTER_ADDR."
            ) from error
        (self._parent, self._children), (lifeline, lifelines) = trees
        self._rank = group.rank()
        self._position = position
        self._awaited: Link | None = None
        self._is_closed = False
        weak_group = weakref.ref(group)  # The watchdog's thread must not keep a destroyed group alive.
        self.watchdog = Watchdog(
            self._rank,
            [*filter(None, [lifeline]), *lifelines],
            self._whereabouts,
            has_finished=lambda: is_destroyed(weak_group()),
        )

    def all_reduce(self, value: Any, merge: Callable[[Any, Any], Any], purpose: str, timeout: timedelta) -> Any:
        """Merges all ranks' values in a fixed order."""
        if self._is_closed:
            raise RankError(f"Rank {self._rank} cannot {purpose}: the model's process group has been destroyed.")
        if self.watchdog.failure:
            raise RankError(self.watchdog.failure)
        try:
            for child in self._children:
                value = merge(value, self._receive(child, purpose, timeout))
            if self._parent:
                self._send(self._parent, value, timeout)
                value = self._receive(self._parent, purpose, timeout)
            for child in self._children:
                self._send(child, value, timeout)
            return value
        except OSError:
            time.sleep(_POLL_SECONDS)  # The watchdog may be about to hear the real reason.
            reason = (
                f"Rank {self._awaited and self._awaited.peer} exited while rank {self._rank} needed it to {purpose}. "
                "Every rank must take part; put uneven evaluation inside model.join()."
            )
            raise RankError(self.watchdog.fail(reason)) from None
        except BaseException as error:
            self.watchdog.fail(f"Rank {self._rank} was interrupted by {error!r} while waiting to {purpose}.")
            raise
        finally:
            self._awaited = None

    def resign(self) -> None:
        """Whoever waits for this rank's next value hears at once that there will be none."""
        for link in filter(None, [self._parent, *self._children]):
            with suppress(OSError):
                link.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Leaves without alarming the other ranks, which may go on using the group for a while."""
        self._is_closed = True
        self.watchdog.leave()
        for link in filter(None, [self._parent, *self._children]):
            link.socket.close()

    def _send(self, link: Link, value: Any, timeout: timedelta) -> None:
        self._awaited = link
        link.socket.settimeout(timeout.total_seconds())
        link.send(value)

    def _receive(self, link: Link, purpose: str, timeout: timedelta) -> Any:
        self._awaited = link
        link.socket.settimeout(_POLL_SECONDS)
        start = time.monotonic()
        while not self.watchdog.failure:
            try:
                return link.receive()
            except TimeoutError:
                if time.monotonic() - max(start, self.watchdog.last_progress) > timeout.total_seconds():
                    culprits = self.watchdog.roll_call() or f"rank {link.peer} does not answer"
                    self.watchdog.fail(
                        f"Rank {self._rank} waited {timeout} to {purpose}: {culprits}. Every rank must take part. "
                        "If that rank is only slow, raise `timeout`."
                    )
        raise RankError(self.watchdog.failure)

    def _whereabouts(self) -> str | None:
        if self._awaited is None:
            return f"is {self._position()}"
        return None if self._awaited is self._parent else f"waits for rank {self._awaited.peer}"
