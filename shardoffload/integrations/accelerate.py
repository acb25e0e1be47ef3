"""Accelerate, with sharding and offloading in place of DDP."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from accelerate import Accelerator, DistributedType, PartialState
from torch import Tensor, nn
from torch.optim import Optimizer

from shardoffload import launchers
from shardoffload.checkpoint import load_checkpoint, save_checkpoint, staging
from shardoffload.checkpoint.files import exists
from shardoffload.checkpoint.manifest import MANIFEST
from shardoffload.checkpoint.reader import ATTEMPTS
from shardoffload.checkpoint.task import Task
from shardoffload.errors import CheckpointError
from shardoffload.integrations import adapting, overrides, states
from shardoffload.memory import Device
from shardoffload.model import ShardedOffloadModel, pop_model_keywords

overrides.require_unchanged(Accelerator)

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_IN_EVERY_STATE = f"sharded_model_0/{MANIFEST}"


class ShardedOffloadAccelerator(Accelerator):
    """An `Accelerator` whose `prepare` returns a `ShardedOffloadModel` for each model.

    It takes `Accelerator`'s arguments, and `ShardedOffloadModel`'s keywords for models that are not yet wrapped.
    """

    _models: list[nn.Module]
    _optimizers: list[Optimizer]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._model_keywords = pop_model_keywords(kwargs)
        super().__init__(*args, **kwargs)
        if self.distributed_type not in _DATA_PARALLEL or self.parallelism_config or self.mixed_precision == "fp8":
            raise ValueError(
                "shardoffload runs on CPUs and CUDA GPUs, and does not combine with FSDP, DeepSpeed, Megatron, a "
                "parallelism_config or fp8. Take those out of the script and of Accelerate's configuration."
            )
        launchers.require_all_processes_used(
            "Accelerate",
            self.num_processes,
            "Start the script with torchrun or accelerate launch. Without GPUs, also pass cpu=True to the "
            "accelerator, or use_cpu=True in the training arguments.",
        )
        adapting.speed_up_scaler(self.scaler)
        if isinstance(device := self._model_keywords.get("device"), Device):
            self._follow_simulated_device(device.torch_device)

    def shard(self, model: nn.Module) -> ShardedOffloadModel:
        """The model's wrapper, made now if it has none. `prepare` does this first."""
        if (wrapped := adapting.wrapper_of(model)) is not None:
            self._follow_simulated_device(wrapped.device)
        return adapting.shard_once(model, self.device, self._model_keywords, _AUTOCAST.get(self.mixed_precision))

    def _follow_simulated_device(self, device: torch.device) -> None:
        """Accelerate knows only real devices. It has chosen the CPU, but batches and autocast belong with the model."""
        if self.device.type == "cpu" and device.type not in ("cpu", "cuda"):
            PartialState().device = device
            self.state.device = device

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if next(model.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if evaluation_mode and adapting.wrapper_of(model) is None:
            model.requires_grad_(False)  # A reference or reward model needs no masters or gradients.
        sharded = self.shard(model)
        # These options leave only autocast and compilation, which belong on the module, as they do under DDP.
        sharded.module = super().prepare_model(sharded.module, device_placement=False, evaluation_mode=True)
        self._models[-1:] = [] if sharded in self._models else [sharded]
        return sharded

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        adapting.speed_up_optimizer(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(adapting.unwrap(model), *args, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return adapting.clip_grad_norm_(self._sharded_models(), parameters, max_norm, norm_type).to(self.device)

    def join_uneven_inputs(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "Every rank holds a part of the model, so all must take every optimizer step. Keep even_batches=True "
            "for training, and evaluate uneven batches inside model.join()."
        )

    # Saving

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Call it on every rank. The main process gets whole tensors, the others `{}`."""
        sharded = adapting.wrapper_of(model)
        return super().get_state_dict(model, unwrap) if sharded is None else sharded.full_state_dict()

    def save_model(self, model: nn.Module, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Call it on every rank. A sharded model is written as its `export` writes it."""
        if (sharded := adapting.wrapper_of(model)) is None:
            super().save_model(model, save_directory, *args, **kwargs)
        else:
            sharded.export(save_directory)

    def save_state(self, output_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any) -> Any:
        """However the job ends, the folder loads as the state that it held before, or as the new one."""
        if not self._sharded_models():
            return super().save_state(output_dir, *args, **kwargs)
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        if output_dir is None:
            raise ValueError("Pass save_state a folder, or turn on automatic_checkpoint_naming.")
        task = Task(self._sharded_models()[0].ranks, "save the state", output_dir)
        with (
            states.saving_accelerate_state(task, project) as new,
            patch.object(project, "automatic_checkpoint_naming", False),
            self._handling_shards(self.register_save_state_pre_hook, save_checkpoint),
        ):
            super().save_state(str(new), *args, **kwargs)
        return Path(output_dir)

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any) -> None:
        """If another job replaces the state meanwhile, it is loaded again."""
        if not self._sharded_models():
            super().load_state(input_dir, *args, **kwargs)
            return
        ranks = self._sharded_models()[0].ranks
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            parent = Path(self.project_dir, "checkpoints")
            names = ranks.gather("find the last state", [path.name for path in states.numbered_states(parent)])[0]
            if not names:
                raise FileNotFoundError(f"{parent} holds no saved state.")
            input_dir = parent / names[-1]
        if input_dir is None:
            raise ValueError("Pass load_state a folder, or turn on automatic_checkpoint_naming.")
        folder = Path(input_dir).expanduser()
        task = Task(ranks, "load the state", folder)
        if not all(task.share(exists(folder))):
            raise ValueError(f"Tried to find {folder}, but not every rank sees such a folder.")
        for _ in range(ATTEMPTS):
            before = staging.settle(task, _IN_EVERY_STATE)
            try:
                with task.step(), self._handling_shards(self.register_load_state_pre_hook, load_checkpoint):
                    super().load_state(str(folder), *args, **kwargs)
            except CheckpointError:
                if staging.version(task, _IN_EVERY_STATE) == before:
                    raise
            else:
                if staging.version(task, _IN_EVERY_STATE) == before:
                    return
        raise task.error("Another job keeps replacing it. Copy it, or stop that job.")

    @contextmanager
    def _handling_shards(self, register_hook: Callable[..., Any], save_or_load: Callable[..., Any]) -> Iterator[None]:
        """Hides sharded models and their optimizers from Accelerate, and acts once it has chosen the folder."""
        models, optimizers = self._models, self._optimizers
        owned: dict[ShardedOffloadModel, list[Optimizer]] = {model: [] for model in self._sharded_models()}
        self._models, self._optimizers = [model for model in models if model not in owned], []
        for optimizer in optimizers:
            parameters = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            owners = (owned[model] for model in owned if not parameters.isdisjoint(model.parameters()))
            next(owners, self._optimizers).append(optimizer)

        def hook(*arguments: Any) -> None:
            for index, model in enumerate(owned):
                save_or_load(Path(arguments[-1], f"sharded_model_{index}"), model, owned[model])

        try:
            with register_hook(hook):
                yield
        finally:
            self._models, self._optimizers = models, optimizers

    def _sharded_models(self) -> list[ShardedOffloadModel]:
        return [model for model in self._models if isinstance(model, ShardedOffloadModel)]
