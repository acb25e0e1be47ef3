"""Takes a process from however it was started to a device and a group of ranks."""

import atexit
import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from shardoffload.buckets import DeviceLike
from shardoffload.comm import backends, network
from shardoffload.comm.groups import resign_from_all_groups
from shardoffload.comm.ranks import Ranks
from shardoffload.comm.rendezvous import fresh_store, gather_through
from shardoffload.launchers import Launch, read_launch
from shardoffload.memory import Device, open_ranks_device
from shardoffload.memory.select import script_has_set_gpu


def join_ranks(
    device: Device | DeviceLike, group: dist.ProcessGroup | None, timeout: timedelta, pin_memory: bool = True
) -> tuple[Device, Ranks]:
    """Opens this rank's device, and joins `group`, or else the default group.

    If there is no default group and a launcher started several processes, it is made here. The device comes first,
    because the backend depends on which GPU each rank has.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"process_group={group!r} is not a group that this rank belongs to. Wrap the model on its members only."
        )
    if group is None and not dist.is_initialized() and (launch := read_launch()):
        store = fresh_store(launch, timeout)
        opened = _open_device(device, pin_memory, store, launch.rank, launch.size, timeout)
        _make_default_group(launch, store, opened.torch_device, timeout)
        return opened, Ranks(dist.group.WORLD, opened.torch_device, timeout)

    group = group or dist.group.WORLD
    if group is None or dist.get_backend(group) == dist.Backend.MPI:  # An MPI group has no store.
        opened = open_ranks_device(device, pin_memory)
    else:
        opened = _open_device(device, pin_memory, group.get_group_store(), group.rank(), group.size(), timeout)
    return opened, Ranks(group, opened.torch_device, timeout)


def _open_device(
    device: Device | DeviceLike, pin_memory: bool, store: dist.Store, rank: int, size: int, timeout: timedelta
) -> Device:
    """A script's `set_device(0)` leaves no trace, so each rank tells the others whether its own GPU was set."""
    keys = [f"shardoffload/gpu was set/{each}" for each in range(size)]
    store.set(keys[rank], str(int(script_has_set_gpu())))
    return open_ranks_device(device, pin_memory, partial(_any_is_set, store, keys, timeout))


def _any_is_set(store: dist.Store, keys: list[str], timeout: timedelta) -> bool:
    store.wait(keys, timeout)
    return any(int(bytes(value)) for value in store.multi_get(keys))


def _make_default_group(launch: Launch, store: dist.Store, device: torch.device, timeout: timedelta) -> None:
    mine = [backends.make_offer(device), network.host_identity(), network.address_toward_master()]
    offers, hosts, addresses = zip(*gather_through(store, launch, mine), strict=True)
    backend = backends.choose_backend(list(offers), launch.rank)
    if len(set(hosts)) > 1:
        network.point_gloo_at(network.reachable_address(addresses))
    dist.init_process_group(backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timeout)
    atexit.register(_leave_default_group)


def _leave_default_group() -> None:
    # After an uncaught exception, NCCL could wait here for ranks that have yet to hear of it.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        resign_from_all_groups()  # It could also wait for ranks that are waiting for this one's vote.
        dist.destroy_process_group()
