"""Which of a folder's files would be loaded with an export, or in its place, by transformers and PEFT."""

import filecmp
import json
import re
from pathlib import Path

from shardoffload.checkpoint.staging import Replacement

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"

_CONFIGS = ["config.json", "generation_config.json"]
_PART = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_PICKLED = re.compile(r"pytorch_model(-\d{5}-of-\d{5})?\.bin(\.index\.json)?")


def plan_export(new: Path, folder: Path) -> Replacement:
    """Makes `folder` load as the export in `new`. While the files move, it loads as before or not at all.

    Old files are deleted only where new ones do the same job. Anything else that a loader would find is set aside.
    """
    added = {str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()}
    present = sorted(path.name for path in folder.iterdir())
    # A loader starts from one of these files, and fails if it finds none.
    entries = [name for name in sorted(added) if name in (WEIGHTS, INDEX) or Path(name).name == ADAPTER_WEIGHTS]
    is_whole = WEIGHTS in added or INDEX in added
    is_adapter = not is_whole and bool(entries)
    old_entries = [name for name in (INDEX, WEIGHTS) if name in present]
    old_parts = [name for name in present if _PART.fullmatch(name)]

    # Loaders fall back on pickled weights, so those have to leave before the others do.
    fallbacks = [str(Path(name).with_suffix(".bin")) for name in entries if Path(name).name == ADAPTER_WEIGHTS]
    stale = []
    if is_whole or (is_adapter and not _is_base_of_adapters(folder, new)):
        fallbacks += filter(_PICKLED.fullmatch, present)
        if is_adapter:
            stale += [*old_entries, *old_parts]
        if is_adapter or "config.json" in added:  # Beside a plain module's weights, a config is the user's own.
            stale += _CONFIGS
    if entries and ADAPTER_WEIGHTS not in added:
        fallbacks.append("adapter_model.bin")
        stale += [ADAPTER_WEIGHTS, ADAPTER_CONFIG]
    fallbacks = [name for name in fallbacks if (folder / name).exists()]
    stale = [name for name in stale if name in present and name not in added]

    replacement = Replacement(add_last=entries)
    replacement.set_aside(fallbacks)
    if stale or len(entries) > 1 or not all(_is_harmless(name, new, folder) for name in added - {*entries}):
        replacement.remove_first += old_entries if is_whole else entries
    elif is_whole:  # Only the weights change, so one rename switches from the old ones to the new.
        replacement.remove_last += old_entries
    replacement.set_aside(stale)
    if is_whole:
        replacement.remove_last += old_parts
    return replacement


def adapter_subfolders(folder: Path) -> set[str]:
    return {path.parent.name for path in folder.glob("*/adapter_model.*")}


def _is_harmless(name: str, new: Path, folder: Path) -> bool:
    """Whether moving a file in leaves the old export as it is."""
    if _PART.fullmatch(name):
        return not (folder / name).exists()
    return (folder / name).exists() and filecmp.cmp(new / name, folder / name, shallow=False)


def _is_base_of_adapters(folder: Path, new: Path) -> bool:
    """Whether the adapters were trained on the model in `folder`, which they then need."""
    bases = (json.loads(path.read_text()).get("base_model_name_or_path") for path in new.rglob(ADAPTER_CONFIG))
    return any(base and Path(base).resolve() == folder.resolve() for base in bases)
