"""The loop that every system runs. A system overrides only what its library does differently."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.models import Batch

GENERATED_TOKENS = 16

# Stock optimizers in their fastest form.
STOCK_OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {"fused": True}),
    "sgd": (torch.optim.SGD, {"fused": True, "momentum": 0.9}),
    "muon": (torch.optim.Muon, {}),
}


class Unsupported(Exception):
    """The system cannot run this case. The message is shown in its row."""


@dataclass(frozen=True)
class Setting:
    case: Case
    device: torch.device
    simulate_device: bool
    scratch: Path

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.case.dtype)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"lr": self.case.learning_rate, "weight_decay": self.case.weight_decay}

    def stock_optimizer(self, parameters: Iterable[nn.Parameter], **keywords: Any) -> torch.optim.Optimizer:
        optimizer, options = STOCK_OPTIMIZERS[self.case.optimizer]
        return optimizer(parameters, **(self.hyperparameters | options | keywords))

    def autocast(self) -> AbstractContextManager[Any]:
        """Mixed precision for systems that compute on their fp32 weights."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class BaseRunner:
    model: Any
    optimizer: Any

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.case = setting.case

    def step(self, micro_batches: list[Batch]) -> Tensor:
        """Runs one step of the case's task, and returns a number that all systems should agree on."""
        task = {"train": self._train, "evaluate": self._evaluate, "generate": self._generate}[self.case.task]
        return torch.stack(task(micro_batches)).float().mean()

    def _train(self, micro_batches: list[Batch]) -> list[Tensor]:
        losses = []
        for batch in micro_batches:
            with nullcontext() if batch is micro_batches[-1] else self.accumulating():
                loss = self.forward(batch)
                self.backward(loss)
            losses.append(loss.detach())
        self.update()
        return losses

    @torch.no_grad()
    def _evaluate(self, micro_batches: list[Batch]) -> list[Tensor]:
        return [self.forward(batch) for batch in micro_batches]

    def _generate(self, micro_batches: list[Batch]) -> list[Tensor]:
        # A fixed length keeps the ranks in step. There is no loss, so the mean token id stands in for one.
        options = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS, "use_cache": True}
        sequences = [self.generate(batch["input_ids"], **options) for batch in micro_batches]
        return [tokens[:, -GENERATED_TOKENS:].float().mean() for tokens in sequences]

    def forward(self, batch: Batch) -> Tensor:
        return self.model(**batch)["loss"]

    def generate(self, prompt: Tensor, **options: Any) -> Tensor:
        return self.model.generate(prompt, **options)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Surrounds every micro-batch but the last."""
        return self.model.no_sync()

    def backward(self, loss: Tensor) -> None:
        (loss / self.case.micro_batches).backward()

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self.case.max_grad_norm)

    def update(self) -> None:
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()


class AutocastRunner(BaseRunner):
    """For wrappers that keep whole fp32 weights on the device, under `.module`."""

    def forward(self, batch: Batch) -> Tensor:
        with self.setting.autocast():
            return super().forward(batch)

    def generate(self, prompt: Tensor, **options: Any) -> Tensor:
        with self.setting.autocast():
            return self.model.module.generate(prompt, **options)
