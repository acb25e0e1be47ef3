"""Saving, in the foreground or while training goes on. See Note [Publishing] for why it is safe."""

import atexit
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from shardoffload.checkpoint import manifest, snapshot
from shardoffload.checkpoint.contents import Contents, Piece
from shardoffload.checkpoint.files import Source, write_safetensors
from shardoffload.checkpoint.state import Optimizers, unwrap_model, unwrap_optimizers
from shardoffload.checkpoint.task import Task
from shardoffload.collector import collector_paused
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

    A checkpoint that is already there is replaced only once the new one is wholly on the disk. If several jobs save
    to the folder at once, it ends up with the checkpoint of the last to finish.
    `frozen=False` leaves out weights that need no gradient and have no optimizer state, and notes a fingerprint
    that loading checks; a list of names leaves out all such weights but those.
    `background=True` returns once the state is copied, if there is memory for a copy; see `wait_for_save`.
    """
    wait_for_save()
    model = unwrap_model(model)
    folder = Path(path).absolute()
    task = Task(model.ranks, "save a checkpoint", folder)
    contents = Contents(model)
    with task.step():
        announcement = contents.collect(unwrap_optimizers(optimizer), extra, frozen)
    announcements = task.share(announcement)
    allocator = cast(ShardedParameter, next(model.parameters())).shard.allocator
    with ExitStack() as on_leaving:
        draft = None
        with task.step():
            described = contents.manifest(announcements)
            if model.ranks.rank == 0:
                draft = manifest.Draft(folder)
                on_leaving.callback(draft.close)
        save_id, lease_name = task.share(draft and [draft.id, draft.lease.path.name])[0]
        described = {"id": save_id, "created": datetime.now(UTC).isoformat(timespec="seconds"), **described}
        save = _Save(task, folder, described, contents.pieces(announcements), draft)
        with task.step():
            manifest.require_shared(folder, folder / lease_name)
            has_room = background and snapshot.fits(save.pieces, allocator, model.ranks.on_this_host)
        if all(task.share(has_room)):
            with task.step():
                save.pieces = snapshot.take(save.pieces, allocator)
            _unfinished.append(_BackgroundSave(save))
            on_leaving.pop_all()
            return
        with task.step():
            receipt = save.write()
        with task.step():
            save.publish(task.share(receipt))


def wait_for_save() -> None:
    """Waits for a background save to become the checkpoint, or raises why it failed. Call it on every rank.

    The next save or load does this first, and so does the end of the program.
    """
    while _unfinished:
        try:
            _unfinished[-1].finish()
        except Exception:
            _unfinished.pop()
            raise
        # After Ctrl-C the save goes on and stays listed, so that it cannot overtake the next one.
        _unfinished.pop()


@dataclass
class _Save:
    """What one rank has to write. Rank 0 also holds the draft, and publishes it."""

    task: Task
    folder: Path
    described: manifest.Manifest
    pieces: dict[Piece, Source]
    draft: manifest.Draft | None
    published: bool = False

    @property
    def ranks(self) -> Ranks:
        return self.task.ranks

    def path(self, rank: int, suffix: str) -> Path:
        return self.folder / f"{self.described['id']}-rank{rank:05}.{suffix}"

    def write(self) -> Receipt:
        path = self.path(self.ranks.rank, "safetensors")
        sources = {str(piece): source for piece, source in self.pieces.items()}
        try:
            file = write_safetensors(path, sources, self.ranks.report_progress, save=self.described["id"])
        except OSError:
            path.unlink(missing_ok=True)  # On a full disk, this makes room to say so.
            raise
        finally:
            pieces = list(self.pieces)
            self.pieces = {}
        placed = file.pop("tensors")
        extents = [
            (piece.key, {"start": piece.span.start, "stop": piece.span.stop, **placed[str(piece)]}) for piece in pieces
        ]
        return {"name": path.name, "file": file, "extents": extents}

    def publish(self, receipts: list[Receipt]) -> None:
        if self.draft is None or self.published:
            return
        files = {receipt["name"]: receipt["file"] for receipt in receipts}
        tensors = {key: {**tensor, "pieces": []} for key, tensor in self.described["tensors"].items()}
        for receipt in receipts:
            for key, extent in receipt["extents"]:
                tensors[key]["pieces"].append({"file": receipt["name"], **extent})
        if key := manifest.first_incomplete(tensors):
            raise CheckpointError(f"{key} is not sharded as the model is. Save it whole, or with its own model.")
        self.draft.publish({**self.described, "files": files, "tensors": tensors})
        self.published = True

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            if self.draft:
                self.draft.close()
            raise


class _BackgroundSave:
    """Only the main thread may talk to other ranks, so the writers leave their receipts in the folder.
    Rank 0 publishes as soon as it has them all, and a crash later in training cannot lose the save."""

    def __init__(self, save: _Save) -> None:
        self._save = save
        self._receipt: Receipt = {}
        self._error: Exception | None = None
        self._written = threading.Event()
        self._main_thread_takes_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardoffload-save", daemon=False)
        self._thread.start()

    def finish(self) -> None:
        """The thread is called off only once all ranks have written, so an interrupted wait loses nothing."""
        save = self._save
        with save.closed_on_failure():
            try:
                with save.task.step():
                    self._written.wait()
                    self._raise_error()
            except CheckpointError:
                self._take_over()
                raise
            receipts = save.task.share(self._receipt)
            with save.task.step():
                self._take_over()
                self._raise_error()
                save.publish(receipts)

    def _take_over(self) -> None:
        self._main_thread_takes_over.set()
        self._thread.join()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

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
            self._written.set()
            if save.ranks.rank == 0 and (outcomes := self._await_outcomes()):
                with save.closed_on_failure():
                    if reasons := explain([each["failure"] for each in outcomes]):
                        raise save.task.error(reasons)
                    save.publish([each["receipt"] for each in outcomes])
        except Exception as error:
            self._error = self._error or error
        finally:
            self._written.set()
        if self._error:
            _log.error("The background save to %s failed: %s", save.folder, self._error)

    def _await_outcomes(self) -> list[dict[str, Any]] | None:
        paths = [self._save.path(rank, "receipt") for rank in range(self._save.ranks.size)]
        deadline = time.monotonic() + self._save.ranks.sequencer.timeout.total_seconds()
        while not set(paths) <= set(self._save.folder.iterdir()):
            if self._main_thread_takes_over.wait(_POLL_SECONDS) or time.monotonic() > deadline:
                return None
        return [json.loads(path.read_text()) for path in paths]

    def exit_if_failed(self) -> None:
        """Python has joined the thread by the time it calls exit handlers."""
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
