"""Train PyTorch models too big for their accelerators: sharded over ranks, offloaded to the host."""

from shardoffload.buckets import Bucket, GradBucket, ParamBucket
from shardoffload.errors import MemoryBudgetError, NonFiniteGradientError, RankError
from shardoffload.model import ShardedOffloadModel
from shardoffload.optim import AdamW, GradScaler
from shardoffload.plan import Placement

__all__ = [
    "AdamW",
    "Bucket",
    "GradBucket",
    "GradScaler",
    "MemoryBudgetError",
    "NonFiniteGradientError",
    "ParamBucket",
    "Placement",
    "RankError",
    "ShardedOffloadModel",
]
