"""Reading, editing and summoning whole weights between steps."""

import io
import pickle
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardoffload
from shardoffload.sharding.tensors import batches
from tests.reference import (
    TinyModel,
    backward_on_both,
    call_model,
    sgd,
    train_both,
    wrap_with_reference,
)
from tests.scenarios.harness import everywhere, on_ranks

READS = [
    lambda weight: weight.sum(),
    lambda weight: weight.mean(0),
    lambda weight: weight[3:20:2, 1] * 2,
    lambda weight: weight.detach().T.contiguous(),
    lambda weight: weight.T.reshape(-1),
    lambda weight: weight.data.double() / 3,
    lambda weight: weight.to(torch.bfloat16),
    lambda weight: weight.to("cpu", copy=True),
    lambda weight: weight.cpu().flatten()[5].item(),
    lambda weight: weight.tolist(),
    lambda weight: weight.detach().numpy().copy(),
    lambda weight: weight.norm(dim=1),
    lambda weight: weight.norm(0),
    lambda weight: torch.linalg.vector_norm(weight, -float("inf")),
    lambda weight: torch.linalg.matrix_norm(weight),
    lambda weight: weight.abs().max(),
    lambda weight: (weight > 0).sum(),
    lambda weight: weight[weight > 0.1],
    lambda weight: weight.isfinite().all(),
    lambda weight: torch.where(weight > 0, weight, 0.5),
    lambda weight: torch.equal(weight, weight.T.T),
    lambda weight: torch.allclose(weight, weight + 1),
    lambda weight: torch.cat([weight, weight * 2]),
    lambda weight: torch.stack(weight.chunk(11, 1)),
    lambda weight: torch.stack([row.sum() for row in weight]),
    lambda weight: weight * torch.full((11,), dist.get_rank()),
    lambda weight: weight.expand(2, 23, 11) + 1,
    lambda weight: nn.functional.linear(torch.ones(11), weight),
    lambda weight: nn.functional.embedding(torch.tensor([22, 0]), weight),
    lambda weight: torch.ones(23, 11).copy_(weight),
    lambda weight: torch.tensor(1.0).double() * weight,
    lambda weight: weight.new_tensor([1, 2]),
    lambda weight: torch.zeros_like(weight, dtype=torch.int8),
    lambda weight: torch.stack(torch._foreach_max([weight.detach(), -weight.detach()])),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@on_ranks(2, 3)
def test_reading_a_weight_between_steps_gives_the_whole_tensors_answer(mode):
    model, reference = wrap_with_reference(TinyModel())
    for number, read in enumerate(READS):
        with mode():
            ours, theirs = read(model.head.weight), read(reference.head.weight)
            ours = ours.whole() if hasattr(ours, "whole") else ours
        torch.testing.assert_close(ours, theirs, msg=lambda message, number=number: f"read {number}: {message}")


def swap_and_restore(weight):
    kept, weight.data = weight.data, weight.new_zeros(23, 11)
    assert weight.abs().sum() == 0
    weight.data = kept * 2


EDITS = [
    lambda weight: weight.mul_(0.5),
    lambda weight: weight.data.clamp_(-0.1, 0.1),
    lambda weight: weight[5].zero_(),
    lambda weight: weight[:, 1:3].add_(1),
    lambda weight: weight.T[2].fill_(0.25),
    lambda weight: weight.view(-1)[100:150].neg_(),
    lambda weight: weight.__setitem__(weight < 0, 0.125),
    lambda weight: weight.add_(torch.arange(11, device=weight.device)),
    lambda weight: weight.div_(weight.norm(dim=1, keepdim=True)),
    lambda weight: weight.sub_(weight.mean()),
    lambda weight: weight.fill_diagonal_(3),
    lambda weight: weight.masked_fill_(torch.arange(11, device=weight.device) == 4, 2),
    lambda weight: weight.copy_(weight.flip(0)),
    lambda weight: torch.add(weight, 1, out=weight),
    lambda weight: nn.utils.vector_to_parameters(torch.linspace(-1, 1, 253, device=weight.device), [weight]),
    swap_and_restore,
    lambda weight: nn.init.trunc_normal_(weight, generator=torch.Generator(weight.device).manual_seed(1)),
    lambda weight: nn.init.orthogonal_(weight, generator=torch.Generator(weight.device).manual_seed(1)),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@everywhere
def test_editing_a_weight_between_steps_edits_the_whole_tensor(setup, mode):
    model, reference = wrap_with_reference(TinyModel(blocks=1), setup, compute_dtype=torch.float64)
    for number, edit in enumerate(EDITS):
        with mode():
            edit(model.head.weight)
        with torch.no_grad():
            edit(reference.head.weight)
        torch.testing.assert_close(model.head.weight.whole(), reference.head.weight.cpu(), msg=f"edit {number}")
    torch.testing.assert_close(call_model(model, 0, 0), call_model(reference, 0, 0))


@on_ranks(2)
def test_a_random_fill_is_rank_zeros_even_across_replicas():
    for shard_size in (1, 2):
        model, reference = wrap_with_reference(TinyModel(), shard_size=shard_size)
        for each, seed in ((model, dist.get_rank()), (reference, 0)):
            torch.manual_seed(seed)
            each.blocks[0].up.reset_parameters()
        train_both(model, reference, steps=1)


@everywhere
def test_summoned_weights_are_whole_and_rank_zeros_edits_are_kept(setup):
    model, reference = wrap_with_reference(TinyModel(), setup)
    train_both(model, reference, steps=1)
    loss = call_model(model, 0, 0)
    with model.summon_full_params():
        assert all(type(each) is nn.Parameter for each in model.parameters())
        assert model.head.weight is model.embedding.weight
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    loss.backward()  # Reading changed nothing.
    model.zero_grad()
    bias = model.blocks[1].up.bias
    with model.summon_full_params(model.blocks[1]), torch.no_grad():
        assert type(model.blocks[0].gain) is not nn.Parameter
        for each in (model, reference) if dist.get_rank() == 0 else (reference,):
            each.blocks[1].up.weight[3:] = 0.5
            each.blocks[1].down.weight.data = each.blocks[1].gain.new_ones(11, 23) / 9
            each.blocks[1].gain = nn.Parameter(each.blocks[1].gain.new_tensor(0.1))
        bias.data.numpy()[0] = 7
        reference.blocks[1].up.bias[0] = 7
    train_both(model, reference, steps=1)


@on_ranks(2)
def test_what_goes_wrong_inside_summon_changes_no_weight():
    model, reference = wrap_with_reference(TinyModel())
    with pytest.raises(RuntimeError, match="outside summon_full_params"), model.summon_full_params():
        model.head.weight.data.zero_()
        call_model(model, 0, 0)
    with pytest.raises(RuntimeError, match="changed shape"), model.summon_full_params():
        model.head.weight.data = torch.zeros(24, 11) if dist.get_rank() == 1 else model.head.weight.data * 2
    train_both(model, reference, steps=1)


@on_ranks(2)
def test_a_step_or_a_freeze_inside_summon_is_not_lost():
    model, reference = wrap_with_reference(TinyModel().double())
    optimizer = shardoffload.AdamW(model.parameters())
    backward_on_both(model, reference, 0)
    with pytest.raises(RuntimeError, match=r"Step the optimizer .* outside"), model.summon_full_params():
        optimizer.step()
    torch.optim.AdamW(reference.parameters()).step()
    for each, context in ((model, model.summon_full_params()), (reference, torch.no_grad())):
        each.zero_grad()
        with context:
            each.blocks[1].requires_grad_(False)
    train_both(model, reference, steps=1)


@pytest.mark.parametrize("make", [sgd, shardoffload.AdamW])
@on_ranks(2)
def test_an_optimizer_built_inside_summon_is_refused_outside(make):
    model, reference = wrap_with_reference(TinyModel())
    with model.summon_full_params():
        optimizer = make(model.parameters())
        optimizer.step()
    call_model(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match="built inside summon_full_params"):
        optimizer.step()
    model.zero_grad()
    train_both(model, reference, steps=1)


@on_ranks(2)
def test_averaging_gradients_by_hand_is_a_clear_error():
    model, reference = wrap_with_reference(TinyModel())
    backward_on_both(model, reference, 0)
    for collective in (lambda each: dist.all_reduce(each.grad), lambda each: dist.broadcast(each.data, 0)):
        with pytest.raises(RuntimeError, match="backward averages the gradients"):
            collective(model.head.weight)


@on_ranks(2)
def test_a_shard_never_passes_for_the_whole_tensor():
    model, reference = wrap_with_reference(TinyModel())
    weight = model.head.weight
    for leak in (
        pickle.dumps,
        lambda each: torch.save({"weight": each.data}, io.BytesIO()),
        lambda each: each.data_ptr(),
    ):
        with pytest.raises(RuntimeError, match="full_state_dict"):
            leak(weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 1
    with pytest.raises(RuntimeError, match="before wrapping"):
        model.module.half()
    with pytest.raises(RuntimeError, match="summon_full_params"):
        weight.data.t_()
    if dist.get_rank() == 1:
        assert "on rank 1" in f"{weight}" and "Linear" in repr(model)
    train_both(model, reference, steps=1)


@on_ranks(2)
def test_a_hook_may_put_views_of_weights_in_the_state_dict():
    def split(module, state, prefix, _):
        state[f"{prefix}first"], state[f"{prefix}second"] = state.pop(f"{prefix}weight").chunk(2)

    (module := TinyModel()).blocks[0].up.register_state_dict_post_hook(split)
    train_both(*wrap_with_reference(module), steps=1)


@pytest.mark.parametrize("batch_bytes", [1, 1500, 2**20])
@pytest.mark.parametrize("shard_size", [1, 3])
@on_ranks(3)
def test_whole_weights_are_right_however_they_are_batched(shard_size, batch_bytes):
    def build(seed):
        torch.manual_seed(seed)
        module = TinyModel()
        module.blocks[1].bfloat16()
        module.codes = nn.Parameter(torch.randint(9, (3,), dtype=torch.int8), requires_grad=False)
        module.nothing = nn.Parameter(torch.empty(0, 2))
        module.register_buffer("flags", torch.rand(3) > 0.5)
        module.register_buffer("shift", torch.randn((), dtype=torch.float64))
        return module

    reference = build(seed=0)
    with patch.object(batches, "BATCH_BYTES", batch_bytes):
        model = shardoffload.ShardedOffloadModel(build(seed=dist.get_rank()), shard_size=shard_size)
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
        with model.summon_full_params():
            torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0, check_dtype=False)
            for each in [*model.parameters()][::2] + [*reference.parameters()][::2]:
                each.data.mul_(2 + dist.get_rank())
        expected = {} if dist.get_rank() else dict(reference.state_dict())
        torch.testing.assert_close(model.full_state_dict(), expected, rtol=0, atol=0)


@on_ranks(2)
def test_small_weights_do_not_take_a_message_each():
    def broadcasts(depth):
        with patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
            model = shardoffload.ShardedOffloadModel(nn.Sequential(*(nn.BatchNorm1d(32) for _ in range(depth))))
            with model.summon_full_params():
                for each in model.parameters():
                    each.data.add_(1)
            model.full_state_dict()
        return broadcast.call_count

    assert broadcasts(depth=160) == broadcasts(depth=32)
