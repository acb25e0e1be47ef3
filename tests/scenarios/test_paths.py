"""Ranks that take different paths through one model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardoffload import RankError
from tests.reference import TinyModel, call_model, is_last_rank, tokens_for, train_both, wrap_with_reference
from tests.scenarios.harness import everywhere, on_several_ranks
from tests.scenarios.models import Routed, along, features_for, perceptron


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(7, 9)
        self.experts = nn.ModuleList(perceptron(7, 11, 7) for _ in range(9))

    def forward(self, rows):
        weights, chosen = self.router(rows).softmax(-1).max(-1)
        mixed = torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            mixed[chosen == expert] = self.experts[expert](rows[chosen == expert]) * weights[chosen == expert, None]
        return mixed, set(chosen.tolist())


@pytest.mark.parametrize("experts_are_units", [True, False])
@everywhere
def test_tokens_go_to_different_experts(setup, experts_are_units):
    model, reference = wrap_with_reference(
        Experts(), setup, no_split_module_classes=[] if experts_are_units else Experts
    )
    assert reference(features_for(0, 0))[1] != reference(features_for(0, 1))[1]
    train_both(model, reference, lambda model, step, rank: (model(features_for(step, rank))[0] - 1).square().mean())


@pytest.mark.parametrize(
    "routes",
    [
        pytest.param([[0], [1], [2]], id="different-blocks-of-equal-size"),
        pytest.param([[0, 1, 2], [2, 1, 0]], id="opposite-orders"),
        pytest.param([[1, 1, 0, 1], [1], []], id="different-numbers-of-calls"),
        pytest.param([[0], [0, 0], [0], [0, 2]], id="blocks-that-nobody-uses"),
    ],
)
@everywhere
def test_ranks_run_different_blocks(setup, routes):
    train_both(*wrap_with_reference(Routed(), setup), along(*routes), steps=4)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = perceptron(7, 11, 11, 5)
        self.text = nn.Embedding(23, 5)
        self.decoder = perceptron(5, 11, 3)

    def forward(self, tokens, images):
        hidden = self.text(tokens)
        return self.decoder(hidden if images is None else hidden + self.vision(images).mean(0)).square().mean()


def images_on_one_rank(model, step, rank):
    return model(tokens_for(step, rank), features_for(step, rank) if rank == step else None)


@everywhere
def test_only_one_rank_has_images(setup):
    train_both(*wrap_with_reference(TwoTowers(), setup), images_on_one_rank, steps=4)


@on_several_ranks
def test_only_the_skipped_tower_is_trainable(setup):
    module = TwoTowers().requires_grad_(False)
    module.vision.requires_grad_()
    model, reference = wrap_with_reference(module, setup)
    train_both(model, reference, images_on_one_rank, steps=2)
    assert not model(tokens_for(0, 0), None).requires_grad  # when no rank has images, as in the reference


@everywhere
def test_a_parameter_inside_a_block_is_used_by_some_ranks_or_none(setup):
    def without_gain(block, hidden):
        return block.down(block.up(hidden))

    def loss_of(model, step, rank):
        return model(tokens_for(step, rank), run=nn.Module.__call__ if rank == step else without_gain)

    train_both(*wrap_with_reference(Routed(), setup), loss_of, steps=4)


@everywhere
def test_ranks_call_different_parts_or_different_models(setup):
    pairs = [wrap_with_reference(perceptron(7, 11, 7, 11, 7), setup) for _ in range(2)]

    def loss_of(models, step, rank):
        called = [models[0], models[1], models[0].get_submodule("module.4" if models is ours else "4")]
        return called[(step + rank) % 3](features_for(step, rank).to(pairs[0][0].device)).square().mean()

    ours, theirs = (nn.ModuleList(each) for each in zip(*pairs, strict=True))
    ours.full_state_dict = lambda: {
        f"{at}.{key}": value for at, each in enumerate(ours) for key, value in each.full_state_dict().items()
    }
    train_both(ours, theirs, loss_of)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@everywhere
def test_uneven_evaluation_inside_join(setup, mode):
    model, reference = wrap_with_reference(TinyModel(), setup)
    for batches in (2 * dist.get_rank(), 2 - dist.get_rank()):
        with mode(), model.join():
            for batch in range(batches):
                torch.testing.assert_close(*(call_model(each, batch, dist.get_rank()) for each in (model, reference)))
        train_both(model, reference, steps=1)


@on_several_ranks
def test_uneven_work_outside_join_is_a_clear_error(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    with pytest.raises(RankError, match=r"out of step.*join\(\)"), torch.no_grad():
        for batch in range(1 + dist.get_rank()):
            call_model(model, batch, 0)
        model.clip_grad_norm_(1.0)
    train_both(model, reference, steps=1)


@everywhere
def test_backward_inside_join_is_a_clear_error(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    with pytest.raises(RuntimeError, match="Run backward outside it"), model.join():
        if is_last_rank():
            call_model(model, 0, 0).backward()
    train_both(model, reference, steps=1)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        dist.all_reduce(total := tensor.clone())
        return total

    backward = forward


class Centred(nn.Module):
    """Subtracts the mean of all ranks' rows, as SyncBatchNorm does."""

    def forward(self, rows):
        mean = rows.mean(0)
        return rows - (SumOverRanks.apply(mean) / dist.get_world_size() if len(rows) == 4 else mean)


@everywhere
def test_the_users_own_collectives(setup):
    layers = [nn.Linear(7, 11), nn.Tanh(), Centred(), nn.Linear(11, 5), nn.Tanh(), Centred(), nn.Linear(5, 3)]
    model, reference = wrap_with_reference(nn.Sequential(*layers), setup)

    def loss_of(each, step, rank):
        if each is model:
            dist.all_reduce(count := torch.ones(()))
            assert count == dist.get_world_size()
            return each(features_for(step, rank)).square().mean()
        everything = torch.cat([features_for(step, other) for other in range(dist.get_world_size())])
        return each(everything).split(4)[rank].square().mean()

    train_both(model, reference, loss_of)
