"""Random module graphs, trained by random loops, match the reference.

Everything follows from one seed, so a failure is repeated by `random_training_matches(seed)` on as many ranks.
"""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardoffload
from tests.ranks import run_on_ranks
from tests.reference import HOST_SETUPS, assert_same_gradients, assert_same_weights, sgd, wrap_with_reference

WIDTH = 5


class Leaf(nn.Module):
    """Owns odd-shaped weights, any of which may be another leaf's too."""

    def __init__(self, choose, made):
        super().__init__()
        inner = choose.choice([1, 3, 7, 37])
        for name, shape in {
            "up": (inner, WIDTH),
            "down": (inner, WIDTH),
            "gain": choose.choice([(), (WIDTH,)]),
        }.items():
            alike = [each for leaf in made for each in leaf.parameters() if each.shape == shape]
            own = nn.Parameter(torch.randn(shape) / 3, requires_grad=choose.random() < 0.8)
            setattr(self, name, choose.choice(alike) if alike and choose.random() < 0.2 else own)

    def forward(self, hidden, seed):
        mixed = (hidden @ self.up.T).tanh() @ self.down
        return hidden + (mixed * self.gain if seed % 3 else mixed)


class Branch(nn.Module):
    """The seed, which differs by rank, decides which children run, how often and how."""

    def __init__(self, choose, made, depth):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(WIDTH) / 3) if choose.random() < 0.5 else None
        self.parts = nn.ModuleList()
        for _ in range(choose.randint(1, 3) + (depth == 2)):
            if made and choose.random() < 0.15:
                self.parts.append(choose.choice(made))
            else:
                self.parts.append(
                    Branch(choose, made, depth - 1) if depth and choose.random() < 0.4 else Leaf(choose, made)
                )
                made.append(self.parts[-1])

    def forward(self, hidden, seed):
        choose, ways = random.Random(seed), [_call, _call, _call, _side_by_side, _without_grad, _read, *_CHECKPOINTS]
        for part in choose.choices(self.parts, k=choose.randint(0, 4)):
            hidden = choose.choice(ways)(part, hidden, choose.getrandbits(32))
        return hidden.tanh() if self.shift is None else (hidden + self.shift).tanh()


def _call(part, hidden, seed):
    return part(hidden, seed)


def _side_by_side(part, hidden, seed):
    return part(hidden, seed) * part(hidden.flip(0), seed + 1)


def _without_grad(part, hidden, seed):
    with torch.no_grad():
        shift = part(hidden, seed)
    return hidden + shift


def _read(part, hidden, seed):
    """Uses a child's weight without calling the child."""
    return hidden * random.Random(seed).choice(list(part.parameters())).mean().cos()


_CHECKPOINTS = [partial(checkpoint, use_reentrant=each) for each in (True, False)]


def random_keywords(choose):
    tiers = [choose.choice(["cpu", "cpu", "device"]) for _ in range(3)]
    return {
        "setup": choose.choice(HOST_SETUPS),
        "no_split_module_classes": choose.choice([None, [Leaf], [Branch], []]),
        "placement": shardoffload.Placement(*tiers),
        "shard_size": choose.choice([None, None, None, 1]),
    }


def random_loop(model, adamw, ranks, seed):
    """Yields after each action. `ranks` are those whose data this model sees."""
    choose, parameters = random.Random(seed), list(model.parameters())
    optimizer = choose.choice([sgd, partial(adamw, lr=0.01, eps=1e-4)])(parameters)

    def loss():
        seeds = [choose.getrandbits(32) for _ in range(dist.get_world_size())]
        rows = [torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(each)).double() for each in seeds]
        return torch.stack([model(rows[rank].requires_grad_(), seeds[rank]).square().mean() for rank in ranks]).mean()

    def penalty():
        return sum(each.square().sum() for each in choose.sample(parameters, 2)) / 10

    def clip():
        limits = 0.05, choose.choice([2, torch.inf])
        stock = partial(nn.utils.clip_grad_norm_, parameters)
        choose.choice([stock, getattr(model, "clip_grad_norm_", stock)])(*limits)

    def backward_after_evaluating():
        pending = loss()
        with choose.choice([torch.no_grad, torch.inference_mode])():
            loss()
        pending.backward()

    backwards = [
        lambda: loss().backward(),
        lambda: (loss() + loss()).backward(),
        lambda: (penalty() + loss() + penalty()).backward(),
        backward_after_evaluating,
    ]
    others = [
        loss,
        clip,
        lambda: choose.choice([model, optimizer]).zero_grad(set_to_none=choose.random() < 0.5),
        lambda: choose.choice(parameters).requires_grad_(choose.random() < 0.5),
        lambda: choose.choice(parameters).data.mul_(0.9),
    ]
    for _ in range(3):
        for action in [choose.choice(backwards), *choose.choices(backwards + 2 * others, k=2), optimizer.step]:
            yield action()
        if choose.random() < 0.8:
            optimizer.zero_grad()


def random_training_matches(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed)
    model, reference = wrap_with_reference(Branch(choose, [], depth=2).double(), **random_keywords(choose))
    ours = random_loop(model, shardoffload.AdamW, [dist.get_rank()], seed)
    theirs = random_loop(reference, torch.optim.AdamW, range(dist.get_world_size()), seed)
    # Reading gradients settles what is pending, so half of the runs look only at the end.
    for _ in zip(ours, theirs, strict=True):
        if seed % 2:
            assert_same_gradients(model, reference)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("size", [2, 3])
@settings(max_examples=20, phases=[Phase.generate])  # A smaller seed is no simpler.
@given(seed=st.integers(0, 2**32))
def test_random_graphs_and_loops(size, seed):
    run_on_ranks(size, random_training_matches, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300))
def test_many_more_random_graphs_and_loops(seed):
    run_on_ranks(2 + seed % 3, random_training_matches, seed)
