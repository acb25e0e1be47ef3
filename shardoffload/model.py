"""The public wrapper."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import nn

from shardoffload.checkpoint.export import Export, export_model
from shardoffload.sharding import ShardedModule


class ShardedOffloadModel(ShardedModule):
    """Shards a model's weights, gradients and optimizer state over the ranks, and keeps them on the host.

    It joins the default process group, creates it from the launcher's environment if there is none, and is
    a single rank under plain `python`. Rank 0's weights and buffers are the starting point.

    Args:
        module: the model, which is changed in place.
        device: where forward and backward run. Default: this rank's GPU, else the CPU.
        compute_dtype: the dtype of gathered weights. Default: each one's own. Inputs are cast where they meet them.
        no_split_module_classes: classes or class names to gather as one unit. Default: found from the model.
        placement: where shards live, and how much memory there is.
        process_group: the ranks that train together.
        shard_size: shard within groups of this size, and replicate across them. Default: all ranks.
        shared_memory: let ranks on one host exchange through shared memory.
        pin_memory: pin the host memory that a GPU copies from and to.
        timeout: how long a live rank may be waited for.
    """

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        model_class: Any = None,
        prepare: Callable[[Any], nn.Module | None] | None = None,
        **keywords: Any,
    ) -> Self:
        """Streams a transformers checkpoint into the shards, so that no rank holds the whole model.

        As with transformers' own loader, the model is in evaluation mode: call `train()` to train it.

        Args:
            name_or_path: a model on the Hub, or a folder.
            model_class: a transformers class, such as `AutoModelForCausalLM`. Default: the one in the config.
            prepare: called with the module before its weights are read, to add adapters or freeze parts.
                It returns the module to wrap, or `None` if it changed the module in place.
            keywords: those of this class. The rest, such as `dtype` and `revision`, go to transformers.
        """
        from shardoffload.integrations import pretrained  # transformers is optional.

        wrap = partial(cls, **pop_model_keywords(keywords, cls))
        return pretrained.load_sharded(wrap, name_or_path, model_class, prepare, **keywords)

    def export(self, directory: str | os.PathLike[str]) -> None:
        """Writes whole weights as safetensors, in their original dtypes. Call it on every rank.

        A transformers model gets a folder that its `from_pretrained` opens, and a PEFT model only its adapters.
        """
        arrange: Callable[[Any], Export] = Export.plain
        if hasattr(self.module, "save_pretrained") and "transformers" in sys.modules:
            from shardoffload.integrations import exporting

            arrange = partial(exporting.arrange_export, self.module)
        export_model(self, Path(directory), arrange)


def pop_model_keywords(keywords: dict[str, Any], wrapper: type = ShardedOffloadModel) -> dict[str, Any]:
    """Takes out the wrapper's own, and leaves those that are meant for a framework."""
    _, *names = inspect.signature(wrapper).parameters
    return {name: keywords.pop(name) for name in names if name in keywords}
