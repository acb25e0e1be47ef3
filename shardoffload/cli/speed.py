"""The part of `shardoffload plan` that estimates a step's time."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from typing import Any

from tabulate import tabulate

from shardoffload.plan import Layout, Rates
from shardoffload.plan.rates import GPUS, rates_of_gpu
from shardoffload.plan.timing import Prediction

# Each option's field of `Rates`, its unit, and its help.
_RATES = {
    "tflops": ("flops", 1e12, "that the GPU sustains in forward and backward"),
    "link": ("link", 1e9, "GB/s each way between the host and one GPU"),
    "host_bandwidth": ("host_bandwidth", 1e9, "GB/s of each host's memory, by its specification"),
    "threads": ("threads", 1, "of each host"),
    "network": ("network", 1e9, "GB/s that a rank sends to the others"),
    "disk_bandwidth": ("disk", 1e9, "GB/s of each host's disk"),
}
_OF_THE_HOST = ("host_bandwidth", "threads", "disk")


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("speed", "The machine that the time is estimated for.")
    group.add_argument("--gpu", default="H100", help=f"one of {', '.join(GPUS)} (default: %(default)s)")
    for option, (field, unit, meaning) in _RATES.items():
        default = "the GPU's" if field in ("flops", "link") else f"{getattr(Rates(), field) / unit:g}"
        group.add_argument(f"--{option.replace('_', '-')}", type=_positive, help=f"{meaning} (default: {default})")


def rates_of(arguments: Namespace, ranks_per_host: int) -> Rates:
    """One rank's share."""
    rates = rates_of_gpu(arguments.gpu)
    if rates is None and not (arguments.tflops and arguments.link):
        raise ValueError(f"--gpu {arguments.gpu!r} is not one of {', '.join(GPUS)}. Give its --tflops and --link.")
    fields: dict[str, Any] = dict(vars(rates or Rates()))
    for option, (field, unit, _) in _RATES.items():
        if getattr(arguments, option):
            fields[field] = getattr(arguments, option) * unit
    for field in _OF_THE_HOST:
        fields[field] /= ranks_per_host
    return replace(Rates(**fields), threads=max(int(fields["threads"]), 1))


def flops_per_token(config: Any, layout: Layout, sequence_length: int) -> float:
    """Of a forward: two for each weight that a token meets, and causal attention's two products."""
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    experts = experts or getattr(config, "n_routed_experts", None) or 1
    active_share = (getattr(config, "num_experts_per_tok", None) or experts) / experts
    members = (member for bucket in layout.buckets if bucket.read_in_backward for member in bucket.members)
    weights = sum(len(member.span) * (active_share if ".experts." in member.name else 1) for member in members)
    return 2 * weights + 2 * config.num_hidden_layers * config.hidden_size * sequence_length


def describe(prediction: Prediction, arguments: Namespace) -> str:
    rows = [(phase.name, f"{phase.seconds:.2f}", phase.limit) for phase in prediction.phases]
    headers = ("estimated time", "seconds", "limited by")
    table = tabulate(rows, headers, colalign=("left", "right", "left"), disable_numparse=True)
    machine = "these rates" if any(getattr(arguments, option) for option in _RATES) else f"the {arguments.gpu}"
    return (
        f"{table}\n\nA step should take about {prediction.seconds:.2f} s with {machine}. "
        f"Forward and backward alone would take {prediction.compute_seconds:.2f} s."
    )


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = 0
    if not 0 < number < float("inf"):
        raise ArgumentTypeError(f"{text!r} is not a positive number")
    return number
