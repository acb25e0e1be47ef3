"""Measures how much copying and updating hides behind compute, on the simulated device with a slow link.

Compute is a sleep, since a GPU's does not occupy the host's cores either.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from tabulate import tabulate
from torch import Tensor, nn

import shardoffload
from shardoffload.testing import SimulatedDevice


class _Compute(torch.autograd.Function):
    """Needs its weight in both passes, and takes twice as long in backward."""

    @staticmethod
    def forward(ctx, hidden: Tensor, weight: Tensor, seconds: float, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.seconds, ctx.gradient = seconds, gradient
        time.sleep(seconds)
        return hidden + 1

    @staticmethod
    def backward(ctx, slope: Tensor):
        ctx.saved_tensors  # noqa: B018 (it fetches the weight)
        time.sleep(2 * ctx.seconds)
        return slope, ctx.gradient, None, None


class Layer(nn.Module):
    seconds = 0.0

    def __init__(self, gradient: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(len(gradient)))
        self.gradient = gradient

    def forward(self, hidden: Tensor) -> Tensor:
        return _Compute.apply(hidden, self.weight, self.seconds, self.gradient)


class Job:
    def __init__(self, arguments: argparse.Namespace, bandwidth: float | None) -> None:
        gradient = torch.randn(arguments.layer_size, dtype=torch.bfloat16)
        self.model = shardoffload.ShardedOffloadModel(
            nn.Sequential(*(Layer(gradient) for _ in range(arguments.layers))),
            device=SimulatedDevice(bandwidth=bandwidth),
            compute_dtype=torch.bfloat16,
            no_split_module_classes=[Layer],
        )
        self.optimizer = shardoffload.AdamW(self.model.parameters())

    def passes(self) -> None:
        self.optimizer.zero_grad()
        self.model(torch.zeros(1)).sum().backward()
        self.model.clip_grad_norm_(1.0)

    def step(self) -> None:
        self.passes()
        self.optimizer.step()

    def update_alone(self) -> None:
        self.optimizer.step()
        list(self.model.parameters())[-1].local()  # Reading the last weight waits for every update.


def seconds_of(work: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--layer-size", type=int, default=2**21, help="parameters (default: %(default)s)")
    parser.add_argument("--bandwidth", type=float, default=5e8, help="bytes per second (default: %(default)g)")
    parser.add_argument("--forward-ms", type=float, default=15, help="per layer (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The other cores stand in for the device's copy engines.

    job = Job(arguments, arguments.bandwidth)
    job.step()
    copies = sum(job.model.planned_traffic.values()) / arguments.bandwidth
    job.passes()
    update = seconds_of(job.update_alone, arguments.steps)
    Layer.seconds = arguments.forward_ms / 1e3
    step = seconds_of(job.step, arguments.steps)
    # The floor has a free link and no update. It keeps what the simulation does on the host, such as packing.
    floor = seconds_of(Job(arguments, None).passes, arguments.steps)

    rows = {"copies alone": copies, "update alone": update, "compute alone": floor, "step": step}
    print(tabulate([(name, f"{seconds:.3f} s") for name, seconds in rows.items()], tablefmt="plain"))
    print(f"\n{1 - (step - floor) / (copies + update):.0%} of copy and update time is hidden")


if __name__ == "__main__":
    main()
