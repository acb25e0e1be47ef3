"""Times, each alone, the work that some cases cannot avoid.

torchrun --standalone --nproc-per-node 2 -m benchmarks.limits
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from timeit import repeat
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate

from benchmarks.cases import CPU_CASES
from benchmarks.models import build_batches, build_model
from benchmarks.systems import FLOOR, SYSTEMS
from benchmarks.systems.base import BaseRunner, Setting
from shardoffload.comm.tree import Tree

CPU = torch.device("cpu")
MESSAGE_ELEMENTS = 2**20

Row = tuple[str, float]


def seconds(work: Callable[[], object], times: int = 7) -> float:
    return median(repeat(work, dist.barrier, repeat=times, number=1))


def start(case: str, system: str) -> tuple[BaseRunner, Callable[[], object]]:
    setting = Setting(CPU_CASES[case], CPU, simulate_device=False, scratch=Path(tempfile.gettempdir()))
    runner = SYSTEMS[system].start(build_model(setting.case, CPU), setting)
    (batches,) = build_batches(setting.case, 1, dist.get_rank(), CPU)
    return runner, lambda: runner.step(batches)


def votes() -> list[Row]:
    runner, step = start("headline", "shardoffload")
    with mock.patch.object(Tree, "all_reduce", autospec=True, side_effect=Tree.all_reduce) as cast:
        step()
    spent = seconds(lambda: [runner.model.ranks.meet("time a vote") for _ in range(cast.call_count)])
    return [(f"The headline step's {cast.call_count} votes, when nobody is late", spent)]


def messages_and_muon() -> list[Row]:
    model, peer = build_model(CPU_CASES["muon"], CPU), 1 - dist.get_rank()
    matrices = [each for each in model.parameters() if each.requires_grad]
    half, inbox = torch.ones(sum(each.numel() for each in matrices) // 2), torch.zeros(MESSAGE_ELEMENTS)

    def swap_halves() -> None:
        for part in half.split(MESSAGE_ELEMENTS):
            for work in dist.irecv(inbox[: len(part)], peer), dist.isend(part, peer):
                work.wait()

    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    return [
        ("Swapping half of the headline model over gloo, once", seconds(swap_halves)),
        ("Half of stock Muon's step on that model", seconds(torch.optim.Muon(matrices).step, times=1) / 2),
    ]


def idle_hooks() -> list[Row]:
    (_, plain), (runner, hooked) = start("tiny-layers", FLOOR), start("tiny-layers", FLOOR)
    for layer in runner.model.layers:
        layer.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
        layer.register_forward_hook(torch.compiler.disable(lambda *_: None), always_call=True)

    def with_saved_tensor_hooks() -> None:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            hooked()

    def added_by(step: Callable[[], object]) -> float:
        return median(seconds(step, 1) - seconds(plain, 1) for _ in range(21))

    return [
        ("Module hooks that do nothing, on the tiny layers", added_by(hooked)),
        ("With such hooks on saved tensors too", added_by(with_saved_tensor_hooks)),
    ]


def main() -> None:
    dist.init_process_group("gloo")
    rows = [*votes(), *messages_and_muon(), *idle_hooks()]
    if dist.get_rank() == 0:
        print(tabulate(rows, ("work", "seconds"), tablefmt="github", floatfmt=".3f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
