"""torch's DistributedDataParallel: nothing is sharded and nothing is offloaded."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.systems.base import AutocastRunner, Setting, trainable


class Runner(AutocastRunner):
    def __init__(self, model: nn.Module, setting: Setting) -> None:
        super().__init__(setting)
        self.model = DistributedDataParallel(
            model.to(setting.device),
            gradient_as_bucket_view=True,  # saves a copy of the gradients
            broadcast_buffers=False,  # no other system sends buffers in every step
        )
        self.optimizer = setting.stock_optimizer(trainable(model))
