"""Chooses between NCCL and gloo from which GPU each rank has, and makes NCCL allocate while there is room."""

import logging
import os
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardoffload import torch_private
from shardoffload.comm.network import machine_identity

NCCL = "cpu:gloo,cuda:nccl"
GLOO = "gloo"

_FORCED = "SHARDOFFLOAD_BACKEND"
_LARGE_MESSAGE_ELEMENTS = 2**21

_log = logging.getLogger("shardoffload")

Offer = dict[str, Any]  # what one rank brings to the choice, as JSON


def make_offer(device: torch.device) -> Offer:
    """Identifies this rank's GPU. Its index would not: under Slurm or Kubernetes every rank may have `cuda:0`."""
    names = []
    if device.type == "cuda":
        gpu: Any = torch.cuda.get_device_properties(device)
        # The MIG instances of one GPU may each have a UUID, but NCCL goes by the PCI address.
        slot = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
        names = [f"GPU-{gpu.uuid}", f"{slot} of machine {machine_identity()}"]
    return {"gpu": names, "has_nccl": dist.is_nccl_available(), "forced": os.environ.get(_FORCED, "")}


def choose_backend(offers: list[Offer], rank: int) -> str:
    """NCCL if every rank has a GPU to itself, else gloo. Given all ranks' offers, each of them decides alike."""
    forced = {offer["forced"] for offer in offers} - {""}
    if forced - {GLOO}:
        raise ValueError(f"{_FORCED}={min(forced - {GLOO})!r} is not understood. Set it to 'gloo', or leave it unset.")
    if forced or not all(offer["gpu"] for offer in offers):
        return GLOO
    obstacle = _why_not_nccl(offers)
    if obstacle and rank == 0:
        _warn_once(f"{obstacle}, so the ranks exchange weights over gloo, which is much slower than NCCL.")
    return GLOO if obstacle else NCCL


def backend_to_replace(group: dist.ProcessGroup, offers: list[Offer]) -> str | None:
    """The backend that GPU ranks need in place of `group`'s, or `None` if that one suits them."""
    present = backend_for(group, "cuda")
    if present not in (None, "gloo", "nccl") or not all(offer["gpu"] for offer in offers):
        return None  # Another backend is a deliberate choice that we cannot judge.
    wanted = choose_backend(offers, group.rank())
    if present == ("nccl" if wanted == NCCL else "gloo"):
        return None
    if wanted == NCCL and group.rank() == 0:
        _warn_once(
            "The process group has no NCCL, although each rank has its own GPU, so weights travel over a NCCL "
            f"group beside it. Set {_FORCED}=gloo to keep to gloo."
        )
    return wanted


def backend_for(group: dist.ProcessGroup, device_type: str) -> str | None:
    """The name of the backend that carries a group's tensors of one device type."""
    pairs = (each.partition(":") for each in dist.get_backend_config(group).split(","))
    return next((backend for device, _, backend in pairs if device == device_type), None)


def allocate_first_messages(size: int, device: torch.device) -> Tensor:
    """The buffer that `use_collectives` needs for a group of up to `size` ranks."""
    return torch.zeros(2, max(size, _LARGE_MESSAGE_ELEMENTS), dtype=torch.float32, device=device)


def use_collectives(group: dist.ProcessGroup, names: list[str], buffer: Tensor) -> None:
    """Runs the named collectives, and waits for them.

    NCCL allocates a communicator, and then the connections of each algorithm and peer, at their first use, and
    cannot take that memory from torch's cache. It picks algorithms by size, so each runs small and large.
    """
    size = group.size()
    for per_rank in 1, buffer.shape[1] // size:
        flat, other = buffer[:, : per_rank * size]
        own = flat.view(size, -1)[group.rank()]
        if "broadcast" in names:
            dist.broadcast(flat, group=group, group_src=0)
        if "all_reduce" in names:
            dist.all_reduce(flat, group=group)
        if "all_gather" in names:
            torch_private.all_gather(flat, own, group=group)
        if "reduce_scatter" in names:
            torch_private.reduce_scatter(own, flat, group=group)
        if "all_to_all" in names:
            dist.all_to_all_single(other, flat, group=group)
    buffer[0, 0].item()  # Two communicators must not run at once, so the host waits for this one.


def _why_not_nccl(offers: list[Offer]) -> str | None:
    users: dict[str, int] = {}
    for rank, offer in enumerate(offers):
        if not offer["has_nccl"]:
            return f"Rank {rank}'s torch was built without NCCL"
        for name in offer["gpu"]:
            first = users.setdefault(name, rank)
            if first != rank:
                return f"Ranks {first} and {rank} share a GPU ({name})"
    return None


@cache
def _warn_once(message: str) -> None:
    _log.warning("shardoffload: %s", message)
