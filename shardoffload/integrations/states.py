"""What Accelerate and Trainer keep in a folder that they resume from, and how a new save replaces an old one.

Both write several files in place, and load whichever they find. So the adapters have them write to a staging folder
(see Note [Staging]), and these plans take the files of an earlier save out of the way.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardoffload.checkpoint.leftovers import adapter_subfolders, plan_export
from shardoffload.checkpoint.staging import Replacement, is_staging, staged_together
from shardoffload.checkpoint.task import Task

SHARDS = "shards"  # the folder in a checkpoint-N that resuming reads
TRAINER_STATE = "trainer_state.json"  # Trainer resumes from no folder that lacks it.

_ACCELERATE_FILE = re.compile(
    r"(optimizer|scheduler|sampler|dl_state_dict)(_\d+)?\.bin|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|sharded_model_\d+"
)
_TRAINER_FILE = re.compile(rf"{SHARDS}|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth|optimizer\.bin")


def plan_accelerate_state(new: Path, folder: Path) -> Replacement:
    replacement = Replacement()
    replacement.set_aside(_not_written_again(_ACCELERATE_FILE, new, folder))
    # Accelerate prefers a model's safetensors file to its pickled one.
    preferred = (f"{path.stem.removeprefix('pytorch_')}.safetensors" for path in new.glob("pytorch_model*.bin"))
    replacement.set_aside([name for name in preferred if (folder / name).exists() and not (new / name).exists()])
    return replacement


def plan_trainer_checkpoint(new: Path, folder: Path) -> Replacement:
    replacement = plan_export(new, folder)
    replacement.remove_first.insert(0, TRAINER_STATE)
    replacement.add_last.append(TRAINER_STATE)
    replacement.set_aside(_not_written_again(_TRAINER_FILE, new, folder))
    replacement.set_aside(sorted(adapter_subfolders(folder) - adapter_subfolders(new)))  # Trainer loads them all.
    return replacement


@contextmanager
def saving_accelerate_state(task: Task, project: Any) -> Iterator[Path]:
    """Yields where to write the state that is meant for `task.path`. `project` is a `ProjectConfiguration`.

    Under automatic naming Accelerate would delete old states before it writes the new one. Here they go afterwards.
    """
    folder = Path(task.path)
    too_old: list[str] = []
    if project.automatic_checkpoint_naming:
        with task.step():
            states = numbered_states(folder.parent) if task.ranks.rank == 0 else []
        names = task.share([path.name for path in states])[0]
        if project.total_limit is not None:
            too_old = names[: max(len(names) + 1 - project.total_limit, 0)]
        if folder.name in names and folder.name not in too_old:
            raise ValueError(
                f"Checkpoint directory {folder} already exists. Set accelerator.project_configuration.iteration to "
                "the number to go on from."
            )
    with staged_together(task, plan_accelerate_state) as new:
        yield new
    with task.step():
        for name in too_old:
            if task.ranks.rank == 0 and name != folder.name:
                shutil.rmtree(folder.parent / name)


def numbered_states(folder: Path) -> list[Path]:
    """The states that automatic naming has put in a folder, oldest first."""
    numbers = {}
    for path in folder.iterdir() if folder.is_dir() else ():
        number = re.search(r"\d+", path.name)
        if number and path.is_dir() and not is_staging(path.name):
            numbers[path] = int(number[0])
    return sorted(numbers, key=numbers.__getitem__)


def _not_written_again(pattern: re.Pattern[str], new: Path, folder: Path) -> list[str]:
    names = sorted(path.name for path in folder.iterdir())
    return [name for name in names if pattern.fullmatch(name) and not os.path.lexists(new / name)]
