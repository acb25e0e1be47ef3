"""`torch.compile` may be put around anything, and never traces the library."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.testing import CompileCounterWithBackend

import shardoffload
from shardoffload import AdamW, ModelOffloadHookContext, ShardedOffloadModel, load_checkpoint, save_checkpoint
from tests.accelerator.support import on_accelerators
from tests.accelerator.test_weights import ChunkedLoss, Headless
from tests.placement.training import ADAM
from tests.reference import SETUPS, TinyModel, assert_same_weights, on_device, tokens_for, wrap_with_reference

PACKAGE = str(Path(shardoffload.__file__).parent)


def traced_files():
    """Patches the compiler, so that it notes the file of each function that it starts to trace."""
    files, start = set(), symbolic_convert.InstructionTranslatorBase.run

    def run(translator):
        files.add(translator.f_code.co_filename)
        return start(translator)

    return files, mock.patch.object(symbolic_convert.InstructionTranslatorBase, "run", run)


def step(model, optimizer, clip, tokens, use):
    loss = use(model(tokens), model.head.weight)
    loss.backward()
    clip(0.5)
    optimizer.step()
    optimizer.zero_grad()
    return loss


@pytest.mark.parametrize("compiled", ["wrapper", "step"])
@on_accelerators(1)
def test_nothing_of_the_library_is_traced(setup, compiled):
    torch.compiler.reset()
    model, reference = wrap_with_reference(Headless(tied=False), setup)
    optimizers = AdamW(model.parameters(), **ADAM), torch.optim.AdamW(reference.parameters(), **ADAM)
    counter = CompileCounterWithBackend("inductor" if setup == "cuda" else "aot_eager")
    called = torch.compile(model, backend=counter) if compiled == "wrapper" else model
    run = torch.compile(step, backend=counter) if compiled == "step" else step
    files, noting = traced_files()

    def clip_reference(limit):
        torch.nn.utils.clip_grad_norm_(reference.parameters(), limit)

    for number in range(2):
        tokens = tokens_for(number, 0).to(model.device)
        with noting:
            loss = run(called, optimizers[0], model.clip_grad_norm_, tokens, ChunkedLoss.apply)
        torch.testing.assert_close(loss, step(reference, optimizers[1], clip_reference, tokens, ChunkedLoss.apply))
    assert_same_weights(model, reference)
    assert counter.frame_count
    assert not [file for file in files if file.startswith(PACKAGE)]


@on_accelerators(1)
def test_nothing_of_an_offload_context_is_traced(setup):
    torch.compiler.reset()
    module = TinyModel()
    device = SETUPS[setup]()["device"]
    reference = on_device(copy.deepcopy(module), torch.device(getattr(device, "torch_device", device)))
    files, noting = traced_files()
    with noting, ModelOffloadHookContext(module, device=device, strategy="module"):
        torch.compile(lambda tokens: module(tokens).backward(), backend="aot_eager")(tokens_for(0, 0))
    reference(tokens_for(0, 0)).backward()
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.cpu())
    assert files and not [file for file in files if file.startswith(PACKAGE)]


def test_a_compiled_wrapper_can_be_saved_and_loaded(tmp_path):
    first, second = (torch.compile(ShardedOffloadModel(torch.nn.Linear(3, 2), device="cpu")) for _ in range(2))
    save_checkpoint(tmp_path, first)
    load_checkpoint(tmp_path, second)
    torch.testing.assert_close(second.full_state_dict(), first.full_state_dict(), rtol=0, atol=0)
