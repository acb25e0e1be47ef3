"""Times what is not a training step, beside its floor and FSDP2, and prints the worst ratio first.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.interfaces
    torchrun --standalone --nproc-per-node 2 -m benchmarks.interfaces --model tiny-layers --depths 500 2000 8000

A floor is the plain PyTorch, transformers or safetensors way to do the same with a model that is not sharded.
Whatever is written is synced to the disk. With several depths, the last column shows how the cost grows.
"""

import argparse
import copy
import gc
import io
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from tabulate import tabulate
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardoffload.cli
from benchmarks.cases import Case
from benchmarks.checkpoints import CPU, DistributedCheckpoint, slowest_seconds
from benchmarks.models import ARCHITECTURES, build_batches
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import BaseRunner, Setting
from shardoffload.checkpoint.files import checksum, sync

OPERATIONS = ("wrap", "from_pretrained", "save", "load", "export", "full_state_dict", "summon_full_params")
COMMANDS = ("start", "plan", "inspect", "convert")  # of the command line, on rank 0; "convert" is its `export`
NEED_TRANSFORMERS = ("from_pretrained", "plan")


def write_weights(state: dict[str, torch.Tensor], path: Path) -> None:
    if dist.get_rank() == 0:
        save_file({key: each for key, each in state.items() if key != "lm_head.weight"}, path)  # It may be tied.
        sync(path)


class Contender:
    """One way to do the operations, each of which is a method. It keeps its files in `folder`."""

    system: str

    def __init__(self, module: nn.Module, setting: Setting) -> None:
        self.module, self.setting = module, setting
        self.published, self.folder = setting.scratch / "published", setting.scratch / type(self).__name__
        self.folder.mkdir(exist_ok=True)

    def wrap(self, module: nn.Module) -> BaseRunner:
        return SYSTEMS[self.system].start(module, self.setting)

    @cached_property
    def trained(self) -> BaseRunner:
        runner = self.wrap(copy.deepcopy(self.module))
        runner.step(build_batches(self.setting.case, 1, dist.get_rank(), CPU)[0])
        return runner

    def ready(self, operation: str) -> Callable[[], object]:
        """Does what the operation needs first, which is not timed."""
        if operation == "wrap":
            return partial(self.wrap, copy.deepcopy(self.module))
        if operation not in ("start", *NEED_TRANSFORMERS):
            _ = self.trained
        if operation in ("load", "inspect", "convert") and not self.saved:
            self.save()
        return getattr(self, operation) if operation in OPERATIONS or dist.get_rank() == 0 else lambda: None

    @property
    def saved(self) -> bool:
        dist.barrier()
        found = (self.folder / "checkpoint").exists()
        dist.barrier()
        return found


class Floor(Contender):
    system = "ddp"

    def from_pretrained(self) -> object:
        # transformers only maps the file, and the first update would pay for the copy.
        return [each.detach().clone() for each in type(self.module).from_pretrained(self.published).parameters()]

    def save(self) -> None:
        if dist.get_rank() == 0:
            runner = self.trained
            torch.save([runner.model.state_dict(), runner.optimizer.state_dict()], self.folder / "checkpoint")
            sync(self.folder / "checkpoint")

    def load(self) -> None:
        weights, state = torch.load(self.folder / "checkpoint")
        self.trained.model.load_state_dict(weights)
        self.trained.optimizer.load_state_dict(state)

    def export(self) -> None:
        write_weights(self.module.state_dict(), self.folder / "exported")

    def full_state_dict(self) -> object:
        return {key: each.clone() for key, each in self.module.state_dict().items() if dist.get_rank() == 0}

    def summon_full_params(self) -> object:
        return [each.detach().clone() for each in self.module.parameters()]

    def start(self) -> None:
        subprocess.run([sys.executable, "-c", "import torch"], check=True)

    def plan(self) -> None:
        with torch.device("meta"):
            type(self.module)(transformers.AutoConfig.from_pretrained(self.published))

    def inspect(self) -> None:
        with (self.folder / "checkpoint").open("rb") as file:
            while block := file.read(2**20):
                checksum(block)

    def convert(self) -> None:
        write_weights(load_file(self.published / "model.safetensors"), self.folder / "converted")


