"""What a forward may do with the weights that it is lent: swap, keep or write them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.reference import (
    TinyModel,
    call_model,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import Routed, along


@on_ranks(2)
def test_weights_that_are_swapped_in_are_never_silently_ignored():
    model, reference = wrap_with_reference(TinyModel())
    call_model(model, 0, 0)
    others = {name: 2 * each.detach() for name, each in reference.named_parameters()}
    with pytest.raises(RuntimeError, match="replaced after wrapping"):
        torch.func.functional_call(model.module, others, tokens_for(0, 0))
    train_both(model, reference, steps=1)


@everywhere
def test_forward_may_call_a_block_with_other_weights(setup):
    def with_half_its_gain(block, hidden):
        return torch.func.functional_call(block, {"gain": torch.tensor(0.35)}, hidden)

    train_both(*wrap_with_reference(Routed(), setup), along((0, 1, 2), run=with_half_its_gain))


class ComparesWithOtherWeights(TinyModel):
    """One `functional_call` spans several buckets, some of which are lent when it starts."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*self.blocks)
        self.others = {name: each.detach() / 2 for name, each in self.blocks.named_parameters()}

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        others = {name: each.to(hidden.device) for name, each in self.others.items()}
        return (self.blocks(hidden) - torch.func.functional_call(self.blocks, others, hidden)).square().mean()


@everywhere
def test_a_call_with_other_weights_leaves_the_parameters_in_place(setup):
    train_both(*wrap_with_reference(ComparesWithOtherWeights(), setup))


class CachesItsWeights(TinyModel):
    """Remembers, in its first forward, a weight's view and a bias, and from then on uses them before their block."""

    cached = None

    def forward(self, tokens):
        extra = (self.embedding(tokens) @ self.cached[0] + self.cached[1]).square().mean() if self.cached else 0
        self.cached = self.cached or [self.blocks[1].up.weight.T, self.blocks[1].up.bias]
        return super().forward(tokens) + extra


@everywhere
def test_weights_that_a_model_keeps_from_one_forward_follow_their_parameters(setup):
    model, reference = wrap_with_reference(CachesItsWeights(), setup)
    for each in (model, reference):
        call_model(each, 9, 0)
    train_both(model, reference)


@everywhere
def test_writing_a_weight_that_was_kept_from_a_forward_is_a_clear_error(setup):
    model, reference = wrap_with_reference(CachesItsWeights(), setup)
    for each in (model, reference):
        call_model(each, 9, 0)
    with torch.no_grad():
        model.cached[1].mul_(0.5)
    with pytest.raises(RuntimeError, match="kept from a forward"):
        call_model(model, 0, 0)
    dist.barrier()
    model.load_state_dict(reference.state_dict())
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("write", ["in place", "through data", "by assigning data"])
@everywhere
def test_writing_a_weight_inside_forward_is_a_clear_error(setup, write):
    def writing(block, hidden):
        with torch.no_grad():
            if write == "by assigning data":
                block.gain.data = block.gain * 2
            (block.gain.data if write == "through data" else block.gain).mul_(2)
        return block(hidden)

    model, _ = wrap_with_reference(Routed(), setup)
    with pytest.raises(RuntimeError, match="Change weights between steps"):
        model(tokens_for(0, 0), run=writing)
