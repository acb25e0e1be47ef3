"""After Ctrl-C at any moment of a step, the usual emergency save works."""

import os
import random
import signal
import sys
import threading
import weakref
from itertools import count
from time import monotonic
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardoffload import AdamW, interrupts, load_checkpoint, save_checkpoint
from tests.ranks import run_on_ranks
from tests.reference import HOST_SETUPS, TinyModel, call_model, train_both, wrap_with_reference
from tests.scenarios.models import Routed, along
from tests.scenarios.test_loops import RUNS


def interrupted_in_a_block(setup, call, folder):
    def interrupt(*_):
        if torch._C._current_graph_task_id() != -1 or call != "recomputation":
            raise KeyboardInterrupt

    model, reference = wrap_with_reference(Routed(), setup)
    loss_of = along((0, 1, 2), run=RUNS["non-reentrant"])
    with model.blocks[1].up.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        if call == "block":
            model.blocks[1](torch.ones(11))
        else:
            loss_of(model.module if call == "module" else model, 0, 0).backward()
    save_checkpoint(folder, model)
    model.zero_grad()
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("call", ["wrapper", "module", "block", "recomputation"])
@pytest.mark.parametrize("setup", ["shared-memory", "simulated"])
def test_an_interrupt_ends_the_pass_however_it_was_started(setup, call, tmp_path):
    run_on_ranks(2, interrupted_in_a_block, setup, call, tmp_path)


def interrupted_by_a_signal(setup, folder, rounds):
    model, _ = wrap_with_reference(TinyModel(), setup)
    optimizer = AdamW(model.parameters())
    everyone = model.ranks.gather("find the ranks", os.getpid())
    moments = random.Random(0)
    for _ in range(rounds):
        press = threading.Timer(
            moments.uniform(0.02, 0.06), lambda: [os.kill(each, signal.SIGINT) for each in everyone]
        )
        try:
            dist.barrier()
            if dist.get_rank() == 0:
                press.start()
            for step in count():
                optimizer.zero_grad()
                call_model(model, step, dist.get_rank()).backward()
                model.clip_grad_norm_(1.0)
                optimizer.step()
        except KeyboardInterrupt:
            save_checkpoint(folder, model, optimizer)
        load_checkpoint(folder, model, optimizer)
        steps = {state["step"].item() for state in optimizer.state.values()}
        assert len(steps) <= 1 and model.ranks.gather("compare steps", list(steps)) == [list(steps)] * 2


@pytest.mark.parametrize("rounds", [8, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("setup", HOST_SETUPS)
def test_a_signal_at_any_moment_leaves_a_whole_step_to_save(setup, rounds, tmp_path):
    run_on_ranks(2, interrupted_by_a_signal, setup, tmp_path, rounds)


def stuck_in_the_library():
    wrap_with_reference(TinyModel())
    stuck = interrupts.uninterruptible(lambda: (signal.raise_signal(signal.SIGINT), threading.Event().wait(60)))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(interrupts, "LONGEST_DELAY_SECONDS", 0.1)
        stuck()


def test_a_rank_that_is_stuck_can_still_be_interrupted():
    run_on_ranks(1, stuck_in_the_library)


class Finalized:
    def __init__(self, finalizer=None):
        self.finalizer = finalizer

    def __del__(self):
        if self.finalizer:
            self.finalizer()


def interrupted_in_a_finalizer(kind):
    wrap_with_reference(TinyModel())
    finished = []

    def finalizer():
        signal.raise_signal(signal.SIGINT)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        if kind == "weakref":
            weakref.finalize(Finalized(), finalizer)
        else:
            Finalized(finalizer)
        threading.Event().wait(30)
    assert finished


@pytest.mark.parametrize("kind", ["weakref", "__del__"])
def test_an_interrupt_waits_for_a_finalizer_which_would_swallow_it(kind):
    run_on_ranks(1, interrupted_in_a_finalizer, kind)


def interrupted_one_after_the_other(folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    def sleep_until_the_signal_comes(_):
        signal.raise_signal(signal.SIGINT)

    model, _ = wrap_with_reference(TinyModel())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if dist.get_rank() == 0:
            model.blocks[1].register_forward_hook(interrupt)
        else:
            patch.setattr(interrupts, "time", SimpleNamespace(monotonic=monotonic, sleep=sleep_until_the_signal_comes))
        call_model(model, 0, dist.get_rank())
    save_checkpoint(folder, model)


def test_a_rank_that_hears_of_an_interrupt_before_it_gets_its_own_is_interrupted_too(tmp_path):
    run_on_ranks(2, interrupted_one_after_the_other, tmp_path)


def interrupted_at_each_call_and_return(setup):
    """Python looks for signals as functions start and after calls, so these are the moments at which one can land."""
    model, _ = wrap_with_reference(TinyModel(blocks=1), setup)

    def interrupt_at(moment):
        moments = count()

        def profile(frame, event, _):
            if event in ("call", "c_return") and next(moments) >= moment and not interrupts.must_wait(frame):
                sys.setprofile(None)
                reached.append(next(moments))
                raise KeyboardInterrupt

        return profile

    reached = [0]
    tries = 0
    while tries < len(reached):
        tries += 1
        try:
            sys.setprofile(interrupt_at(reached[-1]))
            call_model(model, 0, 0).backward()
        except KeyboardInterrupt:  # An emergency save runs here, while the traceback still holds its frames.
            assert not model.ranks.sequencer.phases and not model._sharded.engine.in_a_call
        finally:
            sys.setprofile(None)
        model.zero_grad()
    assert tries > 100


@pytest.mark.parametrize("setup", ["shared-memory", "simulated"])
def test_no_moment_of_a_pass_leaves_it_open(setup):
    run_on_ranks(1, interrupted_at_each_call_and_return, setup)
