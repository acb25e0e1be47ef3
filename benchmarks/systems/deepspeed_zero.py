"""DeepSpeed's ZeRO-Offload. Stage 2 offloads gradients and optimizer state; stage 3 the weights too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from benchmarks.systems.base import BaseRunner, Setting, Unsupported, trainable

# The default of 5e8 elements would allocate buffers larger than most of the models here.
BUCKET_ELEMENTS = 50_000_000


def _config(setting: Setting, stage: int, reflow: bool) -> dict[str, Any]:
    case = setting.case
    offload = {"device": "cpu", "pin_memory": setting.on_gpu}
    zero = {
        "stage": stage,
        "offload_optimizer": offload,
        "overlap_comm": setting.on_gpu,  # it takes a second stream
        "reduce_bucket_size": BUCKET_ELEMENTS,
        "allgather_bucket_size": BUCKET_ELEMENTS,
    }
    if stage == 3:
        zero["offload_param"] = offload
    if reflow:
        zero["reflow"] = {}
    config = {
        "train_micro_batch_size_per_gpu": case.batch_size,
        "gradient_accumulation_steps": case.micro_batches,
        "gradient_clipping": case.max_grad_norm,
        "bf16": {"enabled": setting.dtype == torch.bfloat16},
        "zero_optimization": zero,
    }
    if case.optimizer == "adamw":  # With offload, this selects DeepSpeed's own vectorised CPU Adam.
        return config | {"optimizer": {"type": "AdamW", "params": setting.hyperparameters}}
    return config | {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}


class Runner(BaseRunner):
    def __init__(self, model: nn.Module, setting: Setting, stage: int, reflow: bool = False) -> None:
        super().__init__(setting)
        if self.case.optimizer == "muon":
            raise Unsupported("ZeRO flattens parameters, and torch.optim.Muon needs matrices")
        if reflow and not setting.on_gpu:
            raise Unsupported("Reflow needs a GPU")
        config = _config(setting, stage, reflow)
        self.model, *_ = deepspeed.initialize(
            model=model,
            model_parameters=trainable(model),
            optimizer=None if "optimizer" in config else setting.stock_optimizer(trainable(model)),
            config=config,
        )

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        yield
        self.model.step()  # The engine counts micro-batches by these calls, and updates on the last only.

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss)

    def update(self) -> None:
        self.model.step()
