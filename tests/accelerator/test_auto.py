"""`device_memory="auto"` fills the device, and gives memory back in time. Models of one process share a budget."""

import gc
import logging
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.checkpoint import checkpoint

from shardoffload import MemoryBudgetError, Placement, ShardedOffloadModel
from shardoffload.memory import demand, open_device
from shardoffload.sharding import placer
from shardoffload.testing import SimulatedDevice
from tests.accelerator.support import Accelerator, on_accelerators, planned_on_device
from tests.accelerator.training import adamw, all_state, loss_of, stack, train, wrap
from tests.placement.training import held_on
from tests.ranks import run_on_ranks
from tests.scenarios.harness import in_setups

simulated = in_setups({"strict": [1]})
DEPTH = 24
WIDTH = 64
STATE = 16 * DEPTH * (WIDTH + 1) * WIDTH  # bytes, on all ranks together


def small_device(setup, share_of_state=0.5):
    gc.collect()
    return SimulatedDevice(int(STATE * share_of_state) // dist.get_world_size(), strict=True)


@contextmanager
def messages():
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("shardoffload").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("shardoffload").removeHandler(handler)


def steady_peak(device, model, optimizer, **options):
    train(model, optimizer, range(2), **options)
    device.peak = device.allocated
    train(model, optimizer, [2], **options)
    return device.peak


@pytest.mark.parametrize("micro_batches", [1, 2])
@in_setups({"strict": [1, 2]})
def test_it_fills_a_device_that_cannot_hold_everything(setup, micro_batches):
    device = small_device(setup)
    with messages() as said:
        model = wrap(stack(DEPTH), device, device_memory="auto")
        assert held_on(model, "device") == 0
        assert steady_peak(device, model, adamw(model), micro_batches=micro_batches) > 0.8 * device.capacity
    assert len(said) == (dist.get_rank() == 0) and all('"auto" chose device_memory=' in each for each in said)


@simulated
def test_the_budget_that_it_reports_gives_the_same_plan(setup):
    tiers = []
    budget = {"device_memory": "auto"}
    for _ in range(2):
        model = wrap(stack(DEPTH), small_device(setup), **budget)
        train(model, adamw(model), range(2), micro_batches=2)
        report = model.memory_report()
        budget = {"device_memory": report.device_memory, "activation_memory": report.activation_memory}
        tiers.append(model._sharded.plan.tiers)
        del model
    assert tiers[0] == tiers[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, None])
@in_setups({"strict": [1, 2]})
def test_batches_that_grow_eightfold_on_one_rank_change_no_bit(setup, dtype):
    def run(device, **placement):
        model = wrap(stack(DEPTH), device, dtype, **placement)
        optimizer = adamw(model)
        few = 8 // dist.get_world_size()
        for step, rows in enumerate([few, few, 8 * few, few, 8 * few, few]):
            train(model, optimizer, [step], rows=rows if dist.get_rank() == 0 else few)
        return all_state(model, optimizer), held_on(model, "device")

    expected, offloaded = run(SimulatedDevice(strict=True))
    state, refilled = run(small_device(setup), device_memory="auto")
    assert torch.equal(state, expected)
    assert refilled > offloaded + STATE / 20 / dist.get_world_size()


@simulated
def test_accumulation_that_starts_late(setup):
    device = small_device(setup)
    model = wrap(stack(DEPTH), device, device_memory="auto")
    optimizer = adamw(model)
    train(model, optimizer, range(2))
    assert steady_peak(device, model, optimizer, micro_batches=3) > 0.8 * device.capacity


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "amsgrad"])
@simulated
def test_a_stock_optimizers_state_moves_too(setup, name):
    builders = {
        "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, momentum=0.9, centered=True, eps=1e-3),
        "amsgrad": lambda parameters: torch.optim.AdamW(parameters, amsgrad=True),
    }
    weights = []
    for capacity, placement in (100, {}), (0.5, {"device_memory": "auto"}):
        model = wrap(stack(DEPTH), small_device(setup, capacity), None, **placement)
        optimizer = builders[name](model.parameters())
        for step, rows in enumerate([8, 8, 64, 8]):
            train(model, optimizer, [step], rows=rows)
        weights.append(model.full_state_dict())
        del model, optimizer
    torch.testing.assert_close(*weights)


def llama(width=32):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 8, "vocab_size": 128}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, eos_token_id=None, **sizes))


