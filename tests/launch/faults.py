"""Things that go wrong in the middle of a step. Run as a script, it is finetune.py with a rank that dies once."""

import os
import signal
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import finetune
import torch.distributed as dist
from finetuning.training import Trainer


@contextmanager
def _in_backward(steps, hook):
    """Has the last rank call `hook` with the gradient of a weight's output, half-way through these backwards."""
    step = Trainer.step

    def watch(module, inputs, output):
        output.register_hook(hook)

    def meddled(trainer):
        if trainer.steps_done + 1 not in steps or dist.get_rank() != dist.get_world_size() - 1:
            return step(trainer)
        first_mlp = next(each for name, each in trainer.model.named_modules() if name.endswith("mlp"))
        with first_mlp.register_forward_hook(watch):
            return step(trainer)

    with patch.object(Trainer, "step", meddled):
        yield


def _send(number, gradient):
    os.kill(os.getpid(), number)


def _poison(gradient):
    return gradient * float("nan")


def signal_in_step(step, number=signal.SIGTERM):
    return partial(_in_backward, [step], partial(_send, number))


def nan_in_steps(*steps):
    return partial(_in_backward, steps, _poison)


if __name__ == "__main__":
    first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    with signal_in_step(6 if first_attempt else None, signal.SIGKILL)():
        sys.exit(finetune.main())
