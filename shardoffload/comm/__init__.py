"""Agreement between ranks, and the transports that move buckets between them."""

from shardoffload.comm.joining import join_ranks
from shardoffload.comm.mailboxes import GlooMailboxes, Mailboxes, SharedMailboxes
from shardoffload.comm.ranks import Ranks
from shardoffload.comm.sequencer import Sequencer
from shardoffload.comm.shared import SharedRegion, map_shared

__all__ = [
    "GlooMailboxes",
    "Mailboxes",
    "Ranks",
    "Sequencer",
    "SharedMailboxes",
    "SharedRegion",
    "join_ranks",
    "map_shared",
]
