"""How ranks that compute on the CPU gather and reduce, moving each byte once.

gloo's own reduce-scatter clones its input and all-reduces it, and its all-gather fills a temporary.
Here each rank posts every peer just that peer's part, a cache-sized chunk at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from shardoffload.buckets import GradBucket
from shardoffload.comm.ranks import Ranks
from shardoffload.memory import Event

_GATHER_TAG, _REDUCE_TAG = 0x5A0, 0x5A1  # apart from each other, and from a user's own messages


class Mailboxes(ABC):
    def __init__(self, ranks: Ranks, box_bytes: int) -> None:
        self._ranks = ranks
        self._box_bytes = box_bytes
        self._peers = [peer for peer in range(ranks.shard_size) if peer != ranks.shard_rank]

    def all_gather(self, flat: Tensor) -> Event:
        """In place: this rank's shard of `flat` is already filled."""
        shards = flat.view(self._ranks.shard_size, -1)
        outgoing = [shards[self._ranks.shard_rank]] * len(self._peers)
        return self._post(outgoing, [shards[peer] for peer in self._peers], _GATHER_TAG)

    def reduce(self, gradients: GradBucket, dtype: torch.dtype, out: Tensor, accumulate: bool) -> Iterator[Tensor]:
        """Writes or adds this rank's shard of the mean to `out`. Yields each chunk while it is in cache."""
        share, chunk_size = 1 / self._ranks.shard_size, self._box_bytes // dtype.itemsize
        for start in range(0, len(out), chunk_size):
            chunk = out[start : start + chunk_size]
            starts = range(start, self._ranks.shard_size * len(out), len(out))
            spans = [range(each, each + len(chunk)) for each in starts]
            outboxes, inboxes = ([box.view(dtype)[: len(chunk)] for box in boxes] for boxes in self._boxes())
            for peer, outbox in zip(self._peers, outboxes, strict=True):
                gradients.pack(spans[peer], outbox, share)
            self._deliver(outboxes, inboxes)
            total = chunk if accumulate else None
            for inbox in inboxes:  # always in rank order, so that a run repeats bit for bit
                if total is None:
                    total = inbox if inbox.dtype == chunk.dtype else chunk.copy_(inbox)
                else:
                    total = torch.add(total, inbox, out=chunk)
            gradients.pack(spans[self._ranks.shard_rank], chunk, share, onto=total)
            yield chunk

    @abstractmethod
    def reducing(self) -> AbstractContextManager[None]:
        """Goes around a whole reduction, and says what becomes of the job if that is cut short."""

    @abstractmethod
    def _boxes(self) -> tuple[list[Tensor], list[Tensor]]:
        """An outbox and an inbox for each peer, for the next delivery."""

    @abstractmethod
    def _deliver(self, outboxes: list[Tensor], inboxes: list[Tensor]) -> None: ...

    def _post(self, outgoing: list[Tensor], incoming: list[Tensor], tag: int) -> Event:
        group, works = self._ranks.shard_group, []
        for peer, sent, received in zip(self._peers, outgoing, incoming, strict=True):
            works.append(dist.irecv(received, group=group, group_src=peer, tag=tag))
            works.append(dist.isend(sent, group=group, group_dst=peer, tag=tag))
        return _Posted(works)


class GlooMailboxes(Mailboxes):
    """Private boxes, and gloo's point-to-point messages between them."""

    def __init__(self, ranks: Ranks, box_bytes: int) -> None:
        super().__init__(ranks, box_bytes)
        boxes = torch.empty(2, len(self._peers), box_bytes, dtype=torch.uint8, device="cpu")
        self._outboxes, self._inboxes = map(list, boxes)

    def reducing(self) -> AbstractContextManager[None]:
        return self._ranks.sequencer.past_the_vote("reduce gradients")

    def _boxes(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._outboxes, self._inboxes

    def _deliver(self, outboxes: list[Tensor], inboxes: list[Tensor]) -> None:
        self._post(outboxes, inboxes, _REDUCE_TAG).wait()


class SharedMailboxes(Mailboxes):
    """One rank's outbox is the other's inbox. Two sets take turns, so one meeting a chunk is enough."""

    def __init__(self, ranks: Ranks, box_bytes: int, shared: Tensor) -> None:
        super().__init__(ranks, box_bytes)
        me, size = ranks.shard_rank, ranks.shard_size
        self._sets = [
            (
                [boxes[me, (peer - me) % size - 1] for peer in self._peers],
                [boxes[peer, (me - peer) % size - 1] for peer in self._peers],
            )
            for boxes in shared.view(2, size, size - 1, box_bytes)
        ]

    @staticmethod
    def bytes_needed(shard_size: int, box_bytes: int) -> int:
        return 2 * shard_size * (shard_size - 1) * box_bytes

    def reducing(self) -> AbstractContextManager[None]:
        return nullcontext()  # Each delivery is a meeting, so the others hear of a failure before they go on.

    def _boxes(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._sets[0]

    def _deliver(self, outboxes: list[Tensor], inboxes: list[Tensor]) -> None:
        self._ranks.meet("exchange gradients")
        self._sets.reverse()


class _Posted(Event):
    def __init__(self, works: list) -> None:
        self._works = works

    def wait(self) -> None:
        while self._works:  # gloo allows one wait for each.
            self._works.pop().wait()

    synchronize = wait
