"""Times each integration beside our own loop, on the headline case.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.integrations [--steps N] [INTEGRATION ...]

After each step of a framework, a second model takes one in our own loop. Neighbouring steps see the same
machine, so their ratio shows a difference of a few percent that separate runs would hide.
"""

import argparse
import gc
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightning
import torch
import torch.distributed as dist
import transformers
import trl
from datasets import Dataset
from tabulate import tabulate
from tokenizers import Tokenizer, models
from torch import nn
from torch.utils.data import DataLoader
from trl.trainer.utils import add_fused_lm_head

from benchmarks.cases import CASES
from benchmarks.models import Batch, build_batches, build_model
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import Setting
from shardoffload.integrations.accelerate import ShardedOffloadAccelerator
from shardoffload.integrations.lightning import ShardedOffloadStrategy
from shardoffload.integrations.transformers import ShardedOffloadMixin, ShardedOffloadTrainer

CASE = CASES["headline"]
WARM_UP_STEPS = 2
HOST = torch.device("cpu")

AfterStep = Callable[[], None]


class ShardedSFTTrainer(ShardedOffloadMixin, trl.SFTTrainer): ...


def with_trainer(
    model: nn.Module, rows: list[Batch], setting: Setting, after_step: AfterStep, sft: bool = False
) -> None:
    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    arguments = (trl.SFTConfig if sft else transformers.TrainingArguments)(
        str(setting.scratch),
        use_cpu=not setting.on_gpu,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=CASE.batch_size,
        num_train_epochs=1,
        learning_rate=CASE.learning_rate,
        weight_decay=CASE.weight_decay,
        max_grad_norm=CASE.max_grad_norm,
        save_strategy="no",
    )
    # The rows are already tokens, but SFTTrainer asks for a tokenizer.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), eos_token="</s>")
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer} if sft else {"train_dataset": rows}
    (ShardedSFTTrainer if sft else ShardedOffloadTrainer)(model, arguments, callbacks=[Callback], **data).train()


def with_accelerate(model: nn.Module, rows: list[Batch], setting: Setting, after_step: AfterStep) -> None:
    accelerator = ShardedOffloadAccelerator(cpu=not setting.on_gpu)
    optimizer, loader = setting.stock_optimizer(model.parameters()), DataLoader(rows, CASE.batch_size)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), CASE.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
        after_step()


def with_lightning(model: nn.Module, rows: list[Batch], setting: Setting, after_step: AfterStep) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Batch) -> torch.Tensor:
            return self.model(**batch).loss

        def on_train_batch_end(self, *_: Any) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return setting.stock_optimizer(self.parameters())

    trainer = lightning.Trainer(
        strategy=ShardedOffloadStrategy(),
        devices=dist.get_world_size(),
        max_epochs=1,
        gradient_clip_val=CASE.max_grad_norm,
        enable_checkpointing=False,
        default_root_dir=setting.scratch,
    )
    trainer.fit(Module(), DataLoader(rows, CASE.batch_size))


INTEGRATIONS: dict[str, Callable[..., None]] = {
    "trainer": with_trainer,
    "trl-sft": partial(with_trainer, sft=True),
    "accelerate": with_accelerate,
    "lightning": with_lightning,
}


def measure(name: str, steps: int, own_loop: Any, setting: Setting) -> list[Any]:
    total = WARM_UP_STEPS + steps
    batches = build_batches(CASE, total * dist.get_world_size(), 0, HOST)
    rows = [{key: batch[key][at] for key in batch} for (batch,) in batches for at in range(CASE.batch_size)]
    own_batches = iter(build_batches(CASE, total, dist.get_rank(), setting.device))
    loss_options = {"fused_lm_head": True} if name == "trl-sft" else {}
    own_starts: list[float] = []
    own_ends: list[float] = []

    def time_when_all_are_done() -> float:
        if setting.on_gpu:
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter()

    def take_own_step() -> None:
        own_starts.append(time_when_all_are_done())
        own_loop.step([batch | loss_options for batch in next(own_batches)])
        own_ends.append(time_when_all_are_done())

    INTEGRATIONS[name](build_model(CASE, HOST), rows, setting, take_own_step)
    timed = range(WARM_UP_STEPS, total)
    theirs = [own_starts[step] - own_ends[step - 1] for step in timed]
    ours = [own_ends[step] - own_starts[step] for step in timed]
    extra = [100 * (framework / own - 1) for framework, own in zip(theirs, ours, strict=True)]
    return [name, median(theirs), median(ours), f"{median(extra):+.1f}%", f"{min(extra):+.1f}% to {max(extra):+.1f}%"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("integrations", nargs="*", metavar="INTEGRATION", help=f"any of {', '.join(INTEGRATIONS)}")
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each")
    options = parser.parse_args()
    if unknown := set(options.integrations) - set(INTEGRATIONS):
        parser.error(f"unknown integrations: {', '.join(unknown)}")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else HOST
    dist.init_process_group("gloo" if device == HOST else "cpu:gloo,cuda:nccl")
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        setting = Setting(CASE, device, simulate_device=False, scratch=Path(scratch))
        own_loop = SYSTEMS["shardoffload"].start(build_model(CASE, HOST), setting)
        # TRL's loss recomputes the logits and adds metrics. Beside it, our loop computes the same.
        add_fused_lm_head(own_loop.model.module, outputs=("log_probs", "entropy", "is_top1"))
        for name in options.integrations or INTEGRATIONS:
            table.append(measure(name, options.steps, own_loop, setting))
            gc.collect()  # Frees its model before the next is built.
    if dist.get_rank() == 0:
        headers = ["Integration", "Step (s)", "Own loop (s)", "Difference", "Range over steps"]
        print("\n" + tabulate(table, headers, "github", floatfmt=".3f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
