"""The manifest, and the folder that it turns into a checkpoint.

Note [Publishing]
Every save writes files under a new id, beside those of the save before. Once they are all on the disk,
one rename replaces the manifest, and only then do the old files go. So whenever a save is interrupted,
the manifest names a whole set of files, and any others are debris that the next save sweeps away.
"""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardoffload.checkpoint.files import checksum, exists, make_folder, new_file, open_regular, size_of, sync
from shardoffload.errors import CheckpointError

FORMAT = "shardoffload-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
OWN_FILE = re.compile(r"[0-9a-f]{16}-(rank\d+\.(safetensors|receipt|draft)|manifest\.draft|started)")

_BLANK_CHECKSUM = b"0" * 16  # what stands in the manifest while its own checksum is taken

Manifest = dict[str, Any]


class _NewerFormatError(CheckpointError):
    pass


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not exists(path):
        raise CheckpointError(f"{folder} holds no checkpoint: {MANIFEST} is missing. Did a save finish there?")
    with open_regular(path) as file:
        text = file.read()
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads(text)
        if manifest["format"] == FORMAT and manifest["version"] > VERSION:
            raise _NewerFormatError(
                f"{path} has format version {manifest['version']}, and this release knows none newer than "
                f"{VERSION}. Upgrade shardoffload."
            )
        blanked = text.replace(manifest["checksum"].encode(), _BLANK_CHECKSUM, 1)
        if manifest["format"] == FORMAT and manifest["checksum"] == checksum(blanked):
            return manifest
    raise CheckpointError(f"{path} is damaged, or not from shardoffload. Restore it, or use another checkpoint.")


def first_incomplete(tensors: dict[str, Any]) -> str | None:
    """The key of a tensor whose pieces do not hold each element exactly once."""
    for key, tensor in tensors.items():
        starts, stops = [each["start"] for each in tensor["pieces"]], [each["stop"] for each in tensor["pieces"]]
        if [0, *stops] != [*starts, math.prod(tensor["shape"])]:
            return key
    return None


def claim(folder: Path) -> None:
    """Readies a folder for a save, unless that would put something else at risk."""
    make_folder(folder)
    try:
        in_use = read_manifest(folder)["files"]
    except _NewerFormatError:
        raise
    except CheckpointError:
        names = {path.name for path in folder.iterdir()}
        own = set(filter(OWN_FILE.fullmatch, names))
        if foreign := sorted(names - own - ({MANIFEST} if own else set())):
            raise CheckpointError(
                f"{folder} is not a checkpoint, and holds {', '.join(foreign[:3])}. Save to a new or empty folder."
            ) from None
        in_use = own if MANIFEST in names else ()  # Files beside a damaged manifest may yet be wanted.
    _remove_debris(folder, in_use)


def publish(folder: Path, content: Manifest) -> None:
    """Makes files that are already on the disk the folder's checkpoint. See Note [Publishing]."""
    for name, file in content["files"].items():
        if size_of(folder / name) != file["size"]:
            raise CheckpointError(f"{folder / name} changed during the save. Is another job saving there?")
    manifest = {"format": FORMAT, "version": VERSION, "checksum": _BLANK_CHECKSUM.decode(), **content}
    text = json.dumps(manifest).encode()
    draft = folder / f"{content['id']}-manifest.draft"
    with new_file(draft) as file:
        file.write(text.replace(_BLANK_CHECKSUM, checksum(text).encode(), 1))
    sync(folder)
    draft.replace(folder / MANIFEST)
    sync(folder)
    _remove_debris(folder, content["files"])


def sweep(folder: Path) -> None:
    """Removes our files that the manifest does not name. With a damaged one, they all stay."""
    with suppress(CheckpointError, OSError):
        _remove_debris(folder, read_manifest(folder)["files"] if exists(folder / MANIFEST) else ())


def _remove_debris(folder: Path, in_use: Collection[str]) -> None:
    with suppress(OSError):  # It only costs space, and the next save tries again.
        for path in list(folder.iterdir()):
            if OWN_FILE.fullmatch(path.name) and path.name not in in_use:
                path.unlink(missing_ok=True)
