"""transformers' Trainer and its subclasses, such as TRL's, with sharding and offloading in place of DDP.

Preparing, clipping and the optimizer go through the trainer's accelerator, so swapping that does most of the work.
`self.model` stays the user's module, because Trainer reads its class and its forward's signature.
"""

import os
from collections.abc import Callable
from functools import partial, partialmethod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from shardoffload.checkpoint import load_checkpoint, save_checkpoint, staging
from shardoffload.checkpoint.task import Task
from shardoffload.integrations import adapting, overrides
from shardoffload.integrations.accelerate import ShardedOffloadAccelerator
from shardoffload.integrations.peft import adapter_states
from shardoffload.integrations.states import SHARDS, TRAINER_STATE, plan_trainer_checkpoint
from shardoffload.model import ShardedOffloadModel, pop_model_keywords

overrides.require_unchanged(Trainer)


class ShardedOffloadMixin(Trainer):
    """Put it ahead of any subclass of Trainer: `class MyTrainer(ShardedOffloadMixin, SFTTrainer): ...`

    It takes that class's arguments, and `ShardedOffloadModel`'s keywords for models that are not yet wrapped.
    """

    accelerator: ShardedOffloadAccelerator
    model: Any
    _resumed_version: list[int] | None = None  # of the checkpoint, when resuming began to read it

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._model_keywords = pop_model_keywords(kwargs)
        _load_named_models_on_the_host(*args, **kwargs)
        super().__init__(*map(adapting.unwrap, args), **{key: adapting.unwrap(value) for key, value in kwargs.items()})

    @property
    def sharded_model(self) -> ShardedOffloadModel:
        """The wrapper around `self.model`."""
        return self.accelerator.shard(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.n_gpu > 1:
            raise ValueError(
                f"One process sees {self.args.n_gpu} GPUs, and shardoffload drives one GPU per process. "
                "Start the script with torchrun, or choose a GPU with CUDA_VISIBLE_DEVICES."
            )
        if getattr(self.args, "activation_offloading", False):
            raise ValueError(
                "TRL's activation_offloading would take gathered weights for activations. "
                "Pass placement=Placement(activations='cpu') instead."
            )
        make_accelerator = partial(ShardedOffloadAccelerator, **self._model_keywords)
        with patch("transformers.trainer.Accelerator", make_accelerator, create=True):
            super().create_accelerator_and_postprocess()
        if not isinstance(self.accelerator, ShardedOffloadAccelerator):
            raise overrides.lost_in_framework(Trainer, "transformers.trainer.Accelerator")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        sharded = self.accelerator.shard(model)
        if device.type != sharded.device.type:  # A simulated device, which the accelerator has taken up.
            vars(self.args)["_setup_devices"] = sharded.device
        if self.args.fp16_full_eval or self.args.bf16_full_eval:  # Evaluation would fail, but only after training.
            dtype = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
            if sharded.dtype != dtype:
                raise ValueError(f"A sharded model cannot be cast for *_full_eval. Pass compute_dtype={dtype}.")

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return self.accelerator.prepare_model(self.sharded_model)

    # Saving. All ranks come here.

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Trainer writes to a staging folder, so `checkpoint-N` is never seen half written, or half replaced."""
        run_folder = self._get_output_dir(trial=trial)
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        task = Task(self.sharded_model.ranks, "save Trainer's checkpoint", Path(run_folder, name))
        with (
            staging.staged_together(task, plan_trainer_checkpoint) as new,
            patch.object(self, "_get_output_dir", lambda trial: str(new.parent)),
            patch.object(self, "_push_from_checkpoint", lambda folder: None),
        ):
            super()._save_checkpoint(model, trial)
            # Trainer has looked for the best checkpoint in the staging folder.
            best_name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
            is_found = self.state.best_model_checkpoint == str(new)
            if is_found or (best_name != name and Path(run_folder, best_name).exists()):
                self.state.best_model_checkpoint = os.path.join(run_folder, best_name)  # noqa: PTH118 (as Trainer does)
                if self.args.should_save:
                    self.state.save_to_json(str(new / TRAINER_STATE))
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(task.path))
        if self.args.should_save:
            rotate_checkpoints(run_folder, self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir or "")
        self.sharded_model.export(folder)
        with Task(self.sharded_model.ranks, "save the tokenizer and arguments", folder).step():
            if self.args.should_save:
                for processor in (self.processing_class, getattr(self.data_collator, "tokenizer", None)):
                    if processor is not None:
                        processor.save_pretrained(folder)
                        break
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # A subclass between this class and Trainer may keep state of its own here, so only Trainer's part is replaced.
        with patch.object(Trainer, "_save_optimizer_and_scheduler", _save_shards):
            super()._save_optimizer_and_scheduler(output_dir)

    # Loading. A checkpoint without shards, from a stock Trainer or `save_only_model`, has whole weights.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        task = Task(self.sharded_model.ranks, "resume", resume_from_checkpoint)
        self._resumed_version = staging.settle(task, TRAINER_STATE)
        if not Path(resume_from_checkpoint, SHARDS).exists():  # Otherwise the weights come with the optimizer.
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        load = partialmethod(_load_shards, Trainer._load_optimizer_and_scheduler)
        with patch.object(Trainer, "_load_optimizer_and_scheduler", load):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """This is the last of Trainer's reads, which are too far apart to be repeated."""
        super()._load_rng_state(checkpoint)
        if checkpoint is not None:
            task = Task(self.sharded_model.ranks, "resume", checkpoint)
            if staging.version(task, TRAINER_STATE) != self._resumed_version:
                raise task.error("Another job has replaced it meanwhile. Resume again, in an output_dir of your own.")

    def _load_best_model(self) -> None:
        shards = Path(str(self.state.best_model_checkpoint), SHARDS)
        if shards.exists() and not self.args.save_only_model:  # Otherwise they are an earlier run's.
            load_checkpoint(shards, self.sharded_model)
        else:
            super()._load_best_model()


class ShardedOffloadTrainer(ShardedOffloadMixin):
    """A `Trainer` that also takes `ShardedOffloadModel`'s keywords, or a model that is already wrapped."""


def _load_named_models_on_the_host(*args: Any, **kwargs: Any) -> None:
    """In a single process, TRL would load a model that it is given by name with `device_map="auto"`, onto the GPU."""
    model = args[0] if args else kwargs.get("model")
    config = next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)
    if isinstance(model, str) and config is not None and hasattr(config, "model_init_kwargs"):
        config.model_init_kwargs = {"device_map": None, **(config.model_init_kwargs or {})}


