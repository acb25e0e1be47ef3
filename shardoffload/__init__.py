"""Train PyTorch models too big for their accelerators: sharded over ranks, offloaded to the host."""

from shardoffload.buckets import Bucket, GradBucket, ParamBucket
from shardoffload.checkpoint import load_checkpoint, save_checkpoint, wait_for_save
from shardoffload.errors import CheckpointError, MemoryBudgetError, NonFiniteGradientError, RankError
from shardoffload.model import ShardedOffloadModel
from shardoffload.optim import AdamW, GradScaler
from shardoffload.plan import Placement

__all__ = [
    "AdamW",
    "Bucket",
    "CheckpointError",
    "GradBucket",
    "GradScaler",
    "MemoryBudgetError",
    "NonFiniteGradientError",
    "ParamBucket",
    "Placement",
    "RankError",
    "ShardedOffloadModel",
    "load_checkpoint",
    "save_checkpoint",
    "wait_for_save",
]
