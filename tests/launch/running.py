"""Runs finetune.py's `main` on the shared rank processes, which saves starting Python for each run."""

import io
import re
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from typing import NamedTuple

import finetune
import torch
from safetensors.torch import load_file

from tests.ranks import run_on_ranks

QUICK = "--sequence-length 64 --learning-rate 1e-2 --warmup-steps 2 --log-every 1 --dtype fp32"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def gradient_norms(self):
        return [float(norm) for norm in re.findall(r"gradient norm ([^,]+)", self.out)]

    def losses(self, kind="loss"):
        return {int(step): float(loss) for step, loss in re.findall(rf"step (\d+): {kind} ([\d.]+)", self.out)}


def main(arguments, meddling=nullcontext):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), meddling():
        status = finetune.main(arguments)
    return Outcome(status, out.getvalue(), err.getvalue())


def attempt(ranks, options, meddling=nullcontext):
    """Each rank's outcome. `meddling()` is a context that every rank runs in."""
    return run_on_ranks(ranks, main, f"{QUICK} {options}".split(), meddling)


def run(ranks, options, meddling=nullcontext):
    """Rank 0's outcome of a run that must succeed."""
    outcomes = attempt(ranks, options, meddling)
    assert [outcome.status for outcome in outcomes] == [0] * ranks, outcomes
    return outcomes[0]


def assert_refused(outcomes, message):
    for outcome in outcomes:
        assert outcome.status == 1
        assert message in outcome.err


def exported(output):
    (path,) = (output / "model").glob("*.safetensors")
    return load_file(path)


def assert_same_bits(output, other):
    torch.testing.assert_close(exported(output), exported(other), rtol=0, atol=0)


def checkpoints(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())
