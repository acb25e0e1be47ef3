"""Checks that the frameworks still have, and still use, the names that the adapters override or patch.

Python takes an override of a method that is gone without complaint, and never calls it. The frameworks have no upper
bound here, so each adapter has its names checked when it is imported.
"""

import inspect
import re
import sys
from contextlib import suppress

# By class: its methods that we override or patch, and its private attributes that we use.
RELIED_ON = {
    "Trainer": """
        create_accelerator_and_postprocess _move_model_to_device _wrap_model _save _save_optimizer_and_scheduler
        _load_from_checkpoint _load_optimizer_and_scheduler _load_best_model _save_checkpoint _get_output_dir
        _push_from_checkpoint _load_rng_state
    """,
    "PreTrainedModel": "_load_pretrained_model",
    "Accelerator": """
        prepare_model prepare_optimizer unwrap_model clip_grad_norm_ join_uneven_inputs get_state_dict save_model
        save_state load_state _models _optimizers
    """,
    "DDPStrategy": """
        tensor_init_context set_world_ranks setup setup_precision_plugin model_to_device training_step teardown
        lightning_module_state_dict optimizer_state save_checkpoint load_checkpoint load_model_state_dict
        load_optimizer_state_dict _timeout _ddp_kwargs _start_method _layer_sync
    """,
    "Precision": "clip_grad_by_norm",
}


def require_unchanged(*classes: type) -> None:
    """Raises an `ImportError` that names whatever we rely on and one of the frameworks' classes has lost."""
    for owner in classes:
        source = _source_of(owner)
        lost = [name for name in RELIED_ON[owner.__name__].split() if not _is_in_use(owner, name, source)]
        if lost:
            raise lost_in_framework(owner, ", ".join(f"{owner.__name__}.{name}" for name in lost))


def lost_in_framework(owner: type, what: str) -> ImportError:
    package = owner.__module__.partition(".")[0]
    version = getattr(sys.modules[package], "__version__", "")
    return ImportError(
        f"{package} {version} no longer uses {what}, which shardoffload relies on. "
        f"Upgrade shardoffload, or install an earlier {package}."
    )


def _is_in_use(owner: type, name: str, source: str | None) -> bool:
    if not name.startswith("_"):
        return hasattr(owner, name)
    if source is None:
        return True
    # A private method may outlive its last caller, and an instance's attribute does not show on the class.
    exists = hasattr(owner, name) or re.search(rf"\bself\.{name}\b(:[^=\n]+)? = ", source)
    return bool(exists and re.search(rf"\.{name}\b", source))


def _source_of(owner: type) -> str | None:
    """The text of the modules that define the class and its bases, if they were installed with it."""
    package = owner.__module__.partition(".")[0]
    modules = {base.__module__ for base in owner.__mro__ if base.__module__.startswith(package)}
    with suppress(OSError):
        return "\n".join(inspect.getsource(sys.modules[name]) for name in modules)
    return None