def train_evaluate_and_generate(model, length, direct):
    optimizer = adamw(model)
    tokens = torch.arange(64 * length, device=model.device).view(64, length) % 128
    results = []
    for _ in range(2):
        for _ in range(2):
            model(tokens[:1], labels=tokens[:1]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            results.append(model(tokens, labels=tokens).loss.item())
        results.append((model.module if direct else model).generate(tokens[:32], max_new_tokens=6).tolist())
    return results


@pytest.mark.parametrize("direct", [False, True])
@simulated
def test_evaluation_and_generation_that_need_more_than_training(setup, direct):
    options = {"compute_dtype": torch.bfloat16}
    plain = ShardedOffloadModel(llama(), device=SimulatedDevice(strict=True), **options)
    expected = train_evaluate_and_generate(plain, 8, direct)
    del plain
    device = small_device(setup, 1)
    model = ShardedOffloadModel(llama(), device=device, placement=Placement(device_memory="auto"), **options)
    assert train_evaluate_and_generate(model, 8, direct) == expected
    assert device.peak > 0.8 * device.capacity


@pytest.mark.gpu
def test_on_a_gpu():
    run_on_ranks(1, on_a_gpu)


def on_a_gpu():
    """The process is given 3 GB, and the model's state takes 4.3."""
    gc.collect()
    torch.cuda.empty_cache()
    options = {"compute_dtype": torch.bfloat16}
    expected = train_evaluate_and_generate(ShardedOffloadModel(llama(1440), **options), 512, direct=False)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / open_device("cuda").capacity)
    try:
        model = ShardedOffloadModel(llama(1440), placement=Placement(device_memory="auto"), **options)
        results = train_evaluate_and_generate(model, 512, direct=False)
        assert results[::2] == pytest.approx(expected[::2], rel=0.01)  # Attention's backward does not repeat exactly.
        assert planned_on_device(model) > 5e8
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Changeable(torch.nn.Sequential):
    """One input is large and constant, and the other is what the memory grows with."""

    activation_checkpointing = False

    def forward(self, hidden, image):
        for start in range(0, len(self), 4):
            layers = torch.nn.Sequential(*list(self)[start : start + 4])
            hidden = (
                checkpoint(layers, hidden, use_reentrant=False) if self.activation_checkpointing else layers(hidden)
            )
        return hidden + image.mean()


@pytest.mark.parametrize(
    "change",
    ["one input grows", "forwards pile up", "checkpointing ends", "the peak is reset", "another model comes"],
)
@simulated
def test_it_foresees_what_the_size_of_all_inputs_does_not_show(setup, change):
    device = small_device(setup)
    module = Changeable(*stack(DEPTH))
    module.activation_checkpointing = change == "checkpointing ends"
    model = wrap(module, device, device_memory="auto")
    optimizer = adamw(model)
    image = torch.ones(3, 80, 80)

    def step(rows, forwards=1):
        sum(model(torch.ones(rows, WIDTH), image).float().sum() for _ in range(forwards)).backward()
        if change == "the peak is reset":
            torch.sim.reset_peak_memory_stats()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        step(rows=8 if change == "one input grows" else 64)
    assert held_on(model, "device") > 0.3 * device.capacity
    module.activation_checkpointing = False
    if change == "another model comes":
        loss_of(wrap(stack(DEPTH), device), 96, 0).backward()
    step(rows=64, forwards=2 if change == "forwards pile up" else 1)


@simulated
def test_it_leaves_room_for_a_stock_optimizers_temporaries(setup):
    """Its step needs more memory than a backward, because it computes in fp32."""
    device = small_device(setup, 3)
    model = wrap(stack(4 * DEPTH).insert(0, torch.nn.Linear(16 * WIDTH, WIDTH)), device, device_memory="auto")
    train(model, torch.optim.Adam(model.parameters(), weight_decay=0.1), range(3))
    assert held_on(model, "device") > device.capacity / 4


@pytest.mark.parametrize("rare", ["evaluation", "out of memory"])
@simulated
def test_room_that_one_pass_needed_is_filled_again(setup, rare):
    device = small_device(setup)
    with patch.object(demand, "STEPS_REMEMBERED", 2):
        model = wrap(stack(DEPTH), device, device_memory="auto")
    optimizer = adamw(model)
    train(model, optimizer, range(2))
    if rare == "evaluation":
        with torch.no_grad():
            loss_of(model, 600, 0)
    else:
        with pytest.raises(torch.OutOfMemoryError):
            loss_of(model, 1000, 0)
    train(model, optimizer, range(2))
    assert steady_peak(device, model, optimizer) > 0.8 * device.capacity


