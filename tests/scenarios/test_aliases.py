"""Where a plain tensor would share memory or keep a graph, a sharded one gives the same result or says why not."""

import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import shardoffload
from tests.reference import (
    TinyModel,
    assert_same_gradients,
    backward_on_both,
    call_model,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere


@everywhere
def test_create_graph_is_refused_and_earlier_gradients_stay(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    backward_on_both(model, reference, 0)
    for loss_of in (lambda: call_model(model, 1, 0), lambda: model.head.weight.square().sum()):
        with pytest.raises(RuntimeError, match=r"create_graph=True.*torch.autograd.grad"):
            loss_of().backward(create_graph=True)
    assert_same_gradients(model, reference)


@everywhere
def test_a_state_dict_outlives_the_state_that_it_was_taken_from(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    kept = []

    def optimizer(kind):
        return lambda parameters: kept.append(kind(parameters, eps=1e-3)) or kept[-1]

    train_both(
        model,
        reference,
        optimizer=optimizer(shardoffload.AdamW),
        reference_optimizer=optimizer(torch.optim.AdamW),
        steps=1,
    )
    ours, theirs = (each.state_dict()["state"][0]["exp_avg"] for each in kept)
    for each in kept:
        each.state.clear()
    train_both(model, reference, optimizer=lambda _: kept[0], reference_optimizer=lambda _: kept[1], steps=1)
    torch.testing.assert_close(ours.whole(), theirs.cpu())


@everywhere
def test_replacing_a_gradients_data_leaves_the_old_values_alone(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    backward_on_both(model, reference, 0)
    old = []
    for weight in (model.head.weight, reference.head.weight):
        old.append(weight._grad.data)
        weight.grad.data = weight.new_ones(weight.shape)
        weight.grad.data += 1
    torch.testing.assert_close(old[0].whole(), old[1].cpu())
    assert_same_gradients(model, reference)


@everywhere
def test_a_buffer_that_backward_would_not_fill_is_refused(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    flat = torch.zeros(300, device=model.device)
    model.head.weight.grad = flat[:253].view(23, 11)
    with pytest.raises(RuntimeError, match=r"'embedding.weight' is sharded.*Assign a clone"):
        call_model(model, 0, 0).backward()
    model.zero_grad()
    for each in (model, reference):
        each.head.weight.grad = (flat[:253] + 1).view(23, 11)
    train_both(model, reference, steps=1)


@everywhere
def test_an_edit_that_would_not_reach_the_weights_is_refused(setup):
    model, reference = wrap_with_reference(nn.Linear(3, 2), setup)
    vector = torch.arange(8.0, device=model.device)
    nn.utils.vector_to_parameters(vector, model.parameters())
    nn.utils.vector_to_parameters(vector.clone(), reference.parameters())
    assert torch.equal(model(torch.ones(3)), reference(torch.ones(3)))
    vector[-1] = 0
    with pytest.raises(RuntimeError, match=r"'bias' is sharded.*has been edited since.*Assign it again"):
        model(torch.ones(3))
    assert torch.equal(model(torch.ones(3)), reference(torch.ones(3)))


@pytest.mark.parametrize("export", [torch.from_dlpack, to_dlpack])
def test_dlpack_raises(export):
    model = shardoffload.ShardedOffloadModel(nn.Linear(8, 8), device="cpu")
    with pytest.raises(RuntimeError, match=r"is sharded|data pointer"):
        export(model.weight.detach())
