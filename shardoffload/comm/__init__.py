"""Agreement between ranks, and the transports that move buckets between them."""

from shardoffload.comm.mailboxes import GlooMailboxes, Mailboxes, SharedMailboxes
from shardoffload.comm.ranks import Ranks, join_default_group
from shardoffload.comm.sequencer import Sequencer
from shardoffload.comm.shared import map_shared

__all__ = ["GlooMailboxes", "Mailboxes", "Ranks", "Sequencer", "SharedMailboxes", "join_default_group", "map_shared"]
