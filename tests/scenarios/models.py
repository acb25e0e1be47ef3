"""Small models that several scenarios share."""

from itertools import pairwise

import torch
from torch import nn

from tests.reference import TinyModel, tokens_for


class Routed(TinyModel):
    """Runs the blocks that `route` lists, in that order. `run(block, hidden)` may checkpoint them."""

    def forward(self, tokens, route=(0, 1, 2), run=nn.Module.__call__):
        hidden = self.embedding(tokens)
        for index in route:
            hidden = run(self.blocks[index], hidden)
        return self.loss(self.head(hidden), tokens)

    @staticmethod
    def loss(logits, tokens):
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def along(*routes, **keywords):
    """A loss for `Routed` in which the ranks take turns at the routes."""
    return lambda model, step, rank: model(tokens_for(step, rank), routes[(step + rank) % len(routes)], **keywords)


class Adapted(nn.Module):
    """A frozen linear layer with a low-rank adapter."""

    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.narrow = nn.Linear(base.in_features, 2, bias=False)
        self.widen = nn.Linear(2, base.out_features, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.widen(self.narrow(hidden))


def with_adapters(module):
    module.requires_grad_(False)
    for block in module.blocks:
        block.up = Adapted(block.up)
    return module


def perceptron(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def features_for(step, rank, width=7):
    return torch.randn(4, width, generator=torch.Generator().manual_seed(1000 * step + rank))


def mean_square(model, step, rank):
    return model(features_for(step, rank)).square().mean()
