"""Loads transformers checkpoints into shards."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from shardoffload.checkpoint.task import Task
from shardoffload.integrations import overrides
from shardoffload.integrations.deferred import Deferred, ReadOnAssignment
from shardoffload.memory.host import return_freed_memory
from shardoffload.sharding import ShardedModule, ShardedParameter
from shardoffload.sharding.tensors.batches import BATCH_BYTES, in_batches

overrides.require_unchanged(PreTrainedModel)

Wrapped = TypeVar("Wrapped", bound=ShardedModule)


def load_sharded(
    wrap: Callable[[nn.Module], Wrapped],
    name_or_path: str | os.PathLike[str],
    model_class: Any,
    prepare: Callable[[Any], nn.Module | None] | None,
    **keywords: Any,
) -> Wrapped:
    """transformers loads and `prepare` adapts a model of deferred tensors. Then each rank reads its ranges."""
    model_class = model_class or _class_named_in_config(name_or_path, keywords)
    with _deferred_loading(), ReadOnAssignment():
        module = model_class.from_pretrained(name_or_path, **keywords)
        if prepare and (prepared := prepare(module)) is not None:
            module = prepared
    on_disk = _set_deferred_aside(module)
    model = wrap(module)
    with Task(model.ranks, "load pretrained weights", name_or_path).step():
        for batch in in_batches(on_disk, lambda name: on_disk[name].nbytes):
            for name in batch:
                piece = cast(ShardedParameter, module.get_parameter(name)).piece
                piece.store(on_disk[name].read_range(piece.split.span) if piece.split.span else None)
            return_freed_memory()
            model.ranks.report_progress()
    return model


def _class_named_in_config(name_or_path: str | os.PathLike[str], keywords: dict[str, Any]) -> Any:
    config, _ = transformers.PreTrainedConfig.get_config_dict(name_or_path, **keywords)
    (name, *_) = config.get("architectures") or [""]
    return getattr(transformers, name, transformers.AutoModelForCausalLM)


@contextmanager
def _deferred_loading() -> Iterator[None]:
    """Steps in after transformers has found the files and built the model, and before it reads them."""
    load = PreTrainedModel._load_pretrained_model

    def load_deferred(model: Any, state_dict: Any, files: Any, *others: Any, **keywords: Any) -> Any:
        if state_dict is None:
            reader = _Reader()
            state_dict = {key: tensor for file in files for key, tensor in reader.open(file).items()}
        return load(model, state_dict, files, *others, **keywords)

    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load_deferred)):
        yield


class _Reader:
    """A file's pages stay resident while it is open, and opening it parses all of its header. So it is opened
    anew for each large tensor, and once for a run of small ones."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}  # one file at most
        self._nbytes_read = 0
        self._lock = threading.Lock()  # transformers converts weights in threads.

    def open(self, file: str) -> dict[str, Deferred]:
        if not file.endswith(".safetensors"):  # torch maps its own format, and the pages can be reclaimed.
            return {key: Deferred(tensor, tensor.detach) for key, tensor in load_state_dict(file).items()}
        likes = load_state_dict(file, "meta")
        return {key: Deferred(like, partial(self._read, file, key)) for key, like in likes.items()}

    def _read(self, file: str, key: str) -> Tensor:
        with self._lock:
            if file not in self._open:
                self._open, self._nbytes_read = {file: safe_open(file, "pt")}, 0
            tensor = self._open[file].get_tensor(key)
            self._nbytes_read += tensor.nbytes
            if self._nbytes_read >= BATCH_BYTES:
                self._open = {}
            return tensor


def _set_deferred_aside(module: nn.Module) -> dict[str, Deferred]:
    """Puts meta parameters in place of those that are still on disk, and reads whatever else is deferred."""
    on_disk: dict[str, Deferred] = {
        name: weight for name, weight in module.named_parameters() if isinstance(weight, Deferred) and not weight.edited
    }
    replacements: dict[Tensor, Tensor] = {
        weight: nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)
        for weight in on_disk.values()
    }
    for owner in module.modules():
        own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*owner.named_parameters(**own), *owner.named_buffers(**own)]:
            if isinstance(tensor, Deferred):
                if tensor not in replacements:
                    values = tensor.read().detach().clone()
                    is_parameter = isinstance(tensor, nn.Parameter)
                    replacements[tensor] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
                setattr(owner, name, replacements[tensor])
    return on_disk
