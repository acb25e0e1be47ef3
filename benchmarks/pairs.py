"""Times a few systems step by step in turns, which resolves smaller differences than separate runs can.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.pairs headline floor shardoffload

For our systems it also prices agreement: the votes in a step, times what one takes when nobody is late.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from tabulate import tabulate

from benchmarks.cases import CPU_CASES
from benchmarks.models import Batch, build_batches, build_model
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import BaseRunner, Setting
from shardoffload.comm.tree import Tree

CPU = torch.device("cpu")
WARM_UP_STEPS = 2
TIMED_VOTES = 2000


def seconds_for_a_step(runner: BaseRunner, batches: list[Batch]) -> float:
    dist.barrier()
    start = time.perf_counter()
    runner.step(batches)
    dist.barrier()
    return time.perf_counter() - start


def seconds_of_voting(runner: BaseRunner, batches: list[Batch]) -> float:
    with mock.patch.object(Tree, "all_reduce", autospec=True, side_effect=Tree.all_reduce) as votes:
        runner.step(batches)
    start = time.perf_counter()
    for _ in range(TIMED_VOTES):
        runner.model.ranks.meet("time a vote")
    return votes.call_count * (time.perf_counter() - start) / TIMED_VOTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CPU_CASES)
    parser.add_argument("systems", nargs="+", choices=SYSTEMS, help="each is compared with the first")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    case = CPU_CASES[arguments.case]
    setting = Setting(case, CPU, simulate_device=False, scratch=Path(tempfile.gettempdir()))
    runners = {name: SYSTEMS[name].start(build_model(case, CPU), setting) for name in arguments.systems}
    seconds = defaultdict(list)
    for batches in build_batches(case, WARM_UP_STEPS + arguments.steps, dist.get_rank(), CPU):
        for name, runner in runners.items():
            seconds[name].append(seconds_for_a_step(runner, batches))

    rows, firsts = [], seconds[arguments.systems[0]][WARM_UP_STEPS:]
    for name, runner in runners.items():
        own = seconds[name][WARM_UP_STEPS:]
        ratio = median(mine / first for mine, first in zip(own, firsts, strict=True))
        voting = f"{seconds_of_voting(runner, batches) / median(own):.1%}" if SYSTEMS[name].role == "ours" else ""
        rows.append((name, median(own), ratio, voting))
    if dist.get_rank() == 0:
        print(tabulate(rows, ("system", "s/step", "x the first", "agreement"), floatfmt=".3f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
