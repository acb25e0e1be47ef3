"""Which of this host's addresses the job's other hosts can reach.

A host's own name often resolves to loopback, and `MASTER_ADDR` may be `localhost` on the first host. So the answer
comes from the kernel's routes, and is never a loopback address.
"""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def machine_identity() -> str:
    """Equal for processes that share a kernel, even in different containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def host_identity() -> str:
    """Equal for processes that share a kernel and a network, whatever their host names say."""
    return machine_identity() + str(Path("/proc/self/ns/net").readlink())


def address_toward_master() -> str | None:
    """This host's address on the way to `MASTER_ADDR`, or `None` if that is unset or leads to loopback."""
    return _address_toward(os.environ.get("MASTER_ADDR", ""))


def reachable_address(toward_master: Iterable[str | None]) -> str | None:
    """The address to give the other hosts. `toward_master` holds each rank's `address_toward_master()`."""
    if address := address_toward_master():
        return address
    for other in filter(None, toward_master):
        if address := _address_toward(other):
            return address
    # No host has a route to go by, as when a file was the rendezvous.
    interfaces = _addresses_by_interface()
    named = interfaces.get(os.environ.get(_GLOO_INTERFACE, "").split(",")[0], [])
    everything = [address for addresses in interfaces.values() for address in addresses]
    return next(filter(None, [*named, _address_of_own_name(), *everything]), None)


def point_gloo_at(address: str | None) -> None:
    """Makes gloo's later groups listen on the interface of `address`, where it would otherwise choose loopback.

    gloo listens on whatever the host's name resolves to. If that is a real address, or the user named an
    interface, the choice stands.
    """
    if os.environ.get(_GLOO_INTERFACE) or _address_of_own_name():
        return
    for interface, addresses in _addresses_by_interface().items():
        if address in addresses:
            os.environ[_GLOO_INTERFACE] = interface


def _address_toward(host: str) -> str | None:
    """Connecting a datagram socket sends nothing, and makes the kernel choose the address to send from."""
    for family, target in _resolve(host):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
            if _is_routable(address):
                return address
    return None


def _address_of_own_name() -> str | None:
    """What gloo would listen on, which is the name's first address that it can bind, unless that is loopback."""
    for family, target in _resolve(socket.gethostname()):
        with suppress(OSError), socket.socket(family) as probe:
            probe.bind((target[0], 0))
            return target[0] if _is_routable(target[0]) else None
    return None


def _resolve(host: str) -> list[tuple[socket.AddressFamily, tuple]]:
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return []
    return [(family, target) for family, _, _, _, target in found]


def _addresses_by_interface() -> dict[str, list[str]]:
    """Interfaces that are running come first. The others may be idle bridges, or may only just have come up."""
    families = (socket.AF_INET, socket.AF_INET6)
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        name: [each.address for each in addresses if each.family in families and _is_routable(each.address)]
        for name, addresses in sorted(psutil.net_if_addrs().items(), key=lambda item: item[0] not in running)
    }


def _is_routable(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    needs_a_scope = parsed.version == 6 and parsed.is_link_local
    return not parsed.is_loopback and not needs_a_scope
