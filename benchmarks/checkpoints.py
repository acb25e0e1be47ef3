"""Times saving and loading a model with its AdamW state, beside the peers and plain file I/O.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.checkpoints

A save ends when its bytes are synced to the disk. A cold load starts with them out of the page cache.
"""

import argparse
import gc
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tabulate import tabulate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardoffload
from benchmarks.cases import Case
from benchmarks.models import ARCHITECTURES, build_batches, build_model
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import BaseRunner, Setting
from shardoffload.checkpoint.files import sync

CPU = torch.device("cpu")
STATE_BYTES_PER_PARAMETER = 12  # fp32 weight and two moments
COLUMNS = ("save", "cold load", "warm load", "first pause", "later pause")


class Ours:
    def __init__(self, runner: BaseRunner) -> None:
        self.model, self.optimizer = runner.model, runner.optimizer

    def save(self, folder: Path) -> None:
        shardoffload.save_checkpoint(folder, self.model, self.optimizer)

    def load(self, folder: Path) -> None:
        shardoffload.load_checkpoint(folder, self.model, self.optimizer)

    def start_saving(self, folder: Path) -> Callable[[], object]:
        shardoffload.save_checkpoint(folder, self.model, self.optimizer, background=True)
        return shardoffload.wait_for_save


class DistributedCheckpoint:
    def __init__(self, runner: BaseRunner) -> None:
        self.model, self.optimizer = runner.model, runner.optimizer

    def _state(self) -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True))

    def load(self, folder: Path) -> None:
        dcp.load(state := self._state(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def start_saving(self, folder: Path) -> Callable[[], object]:
        return dcp.async_save(self._state(), checkpoint_id=folder).result


class DeepSpeed:
    def __init__(self, runner: BaseRunner) -> None:
        self.engine = runner.model

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(folder)  # It returns after a barrier, and syncs nothing.
        for path in own_share(folder):
            sync(path)

    def load(self, folder: Path) -> None:
        self.engine.load_checkpoint(folder)


class PlainFiles:
    """One write or read per rank, with no format and no checksums. A pause is one copy, at first into new memory."""

    def __init__(self, nbytes: int) -> None:
        self.state = torch.empty(nbytes, dtype=torch.uint8).random_()
        self.copy = torch.empty_like(self.state)

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with (folder / str(dist.get_rank())).open("wb") as file:
            file.write(self.state.numpy())
            file.flush()
            os.fsync(file.fileno())

    def load(self, folder: Path) -> None:
        with (folder / str(dist.get_rank())).open("rb") as file:
            file.readinto(self.state.numpy())

    def start_saving(self, folder: Path) -> Callable[[], object]:
        self.copy.copy_(self.state)
        return lambda: None


CHECKPOINTERS = {
    "shardoffload": Ours,
    "fsdp2-offload": DistributedCheckpoint,
    "deepspeed-zero2": DeepSpeed,
    "deepspeed-zero3": DeepSpeed,
}


def own_share(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())[dist.get_rank() :: dist.get_world_size()]


def evict(folder: Path) -> None:
    for path in own_share(folder):
        with path.open("rb") as file:
            while file.read(2**20):  # A virtual machine's unused pages are slow, so all get ones just used.
                pass
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def slowest_seconds(action: Callable, group: dist.ProcessGroup | None = None) -> tuple[float, Any]:
    """How long the slowest rank took, and this rank's result."""
    dist.barrier(group)
    start = time.perf_counter()
    result = action()
    dist.all_reduce(slowest := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX, group)
    return slowest.item(), result


def measure(checkpointers: dict, root: Path, rounds: int, observers: dist.ProcessGroup) -> list[list]:
    """A row of medians for each. They take turns, so that a disk's moods affect them alike."""
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)

    def timed(name: str, column: str, action: Callable) -> Callable:
        slowest, result = slowest_seconds(action, observers)
        seconds[name, column].append(slowest)
        return result

    for number in range(rounds):
        for name, checkpointer in checkpointers.items():
            folder = root / "round" / "foreground"
            folder.parent.mkdir(exist_ok=True)
            timed(name, "save", partial(checkpointer.save, folder))
            evict(folder)
            for column in ("cold load", "warm load"):
                timed(name, column, partial(checkpointer.load, folder))
            if hasattr(checkpointer, "start_saving"):
                column = "later pause" if number else "first pause"
                timed(name, column, partial(checkpointer.start_saving, folder.with_name("background")))()
            dist.barrier(observers)
            if dist.get_rank() == 0:
                shutil.rmtree(folder.parent)
                sync(root)
            dist.barrier(observers)
    return [
        [name, *(median(each) if (each := seconds[name, column]) else None for column in COLUMNS)]
        for name in checkpointers
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=ARCHITECTURES, default=Case.model)
    parser.add_argument("--systems", nargs="+", choices=CHECKPOINTERS, default=list(CHECKPOINTERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()

    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    dist.init_process_group("gloo")
    observers = dist.new_group()  # DCP's background thread uses the default group.
    first = dist.get_rank() == 0
    names = [tempfile.mkdtemp(prefix="shardoffload-benchmark-", dir=arguments.folder) if first else ""]
    dist.broadcast_object_list(names)
    root, case = Path(names[0]), Case(model=arguments.model, ranks=dist.get_world_size(), sequence_length=8)
    try:
        for system in arguments.systems:
            model = build_model(case, CPU)
            nbytes = STATE_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
            runner = SYSTEMS[system].start(model, Setting(case, CPU, simulate_device=False, scratch=root))
            runner.step(build_batches(case, 1, dist.get_rank(), CPU)[0])
            pair = {system: CHECKPOINTERS[system](runner), "plain files": PlainFiles(nbytes // case.ranks)}
            rows = measure(pair, root, arguments.rounds, observers)
            if first:
                print(tabulate(rows, (f"seconds for {nbytes / 1e9:.2f} GB", *COLUMNS), floatfmt=".3f"), end="\n\n")
            del model, runner, pair
            gc.collect()
    finally:
        if first:
            shutil.rmtree(root)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