class Ours(Contender):
    system = "shardoffload"

    def from_pretrained(self) -> object:
        return shardoffload.ShardedOffloadModel.from_pretrained(self.published, device=CPU)

    def save(self) -> None:
        shardoffload.save_checkpoint(self.folder / "checkpoint", self.trained.model, self.trained.optimizer)

    def load(self) -> None:
        shardoffload.load_checkpoint(self.folder / "checkpoint", self.trained.model, self.trained.optimizer)

    def export(self) -> None:
        self.trained.model.export(self.folder / "exported")

    def full_state_dict(self) -> object:
        return self.trained.model.full_state_dict()

    def summon_full_params(self) -> object:
        with self.trained.model.summon_full_params():
            return list(self.trained.model.parameters())

    def start(self) -> None:
        subprocess.run([sys.executable, "-c", "import shardoffload.cli"], check=True)

    def plan(self) -> None:
        self._command("plan", self.published)

    def inspect(self) -> None:
        self._command("inspect", self.folder / "checkpoint")

    def convert(self) -> None:
        self._command("export", self.folder / "checkpoint", self.folder / "converted")

    def _command(self, *arguments: object) -> None:
        with redirect_stdout(io.StringIO()):
            shardoffload.cli.main(list(map(str, arguments)))


class FSDP2(Contender):
    system = "fsdp2-offload"

    def from_pretrained(self) -> object:
        return self.wrap(type(self.module).from_pretrained(self.published))

    def save(self) -> None:
        DistributedCheckpoint(self.trained).save(self.folder / "checkpoint")

    def load(self) -> None:
        DistributedCheckpoint(self.trained).load(self.folder / "checkpoint")

    def export(self) -> None:
        write_weights(self.full_state_dict(), self.folder / "exported")

    def full_state_dict(self) -> dict:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return get_model_state_dict(self.trained.model, options=options)

    def summon_full_params(self) -> object:
        return [each.detach().full_tensor() for each in self.trained.model.parameters()]  # It keeps no edits.


def measure(module: nn.Module, setting: Setting, arguments: argparse.Namespace) -> list[list]:
    """A row of medians for each operation. The contenders take turns, so that the machine's moods affect them alike."""
    contenders = [each(module, setting) for each in (Ours, Floor, FSDP2) if each is not FSDP2 or arguments.peer]
    is_transformers, published = isinstance(module, transformers.PreTrainedModel), contenders[0].published
    if dist.get_rank() == 0:
        published.mkdir()
        if is_transformers:
            module.save_pretrained(published)
        else:
            write_weights(module.state_dict(), published / "model.safetensors")
    dist.barrier()
    rows, tensors = [], len(list(module.parameters()))
    for operation in (each for each in arguments.only if is_transformers or each not in NEED_TRANSFORMERS):
        seconds = defaultdict(list)
        for contender in [each for each in contenders if hasattr(each, operation)] * arguments.rounds:
            seconds[type(contender)].append(slowest_seconds(contender.ready(operation))[0])
            gc.collect()
        ours, floor, peer = (median(seconds[each]) if seconds[each] else None for each in (Ours, Floor, FSDP2))
        name = f"command: {operation}" if operation in COMMANDS else operation
        rows.append([name, tensors, ours, floor, peer, ours / floor, peer and ours / peer, 1e6 * ours / tensors])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=ARCHITECTURES, default=Case.model)
    parser.add_argument("--depths", nargs="+", type=int, help="numbers of layers, for tiny-layers or a Llama")
    parser.add_argument("--only", nargs="+", choices=OPERATIONS + COMMANDS, default=OPERATIONS + COMMANDS)
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="leave FSDP2 out")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    first, architecture = dist.get_rank() == 0, ARCHITECTURES[arguments.model]
    case, rows = Case(model=arguments.model, ranks=dist.get_world_size(), sequence_length=8), []
    for size in [{"depth": depth} for depth in arguments.depths or ()] or [{}]:
        names = [tempfile.mkdtemp(prefix="shardoffload-benchmark-") if first else ""]
        dist.broadcast_object_list(names)
        try:
            setting = Setting(case, CPU, simulate_device=False, scratch=Path(names[0]))
            rows += measure(architecture.build(architecture.classes, **size), setting, arguments)
        finally:
            if first:
                shutil.rmtree(names[0])
    worst = {row[0]: row[5] for row in rows}  # at the last depth
    headers = ("seconds", "tensors", "ours", "floor", "FSDP2", "/ floor", "/ FSDP2", "µs per tensor")
    if first:
        formats = ("", "", ".3f", ".3f", ".3f", ".2f", ".2f", ".0f")
        print(tabulate(sorted(rows, key=lambda row: -worst[row[0]]), headers, floatfmt=formats))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
