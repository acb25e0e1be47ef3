"""Replaces a set of files in a folder as one, for layouts that other software dictates and that have no manifest.

Note [Staging]
The new files are written to a hidden folder and synced. If their destination does not exist, one rename makes it.

Otherwise they have to be moved in one at a time, under the folder's lock. The renames are first listed in a journal,
and the staging folder becomes `.incoming`. That is the commit: if the job is killed afterwards, the next one that
writes to the folder or resumes from it carries out the rest of the list. For readers that know nothing of this, a
`Replacement` orders the renames so that the folder cannot be opened while it holds a mix.
"""

import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from shardoffload.checkpoint import manifest
from shardoffload.checkpoint.files import exists, make_folder, new_file, sync
from shardoffload.checkpoint.leases import LEASE_SUFFIX, Lease, lock_folder
from shardoffload.checkpoint.task import Task
from shardoffload.errors import CheckpointError

INCOMING = ".incoming"
SET_ASIDE = "_replaced"  # Trainer uploads no name that starts with an underscore.

_JOURNAL = "journal.json"
_STAGING = re.compile(rf"(?P<stem>\.saving-[0-9a-f]{{16}})(?P<lease>{LEASE_SUFFIX})?(\.discarded)?")
_PATIENCE_SECONDS = 600  # for a job that holds the lock, which it does only to rename files

_log = logging.getLogger("shardoffload")


@dataclass
class Replacement:
    """What becomes of a folder's old contents, by their paths within it. Namesakes of new files are overwritten."""

    remove_first: list[str] = field(default_factory=list)  # in this order, before any new file arrives
    add_last: list[str] = field(default_factory=list)  # the new files that make the folder open, in this order
    remove_last: list[str] = field(default_factory=list)
    keep: set[str] = field(default_factory=set)  # those of the removed that are set aside rather than deleted

    def set_aside(self, names: list[str]) -> None:
        self.remove_first += names
        self.keep.update(names)


Planner = Callable[[Path, Path], Replacement]  # from the folder of new files, and their destination
Progress = Callable[[], None]


@contextmanager
def staged(destination: Path, plan: Planner, progress: Progress = lambda: None) -> Iterator[Path]:
    """Yields an empty folder, whose contents go to `destination` unless the block raises. See Note [Staging]."""
    destination = destination.absolute()
    home = destination if exists(destination) else destination.parent
    make_folder(home)
    stem = f".saving-{secrets.token_hex(8)}"
    staging = home / stem
    new = staging / "new" / destination.name
    with Lease(home, stem) as lease:
        try:
            _remove_abandoned(home, lease)
            new.mkdir(parents=True)
            yield new
            for path in [*staging.rglob("*"), staging]:
                sync(path)
                progress()
            lease.require_held()  # Or the block may have written only its last files, to a folder that it made anew.
            if home == destination or not _rename_unless_taken(new, destination):
                _move_in(staging, new, destination, plan, progress)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def staged_together(task: Task, plan: Planner) -> Iterator[Path]:
    """`staged`, for files that all ranks write to `task.path`. A failure on any rank raises on all."""
    destination = Path(task.path).absolute()
    with ExitStack() as stack:
        place = None
        with task.step():
            if task.ranks.rank == 0:
                new = stack.enter_context(staged(destination, plan, task.ranks.report_progress))
                is_inside = new.is_relative_to(destination)
                place = [is_inside, str(new.relative_to(destination if is_inside else destination.parent))]
        is_inside, relative = task.share(place)[0]  # Hosts may know the folder by different paths.
        new = (destination if is_inside else destination.parent) / relative
        with task.step():
            manifest.require_shared(destination, new)
        with task.step():
            yield new
        with task.step():
            stack.close()


def is_staging(name: str) -> bool:
    """Whether an entry of a folder belongs to files that are being written, or never were finished."""
    return _STAGING.fullmatch(name) is not None


def settle(task: Task, marker: str) -> list[int] | None:
    """Finishes a replacement that was under way in `task.path`, so that it can be read. Returns its `version`."""
    folder = Path(task.path)
    while True:
        with task.step():
            if task.ranks.rank == 0 and _is_being_replaced(folder):
                with lock_folder(folder, _PATIENCE_SECONDS, task.ranks.report_progress) as lock:
                    _follow_journal(folder, lock)
        found = version(task, marker)
        if found != []:
            return found


def version(task: Task, marker: str) -> list[int] | None:
    """A value that changes with each replacement in `task.path`. `marker` is a file that each of them writes."""
    found = None
    with task.step():
        if task.ranks.rank == 0:
            found = _version(Path(task.path), marker)
    return task.share(found)[0]


def _version(folder: Path, marker: str) -> list[int] | None:
    """It is empty during a replacement, and `None` without the marker."""
    if _is_being_replaced(folder):
        return []
    found = None
    with suppress(FileNotFoundError, NotADirectoryError), (folder / marker).open("rb") as file:
        status = os.fstat(file.fileno())
        found = [status.st_ino, status.st_mtime_ns]
    return [] if _is_being_replaced(folder) else found


