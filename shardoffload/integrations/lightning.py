"""Lightning, with sharding and offloading in place of DDP."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from shardoffload import launchers
from shardoffload.checkpoint import save_checkpoint
from shardoffload.checkpoint.files import sync
from shardoffload.checkpoint.load import restore
from shardoffload.checkpoint.reader import Checkpoint
from shardoffload.checkpoint.staging import staged_together
from shardoffload.checkpoint.task import Task
from shardoffload.errors import CheckpointError
from shardoffload.integrations import adapting, overrides
from shardoffload.model import ShardedOffloadModel, pop_model_keywords
from shardoffload.sharding import ShardedTensor

overrides.require_unchanged(DDPStrategy, Precision)

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class ShardedOffloadStrategy(DDPStrategy):
    """Shards the LightningModule, unless it already keeps its parameters in a `ShardedOffloadModel`.

    It takes `ShardedOffloadModel`'s keywords, and those of `DDPStrategy` that are not for DDP itself.
    """

    strategy_name = "shardoffload"
    lightning_module: Any
    sharded_model: ShardedOffloadModel  # once the trainer has been given a module

    def __init__(self, **keywords: Any) -> None:
        self._model_keywords = pop_model_keywords(keywords)
        super().__init__(**keywords)
        self._timeout = self._model_keywords.get("timeout", self._timeout)
        if unused := [name for name in keywords if name in self._ddp_kwargs or name.startswith("ddp_")]:
            raise TypeError(f"ShardedOffloadStrategy takes no {unused[0]}. It does not use DDP, nor need its options.")
        if self._start_method != "popen":
            raise ValueError("A sharded model cannot be sent back to a parent process. Leave start_method out.")
        # Lightning reads a checkpoint in three stages. Holding it open gives all of them the same save.
        self._resuming_from: Checkpoint | None = None
        self._loaded_state_dict: Mapping[str, Any] = {}  # as the checkpoint hooks left it

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """`configure_model` builds on the host, since the model need not fit the device."""
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    def set_world_ranks(self) -> None:
        """Refuses a launcher that Lightning has not recognised, under which each process would run its own job."""
        super().set_world_ranks()
        assert self.cluster_environment is not None
        used = self.world_size if self.cluster_environment.creates_processes_externally else self.num_nodes
        remedy = "Start the script with torchrun or srun, with `devices` and `num_nodes` to match."
        launchers.require_all_processes_used("Lightning", used, remedy)

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, fitting = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        if fitting and self._layer_sync:
            self._layer_sync.apply(module)
        if adapting.wrapper_of(module) is None:
            self.precision_plugin.convert_module(module)
        self.model_to_device()
        autocast = _AUTOCAST.get(self.precision_plugin.precision)
        part = _part_to_shard(module)
        self.sharded_model = adapting.shard_once(part, self.root_device, self._model_keywords, autocast)
        self.model = self.sharded_model if self.sharded_model.module is module else module
        if self._resuming_from:
            self._restore_shards(self._resuming_from, [])
        if fitting:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                adapting.speed_up_optimizer(optimizer)
        self.setup_precision_plugin()

    def setup_precision_plugin(self) -> None:
        super().setup_precision_plugin()
        plugin = self.precision_plugin
        adapting.speed_up_scaler(getattr(plugin, "scaler", None))
        if type(plugin).clip_grad_by_norm is Precision.clip_grad_by_norm:
            vars(plugin)["clip_grad_by_norm"] = self._clip_grad_by_norm

    def _clip_grad_by_norm(self, optimizer: Optimizer, max_norm: float) -> None:
        adapting.clip_grad_norm_([self.sharded_model], self.precision_plugin.main_params(optimizer), max_norm)

    def model_to_device(self) -> None:
        """Moves all but the parameters: buffers, the state of metrics, and what `self.device` says."""
        module, device = self.lightning_module, self.root_device
        _update_properties(module, device=device)
        module._apply(lambda each: each if isinstance(each, nn.Parameter | ShardedTensor) else each.to(device))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.lightning_module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        with self.precision_plugin.train_step_context():  # It updates weights, so it cannot be one forward pass.
            return self.lightning_module.training_step(*args, **kwargs)

    def teardown(self) -> None:
        """Unlike Lightning's, it moves nothing: the module stays sharded, and can be called or trained again."""
        self.model = self.lightning_module
        self._resuming_from = None
        self._loaded_state_dict = {}
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()

    # Checkpoints are folders. Lightning's own state is their `extra`, so it is replaced along with the weights.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Only what lies outside the sharded model."""
        state = self.lightning_module.state_dict(keep_vars=True)
        inside = set(map(id, self.sharded_model.state_dict(keep_vars=True).values()))
        return {key: value for key, value in state.items() if id(value) not in inside}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if "://" in str(filepath) or storage_options is not None:
            raise CheckpointError(f"Cannot save to {filepath}. Use a folder on a file system that all ranks share.")
        path, task = Path(filepath), Task(self.sharded_model.ranks, "save a checkpoint", filepath)
        pickled = io.BytesIO()  # Hyperparameters and callbacks' states may be any object.
        with task.step():
            torch.save(checkpoint, pickled)
        extra = torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8) if self.is_global_zero else None
        optimizers = self.optimizers if "optimizer_states" in checkpoint else []

        def save_to(folder: Path) -> None:
            save_checkpoint(folder, self.sharded_model, optimizers, extra)

        if task.share(_is_file_or_lightnings_link(path))[0]:  # It stays where it is until the folder is whole.
            folder = path.with_name(f"{path.name}.unfinished")
            save_to(folder)
            with task.step():
                if self.is_global_zero:
                    _replace_file(path, folder)
        elif task.share(path.exists())[0] or not _save_to_new_folder(
            Task(task.ranks, "add a checkpoint", path), save_to
        ):
            save_to(path)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning asks before the model is sharded. A file, from another strategy, loads the stock way."""
        self._resuming_from = None
        if not Path(checkpoint_path).is_dir():
            return super().load_checkpoint(checkpoint_path, weights_only)
        saved = Checkpoint.held_open(checkpoint_path, self.global_rank, self.world_size)
        self._resuming_from = saved
        extra = saved.value(saved.manifest["ranks"][0]["extra"])
        if not isinstance(extra, torch.Tensor):
            raise CheckpointError(f"{checkpoint_path} was not saved by Lightning. Use shardoffload.load_checkpoint().")
        return torch.load(io.BytesIO(extra.numpy().tobytes()), map_location="cpu", weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict and not self._resuming_from)
        self._loaded_state_dict = checkpoint["state_dict"] if self._resuming_from else {}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._resuming_from:
            self._restore_shards(self._resuming_from, self.optimizers)
            self._loaded_state_dict = {}
            self._resuming_from = None  # Open files would keep their room on the disk after the next save.
        else:  # Lightning would keep the state whole, and move it to the device.
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                adapting.load_whole_state(optimizer, state)

    def _restore_shards(self, checkpoint: Checkpoint, optimizers: list[Optimizer]) -> None:
        """Weights that a hook has put in the `state_dict`, such as averaged ones, win over the folder's."""
        restore(checkpoint, self.sharded_model, optimizers)
        outside = self.lightning_module_state_dict()
        from_hooks = {key: value for key, value in self._loaded_state_dict.items() if key not in outside}
        if from_hooks:
            self.lightning_module.load_state_dict(from_hooks, strict=False)


