"""LBFGS takes a plain model's steps with a sharded history, or is refused before it changes anything."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardoffload import MemoryBudgetError, Placement, ShardedOffloadModel, load_checkpoint, save_checkpoint
from shardoffload.optim import lbfgs, vectors
from tests.ranks import run_on_ranks, run_on_strict_ranks
from tests.reference import SETUPS, assert_same_weights


class Regression(torch.nn.Sequential):
    def __init__(self, width=5):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))
        self.unused = torch.nn.Parameter(torch.ones(()))
        self[0].bias.requires_grad_(False)
        self.double()


def step(model, optimizer, offset=None):
    """A sharded model sees its rank's rows, and a plain one sees all of them."""
    rows = torch.randn(12, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    if isinstance(model, ShardedOffloadModel):
        rows = rows.chunk(dist.get_world_size())[dist.get_rank()].to(model.device)

    def closure():
        optimizer.zero_grad()
        loss = (model(rows[:, :4]) - rows[:, 4:]).square().mean()
        if offset is not None:
            loss = loss + (offset - 2).square().sum()
        loss.backward()
        return loss

    return optimizer.step(closure)


def make_lbfgs(parameters, kind=torch.optim.LBFGS, **options):
    return kind(parameters, **{"lr": 0.5, "max_iter": 3, "history_size": 4} | options)


def counted(model):
    return model.memory_report().held.get(("cpu", "optimizer"), 0)


def follows_a_plain_model(line_search, shard_size):
    models = [ShardedOffloadModel(Regression(), shard_size=shard_size), Regression()]
    offsets = [torch.nn.Parameter(torch.zeros(2, dtype=torch.float64)) for _ in models]
    for model, offset in zip(models, offsets, strict=True):
        optimizer = make_lbfgs([offset, *model.parameters()], line_search_fn=line_search)
        for _ in range(3):
            step(model, optimizer, offset)
        if model is models[0]:
            elements = sum(len(each.span) for each in model.parameters()) + offset.numel()
            assert counted(model) == (2 * 4 + 2) * elements * 8
    assert_same_weights(*models)
    torch.testing.assert_close(*offsets)


@pytest.mark.parametrize(("line_search", "shard_size"), [(None, 3), ("strong_wolfe", 3), ("strong_wolfe", 1)])
def test_the_history_is_sharded_and_counted(line_search, shard_size):
    run_on_ranks(3, follows_a_plain_model, line_search, shard_size)


def resumes(folder, source, setup="shared-memory"):
    reference = Regression()
    plain = make_lbfgs(reference.parameters())
    step(reference, plain)
    model = ShardedOffloadModel(Regression() if source == "checkpoint" else copy.deepcopy(reference), **SETUPS[setup]())
    optimizer = make_lbfgs(model.parameters())
    if source == "checkpoint":
        load_checkpoint(folder, model, optimizer)
    else:
        optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    step(model, optimizer)
    step(reference, plain)
    assert_same_weights(model, reference)
    (state,) = optimizer.state.values()
    assert all(vector.values.is_cpu for vector in state["old_dirs"])


def saves(folder):
    model = ShardedOffloadModel(Regression())
    optimizer = make_lbfgs(model.parameters())
    step(model, optimizer)
    save_checkpoint(folder, model, optimizer)


def test_it_resumes_on_other_ranks_and_from_a_plain_state(tmp_path):
    run_on_ranks(2, saves, tmp_path)
    run_on_ranks(3, resumes, tmp_path, "checkpoint")
    run_on_ranks(2, resumes, tmp_path, "plain")


@pytest.mark.parametrize("source", ["checkpoint", "plain"])
def test_the_history_stays_off_the_device(tmp_path, source):
    run_on_ranks(2, saves, tmp_path)
    run_on_strict_ranks(2, resumes, tmp_path, source, "strict")


class OwnStep(torch.optim.LBFGS):
    def _gather_flat_grad(self):
        return super()._gather_flat_grad().clamp(-100, 100)


def stays_within_the_budget(kind):
    model = ShardedOffloadModel(Regression(width=10_000), placement=Placement(host_memory="32MiB"))
    before = [each.whole() for each in model.parameters()]
    optimizer = make_lbfgs(model.parameters(), kind, max_iter=100, history_size=100)
    with pytest.raises(MemoryBudgetError, match=r"LBFGS may hold 208 vectors.*Lower history_size"):
        step(model, optimizer)
    torch.testing.assert_close([each.whole() for each in model.parameters()], before, rtol=0, atol=0)
    assert counted(model) == 0
    optimizer.param_groups[0].update(max_iter=3, lr=1e-3)
    assert step(model, optimizer) > step(model, optimizer)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, OwnStep])
def test_a_history_that_cannot_fit_is_refused_on_all_ranks(kind):
    run_on_ranks(2, stays_within_the_budget, kind)


def holds_no_more_than_it_asks_for(line_search):
    model = ShardedOffloadModel(Regression())
    optimizer = make_lbfgs(model.parameters(), lr=0.01, max_iter=10, history_size=2, line_search_fn=line_search)
    create = vectors.ShardedVector.__init__
    held = []

    def note(vector, *arguments):
        create(vector, *arguments)
        held.append(counted(model) // vector.nbytes)

    with patch.object(vectors.ShardedVector, "__init__", note):
        for rate in (0.01, 0.01, 30):
            optimizer.param_groups[0]["lr"] = rate
            step(model, optimizer)
    assert max(held) <= 2 * 2 + lbfgs._WORKING_VECTORS[line_search]


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_a_step_holds_no_more_vectors_than_it_made_room_for(line_search):
    run_on_ranks(1, holds_no_more_than_it_asks_for, line_search)
