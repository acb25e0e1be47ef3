"""Weights that a pass uses somewhere other than their own module's forward."""

import pytest
import torch
from torch import nn

from tests.reference import (
    TinyModel,
    assert_same_gradients,
    assert_same_weights,
    backward_on_both,
    sgd,
    tokens_for,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere
from tests.scenarios.models import Routed, along


class FusedLoss(torch.autograd.Function):
    """Like the real ones, it works out the weight's gradient in forward."""

    @staticmethod
    def forward(ctx, hidden, weight):
        logits = hidden @ weight.t()
        ctx.save_for_backward(logits.softmax(-1).t() @ hidden, logits.softmax(-1), weight)
        return logits.logsumexp(-1).sum()

    @staticmethod
    def backward(ctx, slope):
        of_weight, probabilities, weight = ctx.saved_tensors
        return slope * probabilities @ weight, slope * of_weight


class NeverCallsItsHead(TinyModel):
    def forward(self, tokens, loss):
        return loss(self.blocks[0](self.embedding(tokens)).flatten(0, 1), self.head.weight) / tokens.numel()


def unfused_loss(hidden, weight):
    return nn.functional.linear(hidden.to(weight.dtype), weight).logsumexp(-1).sum()


@pytest.mark.parametrize("tied", [True, False])
@everywhere
def test_a_loss_that_takes_the_heads_weight(setup, tied):
    def loss_of(model, step, rank):
        return model(tokens_for(step, rank), [FusedLoss.apply, unfused_loss, lambda h, _: h.sum()][(step + rank) % 3])

    train_both(*wrap_with_reference(NeverCallsItsHead(tied=tied), setup), loss_of)


@everywhere
def test_the_heads_weight_is_used_after_the_model_returns(setup):
    def loss_of(model, step, rank):
        hidden = model(tokens_for(step, rank), lambda hidden, _: hidden)
        return FusedLoss.apply(hidden, model.head.weight) / 14 + unfused_loss(hidden, model.embedding.weight) / 14

    train_both(*wrap_with_reference(NeverCallsItsHead(tied=False), setup), loss_of)


PENALTIES = {
    "squares": lambda model: sum(each.square().sum() for each in model.parameters()),
    "norms": lambda model: sum(each.norm() + each.norm(1) for each in model.parameters() if each.ndim == 2),
    "flattened": lambda model: nn.utils.parameters_to_vector(model.parameters()).abs().mean(),
    "orthogonality": lambda model: (model.head.weight.T @ model.head.weight - 1)[1:].square().mean(),
}


@pytest.mark.parametrize("penalty", PENALTIES)
@everywhere
def test_a_penalty_on_the_parameters(setup, penalty):
    def loss_of(model, step, rank):
        terms = [lambda: along([0], [2, 1])(model, step, rank), lambda: 0.01 * PENALTIES[penalty](model)]
        return sum(term() for term in terms[:: (-1) ** step])

    train_both(*wrap_with_reference(Routed(), setup), loss_of, steps=2)


@everywhere
def test_a_penalty_alone_and_one_inside_forward(setup):
    def loss_of(model, step, rank):
        def penalised(block, hidden):
            return block(hidden) * (1 + 0.001 * rank * PENALTIES["squares"](model))

        return model(tokens_for(step, rank), run=penalised) if step else 0.01 * PENALTIES["norms"](model)

    train_both(*wrap_with_reference(Routed(), setup), loss_of)


@everywhere
def test_hooks_on_parameters_see_the_mean_gradient(setup):
    def clamp(gradient):
        return gradient.clamp(-0.01, 0.01)

    module = Routed()
    module.head.weight.register_hook(clamp)
    model, reference = wrap_with_reference(module, setup)
    reference.head.weight.register_hook(clamp)
    seen = {model: [], reference: []}
    for each, norms in seen.items():
        each.blocks[0].up.weight.register_hook(lambda gradient: gradient * torch.arange(11, device=model.device))
        each.blocks[1].gain.register_hook(lambda gradient, norms=norms: norms.append(gradient.norm()))
        each.blocks[2].gain.register_hook(lambda gradient: 1 / 0).remove()
    for step in range(2):
        backward_on_both(model, reference, step, along([0], [1, 2]))
    assert_same_gradients(model, reference)
    assert len(seen[model]) == 2
    torch.testing.assert_close(seen[model], seen[reference])


@everywhere
def test_an_optimizer_that_steps_in_backward(setup):
    pair = wrap_with_reference(TinyModel(), setup)
    for parameter in (parameter for each in pair for parameter in each.parameters()):
        optimizer = sgd([parameter])
        parameter.register_post_accumulate_grad_hook(lambda _, o=optimizer: o.step() or o.zero_grad())
    for step in range(3):
        backward_on_both(*pair, step)
    assert_same_weights(*pair)


@everywhere
def test_hooks_on_modules_see_whole_weights(setup):
    pair = wrap_with_reference(TinyModel(), setup)
    for model in pair:
        model.blocks[0].register_forward_pre_hook(lambda block, args: args[0] * block.up.weight.mean(0), prepend=True)
        model.blocks[1].register_forward_hook(lambda block, args, output: output + block.down.bias)
        model.blocks[2].register_full_backward_hook(lambda block, slopes, _: (slopes[0] * block.gain.detach(),))
    train_both(*pair)


@everywhere
def test_differentiating_an_input_beside_a_weight_leaves_its_gradient_alone(setup):
    model, _ = wrap_with_reference(TinyModel(), setup)
    weight = model.head.weight
    rows = torch.ones(2, weight.shape[1], device=weight.device, requires_grad=True)
    torch.autograd.grad(torch.cat([weight, rows]).square().sum(), rows)
    torch.cat([weight, rows]).square().sum().backward(inputs=[rows])
    assert weight.grad is None and rows.grad.eq(2).all()
