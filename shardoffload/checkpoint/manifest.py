"""The manifest, and the folder that it turns into a checkpoint.

Note [Publishing]
Every save writes files under a new id, beside those of the save before. Once they are all on the disk,
one rename replaces the manifest, and only then do the old files go. So whenever a save is interrupted,
the manifest names a whole set of files, and any others are debris that the next save sweeps away.

Several jobs may save at once, with no lock, and the last to publish wins. Each save starts by taking a lease (see
Note [Leases]), and a sweep spares the files of every save that has one. The lease's file is also what becomes the
manifest. So a sweep that has removed an expired lease, even by mistake, knows that its save can never be published,
and may delete that save's files.
"""

import json
import math
import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardoffload.checkpoint.files import checksum, exists, make_folder, open_regular, size_of, sync
from shardoffload.checkpoint.leases import LEASE_SUFFIX, Lease
from shardoffload.errors import CheckpointError

FORMAT = "shardoffload-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
# Saves of earlier releases could leave the last two behind.
OWN_FILE = re.compile(
    rf"(?P<id>[0-9a-f]{{16}})({LEASE_SUFFIX}|-rank\d+\.(safetensors|receipt|draft)|-manifest\.draft|-started)"
)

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


def is_replaced(folder: Path, save_id: str) -> bool:
    """Whether another save has been published since the one with this id."""
    with suppress(CheckpointError, OSError):
        return read_manifest(folder)["id"] != save_id
    return False


def require_shared(folder: Path, made_by_first_rank: Path) -> None:
    if not exists(made_by_first_rank):
        raise CheckpointError(
            f"{folder} is not the folder that rank 0 sees. Give every rank the same path, on a file system that all "
            "hosts share."
        )


def files_to_replace(folder: Path) -> list[Path]:
    """The files of the folder's checkpoint, if it has a sound manifest. One of a newer format is refused."""
    try:
        return [folder / name for name in read_manifest(folder)["files"] if OWN_FILE.fullmatch(name)]
    except _NewerFormatError:
        raise
    except CheckpointError:
        return []


class Draft:
    """One save's right to write files under `id` and to publish them, until `close`. See Note [Publishing].

    Making one readies the folder, unless a save there would put something else at risk.
    """

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        if not files_to_replace(folder):
            _require_nothing_foreign(folder)
        self.id = secrets.token_hex(8)
        self._folder = folder
        self._is_closed = False
        self.lease = Lease(folder, self.id)
        _sweep(folder, self.lease)

    def publish(self, content: Manifest) -> None:
        """Makes files that are already on the disk the folder's checkpoint."""
        self.lease.require_held()
        for name, file in content["files"].items():
            if size_of(self._folder / name) != file["size"]:
                raise CheckpointError(f"{self._folder / name} changed during the save. Is something tidying up there?")
        manifest = {"format": FORMAT, "version": VERSION, "checksum": _BLANK_CHECKSUM.decode(), **content}
        text = json.dumps(manifest).encode()
        try:
            with self.lease.path.open("r+b") as draft:  # This mode cannot bring a revoked lease back.
                draft.write(text.replace(_BLANK_CHECKSUM, checksum(text).encode(), 1))
            sync(self.lease.path)
            sync(self._folder)
            self.lease.path.replace(self._folder / MANIFEST)
        except FileNotFoundError:
            raise self.lease.lost() from None
        sync(self._folder)
        self.close()

    def close(self) -> None:
        """Removes the old checkpoint's files if this save was published, and else its own."""
        if not self._is_closed:
            self._is_closed = True
            self.lease.release()
            _sweep(self._folder)


def remove_checkpoint(folder: Path) -> None:
    """Removes only files that a save wrote. A folder that holds anything else stays, with that in it."""
    with suppress(CheckpointError, OSError):  # What stays costs only space.
        if exists(folder / MANIFEST):
            read_manifest(folder)  # It raises if the file is another program's.
            (folder / MANIFEST).unlink()
        with Lease(folder, secrets.token_hex(8)) as lease:
            _sweep(folder, lease)
        folder.rmdir()


def _require_nothing_foreign(folder: Path) -> None:
    """A manifest that cannot be read is taken for ours only if our files are beside it."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".nfs")}  # NFS's deleted, open files
    own = set(filter(OWN_FILE.fullmatch, names))
    foreign = sorted(names - own - ({MANIFEST} if own else set()))
    if foreign:
        raise CheckpointError(
            f"{folder} is not a checkpoint, and holds {', '.join(foreign[:3])}. Save to a new or empty folder."
        )


def _sweep(folder: Path, lease: Lease | None = None) -> None:
    """Removes our files that belong neither to the checkpoint nor to a save with a lease.

    Given a lease of its own, it first revokes those that have expired. Beside a damaged manifest, all files stay.
    """
    with suppress(CheckpointError, OSError):  # Debris only costs space, and the next save tries again.
        # The order matters. A lease is older than its save's files, and lasts until the manifest names them.
        candidates = [match for match in _own_files(folder) if not match["pid"]]
        leases = [match for match in _own_files(folder) if match["pid"]]
        saving = {match["id"] for match in leases if not (lease and lease.revoke_if_expired(folder / match.string))}
        has_manifest = MANIFEST in {path.name for path in folder.iterdir()}  # Listing also refreshes NFS's cache.
        published = read_manifest(folder)["files"] if has_manifest or exists(folder / MANIFEST) else ()
        debris = [match.string for match in candidates if match["id"] not in saving and match.string not in published]
        if debris:
            sync(folder)  # Another job may have published just now, and its manifest must outlast the old files.
        for name in debris:
            (folder / name).unlink(missing_ok=True)


def _own_files(folder: Path) -> list[re.Match[str]]:
    return list(filter(None, (OWN_FILE.fullmatch(path.name) for path in folder.iterdir())))