def _save_to_new_folder(task: Task, save_to: Callable[[Path], None]) -> bool:
    """Returns whether it did, which it does not if another job makes the folder first.

    The folder appears only when it is whole, because `ckpt_path="last"` takes the newest name that it finds.
    """

    def refuse(new: Path, folder: Path) -> NoReturn:
        raise FileExistsError(folder)

    try:
        with staged_together(task, refuse) as new:
            save_to(new)
    except CheckpointError:
        if task.share(Path(task.path).is_dir())[0]:
            return False
        raise
    return True


def _is_file_or_lightnings_link(path: Path) -> bool:
    """`save_last="link"` leaves a link to a neighbour, which a save through the link would overwrite."""
    return path.is_file() or (path.is_symlink() and path.resolve().parent == path.parent.resolve())


def _replace_file(file: Path, folder: Path) -> None:
    """No rename puts a folder over a file. So the file is kept, under a name that `ckpt_path="last"` still finds."""
    kept = file
    while os.path.lexists(kept):
        kept = kept.with_stem(f"{kept.stem}-replaced")
    file.rename(kept)
    folder.rename(file)
    sync(file.parent)


def _part_to_shard(module: nn.Module) -> nn.Module:
    """The whole module, unless it holds a wrapped model, such as `from_pretrained` makes."""
    # `modules()` lists a wrapped module in place of its wrapper, which only `children()` shows.
    parts = (each for parent in module.modules() for each in (parent, *parent.children()))
    part = next((each for each in parts if adapting.wrapper_of(each) is not None), module)
    inside = set(part.parameters())
    if outside := [name for name, parameter in module.named_parameters() if parameter not in inside]:
        raise ValueError(
            f"'{outside[0]}' is outside the LightningModule's ShardedOffloadModel, so the ranks would not train "
            "it together. Keep all parameters in one ShardedOffloadModel, or leave wrapping to the strategy."
        )
    return part