def _is_being_replaced(folder: Path) -> bool:
    return exists(folder / INCOMING / _JOURNAL)


def _remove_abandoned(home: Path, lease: Lease) -> None:
    """Removes what killed jobs had staged. A lease is older than its folder, so folders are listed first."""
    with suppress(OSError):  # It only costs space, and the next save tries again.
        folders = [match for match in _staging_entries(home) if not match["lease"]]
        leases = [match for match in _staging_entries(home) if match["lease"]]
        in_use = {match["stem"] for match in leases if not lease.revoke_if_expired(home / match.string)}
        for match in folders:
            if match["stem"] not in in_use:
                # The rename comes first, so that a job that was only paused cannot commit half of its files.
                discarded = (home / match.string).rename(home / f"{match['stem']}.discarded")
                shutil.rmtree(discarded)


def _staging_entries(home: Path) -> list[re.Match[str]]:
    return list(filter(None, (_STAGING.fullmatch(path.name) for path in home.iterdir())))


def _rename_unless_taken(new: Path, destination: Path) -> bool:
    try:
        new.rename(destination)
    except OSError:
        if destination.is_dir():  # Another job has made it meanwhile.
            return False
        raise
    sync(destination.parent)
    return True


def _move_in(staging: Path, new: Path, destination: Path, plan: Planner, progress: Progress) -> None:
    with lock_folder(destination, _PATIENCE_SECONDS, progress) as lock:
        _follow_journal(destination, lock)
        replacement = plan(new, destination)
        names = (f"{SET_ASIDE}/{number}" for number in count(1))
        aside = next(name for name in names if not exists(destination / name))
        renames = _list_renames(replacement, new, f"{INCOMING}/{new.relative_to(staging)}", destination, aside)
        with new_file(staging / _JOURNAL) as journal:
            journal.write(json.dumps(renames).encode())
        sync(staging)
        lock.require_held()
        staging.rename(destination / INCOMING)
        sync(destination)
        _follow_journal(destination, lock)
    if replacement.keep:
        kept = ", ".join(sorted(replacement.keep))
        _log.warning("%s would have been loaded with the new files, and went to %s.", kept, destination / aside)


def _list_renames(replacement: Replacement, new: Path, incoming: str, destination: Path, aside: str) -> list[list[str]]:
    """Each is "add" or "remove", a source and a target, as paths within the destination."""
    added = sorted(str(path.relative_to(new)) for path in new.rglob("*") if not path.is_dir())
    _require_room(added, destination)
    # A checkpoint among the new files replaces its namesake as a save does. See Note [Publishing].
    manifests = [name for name in added if Path(name).name == manifest.MANIFEST]
    superseded = [path for name in manifests for path in manifest.files_to_replace((destination / name).parent)]
    remove_last = [*replacement.remove_last, *(str(path.relative_to(destination)) for path in superseded)]
    last = [*manifests, *(name for name in replacement.add_last if name in added)]

    def removal(name: str) -> list[str]:
        return ["remove", name, f"{aside}/{name}" if name in replacement.keep else f"{INCOMING}/old/{name}"]

    def addition(name: str) -> list[str]:
        return ["add", f"{incoming}/{name}", name]

    return [
        *(removal(name) for name in replacement.remove_first if exists(destination / name)),
        *(addition(name) for name in added if name not in last),
        *map(addition, last),
        *(removal(name) for name in remove_last if name not in added),
    ]


def _require_room(added: list[str], destination: Path) -> None:
    """Refuses before the commit what no later job could finish either."""
    for name in added:
        target = destination / name
        make_folder(target.parent)
        if target.is_dir() and not target.is_symlink():
            raise CheckpointError(f"{target} is a folder, and a file must go there. Move it, or choose another path.")
        if not _is_within(destination, name):
            raise CheckpointError(f"{target.parent} is a link to another folder. Remove it, or choose another path.")


def _follow_journal(folder: Path, lock: Lease) -> None:
    """Carries out the renames that are still to do, if any."""
    journal = folder / INCOMING / _JOURNAL
    if exists(journal):
        for action, source, target in json.loads(journal.read_text()):
            if not (_is_within(folder, source) and _is_within(folder, target)):
                raise CheckpointError(f"{journal} names a file outside {folder}. Use another folder.")
            # A removed file's name may be a new file's by now, so only its target shows that it has gone.
            if exists(folder / source) and (action == "add" or not exists(folder / target)):
                lock.require_held()
                make_folder((folder / target).parent)
                (folder / source).replace(folder / target)
                sync((folder / target).parent)
        lock.require_held()
        journal.unlink()
        sync(journal.parent)
    shutil.rmtree(journal.parent, ignore_errors=True)
    if exists(journal.parent):  # NFS keeps a file that is open somewhere. The next commit needs the name.
        journal.parent.rename(folder / f".saving-{secrets.token_hex(8)}.discarded")


def _is_within(folder: Path, name: str) -> bool:
    path = folder / name
    return path.name != ".." and path.parent.resolve().is_relative_to(folder.resolve())
