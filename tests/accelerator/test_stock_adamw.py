"""Stock AdamW, Adam, clipping and loss scaling give PyTorch's results while they take the one-pass update."""

from functools import partial

import pytest
import torch

from shardoffload import load_checkpoint, save_checkpoint
from shardoffload.sharding import ShardedTensor
from tests.accelerator.support import Accelerator, on_accelerators
from tests.accelerator.training import all_state, stack, train, wrap

OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, weight_decay=0.1),
    "amsgrad": partial(torch.optim.AdamW, amsgrad=True, maximize=True),
    "adam": torch.optim.Adam,
    "adam with coupled decay": partial(torch.optim.Adam, weight_decay=0.1),
    "fused": partial(torch.optim.AdamW, fused=True),
}


def assert_close(ours, expected):
    wholes = [each.whole() if isinstance(each, ShardedTensor) else each for each in ours]
    torch.testing.assert_close([each.detach().cpu() for each in wholes], [each.detach().cpu() for each in expected])


def side_by_side(setup, build):
    """Each run has two groups, and a plain parameter that the stock loop must still step."""
    accelerator = Accelerator(setup)
    for model in (wrap(stack(3), accelerator.device, None), stack(3).to(accelerator.torch_device)):
        gain = torch.nn.Parameter(torch.ones((), device=accelerator.torch_device))
        matrices = [each for each in model.parameters() if each.ndim == 2]
        others = [gain, *(each for each in model.parameters() if each.ndim == 1)]
        optimizer = build([{"params": others, "lr": 0.02}, {"params": matrices}], lr=0.01, eps=1e-3)
        inputs = torch.linspace(-1, 1, 256, device=accelerator.torch_device).view(4, 64)
        yield [*matrices, *others], optimizer, lambda model=model, gain=gain, inputs=inputs: gain * model(inputs).sum()


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_accelerators(1, 2)
def test_steps_with_a_closure_that_clips_only_some_parameters(setup, name):
    outcomes = []
    for parameters, optimizer, loss_of in side_by_side(setup, OPTIMIZERS[name]):
        norms = []

        def closure(parameters=parameters, optimizer=optimizer, loss_of=loss_of, norms=norms):
            optimizer.zero_grad()
            loss_of().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(parameters[:2], 0.5))
            norms.append(torch.nn.utils.clip_grad_norm_(parameters[1:], 2.0))

        for _ in range(3):
            optimizer.step(closure)
        state = [optimizer.state[each][key] for each in parameters for key in ("step", "exp_avg", "exp_avg_sq")]
        outcomes.append([*norms, *parameters, *(each.grad for each in parameters), *state])
    assert_close(*outcomes)


@on_accelerators(1)
def test_a_stock_scaler_leaves_unscaling_and_skipping_to_a_fused_optimizer(setup):
    outcomes = []
    for parameters, optimizer, loss_of in side_by_side(setup, OPTIMIZERS["fused"]):
        scaler = torch.amp.GradScaler(parameters[0].device.type, init_scale=1024)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        outcomes.append(parameters)
    assert_close(*outcomes)


@on_accelerators(1)
def test_stock_clipping_widens_no_gradient(setup):
    model = wrap(stack(), Accelerator(setup).device)
    train(model, torch.optim.AdamW(model.parameters()), range(2), clip=torch.nn.utils.clip_grad_norm_)
    assert model.memory_report().held["cpu", "grads"] == 2 * sum(bucket.size for bucket in model.layout.buckets)


@on_accelerators(2)
def test_it_resumes_bit_for_bit_with_its_state_on_disk(setup, tmp_path):
    runs = []
    for _ in range(2):
        model = wrap(stack(), Accelerator(setup).device, optimizer="disk", disk_path=tmp_path)
        runs.append((model, torch.optim.AdamW(model.parameters(), fused=True)))
    train(*runs[0], range(2))
    save_checkpoint(tmp_path / "checkpoint", *runs[0])
    load_checkpoint(tmp_path / "checkpoint", *runs[1])
    assert train(*runs[0], [2, 3]) == train(*runs[1], [2, 3])
    assert torch.equal(all_state(*runs[0]), all_state(*runs[1]))
    assert ("cpu", "optimizer") not in runs[1][0].memory_report().held


@on_accelerators(1)
def test_an_optimizer_of_a_few_weights_in_each_bucket_keeps_state_for_those_alone(setup):
    model = wrap(stack(), Accelerator(setup).device)
    biases = [each for each in model.parameters() if each.ndim == 1]
    optimizer = torch.optim.AdamW(biases)
    train(model, optimizer, range(1))
    assert model.memory_report().held["cpu", "optimizer"] == 8 * sum(each.numel() for each in biases)
