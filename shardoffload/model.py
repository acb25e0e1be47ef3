"""The public wrapper."""

from shardoffload.sharding import ShardedModule


class ShardedOffloadModel(ShardedModule):
    """Shards a model's weights, gradients and optimizer state over the ranks, and keeps them on the host.

    It joins the default process group, creates it from torchrun's environment if there is none, and is
    a single rank under plain `python`. Rank 0's weights and buffers are the starting point.

    Args:
        module: the model, which is changed in place.
        device: where forward and backward run. Default: this rank's GPU, else the CPU.
        compute_dtype: the dtype of gathered weights and floating-point inputs. Default: each one's own.
        no_split_module_classes: classes or class names to gather as one unit. Default: found from the model.
        placement: where shards live, and how much memory there is.
        process_group: the ranks that train together.
        shard_size: shard within groups of this size, and replicate across them. Default: all ranks.
        shared_memory: let ranks on one host exchange through shared memory.
        pin_memory: pin the host memory that a GPU copies from and to.
        timeout: how long a live rank may be waited for.
    """
