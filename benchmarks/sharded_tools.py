"""Times a sharded model's step under the monitor and the mixer, in turns with a step without them.

torchrun --standalone --nproc-per-node 2 -m benchmarks.sharded_tools tiny-layers
"""

import argparse
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from tabulate import tabulate

import shardoffload
from benchmarks.cases import Case
from benchmarks.disk import together
from benchmarks.models import ARCHITECTURES, Batch, build_batches, build_model

CPU = torch.device("cpu")
WARM_UP_STEPS = 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=ARCHITECTURES)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    case = Case(model=arguments.model)
    model = shardoffload.ShardedOffloadModel(build_model(case, CPU), device=CPU)
    optimizer = shardoffload.AdamW(model.parameters(), lr=1e-4)
    monitor = shardoffload.GradientMonitor(model.named_parameters())
    mixer = shardoffload.GradientMixer(model.named_parameters(), {"loss": 1.0})
    tools = {"no tool": nullcontext(), "monitor": monitor("loss"), "mixer": mixer("loss")}

    def step(tool: AbstractContextManager, batch: Batch) -> None:
        with tool:
            model(**batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = defaultdict(list)
    for (batch,) in build_batches(case, WARM_UP_STEPS + arguments.steps, dist.get_rank(), CPU):
        for name, tool in tools.items():
            seconds[name].append(together(partial(step, tool, batch)))
    steps = {f"a step, {name}": median(each[WARM_UP_STEPS:]) for name, each in seconds.items()}
    queries = {"stats": partial(monitor.stats, "loss"), "cosine": partial(monitor.cosine, "loss", "loss")}
    rows = steps | {name: together(query) for name, query in queries.items()}
    if dist.get_rank() == 0:
        with_ratios = [(name, each, each / rows["a step, no tool"]) for name, each in rows.items()]
        print(tabulate(with_ratios, (arguments.model, "seconds", "in steps"), floatfmt=".2f"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
