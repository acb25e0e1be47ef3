"""The sharded source of weights and sink of gradients, and the model and parameters that users hold."""

from shardoffload.sharding.module import ShardedModule
from shardoffload.sharding.parameter import ShardedParameter
from shardoffload.sharding.shards.shard import Shard
from shardoffload.sharding.tensors.tensor import ShardedTensor

__all__ = ["Shard", "ShardedModule", "ShardedParameter", "ShardedTensor"]
