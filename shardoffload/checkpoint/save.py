"""Saving, in the foreground or while training goes on. See Note [Publishing] for why it is safe."""

import atexit
import json
import logging
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from shardoffload.checkpoint import manifest, snapshot
from shardoffload.checkpoint.contents import Contents, Piece
from shardoffload.checkpoint.files import Source, exists, write_safetensors
from shardoffload.checkpoint.state import Optimizers, unwrap_model, unwrap_optimizers
from shardoffload.checkpoint.task import Task, collector_paused
from shardoffload.comm import Ranks
from shardoffload.errors import CheckpointError
from shardoffload.sharding import ShardedModule, ShardedParameter
from shardoffload.sharding.agreement import describe, explain

_log = logging.getLogger("shardoffload")

Receipt = dict[str, Any]  # what one rank wrote, and where

_POLL_SECONDS = 0.05
_unfinished: list["_BackgroundSave"] = []


@collector_paused()
def save_checkpoint(
    path: str | os.PathLike[str],
    model: ShardedModule,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    frozen: bool | list[str] = True,
    background: bool = False,
) -> None:
    """Saves weights, buffers, optimizer state, random state and `extra` to a folder. Call it on every rank.

    A checkpoint that is already there is replaced only once the new one is wholly on the disk.
    `frozen=False` leaves out weights that need no gradient and have no optimizer state, and notes a fingerprint
    that loading checks; a list of names leaves out all such weights but those.
    `background=True` returns once the state is copied, if there is memory for a copy; see `wait_for_save`.
    """
    wait_for_save()
    model, folder = unwrap_model(model), Path(path).absolute()
    task, contents = Task(model.ranks, "save a checkpoint", folder), Contents(model)
    with task.step():
        announcement = contents.collect(unwrap_optimizers(optimizer), extra, frozen)
    announcements = task.share(announcement)
    with task.step():
        described = contents.manifest(announcements)
        save_id = _start(folder) if model.ranks.rank == 0 else None
    created = datetime.now(UTC).isoformat(timespec="seconds")
    described = {"id": task.share(save_id)[0], "created": created, **described}
    save = _Save(task, folder, described, contents.pieces(announcements))
    tiers = cast(ShardedParameter, next(model.parameters())).shard.tiers
    with save.swept_on_failure():
        with task.step():
            save.check_folder_is_shared()
            has_room = background and snapshot.fits(save.pieces, tiers, model.ranks.on_this_host)
        if all(task.share(has_room)):
            with task.step():
                save.pieces = snapshot.take(save.pieces, tiers)
            _unfinished.append(_BackgroundSave(save))
        else:
            save.finish(save.write)


def wait_for_save() -> None:
    """Waits for a background save to become the checkpoint, or raises why it failed. Call it on every rank.

    The next save or load does this first, and so does the end of the program.
    """
    while _unfinished:
        _unfinished.pop().finish()


def _start(folder: Path) -> str:
    manifest.claim(folder)
    save_id = secrets.token_hex(8)
    (folder / f"{save_id}-started").touch()
    return save_id


@dataclass
class _Save:
    task: Task
    folder: Path
    described: manifest.Manifest
    pieces: dict[Piece, Source]
    published: bool = False

    @property
    def ranks(self) -> Ranks:
        return self.task.ranks

    def path(self, rank: int, suffix: str) -> Path:
        return self.folder / f"{self.described['id']}-rank{rank:05}.{suffix}"

    def check_folder_is_shared(self) -> None:
        if not exists(self.folder / f"{self.described['id']}-started"):
            raise CheckpointError(
                f"{self.folder} is not the folder that rank 0 sees. Give every rank the same path, on a file "
                "system that all hosts share."
            )

    def write(self) -> Receipt:
        path = self.path(self.ranks.rank, "safetensors")
        sources = {str(piece): source for piece, source in self.pieces.items()}
        try:
            file = write_safetensors(path, sources, self.ranks.report_progress, save=self.described["id"])
        except OSError:
            path.unlink(missing_ok=True)  # On a full disk, this makes room to say so.
            raise
        finally:
            pieces, self.pieces = list(self.pieces), {}
        placed = file.pop("tensors")
        extents = [
            (piece.key, {"start": piece.span.start, "stop": piece.span.stop, **placed[str(piece)]}) for piece in pieces
        ]
        return {"name": path.name, "file": file, "extents": extents}

    def publish(self, receipts: list[Receipt]) -> None:
        if self.ranks.rank or self.published:
            return
        files = {receipt["name"]: receipt["file"] for receipt in receipts}
        tensors = {key: {**tensor, "pieces": []} for key, tensor in self.described["tensors"].items()}
        for receipt in receipts:
            for key, extent in receipt["extents"]:
                tensors[key]["pieces"].append({"file": receipt["name"], **extent})
        if key := manifest.first_incomplete(tensors):
            raise CheckpointError(f"{key} is not sharded as the model is. Save it whole, or with its own model.")
        manifest.publish(self.folder, {**self.described, "files": files, "tensors": tensors})
        self.published = True

    def finish(self, write: Callable[[], Receipt]) -> None:
        with self.task.step():
            receipt = write()
        with self.task.step():
            self.publish(self.task.share(receipt))

    @contextmanager
    def swept_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self.ranks.rank == 0:
                manifest.sweep(self.folder)
            raise


class _BackgroundSave:
    """Only the main thread may talk to other ranks, so the writers leave their receipts in the folder.
    Rank 0 publishes as soon as it has them all, and a crash later in training cannot lose the save."""

    def __init__(self, save: _Save) -> None:
        self._save = save
        self._receipt: Receipt = {}
        self._error: Exception | None = None
        self._main_thread_waits = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardoffload-save", daemon=False)
        self._thread.start()

    def finish(self) -> None:
        self._main_thread_waits.set()
        with self._save.swept_on_failure():
            self._save.finish(self._join)

    def _join(self) -> Receipt:
        self._thread.join()
        if self._error:
            raise self._error
        return self._receipt

    def _run(self) -> None:
        save = self._save
        try:
            self._receipt = save.write()
        except Exception as error:
            self._error = error
        try:
            draft = save.path(save.ranks.rank, "draft")
            draft.write_text(json.dumps({"receipt": self._receipt, "failure": self._error and describe(self._error)}))
            draft.replace(save.path(save.ranks.rank, "receipt"))
            if save.ranks.rank == 0 and (outcomes := self._await_outcomes()):
                with save.swept_on_failure():
                    if reasons := explain([each["failure"] for each in outcomes]):
                        raise save.task.error(reasons)
                    save.publish([each["receipt"] for each in outcomes])
        except Exception as error:
            self._error = self._error or error
        if self._error:
            _log.error("The background save to %s failed: %s", save.folder, self._error)

    def _await_outcomes(self) -> list[dict[str, Any]] | None:
        paths = [self._save.path(rank, "receipt") for rank in range(self._save.ranks.size)]
        deadline = time.monotonic() + self._save.ranks.sequencer.timeout.total_seconds()
        while not set(paths) <= set(self._save.folder.iterdir()):
            if self._main_thread_waits.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                return None
        return [json.loads(path.read_text()) for path in paths]

    def exit_if_failed(self) -> None:
        self._thread.join()
        if self._error or not (self._save.ranks.rank or self._save.published):
            reason = self._error or "another rank did not finish writing"
            print(f"The last save to {self._save.folder} was not completed: {reason}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # An exception here would be printed, and the job would still count as a success.


@atexit.register
def _report_at_exit() -> None:
    for save in _unfinished:
        save.exit_if_failed()


os.register_at_fork(after_in_child=_unfinished.clear)
