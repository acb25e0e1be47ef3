"""Connects the ranks of a process group in a tree of sockets that carry JSON.

A process group cannot do this job: NCCL's messages would synchronize the device, and neither
backend can say whom it is waiting for, or notice a dead peer before its timeout.
"""

import json
import os
import secrets
import socket
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardoffload.comm import network
from shardoffload.errors import RankError

FAN_OUT = 8
_CONNECT_SECONDS = 60
_HELLO_SECONDS = 5
# The kernel gives up on a silent host after about 15 seconds, whatever Python is busy with.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000}

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    """A data loader's worker would keep a dead rank's sockets open."""
    for each in _sockets:
        each.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


class Link:
    """A connection to the rank `peer`."""

    def __init__(self, connection: socket.socket, peer: int) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _sockets.add(connection)
        self.socket = connection
        self.peer = peer
        self._received = bytearray()

    def keep_alive(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, message: Any) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def has_message(self) -> bool:
        return b"\n" in self._received

    def read_some(self) -> None:
        if not (data := self.socket.recv(2**16)):
            raise ConnectionError
        self._received += data

    def receive(self) -> Any:
        while not self.has_message():
            self.read_some()
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)


def connect_trees(group: dist.ProcessGroup, one_host: bool, count: int) -> list[tuple[Link | None, list[Link]]]:
    """This rank's link to its parent and those to its children, in each of `count` trees."""
    rank, size = group.rank(), group.size()
    children = range(FAN_OUT * rank + 1, min(FAN_OUT * (rank + 1) + 1, size))
    address = "127.0.0.1" if one_host else _reachable_address(group)
    secret = secrets.token_hex(16)
    both_families = not one_host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families else socket.AF_INET
    with socket.create_server((address if one_host else "", 0), family=family, dualstack_ipv6=both_families) as server:
        invitations = _all_gather((address, server.getsockname()[1], secret), group)
        parents = [_call(invitations, rank, tree) if rank else None for tree in range(count)]
        server.settimeout(_CONNECT_SECONDS)
        callers: dict[tuple[int, int], Link] = {}
        while len(callers) < count * len(children):
            _answer(server, secret, callers)
    return [(parents[tree], [callers[tree, child] for child in children]) for tree in range(count)]


def _call(invitations: list[Any], rank: int, tree: int) -> Link:
    parent = (rank - 1) // FAN_OUT
    address, port, secret = invitations[parent]
    try:
        link = Link(socket.create_connection((address, port), _CONNECT_SECONDS), parent)
    except OSError as error:
        raise OSError(f"rank {parent} at {address}, port {port}: {error}") from error
    link.socket.sendall(secret.encode())
    link.send([tree, rank])
    return link


def _answer(server: socket.socket, secret: str, callers: dict[tuple[int, int], Link]) -> None:
    connection, _ = server.accept()
    connection.settimeout(_HELLO_SECONDS)
    with suppress(OSError):
        if secrets.compare_digest(connection.recv(len(secret), socket.MSG_WAITALL), secret.encode()):
            link = Link(connection, peer=-1)
            tree, link.peer = link.receive()
            callers[tree, link.peer] = link
            return
    connection.close()  # Not one of ours.


def _reachable_address(group: dist.ProcessGroup) -> str:
    """This host's address for the others. If any host has none, all ranks raise."""
    address = network.reachable_address(_all_gather(network.address_toward_master(), group))
    addresses = _all_gather(address, group)
    if address is None or None in addresses:
        raise RankError(
            f"The ranks are on several hosts, but rank {addresses.index(None)}'s has no address except loopback. "
            "Give it a network interface that the other hosts can reach."
        )
    return address


def _all_gather(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
