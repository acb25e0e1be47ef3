"""When one rank fails, the others stop, and say why."""

import os
import signal
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardoffload import RankError
from shardoffload.comm import watchdog
from shardoffload.comm.joining import _leave_default_group
from tests.ranks import Ranks, run_on_ranks
from tests.reference import HOST_SETUPS, TinyModel, call_model, sgd, train_both, wrap_with_reference

STOP_DEADLINE_SECONDS = 30


@pytest.fixture
def fresh_ranks():
    started = []
    yield lambda size: started.append(Ranks(size)) or started[-1]
    for ranks in started:
        ranks.close()


def in_block(model, phase, action):
    """Runs `action` when the middle block reaches `phase`."""

    def after_forward(module, inputs, output):
        if phase == "forward":
            action()
        else:
            output.register_hook(lambda _: action())

    return model.module.blocks[1].register_forward_hook(after_forward)


def raise_out_of_memory():
    raise torch.OutOfMemoryError("no room")


def recovers_from_an_exception(setup, phase, failing):
    model, reference = wrap_with_reference(TinyModel(), setup)
    fails_here = dist.get_rank() in failing
    handle = in_block(model, phase, raise_out_of_memory if fails_here else lambda: None)
    expected, text = (
        (torch.OutOfMemoryError, "no room") if fails_here else (RankError, f"Rank {failing[0]} raised.*no room")
    )
    with pytest.raises(expected, match=text):
        call_model(model, 0, dist.get_rank()).backward()
    handle.remove()
    if phase == "backward":
        with pytest.raises(RuntimeError, match="zero_grad"):
            sgd(model.parameters()).step()
    model.zero_grad()
    train_both(model, reference)


@pytest.mark.parametrize("setup", HOST_SETUPS)
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("failing", [(0,), (2,), (0, 1, 2)])
def test_an_exception_reaches_every_rank_and_training_can_go_on(setup, phase, failing):
    run_on_ranks(3, recovers_from_an_exception, setup, phase, failing)


def out_of_step():
    model, reference = wrap_with_reference(TinyModel())
    with pytest.raises(RankError, match=r"rank 0 wants to read the whole of 'embedding.* but rank 1 .* forward"):
        model.full_state_dict() if dist.get_rank() == 0 else call_model(model, 0, 1)
    loss = call_model(model, 0, dist.get_rank())
    with pytest.raises(RankError, match=r"start backward, but rank 1 wants to start forward.*join\(\)"):
        loss.backward() if dist.get_rank() == 0 else call_model(model, 0, 1)
    train_both(model, reference)


def test_ranks_at_different_points_are_told_which():
    run_on_ranks(2, out_of_step)


def error_after(action, victim, phase, **keywords):
    model, _ = wrap_with_reference(TinyModel(), "process-group", **keywords)
    dist.barrier()
    if dist.get_rank() == victim:
        in_block(model, phase, action)
    with pytest.raises(RuntimeError) as caught:
        call_model(model, 0, dist.get_rank()).backward()
    return str(caught.value)


def answers(ranks, survivors):
    for rank in survivors:
        assert ranks.connections[rank].poll(STOP_DEADLINE_SECONDS), f"rank {rank} still waits"
        succeeded, message = ranks.connections[rank].recv()
        assert succeeded, message
        yield message


def be_killed():
    time.sleep(0.3)  # The others finish their messages first, so that they hear it from us and not from gloo.
    os.kill(os.getpid(), signal.SIGKILL)


def get_stuck():
    time.sleep(600)


def freeze():
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named(fresh_ranks, victim):
    (ranks := fresh_ranks(3)).start(error_after, be_killed, victim, "backward")
    for message in answers(ranks, {0, 1, 2} - {victim}):
        assert f"Rank {victim} was killed" in message


@pytest.mark.parametrize(("victim", "phase"), [(0, "forward"), (2, "backward")])
def test_a_stuck_rank_is_named_with_its_module_and_phase(fresh_ranks, victim, phase):
    (ranks := fresh_ranks(3)).start(error_after, get_stuck, victim, phase, timeout=timedelta(seconds=3))
    for message in answers(ranks, {0, 1, 2} - {victim}):
        assert f"rank {victim} is in {phase} at module 'blocks." in message


def test_a_rank_that_cannot_even_answer_is_named(fresh_ranks):
    (ranks := fresh_ranks(3)).start(error_after, freeze, 2, "forward", timeout=timedelta(seconds=3))
    for message in answers(ranks, [0, 1]):
        assert "waits for rank 2" in message


def blocked_elsewhere_while_one_dies():
    watchdog.GRACE_SECONDS = 0.5
    wrap_with_reference(TinyModel())
    be_killed() if dist.get_rank() == 1 else get_stuck()


def test_a_rank_blocked_outside_the_library_is_stopped_too(fresh_ranks):
    (ranks := fresh_ranks(3)).start(blocked_elsewhere_while_one_dies)
    for process in ranks.processes:
        process.join(STOP_DEADLINE_SECONDS)
    assert [process.exitcode for process in ranks.processes] == [1, -signal.SIGKILL, 1]


def leaves_early(needed):
    watchdog.GRACE_SECONDS = 5 if needed else 0.1
    model, _ = wrap_with_reference(TinyModel())
    if dist.get_rank() == 1:
        sys.exit()
    if not needed:
        time.sleep(1.5)
        return "finished"
    with pytest.raises(RankError) as caught:
        call_model(model, 0, 0)
    return str(caught.value)


@pytest.mark.parametrize(("needed", "outcome"), [(False, "finished"), (True, "Rank 1 exited")])
def test_a_clean_exit_is_an_error_only_for_a_rank_that_needs_it(fresh_ranks, needed, outcome):
    (ranks := fresh_ranks(2)).start(leaves_early, needed)
    assert outcome in next(answers(ranks, [0]))


def leaves_early_through_a_backend_that_waits_for_the_others():
    model, _ = wrap_with_reference(TinyModel())
    if dist.get_rank() == 1:
        with mock.patch.object(dist, "destroy_process_group", get_stuck):
            _leave_default_group()
    with pytest.raises(RankError) as caught:
        call_model(model, 0, 0)
    return str(caught.value)


def test_a_rank_is_known_to_have_left_before_its_backend_lets_it_go(fresh_ranks):
    (ranks := fresh_ranks(2)).start(leaves_early_through_a_backend_that_waits_for_the_others)
    assert "Rank 1 exited" in next(answers(ranks, [0]))


def slow_but_progressing():
    model, reference = wrap_with_reference(TinyModel(), timeout=timedelta(seconds=3))
    if dist.get_rank() == 1:
        for _ in range(20):
            time.sleep(0.2)
            model.ranks.report_progress()
    train_both(model, reference, steps=1)


def test_progress_outlasts_the_timeout(fresh_ranks):
    (ranks := fresh_ranks(2)).start(slow_but_progressing)
    ranks.results()
