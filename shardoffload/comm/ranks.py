"""The ranks that train one model together, and what they can do as a group."""

import atexit
import json
import math
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardoffload import torch_private
from shardoffload.buckets import as_bytes
from shardoffload.comm.rendezvous import fresh_store
from shardoffload.comm.sequencer import Sequencer

_STAGING_ELEMENTS = 2**24  # of a host tensor that has to travel through the device

_alone = Sequencer(None)
_sequencers: weakref.WeakKeyDictionary[dist.ProcessGroup, Sequencer] = weakref.WeakKeyDictionary()
_subgroups: weakref.WeakKeyDictionary[Sequencer, dict[range, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


def join_default_group(device: torch.device, timeout: timedelta) -> dist.ProcessGroup | None:
    """The default process group, created from torchrun's environment if need be. `None` under plain python."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # NCCL refuses ranks that share a GPU.
        own_gpu = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
        backend = "cpu:gloo,cuda:nccl" if own_gpu else "gloo"
        store, rank, size = fresh_store(timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(_leave_default_group)
    return dist.group.WORLD


def _leave_default_group() -> None:
    # After an uncaught exception, NCCL could wait here for ranks that have yet to hear of it.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        for sequencer in _sequencers.values():
            sequencer.resign()  # It could also wait for ranks that are waiting for this one's vote.
        dist.destroy_process_group()


class Ranks:
    """Each run of `shard_size` consecutive ranks holds one whole model. The runs are replicas."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta) -> None:
        self._group, self.device = group, device
        self._carries_host_tensors = group is None or "cpu:" in dist.get_backend_config(group)
        if device.type == "cpu" and not self._carries_host_tensors:
            raise ValueError("The process group cannot carry CPU tensors. Use gloo, or compute on a GPU.")
        if group is not None and group not in _sequencers:
            _sequencers[group] = Sequencer(group)
        self.sequencer = _alone if group is None else _sequencers[group]
        self.sequencer.timeout = timeout
        self.meet, self.report_progress = self.sequencer.meet, self.sequencer.report_progress
        self.rank, self.size = self.sequencer.rank, self.sequencer.size
        self.on_this_host = self.sequencer.hosts.count(self.sequencer.hosts[self.rank])
        self.split_into_replicas(self.size)

    def split_into_replicas(self, shard_size: int) -> None:
        self.shard_size, self.shard_rank = shard_size, self.rank % shard_size
        self.replicas, self.first_of_replica = self.size // shard_size, self.rank - self.shard_rank
        self.shard_group = self._subgroup(range(self.first_of_replica, self.first_of_replica + shard_size))
        self._replica_group = self._subgroup(range(self.shard_rank, self.size, shard_size))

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
        if not flat.is_cpu or (self._carries_host_tensors and not through_device):
            collective(flat)
            return
        for part in flat.split(_STAGING_ELEMENTS):
            collective(staged := part.to(self.device))
            part.copy_(staged)

    def _subgroup(self, members: range) -> dist.ProcessGroup | None:
        if self._group is None or len(members) in (1, self.size):
            return self._group if len(members) > 1 else None
        made = _subgroups.setdefault(self.sequencer, {})
        if members not in made:
            made[members] = dist.new_group(
                [dist.get_global_rank(self._group, member) for member in members],
                timeout=self.sequencer.timeout,
                use_local_synchronization=True,  # Ranks outside our group are not here to take part.
            )
        return made[members]
