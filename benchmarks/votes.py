"""Prices agreement between ranks: the votes in a step, times what one takes when nobody is late.

torchrun --standalone --nproc-per-node 2 -m benchmarks.votes headline
"""

import argparse
import tempfile
from pathlib import Path
from timeit import timeit
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.cases import CPU_CASES
from benchmarks.models import build_batches, build_model
from benchmarks.systems import SYSTEMS
from benchmarks.systems.base import Setting
from shardoffload.comm.tree import Tree

CPU = torch.device("cpu")
TIMED_STEPS, TIMED_VOTES = 4, 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CPU_CASES)
    case = CPU_CASES[parser.parse_args().case]

    dist.init_process_group("gloo")
    setting = Setting(case, CPU, simulate_device=False, scratch=Path(tempfile.gettempdir()))
    runner = SYSTEMS["shardoffload"].start(build_model(case, CPU), setting)
    (batches,) = build_batches(case, 1, dist.get_rank(), CPU)
    with mock.patch.object(Tree, "all_reduce", autospec=True, side_effect=Tree.all_reduce) as votes:
        runner.step(batches)
    step = timeit(lambda: runner.step(batches), number=TIMED_STEPS) / TIMED_STEPS
    vote = timeit(lambda: runner.model.ranks.meet("time a vote"), number=TIMED_VOTES) / TIMED_VOTES
    if dist.get_rank() == 0:
        print(f"{votes.call_count} votes of {vote * 1e6:.0f} us are {votes.call_count * vote / step:.1%} of a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
