"""However a model recomputes, its weights come ahead of their use, leave after it, and travel as planned."""

import copy
from contextlib import contextmanager
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

from shardoffload import Placement, ShardedOffloadModel
from shardoffload.offload.residency import Residency
from tests.accelerator.support import Accelerator, on_accelerators, planned_on_device
from tests.reference import assert_same_gradients, backward_on_both, on_device

ON_THE_HOST = Placement(update="cpu")  # The buffers of a streamed update would dwarf those of these small models.
TOKENS = torch.tensor([[3, 1, 4]])  # So few that activations are a small part of the peak.


def decoder(depth):
    sizes = {"vocab_size": 27, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=depth, use_cache=False))


def encoder_decoder(depth):
    sizes = {"vocab_size": 27, "d_model": 256, "d_ff": 1024, "d_kv": 64, "num_heads": 4, "num_layers": depth}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config)


def inside_blocks(module, reentrant):
    module.activation_checkpointing_enable({"use_reentrant": reentrant})


def around_blocks(module, reentrant):
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    module.enable_input_require_grads()
    apply_activation_checkpointing(
        module, partial(checkpoint_wrapper, checkpoint_impl=kind), lambda each: type(each).__name__ in BLOCKS
    )


BLOCKS = ("LlamaDecoderLayer", "T5Block")


@contextmanager
def units_not_prefetched():
    """Lists the units whose weights were asked for only when the pass came to them."""
    late, move_to = [], Residency.move_to

    def watched(residency, stop, buckets, keep):
        if not residency._arrivals.keys() >= set(buckets):
            late.append(stop[0])
        move_to(residency, stop, buckets, keep)

    with mock.patch.object(Residency, "move_to", watched):
        yield late


def peak_of_training(setup, module, loss_of, **keywords):
    """Checks the gradients, the prefetching and the traffic. Returns the device's peak, and the plan's."""
    reference = copy.deepcopy(module)
    accelerator = Accelerator(setup)
    model = ShardedOffloadModel(module, device=accelerator.device, placement=ON_THE_HOST, **keywords)
    for _ in range(2):
        model.zero_grad()
        with units_not_prefetched() as late:
            loss_of(model, 0, 0).backward()
        moved = model.step_summary().bytes
        assert moved == model.planned_traffic, (moved, model.planned_traffic)
    assert len(late) == 1, late  # Nothing comes before the first unit.
    peak = accelerator.peak
    model.zero_grad()
    backward_on_both(model, on_device(reference, model.device), 0, loss_of)
    assert_same_gradients(model, reference)
    return peak, planned_on_device(model)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("where", [inside_blocks, around_blocks])
@pytest.mark.parametrize("build", [decoder, encoder_decoder])
@on_accelerators(1, 2)
def test_the_peak_is_the_plans_at_any_depth(setup, build, where, reentrant, lora):
    peaks = []
    for depth in (3, 6):
        module = build(depth).train()
        where(module, reentrant)
        if lora:
            adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
            module = peft.get_peft_model(module, adapters)
        peak, planned = peak_of_training(setup, module, lambda model, *_: model(input_ids=TOKENS, labels=TOKENS).loss)
        assert peak == pytest.approx(planned, rel=0.05), (peak, planned)
        peaks.append(peak)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)


class Block(nn.Module):
    """`run` may checkpoint each of its halves."""

    def __init__(self, run=nn.Module.__call__):
        super().__init__()
        self.run = run
        self.halves = nn.ModuleList(nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)) for _ in "ab")

    def forward(self, hidden):
        for half in self.halves:
            hidden = hidden + self.run(half, hidden)
        return hidden


def saving_products(module, hidden):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint(module, hidden, use_reentrant=False, context_fn=contexts)


def saving_on_cpu(module, hidden):
    with torch.autograd.graph.save_on_cpu():
        return module(hidden)


RUNS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": saving_products,
}


class Stack(nn.Sequential):
    def forward(self, hidden, run=nn.Module.__call__):
        for block in self:
            hidden = run(block, hidden)
        return hidden


def rows():
    return torch.linspace(-1, 1, 256)[None].requires_grad_()


@pytest.mark.parametrize("run", RUNS)
@on_accelerators(2)
def test_two_checkpoints_in_a_block_send_its_gradients_once(setup, run):
    module = Stack(*(Block(RUNS[run]) for _ in range(5)))
    loss_of = lambda model, *_: model(rows()).square().mean()  # noqa: E731
    peak, planned = peak_of_training(setup, module, loss_of, no_split_module_classes=[Block])
    assert peak <= 1.05 * planned


@pytest.mark.parametrize("run", [saving_products, saving_on_cpu])
@on_accelerators(2)
def test_other_saved_tensor_hooks_do_not_hold_weights(setup, run):
    module = Stack(*(Block() for _ in range(5)))
    loss_of = lambda model, *_: model(rows(), run).square().mean()  # noqa: E731
    peak, planned = peak_of_training(setup, module, loss_of, no_split_module_classes=[Block])
    assert peak == pytest.approx(planned, rel=0.05), (peak, planned)


class Segments(nn.Sequential):
    def forward(self, hidden, reentrant):
        return checkpoint_sequential(list(self), 2, hidden, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@on_accelerators(2)
def test_one_checkpoint_around_many_blocks_holds_no_more(setup, reentrant):
    module = Segments(*(Block() for _ in range(12)))
    reference = copy.deepcopy(module)
    accelerator = Accelerator(setup)
    model = ShardedOffloadModel(
        module, device=accelerator.device, placement=ON_THE_HOST, no_split_module_classes=[Block]
    )
    for _ in range(2):
        model.zero_grad()
        with units_not_prefetched() as late:
            model(rows(), reentrant).square().mean().backward()
    assert late == ["0"]
    assert accelerator.peak <= 1.05 * planned_on_device(model)
    on_device(reference, model.device)(rows(), reentrant).square().mean().backward()
    assert_same_gradients(model, reference)


class HandWritten(torch.autograd.Function):
    """A checkpoint as diffusion models and adjoint solvers write it, which asks autograd for the weights' gradients."""

    @staticmethod
    def forward(ctx, module, hidden, *weights):
        ctx.module = module
        ctx.save_for_backward(hidden, *weights)
        return module(hidden)

    @staticmethod
    def backward(ctx, slope):
        hidden, *weights = ctx.saved_tensors
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            output = ctx.module(hidden)
        return None, *torch.autograd.grad(output, [hidden, *weights], slope, allow_unused=True)


def by_hand(module, hidden):
    return HandWritten.apply(module, hidden, *module.parameters())


@pytest.mark.parametrize("inside", [False, True])
@on_accelerators(2)
def test_a_hand_written_checkpoint_trains_its_weights(setup, inside):
    module = Stack(*(Block(by_hand if inside else nn.Module.__call__) for _ in range(5)))
    reference = copy.deepcopy(module)
    accelerator = Accelerator(setup)
    model = ShardedOffloadModel(
        module, device=accelerator.device, placement=ON_THE_HOST, no_split_module_classes=[Block]
    )
    run = nn.Module.__call__ if inside else by_hand
    model(rows(), run).square().mean().backward()
    assert accelerator.peak <= 1.05 * planned_on_device(model)
    for block in reference:
        block.run = nn.Module.__call__
    on_device(reference, model.device)(rows()).square().mean().backward()
    assert_same_gradients(model, reference)