def _save_shards(trainer: ShardedOffloadMixin, output_dir: str) -> None:
    assert trainer.lr_scheduler is not None
    model = trainer.sharded_model
    # PEFT may ask the Hub whether the vocabulary grew, and the ranks could get different answers.
    frozen = model.ranks.gather("save a checkpoint", _frozen_weights_to_save(trainer.model))[0]
    schedule = trainer.lr_scheduler.state_dict()
    save_checkpoint(Path(output_dir, SHARDS), model, trainer.optimizer, schedule, frozen=frozen)


def _load_shards(trainer: ShardedOffloadMixin, load_as_stock: Callable[..., None], checkpoint: str | None) -> None:
    if checkpoint is None:
        return
    assert trainer.optimizer is not None and trainer.lr_scheduler is not None
    shards, optimizer, scheduler = (Path(checkpoint, name) for name in (SHARDS, OPTIMIZER_NAME, SCHEDULER_NAME))
    if shards.exists():
        trainer.lr_scheduler.load_state_dict(load_checkpoint(shards, trainer.sharded_model, trainer.optimizer))
    elif optimizer.exists() and scheduler.exists():  # Trainer would load all of it onto each rank's GPU.
        whole = torch.load(optimizer, map_location="cpu", weights_only=True, mmap=True)
        adapting.load_whole_state(trainer.optimizer, whole)
        trainer.lr_scheduler.load_state_dict(torch.load(scheduler, map_location="cpu", weights_only=True))
    else:
        load_as_stock(trainer, checkpoint)


def _frozen_weights_to_save(module: nn.Module) -> bool | list[str]:
    """Adapters are saved without their base. A frozen adapter, a replaced head or new embeddings may be random."""
    if not (adapters := getattr(module, "peft_config", None)):
        return True
    states, parts = adapter_states(module, module.state_dict(keep_vars=True)), {*adapters, "original_module"}
    exported = {id(each) for state in states.values() for each in state.values()}
    return [name for name, each in module.named_parameters() if id(each) in exported or parts & {*name.split(".")}]
