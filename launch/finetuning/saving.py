"""The output folder: a record of whose it is, the last few checkpoints, and the finished model.

Rank 0 alone looks at the folder and tidies it, so the ranks cannot disagree about what is there.
"""

import json
import os
import re
import time
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from finetuning import JobError
from finetuning.data import Data, fingerprint
from finetuning.job import Job
from finetuning.training import Trainer
from shardoffload import CheckpointError, load_checkpoint, save_checkpoint
from shardoffload.checkpoint.files import exists
from shardoffload.checkpoint.leases import FolderInUseError, lock_folder
from shardoffload.checkpoint.manifest import MANIFEST, remove_checkpoint

RECORD = "finetune-run.json"
CHECKPOINT_NAME = re.compile(r"step-(\d{6,})")


class Output:
    """A context in which this job has the folder to itself."""

    def __init__(self, options: Namespace, data: Data, job: Job) -> None:
        self._options, self._data, self._job = options, data, job
        self._folder: Path = options.output
        self._checkpoints, self._model = self._folder / "checkpoints", self._folder / "model"

    def __enter__(self) -> Self:
        with ExitStack() as held:
            self._job.on_first_rank("use --output", partial(self._claim, held))
            with self._job.together("use --output"):
                if not exists(self._folder / RECORD):
                    raise JobError(f"{self._folder} is not rank 0's folder. Use one that all hosts share.")
            self._held = held.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def resume(self, trainer: Trainer) -> None:
        """Loads the newest checkpoint that is sound, if any save ever finished."""
        failures: dict[str, CheckpointError] = {}
        for name in reversed(self._job.on_first_rank("list the checkpoints", self._finished_saves)):
            try:
                state = load_checkpoint(self._checkpoints / name, trainer.model, trainer.optimizer)
            except CheckpointError as error:
                self._job.say(f"Passing over {name}. {error}")
                failures[name] = error
                continue
            self._job.say(f"Resuming from {self._checkpoints / name}")
            trainer.load_state_dict(state)
            self._job.on_first_rank("set unsound checkpoints aside", partial(self._set_aside, list(failures)))
            return
        if failures:  # Starting again would replace checkpoints that someone could still repair.
            newest = next(iter(failures.values()))
            raise JobError(f"No checkpoint loads; to start again, choose a new --output. {newest}")

    def save(self, trainer: Trainer) -> None:
        path = self._checkpoints / f"step-{trainer.steps_done:06}"
        frozen = not self._options.lora_rank  # LoRA's base model is in --model already.
        self._job.on_first_rank("use --output", self._require_lock)
        save_checkpoint(path, trainer.model, trainer.optimizer, trainer.state_dict(), frozen=frozen)
        self._job.say(f"step {trainer.steps_done}: saved {path}")
        self._job.on_first_rank("remove old checkpoints", self._remove_old_checkpoints)

    def export(self, trainer: Trainer) -> None:
        self._job.on_first_rank("use --output", self._require_lock)
        trainer.model.export(self._model)
        self._job.on_first_rank("save the tokenizer", partial(self._data.tokenizer.save_pretrained, self._model))
        self._job.say(f"The {'adapter' if self._options.lora_rank else 'model'} is in {self._model}")

    def _claim(self, held: ExitStack) -> None:
        run = _describe_run(self._options, self._data)
        path = self._folder / RECORD
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock = held.enter_context(lock_folder(self._folder, patience=0, progress=self._job.report_progress))
        except FolderInUseError:
            raise JobError(f"Another job is using {self._folder}. Wait for it, or choose a new --output.") from None
        in_use = [each for each in (self._checkpoints, self._model) if each.exists() and any(each.iterdir())]
        if in_use and not path.exists():
            raise JobError(f"{in_use[0]} was not written by finetune.py. Choose a new --output.")
        if in_use:
            _require_same_run(path, run)
            return
        with path.open("w", encoding="utf-8") as record:
            print(json.dumps(run, indent=2), file=record, flush=True)
            os.fsync(record.fileno())

    def _require_lock(self) -> None:
        """A job that was suspended may find that another has taken the folder over."""
        try:
            self._lock.require_held()
        except CheckpointError as error:
            raise JobError(str(error)) from None

    def _saves(self) -> list[Path]:
        """Oldest first, finished or not."""
        found = [path for path in self._checkpoints.glob("step-*") if CHECKPOINT_NAME.fullmatch(path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def _finished_saves(self) -> list[str]:
        return [path.name for path in self._saves() if (path / MANIFEST).exists()]

    def _set_aside(self, names: list[str]) -> None:
        """Under their old names they would count as the newest, and push sound checkpoints out."""
        for name in names:
            (self._checkpoints / name).rename(self._checkpoints / f"{name}.unsound-{int(time.time())}")

    def _remove_old_checkpoints(self) -> None:
        self._require_lock()
        kept = self._finished_saves()[-self._options.keep :]
        for path in self._saves():
            if path.name not in kept and not path.is_symlink():
                remove_checkpoint(path)


def _describe_run(options: Namespace, data: Data) -> dict[str, Any]:
    """The options under which a checkpoint's weights and place in the data mean what they did."""
    model = Path(options.model)
    return {
        "--model": str(model.resolve()) if model.is_dir() else options.model,
        "--lora-rank": options.lora_rank,
        "--lora-alpha": options.lora_alpha,
        "--lora-modules": options.lora_modules and sorted(options.lora_modules),
        "--sequence-length": options.sequence_length,
        "--seed": options.seed,
        "--hold-out": options.hold_out,
        "--data": f"tokens {fingerprint(data.training)}",
    }


def _require_same_run(path: Path, run: dict[str, Any]) -> None:
    try:
        saved = dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise JobError(f"{path} is damaged ({error}). For this run it should hold {json.dumps(run)}") from None
    for flag, value in run.items():
        if saved.get(flag) != value:
            raise JobError(
                f"{path.parent} holds another run: its {flag} was {saved.get(flag)}, and this one's is {value}. "
                f"Pass the same {flag} to resume it, or choose a new --output."
            )
