"""What a forward may do with the weights that it is lent: swap, keep, freeze or hook them."""

import peft
import pytest
import torch
from torch import nn

from tests.reference import (
    TinyModel,
    backward_on_both,
    call_model,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks
from tests.scenarios.models import Routed, along, features_for, perceptron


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
    with pytest.raises(RuntimeError, match="kept from an earlier forward"):
        call_model(model, 0, 0)
    train_both(model, reference, steps=1)


class Scaled(nn.Module):
    """`act` may do anything to the module before it computes."""

    def __init__(self):
        super().__init__()
        self.layers = perceptron(7, 5, 3)
        self.layers[0].weight.scale = 0.25
        self.kept = []

    def forward(self, rows, act=lambda module: None):
        act(self)
        scale = getattr(self.layers[0].weight, "scale", 1.0)
        extra = sum((rows @ weight.T).sum() for weight in self.kept)
        return (self.layers(rows) * scale).square().mean() + 0.01 * extra


def acting(act):
    return lambda model, step, rank: model(features_for(step, rank), act)


def scaled_pair(setup):
    model, reference = wrap_with_reference(Scaled(), setup)
    reference.layers[0].weight.scale = 0.25  # deepcopy drops a parameter's attributes.
    return model, reference


@everywhere
def test_attributes_are_the_parameters(setup):
    def note_use(module):
        module.layers(torch.ones(7, device=module.layers[0].weight.device))
        module.layers[2].weight.used = (
            isinstance(module.layers[2].weight, nn.Parameter) and module.layers[2].weight.is_leaf
        )

    model, reference = scaled_pair(setup)
    train_both(model, reference, acting(note_use), steps=1)
    assert model.layers[2].weight.used is True


@everywhere
def test_a_hook_that_is_registered_in_forward_stays(setup):
    def hook_once(module):
        if not hasattr(module, "handle"):
            module.layers(torch.ones(7, device=module.layers[0].weight.device))
            module.handle = module.layers[2].weight.register_hook(lambda gradient: gradient / 4)

    train_both(*scaled_pair(setup), acting(hook_once))


def teach_itself(module):
    rows = torch.ones(7, device=module.layers[0].weight.device)
    module.requires_grad_(False)
    assert not module.layers(rows).requires_grad
    module.requires_grad_(True)


def freeze_while_lent(module):
    module.layers(torch.ones(7, device=module.layers[0].weight.device))
    module.layers[2].bias.requires_grad = False


@pytest.mark.parametrize("act", [teach_itself, freeze_while_lent])
@everywhere
def test_freezing_in_forward_reaches_the_parameter(setup, act):
    model, reference = scaled_pair(setup)
    train_both(model, reference, acting(act))
    assert [each.requires_grad for each in model.parameters()] == [
        each.requires_grad for each in reference.parameters()
    ]


@everywhere
def test_a_frozen_weight_that_was_kept_trains_once_it_is_unfrozen(setup):
    def keep(layer, *_):
        owners[layer].kept = owners[layer].kept or [layer.weight]

    model, reference = scaled_pair(setup)
    owners = {each.layers[0]: each for each in (model.module, reference)}
    for layer, owner in owners.items():
        layer.register_forward_hook(keep)
        layer.requires_grad_(False)
        owner(features_for(0, 0).to(model.device))
        layer.requires_grad_(True)
    train_both(model, reference, acting(lambda module: None))


@everywhere
def test_a_teacher_pass_without_the_adapters_leaves_them_trainable(setup):
    class Distilling(nn.Module):
        def __init__(self):
            super().__init__()
            config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
            self.student = peft.get_peft_model(TinyModel(), config)

        def forward(self, tokens):
            with torch.no_grad(), self.student.disable_adapter():
                target = self.student(tokens)
            return (self.student(tokens) - target / 2).square()

    train_both(*wrap_with_reference(Distilling(), setup))


@everywhere
def test_forward_sees_the_gradient_so_far(setup):
    def look(layer, *_):
        seen.append(None if layer.weight.grad is None else layer.weight.grad.norm().item())

    seen = []
    model, reference = scaled_pair(setup)
    model.layers[0].register_forward_hook(look)
    backward_on_both(model, reference, 0, acting(lambda module: None))
    model(features_for(0, 0))
    assert seen == [None, pytest.approx(reference.layers[0].weight.grad.norm().item())]


@everywhere
def test_a_weight_may_be_frozen_after_a_forward_has_saved_it(setup):
    def loss_of(model, step, rank):
        model.requires_grad_(True)
        loss = call_model(model, step, rank)
        model.blocks[1].requires_grad_(False)
        return loss

    train_both(*wrap_with_reference(TinyModel(), setup), loss_of, steps=2)
