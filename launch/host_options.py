"""Prints the torchrun options that place this host in a job, given the job's FIRST_HOST[:PORT].

Left to itself, torchrun tells the other hosts this one's full name, which they may not know. And it decides by name
whether this is the first host, which fails where the name resolves to loopback. The kernel's routes answer both.
"""

import ipaddress
import socket
import sys
from urllib.parse import urlsplit


def host_options(endpoint: str) -> list[str]:
    first_host = urlsplit(f"//{endpoint}").hostname
    if not first_host:
        raise ValueError("it names no host")
    source, target = route_to(first_host)
    if ipaddress.ip_address(source).is_loopback:
        # This is the first host, and the others reach it by the name that they were all given.
        return [f"--local-addr={first_host}"]
    options = [f"--local-addr={source}"]
    own_addresses = addresses_of(socket.gethostname())
    if not own_addresses or (source == target and target not in own_addresses):
        is_first = source == target or first_host == socket.gethostname()
        options.append(f"--rdzv-conf=is_host={int(is_first)}")
    return options


def route_to(host: str) -> tuple[str, str]:
    """This host's address on the way to `host`, and that one's. Connecting a datagram socket sends nothing."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0], probe.getpeername()[0]
        except OSError:
            continue  # A name may have an IPv6 address on a network that routes only IPv4.
    raise OSError("no route leads there")


def addresses_of(host: str) -> list[str]:
    try:
        return [str(target[0]) for *_, target in socket.getaddrinfo(host, None)]
    except OSError:
        return []


if __name__ == "__main__":
    try:
        print(*host_options(sys.argv[1]))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot reach FIRST_HOST {sys.argv[1]}: {error}. Give an address that every host can reach.")
