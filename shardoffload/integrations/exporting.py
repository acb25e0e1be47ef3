"""Arranges exports as transformers and PEFT would save them, so that their own loaders open them."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from shardoffload.checkpoint.export import WEIGHTS, Export, Weights
from shardoffload.checkpoint.files import Source
from shardoffload.errors import CheckpointError
from shardoffload.integrations.deferred import Deferred
from shardoffload.integrations.peft import adapter_states
from shardoffload.sharding.module import original_name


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
