"""fairscale's OSS with ShardedDataParallel: sharded gradients and state, whole weights, no offload."""

from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn

from benchmarks.systems.base import STOCK_OPTIMIZERS, AutocastRunner, Setting, trainable


class Runner(AutocastRunner):
    def __init__(self, model: nn.Module, setting: Setting) -> None:
        super().__init__(setting)
        model.to(setting.device)
        optimizer, options = STOCK_OPTIMIZERS[self.case.optimizer]
        self.optimizer = OSS(trainable(model), optim=optimizer, **setting.hyperparameters, **options)
        self.model = ShardedDataParallel(
            model,
            self.optimizer,
            broadcast_buffers=False,  # no other system sends buffers in every step
            auto_refresh_trainable=False,  # nothing is frozen in mid-run
            reduce_buffer_size=0,  # fairscale's advice for a single host
        )

    def clip(self) -> None:
        self.optimizer.clip_grad_norm(self.case.max_grad_norm)
