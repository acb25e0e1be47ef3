"""Times a step of Llama 3B on the simulated device's clock: `python -m benchmarks.clock --machine desktop`.

The real engine trains a small twin of the model, in virtual time. See docs/simulation.md.
"""

import argparse
from typing import Any

import torch
from humanfriendly import parse_size
from tabulate import tabulate

import shardoffload
from benchmarks.twin import Timing, Twin
from shardoffload.plan.rates import MACHINES

CASES = {"4096": (4096, 1), "16384": (16384, 1), "4x4096": (4096, 4)}  # tokens in a micro-batch, and micro-batches
SYSTEMS = ("floor", "shardoffload")
CAPACITIES = {"server": "139GiB", "small-cloud": "139GiB", "desktop": "24GiB"}  # an H200's, and an RTX 4090's
PLACEMENT_KEYWORDS = ("params", "grads", "optimizer", "activations", "device_memory", "activation_memory", "update")
RESOURCES = ("compute", "upload", "download", "cores")


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", choices=MACHINES, default="server")
    parser.add_argument("--case", choices=CASES, nargs="+", default=list(CASES), help="tokens in a step")
    parser.add_argument("--systems", choices=SYSTEMS, nargs="+", default=SYSTEMS)
    parser.add_argument("--capacity", type=parse_size, help="the GPU's memory, such as 80GB. Default: the machine's")
    parser.add_argument("--stock", action="store_true", help="use torch's fused AdamW and its clip_grad_norm_")
    parser.add_argument("--warm-up", type=int, default=2, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=2, help="steps that are timed")
    placement = parser.add_argument_group("Placement", "Its keywords. Sizes are those of the full model.")
    for keyword in PLACEMENT_KEYWORDS:
        placement.add_argument(f"--{keyword.replace('_', '-')}")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    try:
        shardoffload.Placement(**placement_keywords(options))
    except ValueError as error:
        parser.error(str(error))
    return options


def placement_keywords(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in PLACEMENT_KEYWORDS if getattr(options, name) is not None}


def simulate(system: str, case: str, options: argparse.Namespace) -> Timing:
    twin = Twin(MACHINES[options.machine], options.capacity or parse_size(CAPACITIES[options.machine]))
    if system == "floor":
        step = twin.floor_step()
    else:
        step = twin.training_step(twin.sharded_model(**placement_keywords(options)), stock=options.stock)
    return twin.time(step, *CASES[case], warm_up=options.warm_up, steps=options.steps)


def row(system: str, case: str, options: argparse.Namespace) -> list[str]:
    try:
        timing = simulate(system, case, options)
    except (torch.OutOfMemoryError, shardoffload.MemoryBudgetError):
        return [case, system, "out of memory"]
    busy = [f"{timing.busy_seconds[resource]:.2f}" for resource in RESOURCES]
    return [case, system, f"{timing.seconds:.3f}", f"{timing.peak_bytes / 1e9:.1f}", *busy]


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    torch.set_num_threads(1)  # The twin's tensors are too small to gain from more.
    rows = [row(system, case, options) for case in options.case for system in options.systems]
    print(f"Simulated, not measured: Llama 3B on the machine '{options.machine}'.")
    print("The last four columns are the seconds of a step in which that resource has work.\n")
    headers = ["tokens", "system", "seconds a step", "peak GB", *RESOURCES]
    padded = [each + [""] * (len(headers) - len(each)) for each in rows]
    print(tabulate(padded, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
