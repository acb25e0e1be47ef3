"""Loads transformers checkpoints into shards, and exports folders that transformers and PEFT open."""

import copy
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.modeling_utils import load_state_dict

from shardoffload.checkpoint.export import WEIGHTS, Export, Weights
from shardoffload.checkpoint.files import Source
from shardoffload.checkpoint.task import Task
from shardoffload.errors import CheckpointError
from shardoffload.integrations.deferred import Deferred, ReadOnAssignment
from shardoffload.integrations.peft import adapter_states
from shardoffload.memory.host import return_freed_memory
from shardoffload.sharding import ShardedModule, ShardedParameter
from shardoffload.sharding.batches import BATCH_BYTES, in_batches
from shardoffload.sharding.module import original_name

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


def arrange_export(module: Any, weights: Weights) -> Export:
    """The files that the module's own `save_pretrained` would write."""
    module = getattr(module, "_orig_mod", module)
    tensors = _as_deferred(weights)
    if getattr(module, "peft_config", None):
        return _arrange_adapters(module, tensors)
    if not isinstance(module, PreTrainedModel):
        return Export.plain(weights)

    for key, original in module.all_tied_weights_keys.items():
        if key in weights and weights[key] is weights.get(original):
            del tensors[key]
    for key in module._keys_to_ignore_on_save or ():
        tensors.pop(key, None)
    config: Any = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    dtypes = (weights[original_name(name)].dtype for name, _ in module.named_parameters())
    config.dtype = next(dtype for dtype in dtypes if dtype.is_floating_point)

    def write_configs(folder: Path) -> None:
        if module.is_remote_code():
            custom_object_save(module, folder, config=config)
        config.save_pretrained(folder)
        if module.can_generate():
            module.generation_config.save_pretrained(folder)

    return Export({WEIGHTS: _as_sources(revert_weight_conversion(module, tensors))}, write_configs)


def _arrange_adapters(module: Any, tensors: dict[str, Tensor]) -> Export:
    import peft

    # transformers' own add_adapter() leaves out PEFT's wrapper, but the files always use the wrapper's names.
    wrapped = isinstance(module, peft.PeftModel)
    base, prefix = (module.get_base_model(), "") if wrapped else (module, "base_model.model.")
    folders = {name: Path("" if name == "default" else name) for name in module.peft_config}
    files = {
        str(folders[name] / peft.utils.SAFETENSORS_WEIGHTS_NAME): _as_sources(adapter, prefix)
        for name, adapter in adapter_states(module, tensors).items()
    }

    def write_configs(root: Path) -> None:
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        for name, folder in folders.items():
            config = copy.copy(module.peft_config[name])
            config.inference_mode |= wrapped
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            config.save_pretrained(root / folder, auto_mapping_dict=None if config.task_type else origin)
        if not wrapped and module.can_generate():
            module.generation_config.save_pretrained(root)

    return Export(files, write_configs)


def rebuild(architecture: str, weights: Weights) -> nn.Module:
    """The model that a checkpoint describes, from transformers' own classes and with deferred weights."""
    described = json.loads(architecture)
    model_class: Any = getattr(transformers, described["class"], None)
    if PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise CheckpointError(
            f"The checkpoint is of a {described['class']}, which is not part of transformers. Pass --plain for "
            "the weights alone, or load it into that model and call model.export()."
        )
    # A config can name kernels to fetch and modules to import, and nothing in a checkpoint may run code.
    config = model_class.config_class.from_dict(described["config"])
    with torch.device("meta"):
        module = model_class._from_config(config, attn_implementation="eager", experts_implementation="eager")
    if described["generation_config"]:
        module.generation_config = transformers.GenerationConfig.from_dict(described["generation_config"])
    for name, settings in described["adapters"].items():
        import peft

        settings.pop("megatron_config", None)
        adapter = peft.PeftConfig.from_peft_type(**settings)
        if not described["peft_wrapper"]:
            module.add_adapter(adapter, name)
        elif isinstance(module, peft.PeftModel):
            module.add_adapter(name, adapter)
        else:
            module = peft.get_peft_model(module, adapter, name)
    module.load_state_dict(_as_deferred(weights), strict=False, assign=True)
    return module


def _as_deferred(weights: Weights) -> dict[str, Tensor]:
    return {
        key: Deferred(torch.empty(source.shape, dtype=source.dtype, device="meta"), source.read)
        for key, source in weights.items()
    }


def _as_sources(tensors: dict[str, Tensor], prefix: str = "") -> Weights:
    return {
        prefix + key: Source(tuple(each.shape), each.dtype, each.read)
        if isinstance(each, Deferred)
        else Source.of(each)
        for key, each in tensors.items()
    }
