"""One optimizer step, the evaluation loss, and the state that a resumed run needs."""

import math
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from finetuning import JobError
from finetuning.batches import Batch, deal, shuffled_epochs
from finetuning.data import Data
from finetuning.examples import Example
from finetuning.job import Job
from shardoffload import AdamW, GradScaler, ShardedOffloadModel

FINAL_SHARE_OF_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Step:
    """Figures for all ranks together."""

    loss: float
    gradient_norm: float
    learning_rate: float
    tokens: int
    labelled_tokens: int
    seconds: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


class Trainer:
    def __init__(self, model: ShardedOffloadModel, data: Data, options: Namespace, job: Job) -> None:
        self.model, self.options = model, options
        self._data, self._job = data, job
        self.optimizer = AdamW(_decay_groups(model, options.weight_decay), lr=options.learning_rate)
        self.scaler = GradScaler(model.device.type, enabled=options.dtype == torch.float16)
        self.steps_done = 0
        self._examples_used = 0
        self._skipped_in_a_row = 0
        self._stream = shuffled_epochs(data.training.examples, options.seed)
        torch.manual_seed(options.seed + job.rank)  # Each rank draws its own dropout.

    @property
    def examples_per_step(self) -> int:
        return self.options.batch_size * self.options.accumulation * self._job.ranks

    @property
    def can_evaluate(self) -> bool:
        return bool(self._data.evaluation.examples)

    def step(self) -> Step:
        started = time.perf_counter()
        examples = list(islice(self._stream, self.examples_per_step))
        # Every rank knows the whole step's examples, so counting their tokens needs no communication.
        labelled_tokens = max(sum(example.labelled_tokens for example in examples), 1)
        summed_loss = self._backward(examples, labelled_tokens)
        learning_rate = scheduled_learning_rate(self.steps_done, self.options)
        gradient_norm = self._update(learning_rate)
        self.steps_done += 1
        self._examples_used += len(examples)
        step = Step(
            loss=self._job.sum(summed_loss) / labelled_tokens,
            gradient_norm=gradient_norm,
            learning_rate=learning_rate,
            tokens=sum(len(example.inputs) for example in examples),
            labelled_tokens=labelled_tokens,
            seconds=time.perf_counter() - started,
        )
        self._stop_if_diverged(step)
        return step

    @torch.no_grad()
    def evaluate(self) -> float:
        examples = self._data.evaluation.examples
        self.model.eval()
        summed_loss = sum(float(self._summed_loss(batch)) for batch in self._my_batches(examples))
        return self._job.sum(summed_loss) / sum(example.labelled_tokens for example in examples)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs besides the model and the optimizer."""
        return {
            "steps_done": self.steps_done,
            "examples_used": self._examples_used,
            "examples_per_step": self.examples_per_step,
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self._examples_used = state["steps_done"], state["examples_used"]
        self._stream = shuffled_epochs(self._data.training.examples, self.options.seed, self._examples_used)
        if state["scaler"]:  # Empty unless it was saved in fp16.
            self.scaler.load_state_dict(state["scaler"])
        for group, weight_decay in zip(self.optimizer.param_groups, [self.options.weight_decay, 0.0], strict=True):
            group["weight_decay"] = weight_decay  # The command line wins over the saved value.
        if state["examples_per_step"] != self.examples_per_step:
            self._job.say(
                f"A step now takes {self.examples_per_step} examples, not {state['examples_per_step']}. "
                "To keep it the same, change --batch-size or --accumulation."
            )

    def _backward(self, examples: Sequence[Example], labelled_tokens: int) -> float:
        """Leaves the gradient of the mean loss over all ranks' labelled tokens. Returns this rank's sum."""
        self.model.train()
        losses = []
        for batch in self._my_batches(examples):
            loss = self._summed_loss(batch)
            # Gradients are averaged over the ranks, and multiplying by their number makes that a sum.
            self.scaler.scale(loss * self._job.ranks / labelled_tokens).backward()
            losses.append(loss.detach())
        return float(sum(losses))

    def _update(self, learning_rate: float) -> float:
        """Returns the gradient's norm. It is the same on every rank, so they skip a step together."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.scaler.unscale_(self.optimizer)
        norm = float(self.model.clip_grad_norm_(self.options.max_grad_norm or math.inf))
        if math.isfinite(norm):
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def _stop_if_diverged(self, step: Step) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if step.skipped else 0
        if self._skipped_in_a_row < self.options.max_skipped_steps:
            return
        # In fp16, overflows under a finite loss are how the scaler finds its scale.
        if math.isfinite(step.loss) and self.scaler.get_scale() > 1:
            return
        raise JobError(
            f"The gradients were not finite in {self._skipped_in_a_row} steps in a row, up to step "
            f"{self.steps_done}. Lower --learning-rate, or use a wider --dtype."
        )

    def _my_batches(self, examples: Sequence[Example]) -> list[Batch]:
        return list(deal(examples, self.options.batch_size, self._job.rank, self._job.ranks))

    def _summed_loss(self, batch: Batch) -> torch.Tensor:
        logits = self.model(input_ids=batch.inputs, use_cache=False).logits
        targets = batch.targets.to(logits.device)
        return cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


def scheduled_learning_rate(steps_done: int, options: Namespace) -> float:
    """A function of the step alone, so there is no scheduler to save."""
    if steps_done < options.warmup_steps:
        return options.learning_rate * (steps_done + 1) / options.warmup_steps
    if options.schedule == "constant":
        return options.learning_rate
    elapsed = (steps_done + 1 - options.warmup_steps) / (options.steps - options.warmup_steps)
    floor = FINAL_SHARE_OF_LEARNING_RATE
    return options.learning_rate * (floor + (1 - floor) * (1 + math.cos(math.pi * elapsed)) / 2)


def _decay_groups(model: ShardedOffloadModel, weight_decay: float) -> list[dict[str, Any]]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [each for each in trainable if each.ndim >= 2], "weight_decay": weight_decay},
        {"params": [each for each in trainable if each.ndim < 2], "weight_decay": 0.0},
    ]
