"""The progress bar and the log, both from rank 0."""

from typing import Self

import psutil
import torch
from humanfriendly import format_size
from tqdm import tqdm

from finetuning.job import Job
from finetuning.training import Step, Trainer


class Progress:
    def __init__(self, trainer: Trainer, job: Job) -> None:
        self._trainer, self._job = trainer, job
        self._unlogged: list[Step] = []
        self._bar = tqdm(
            initial=trainer.steps_done,
            total=trainer.options.steps,
            unit="step",
            dynamic_ncols=True,
            disable=job.rank != 0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def advance(self, step: Step) -> None:
        if step.skipped:
            self._log(f"skipped, as the gradients are not finite (loss {step.loss:.4f})")
        else:
            self._unlogged.append(step)
        status = (
            f"loss {step.loss:.3f}, {step.tokens / step.seconds:,.0f} tokens/s, {_memory(self._trainer.model.device)}"
        )
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()

    def log_training(self) -> None:
        """One line for the steps since the last one."""
        steps, self._unlogged = self._unlogged, []
        if steps:
            labelled = sum(step.labelled_tokens for step in steps)
            loss = sum(step.loss * step.labelled_tokens for step in steps) / labelled
            speed = sum(step.tokens for step in steps) / sum(step.seconds for step in steps)
            self._log(
                f"loss {loss:.4f}, gradient norm {steps[-1].gradient_norm:.3g}, "
                f"learning rate {steps[-1].learning_rate:.2e}, {speed:,.0f} tokens/s"
            )

    def log_evaluation(self, loss: float) -> None:
        self._log(f"evaluation loss {loss:.4f}")

    def _log(self, message: str) -> None:
        self._job.say(f"step {self._trainer.steps_done}: {message}")


def _memory(device: torch.device) -> str:
    host = f"host {format_size(psutil.Process().memory_info().rss, binary=True)}"
    if device.type == "cpu":
        return host
    return f"{host}, device {format_size(torch.get_device_module(device).max_memory_allocated(), binary=True)}"
