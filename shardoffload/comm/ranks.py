"""The ranks that train one model together, and what they can do as a group."""

import json
import math
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardoffload import torch_private
from shardoffload.buckets import as_bytes
from shardoffload.comm import backends, network
from shardoffload.comm.groups import state_of
from shardoffload.errors import MemoryBudgetError

_STAGING_ELEMENTS = 2**24  # of a host tensor that has to travel through the device


class Ranks:
    """The ranks of one model, and the process groups that carry its tensors.

    Each run of `shard_size` consecutive ranks holds one whole model. The runs are replicas. Small values can be
    exchanged from the start, and tensors once `split_into_replicas` has set the groups up.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta) -> None:
        self._group = group
        self.device = device
        if device.type == "cpu" and not self._carries_host_tensors:
            raise ValueError("The process group cannot carry CPU tensors. Use gloo, or compute on a GPU.")
        self._state = state_of(group)
        self.sequencer = self._state.sequencer
        self.sequencer.timeout = timeout
        self.meet = self.sequencer.meet
        self.report_progress = self.sequencer.report_progress
        self.rank = self.sequencer.rank
        self.size = self.sequencer.size
        self.on_this_host = self.sequencer.hosts.count(self.sequencer.hosts[self.rank])

    def split_into_replicas(self, shard_size: int) -> None:
        """Makes and connects the process groups. Every rank calls it once, with the same `shard_size`."""
        self.shard_size = shard_size
        self.shard_rank = self.rank % shard_size
        self.replicas = self.size // shard_size
        self.first_of_replica = self.rank - self.shard_rank
        self.shard_group: dist.ProcessGroup | None = None
        self._replica_group: dist.ProcessGroup | None = None
        self.on_this_device = 1  # how many ranks share this rank's GPU
        if self._group is None or self.size == 1:
            return
        offers = self.gather("compare GPUs", backends.make_offer(self.device))
        if offers[self.rank]["gpu"]:
            self.on_this_device = sum(offer["gpu"][:1] == offers[self.rank]["gpu"][:1] for offer in offers)
        if backend := backends.backend_to_replace(self._group, offers):
            self._group = self._new_group(self._group, range(self.size), backend)
        self.shard_group = self._subgroup(self._group, range(self.first_of_replica, self.first_of_replica + shard_size))
        self._replica_group = self._subgroup(self._group, range(self.shard_rank, self.size, shard_size))
        uses_nccl = backends.backend_for(self._group, self.device.type) == "nccl"
        if uses_nccl and shard_size not in self._state.connected:
            self._use_communicators()
            self._state.connected.add(shard_size)

    def count_sharing_cores(self) -> int:
        """How many ranks, this one included, may run on any of this rank's cores."""
        hosts = self.sequencer.hosts
        mine = sum(1 << core for core in os.sched_getaffinity(0))
        masks = self.gather("compare cores", hex(mine))
        pairs = zip(hosts, masks, strict=True)
        return sum(1 for host, mask in pairs if host == hosts[self.rank] and int(mask, 16) & mine)

    def predates_default_group(self) -> bool:
        """Whether this is a lone rank only because the job's process group came later."""
        return self._group is None and dist.is_initialized() and dist.get_world_size() > 1

    def each_replica_is_on_one_host(self) -> bool:
        hosts = self.sequencer.hosts
        return all(host == hosts[rank - rank % self.shard_size] for rank, host in enumerate(hosts))

    def gather(self, purpose: str, value: Any) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        value = json.loads(json.dumps(value))  # As the others will see it. Failing in a vote would end the job.
        pairs = self.meet(purpose, [[self.rank, value]], lambda mine, theirs: mine + theirs)
        return [each for _, each in sorted(pairs, key=lambda pair: pair[0])]

    def sum_over_shards(self, purpose: str, values: Sequence[float]) -> list[float]:
        """Replicas hold the same shards, so only the first counts."""
        mine = [value if self.first_of_replica == 0 else 0.0 for value in values]
        return self.meet(purpose, mine, lambda ours, theirs: [a + b for a, b in zip(ours, theirs, strict=True)])

    def maximum(self, purpose: str, value: float) -> float:
        return self.meet(purpose, value, lambda a, b: a if math.isnan(a) or a > b else b)

    # Collectives. Callers meet or make a request first, so that all ranks are known to be here.

    def broadcast_from_first(self, tensor: Tensor) -> None:
        self._broadcast(tensor, self._group if self.size > 1 else None, 0)

    def broadcast_from_owner(self, tensor: Tensor, shard_rank: int) -> None:
        self._broadcast(tensor, self.shard_group, shard_rank)

    def average_replicas(self, flat: Tensor) -> None:
        """Through the device wherever there is NCCL, because gloo cannot use the hosts' fast network."""
        nccl = self.device.type == "cuda" and "nccl" in dist.get_backend_config(self._replica_group)
        self._carry(flat.div_(self.replicas), lambda part: dist.all_reduce(part, group=self._replica_group), nccl)

    def all_gather(self, flat: Tensor) -> None:
        """In place: this rank's shard of `flat` is already filled."""
        if self.shard_group is not None:
            torch_private.all_gather(flat, self.own_shard(flat), group=self.shard_group)

    def reduce_scatter(self, flat: Tensor) -> None:
        """In place: this rank's shard of `flat` becomes the sum."""
        if self.shard_group is not None:
            torch_private.reduce_scatter(self.own_shard(flat), flat, group=self.shard_group)

    def all_to_all(self, purpose: str, outgoing: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        """Sends each rank of the replica its run of a flat tensor on the device, and returns those it gets."""
        if self.shard_group is None:
            return outgoing
        incoming = outgoing.new_empty(sum(from_each))
        self.meet(purpose)
        dist.all_to_all_single(incoming, outgoing, from_each, to_each, group=self.shard_group)
        return incoming

    def own_shard(self, flat: Tensor) -> Tensor:
        return flat.view(self.shard_size, -1)[self.shard_rank]

    def _broadcast(self, tensor: Tensor, group: dist.ProcessGroup | None, source: int) -> None:
        if group is not None and tensor.numel():
            # Backends know only some dtypes.
            self._carry(as_bytes(tensor), lambda part: dist.broadcast(part, group=group, group_src=source))

    def _carry(self, flat: Tensor, collective: Callable[[Tensor], object], through_device: bool = False) -> None:
        """The route does not depend on where the tensor is, because ranks may keep a shard on different tiers."""
        place = torch.device("cpu") if self._carries_host_tensors and not through_device else self.device
        for part in flat.split(_STAGING_ELEMENTS):
            staged = part.to(place)
            collective(staged)
            if staged is not part:
                part.copy_(staged)

    # Process groups

    @property
    def _carries_host_tensors(self) -> bool:
        return self._group is None or backends.backend_for(self._group, "cpu") is not None

    def _subgroup(self, parent: dist.ProcessGroup, members: range) -> dist.ProcessGroup | None:
        if len(members) == 1:
            return None
        if len(members) == self.size:
            return parent
        backend = dist.get_backend(parent)
        if backend == dist.Backend.MPI:
            raise ValueError("shard_size cannot divide an MPI process group. Make the group with gloo or NCCL.")
        return self._new_group(parent, members, backend)

    def _new_group(self, parent: dist.ProcessGroup, members: range, backend: str) -> dist.ProcessGroup:
        """Every rank calls it at the same point, each for the group that it is a member of."""
        if (members, backend) not in self._state.subgroups:
            # A restarted job may find its old keys in the store, so the name is one that was never used.
            name = f"shardoffload-{self.meet('name a process group', secrets.token_hex(8))}-{members.start}"
            if self.on_this_host < self.size:
                addresses = self.gather("compare addresses", network.address_toward_master())
                network.point_gloo_at(network.reachable_address(addresses))
            subgroup = torch_private.new_group_of_members(
                name,
                [dist.get_global_rank(parent, member) for member in members],
                backend,
                parent.get_group_store(),
                self.sequencer.timeout,
            )
            self._state.add_subgroup(members, backend, subgroup)
        return self._state.subgroups[members, backend]

    def _use_communicators(self) -> None:
        """Runs each collective that training may need, so that NCCL allocates before the model fills the GPU."""
        buffer = None
        with suppress(torch.OutOfMemoryError):  # All ranks must hear of it, or they would wait in the collective.
            buffer = backends.allocate_first_messages(self.size, self.device)
        allocated = self.gather("connect the GPUs", buffer is not None)
        if buffer is None or not all(allocated):
            raise MemoryBudgetError(
                f"Rank {allocated.index(False)}'s GPU is full before the model is wrapped, and NCCL needs room on it. "
                "Build the model on the CPU, and check that no other process is using that GPU."
            )
        for group, collectives in [
            (self._group, ["broadcast"]),
            (self.shard_group, ["broadcast", "all_gather", "reduce_scatter", "all_to_all"]),
            (self._replica_group, ["all_reduce"]),
        ]:
            if group is not None:
                backends.use_collectives(group, collectives, buffer)