@simulated
def test_a_model_that_only_infers_gets_its_weights_promoted(setup):
    model = wrap(stack(DEPTH), small_device(setup), device_memory="auto")
    with torch.no_grad():
        losses = [loss_of(model, 4, 0).item() for _ in range(2)]
        model.step_summary()
        assert loss_of(model, 4, 0).item() == losses[0] == losses[1]
    assert model.step_summary().bytes["to_device"] == 0


@simulated
def test_it_starts_with_the_devices_help_if_the_host_is_too_small(setup):
    model = wrap(stack(DEPTH), small_device(setup), device_memory="auto", host_memory=int(0.9 * STATE))
    optimizer = adamw(model)
    train(model, optimizer, range(3))
    assert 0.5 * STATE < held_on(model, "cpu") <= 0.9 * STATE


@simulated
def test_a_device_that_has_less_room_than_it_seemed_keeps_the_old_plan(setup):
    device = small_device(setup)
    device.usable_bytes = lambda: 10 * device.capacity
    model = wrap(stack(DEPTH), device, device_memory="auto")
    device.capacity = STATE // 6
    train(model, adamw(model), range(3))
    assert model.memory_report().device_memory is None


@simulated
def test_the_default_takes_nothing_and_says_once_that_auto_would_be_faster(setup):
    with patch.object(placer, "_has_advised_auto", False), messages() as said:
        for share_of_state in (0.12, 2, 2):
            model = wrap(stack(DEPTH), small_device(setup, share_of_state))
            train(model, adamw(model), range(2))
            assert held_on(model, "device") <= model.memory_report().planned["device", "buffers"]
            assert len(said) == (share_of_state > 1)
    assert 'device_memory="auto"' in said[0]


def on_cpu_ranks():
    model = wrap(stack(), "cpu", device_memory="auto")
    train(model, adamw(model), range(2))
    assert model.memory_report().planned == wrap(stack(), "cpu").memory_report().planned


def test_cpu_ranks_accept_it_and_change_nothing():
    run_on_ranks(2, on_cpu_ranks)


# Several models


def distill(student, teacher, optimizer, steps):
    for step in steps:
        loss = loss_of(student, 4, step)
        with torch.no_grad():
            target = loss_of(teacher, 4, step + 1)
        (loss - target).square().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("teacher_first", [False, True])
@pytest.mark.parametrize("budget", ["stated", "auto"])
@in_setups({"strict": [1, 2]})
def test_two_models_share_the_device(setup, budget, teacher_first):
    device = small_device(setup)
    stated = {"device_memory": device.capacity, "activation_memory": device.capacity // 6}
    placement = stated if budget == "stated" else {"device_memory": "auto"}
    modules = [stack(DEPTH), stack(DEPTH).bfloat16().requires_grad_(False)]
    order = slice(None, None, -1 if teacher_first else 1)
    student, teacher = [wrap(module, device, **placement) for module in modules[order]][order]
    distill(student, teacher, adamw(student), range(3))
    assert device.peak > 0.7 * device.capacity
    if budget == "stated":
        assert planned_on_device(student) + planned_on_device(teacher) <= device.capacity * 5 / 6 + 1


@on_accelerators(1)
def test_a_deleted_model_gives_its_share_back(setup):
    device = Accelerator(setup).device
    planned = [planned_on_device(wrap(stack(DEPTH), device, device_memory=STATE // 2)) for _ in range(2)]
    assert planned[0] == planned[1]


def two_models_on_one_host(folder):
    gc.collect()
    budget = {"host_memory": int(1.2 * STATE), "disk_path": folder}
    first = wrap(stack(DEPTH), "cpu", None, **budget)
    optimizers = [adamw(first)]
    train(first, optimizers[0], [0])
    if not folder:
        with pytest.raises(MemoryBudgetError, match=r"share one budget.*would fit with host_memory="):
            wrap(stack(DEPTH), "cpu", None, **budget)
        train(first, optimizers[0], [1])
        return
    second = wrap(stack(DEPTH), "cpu", None, **budget)
    optimizers.append(adamw(second))
    train(first, optimizers[0], [1])
    train(second, optimizers[1], [0, 1])
    assert held_on(first, "cpu") + held_on(second, "cpu") <= 1.2 * STATE / 2
    assert torch.equal(all_state(first, optimizers[0]), all_state(second, optimizers[1]))


@pytest.mark.parametrize("spills", [False, True])
def test_two_models_share_the_host(spills, tmp_path):
    run_on_ranks(2, two_models_on_one_host, tmp_path if spills else None)
