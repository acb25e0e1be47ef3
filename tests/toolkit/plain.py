"""Plain models to offload, and the comparison with an untouched copy."""

import copy
from contextlib import ExitStack

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from shardoffload.offload import tensors_in
from shardoffload.testing import SimulatedDevice
from tests.reference import TinyModel, sgd, tokens_for


def late_device():
    return SimulatedDevice(delay=0.0005)


def toy():
    model = TinyModel(width=80)
    model.blocks[1].up.weight.requires_grad_(False)
    return model, lambda model, step: model(tokens=tokens_for(step, 0))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=23, n_positions=8, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), lambda model, step: model(tokens := tokens_for(step, 0), labels=tokens).loss


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    model = ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    return model, lambda model, _: model(pixel_values=torch.randn(4, 3, 32, 32), labels=torch.arange(4) % 3).loss


def with_copy(model):
    return model, copy.deepcopy(model)


def train(model, loss_of, contexts=(), record=None, steps=2):
    """Two micro-batches a step. Returns each step's gradients, which are in `record` if it is given."""
    torch.manual_seed(1)
    optimizer, history = sgd(model.parameters()), []
    for step in range(steps):
        with ExitStack() as stack:
            for context in contexts:
                assert stack.enter_context(context) is context
            for micro_batch in range(2):
                loss_of(model, 2 * step + micro_batch).backward()
            if record is not None:
                assert gradients(model) == {}
                for name in list(record):
                    model.get_parameter(name).grad = record.pop(name)
            history.append(gradients(model))
            optimizer.step()
            optimizer.zero_grad()
    return history


def assert_trains_alike(model, reference, loss_of, contexts, record=None):
    torch.testing.assert_close(train(model, loss_of, contexts, record), train(reference, loss_of))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert_no_hooks(model)


def gradients(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def assert_no_hooks(model):
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    for module in model.modules():
        assert not module._forward_hooks and not module._forward_pre_hooks and type(module._parameters) is dict
    for each in model.parameters():
        assert type(each) is nn.Parameter and not each._backward_hooks and not each._post_accumulate_grad_hooks


class ComputedBytes(TorchDispatchMode):
    """Follows the memory that operations allocate, which a simulated device does not count."""

    def __init__(self, device=None):
        super().__init__()
        self._device, self._storages, self.peak = device, torch.utils.weak.WeakIdKeyDictionary(), 0

    @property
    def alive(self):
        return sum(self._storages.values())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        given = {id(each.untyped_storage()) for each in tensors_in((args, kwargs))}
        for storage in (each.untyped_storage() for each in tensors_in(result) if not each.is_meta):
            if id(storage) not in given and storage.resizable():
                self._storages[storage] = storage.nbytes()
        self.peak = max(self.peak, self.alive + (self._device.allocated if self._device else 0))
        return result
