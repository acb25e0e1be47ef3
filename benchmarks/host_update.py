"""Times the host's loops beside a plain copy of memory, and beside what each replaces.

An update takes bf16 gradients through a clip factor and AdamW on fp32 state to bf16 weights. An accumulation adds a
bf16 gradient to an fp32 one, and sums the squares.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn

from shardoffload.kernels.adamw import AdamWRule, Hyperparameters
from shardoffload.kernels.sums import land
from shardoffload.kernels.threads import on_all_threads
from shardoffload.memory.allocator import STAGGER
from shardoffload.memory.pages import anonymous_pages

CLIP_FACTOR = 0.5
SETTINGS = Hyperparameters(1e-4, 0.9, 0.999, weight_decay=0.01, eps=1e-8, amsgrad=False, maximize=False)

_starts = cycle(range(0, 6 * STAGGER, STAGGER))


class Loop(NamedTuple):
    run: Callable[[int], object]  # takes the step's number
    bytes_per_parameter: int  # that the work needs to read and write
    master: Tensor | None = None  # if it is a whole update, to compare with the others'


def zeros(numel: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """On staggered huge pages, as shardoffload keeps its state."""
    start = next(_starts)
    return torch.frombuffer(anonymous_pages(start + numel * dtype.itemsize), dtype=dtype, offset=start).zero_()


def like(values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return zeros(len(values), dtype).copy_(values)


def memory_copy(values: Tensor) -> Loop:
    def copy(target: Tensor, source: Tensor) -> None:
        np.copyto(target.numpy(), source.numpy())

    pair = [zeros(len(values)), like(values)]
    return Loop(lambda _: on_all_threads(copy, pair), 8)


def our_update(values: Tensor, recasts: bool = True, commit: bool = True) -> Loop:
    gradient, recast = like(values, torch.bfloat16), like(values, torch.bfloat16)
    tensors = [gradient, like(values), zeros(len(values)), zeros(len(values)), recast]

    def update(step: int, gradient: Tensor, master: Tensor, mean: Tensor, square: Tensor, recast: Tensor) -> None:
        AdamWRule(SETTINGS, step, CLIP_FACTOR)(gradient, master, [mean, square], recast if recasts else None, commit)

    nbytes = 14 + 12 * commit + 2 * recasts
    return Loop(lambda step: on_all_threads(partial(update, step), tensors), nbytes, tensors[1] if commit else None)


def deepspeed_update(values: Tensor) -> Loop:
    """Its kernel takes gradients in the masters' dtype, and folds in the clip factor and the recast."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    gradient, recast = like(values, torch.bfloat16), like(values, torch.bfloat16)
    parameter = nn.Parameter(like(values))
    parameter.grad = zeros(len(values))
    optimizer = DeepSpeedCPUAdam([parameter], lr=SETTINGS.lr, weight_decay=SETTINGS.weight_decay)
    optimizer.state[parameter].update(step=0, exp_avg=zeros(len(values)), exp_avg_sq=zeros(len(values)))
    into_recast = (len(values), lambda _, start, count: recast[start : start + count], lambda *_: None)

    def update(_: int) -> None:
        parameter.grad.copy_(gradient)
        optimizer.step(grad_scale=CLIP_FACTOR, bf16_copy=into_recast)

    return Loop(update, 28, parameter.data)


def our_accumulation(values: Tensor) -> Loop:
    pair = [like(values, torch.bfloat16), like(values)]
    return Loop(lambda _: on_all_threads(partial(land, accumulate=True), pair), 10)


def torch_accumulation(values: Tensor) -> Loop:
    addend, total = like(values, torch.bfloat16), like(values)
    return Loop(lambda _: total.add_(addend).dot(total), 10)


LOOPS: dict[str, Callable[[Tensor], Loop]] = {
    "a copy of memory": memory_copy,
    "update": our_update,
    "update, urgent pass": partial(our_update, commit=False),
    "update, commit": partial(our_update, recasts=False),
    "update by DeepSpeedCPUAdam": deepspeed_update,
    "accumulation": our_accumulation,
    "accumulation by add_ and dot": torch_accumulation,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_update", description=__doc__)
    parser.add_argument("--parameters", type=int, default=100_000_000, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=9, help="default: %(default)s")
    parser.add_argument("--no-peer", action="store_true", help="leave out DeepSpeed, which has to compile")
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"

    values = torch.randn(arguments.parameters)
    chosen = {name: build for name, build in LOOPS.items() if not (arguments.no_peer and build is deepspeed_update)}
    loops = {name: build(values) for name, build in chosen.items()}
    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for step in range(1, arguments.steps + 1):
        for name, loop in loops.items():  # They take turns, so a slow spell falls on all.
            began = time.perf_counter()
            loop.run(step)
            seconds[name].append(time.perf_counter() - began)
            time.sleep(0.05)  # OpenMP's threads spin for a while, at the next loop's cost.
    first, *others = (loop.master for loop in loops.values() if loop.master is not None)
    for master in others:
        torch.testing.assert_close(master, first)

    rates = {name: len(values) / median(each) / 1e9 for name, each in seconds.items()}
    rows = [(name, rate, rate * loops[name].bytes_per_parameter) for name, rate in rates.items()]
    print(f"{len(values):,} parameters on {torch.get_num_threads()} threads\n")
    print(tabulate(rows, headers=("loop", "G parameters/s", "GB/s"), floatfmt=".2f"))


if __name__ == "__main__":
    main()
