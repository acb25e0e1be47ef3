"""Trains a model whose state is four times `host_memory`, and compares its speed with the disk's own.

    torchrun --standalone --nproc-per-node 2 -m benchmarks.disk FOLDER

A step can be no faster than its forward and backward alone, nor than the disk moves the planned bytes.
"""

import argparse
import mmap
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
from humanfriendly import format_size
from tabulate import tabulate
from torch import nn

import shardoffload
from benchmarks.cases import Case
from benchmarks.memory import peak_pss_during, summed_pss
from benchmarks.models import ARCHITECTURES, build_batches
from shardoffload.plan import Workload, predict

STATE_BYTES_PER_PARAMETER = 16  # an fp32 weight, its gradient and two moments
BLOCK_BYTES, BLOCKS = 2**24, 128
WARM_UP_STEPS = 2  # the first allocates, and the second is the first to read what it wrote


def together(work) -> float:
    """Seconds until all ranks have done `work`."""
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def disk_bandwidths(folder: Path) -> tuple[float, float]:
    """Each rank's bytes per second written and read, all at once and past the page cache."""
    block = mmap.mmap(-1, BLOCK_BYTES)
    block.write(os.urandom(BLOCK_BYTES))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        direct = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(direct, 0, BLOCKS * BLOCK_BYTES)
        offsets = range(0, BLOCKS * BLOCK_BYTES, BLOCK_BYTES)
        seconds = [together(lambda f=f: [f(direct, [block], at) for at in offsets]) for f in (os.pwritev, os.preadv)]
        os.close(direct)
    return BLOCKS * BLOCK_BYTES / seconds[0], BLOCKS * BLOCK_BYTES / seconds[1]


def empty_model(case: Case) -> nn.Module:
    architecture = ARCHITECTURES[case.model]
    with torch.device("meta"):
        model = architecture.build(architecture.classes)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its buffers need values.
    return model


def floor_seconds(case: Case, batch: dict) -> float:
    """Forward and backward alone. Weights of one shape share their memory, so that the model fits."""
    model, shared = empty_model(case), {}
    for owner in model.modules():
        for name, weight in owner.named_parameters(recurse=False):
            if weight.shape not in shared:
                shared[weight.shape] = torch.randn(weight.shape) * 0.02
            setattr(owner, name, weight := nn.Parameter(shared[weight.shape]))
            weight.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    return together(lambda: model(**batch).loss.backward())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="on the disk to measure")
    parser.add_argument(
        "--model", choices=["llama-1.3b", "llama-400m", "smollm2-135m", "tiny-llama"], default="llama-1.3b"
    )
    parser.add_argument("--sequence-length", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=2, help="timed ones (default: %(default)s)")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    case = Case(model=arguments.model, sequence_length=arguments.sequence_length)
    batches = [batch for (batch,) in build_batches(case, WARM_UP_STEPS + arguments.steps, dist.get_rank(), "cpu")]
    writes, reads = disk_bandwidths(arguments.folder)
    floor = floor_seconds(case, batches[0])

    module = empty_model(case)
    parameters = sum(each.numel() for each in module.parameters())
    budget = STATE_BYTES_PER_PARAMETER * parameters // 4
    placement = shardoffload.Placement(host_memory=budget, disk_path=arguments.folder)
    ranks = [each.pid for each in psutil.Process().parent().children()] if dist.get_rank() == 0 else []
    before = summed_pss(ranks)
    model = shardoffload.ShardedOffloadModel(module, device="cpu", placement=placement)
    for parameter in model.parameters():
        parameter.write_local(torch.randn(len(parameter.span)) * 0.02)
    optimizer = shardoffload.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        model(**batches.pop()).loss.backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()  # It goes on beside the next forward, which pays for it.
        optimizer.zero_grad()

    step()
    peak = peak_pss_during(step, ranks)
    model.step_summary()
    cpu_seconds = -time.process_time()
    seconds = median(together(step) for _ in range(arguments.steps))
    cpu_seconds += time.process_time()
    summary = model.step_summary()
    plan = model._sharded.plan
    traffic = predict(model.layout, plan.tiers, plan.machine, Workload()).traffic
    on_disk = traffic["disk_read"] / reads + traffic["disk_written"] / writes
    size = dist.get_world_size()
    rows = {
        "parameters": f"{parameters:,}",
        "host_memory": format_size(budget),
        "peak resident, over that before wrapping": f"{format_size(peak - before)} (+ {format_size(before)})",
        "disk reads and writes": f"{format_size(size * reads)}/s and {format_size(size * writes)}/s",
        "planned per step": " and ".join(format_size(size * traffic[key]) for key in ("disk_read", "disk_written")),
        "disk alone": f"{on_disk:.1f} s",
        "forward and backward alone": f"{floor:.1f} s",
        "step": f"{seconds:.1f} s",
        "of which rank 0's cores are busy for": f"{cpu_seconds / arguments.steps / torch.get_num_threads():.1f} s",
        "speed against the two in turn": f"{(floor + on_disk) / seconds:.0%}",
        "speed against the slower alone": f"{max(floor, on_disk) / seconds:.0%}",
    }
    if dist.get_rank() == 0:
        print(tabulate(rows.items(), tablefmt="plain"), model.memory_report(), summary, sep="\n\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
