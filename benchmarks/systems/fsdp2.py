"""torch's FSDP2 (`fully_shard`), with one group for each block that the model declares."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from benchmarks.systems.base import BaseRunner, Setting, trainable


class Runner(BaseRunner):
    def __init__(self, model: nn.Module, setting: Setting, offload: bool = True, reshard: bool = True) -> None:
        super().__init__(setting)
        self.reshard = reshard
        shard = partial(
            fully_shard,
            mesh=init_device_mesh(setting.device.type, (dist.get_world_size(),)),
            mp_policy=MixedPrecisionPolicy(param_dtype=setting.dtype),
            offload_policy=CPUOffloadPolicy(pin_memory=setting.on_gpu) if offload else OffloadPolicy(),
        )
        block_classes = getattr(model, "_no_split_modules", None) or ()
        for module in reversed(list(model.modules())):  # children before their parents
            if type(module).__name__ in block_classes:
                shard(module, reshard_after_forward=reshard)
        # Backward needs the root's weights at once, so freeing them would gain nothing.
        self.model = shard(model, reshard_after_forward=False)
        # Its sharded tensors have no rule for the fused SGD kernel.
        unfused = {"fused": None, "foreach": True} if self.case.optimizer == "sgd" else {}
        self.optimizer = setting.stock_optimizer(trainable(model), **unfused)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self.model.set_requires_gradient_sync(False)
        self.model.set_reshard_after_backward(self.reshard)
        yield
        self.model.set_requires_gradient_sync(True)
        self.model.set_reshard_after_backward(True)
