"""Where state lives changes no result, and the plan says what is held and moved."""

import copy
from itertools import product

import pytest
import torch

import shardoffload
from shardoffload import Placement, ShardedOffloadModel
from shardoffload.plan.costs import total
from shardoffload.testing import SimulatedDevice
from tests.placement.training import flat, matches_the_reference, tiny_model, train, wrap
from tests.ranks import run_on_ranks
from tests.reference import train_both, wrap_with_reference


def mixes(*tiers):
    return [dict(zip(("params", "grads", "optimizer"), mix, strict=True)) for mix in product(tiers, repeat=3)]


ON_A_DEVICE, ON_A_CPU = mixes("device", "cpu", "disk"), mixes("cpu", "disk")
every_mix = pytest.mark.parametrize(
    ("device", "tiers"),
    [("simulated", each) for each in ON_A_DEVICE] + [("cpu", each) for each in ON_A_CPU],
    ids=lambda value: "-".join(value.values()) if isinstance(value, dict) else value,
)


def in_fp32_with_accumulation(device, placement):
    matches_the_reference(device, placement, micro_batches=2)


@every_mix
def test_every_mix_of_tiers_matches_the_reference(device, tiers, tmp_path):
    run_on_ranks(2, in_fp32_with_accumulation, device, tiers | {"disk_path": tmp_path})


def resumes_elsewhere(device, placement, folder):
    """A checkpoint goes from the default tiers to these and back, between steps in bf16."""
    model, optimizer = wrap(tiny_model(), device, {}, compute_dtype=torch.bfloat16)
    train(model, optimizer, [0])
    shardoffload.save_checkpoint(folder / "first", model, optimizer)
    expected = train(model, optimizer, [1]), train(model, optimizer, [2]), model.full_state_dict()

    moved, its_optimizer = wrap(tiny_model(), device, placement, compute_dtype=torch.bfloat16)
    shardoffload.load_checkpoint(folder / "first", moved, its_optimizer)
    second = train(moved, its_optimizer, [1])
    shardoffload.save_checkpoint(folder / "second", moved, its_optimizer)
    shardoffload.load_checkpoint(folder / "second", model, optimizer)
    actual = second, train(model, optimizer, [2]), model.full_state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
@every_mix
def test_checkpoints_move_between_all_tiers_bit_for_bit(device, tiers, tmp_path):
    run_on_ranks(2, resumes_elsewhere, device, tiers | {"disk_path": tmp_path}, tmp_path)


@pytest.mark.parametrize("order", [("device", "cpu", "disk"), ("cpu", "disk", "device"), ("disk", "device", "cpu")])
def test_checkpoints_move_between_tiers_bit_for_bit(order, tmp_path):
    placement = dict(zip(("params", "grads", "optimizer"), order, strict=True), disk_path=tmp_path)
    run_on_ranks(2, resumes_elsewhere, "simulated", placement, tmp_path)


def with_a_stock_optimizer(placement):
    train_both(*wrap_with_reference(tiny_model(), "simulated", placement=Placement(**placement)), clip=0.5)


@pytest.mark.parametrize("tier", ["device", "disk"])
@pytest.mark.parametrize("kind", ["params", "grads", "optimizer"])
def test_a_stock_optimizer_works_on_any_tier(kind, tier, tmp_path):
    run_on_ranks(2, with_a_stock_optimizer, {kind: tier, "disk_path": tmp_path})


def keeps_to_its_plan(device, placement, tied, frozen, **keywords):
    module = tiny_model(width=64, blocks=12, tied=tied)
    if frozen:
        module.blocks[1].requires_grad_(False)
        for block in module.blocks:
            block.up.requires_grad_(False)
    model, optimizer = wrap(module, device, placement, compute_dtype=torch.bfloat16, **keywords)
    for step in range(3):
        train(model, optimizer, [step])
        assert model.step_summary().bytes == model.planned_traffic
    report = model.memory_report()
    state = [{key: size for key, size in each.items() if key[1] != "buffers"} for each in (report.held, report.planned)]
    assert state[0] == state[1]
    for tier in ("device", "cpu"):
        held, planned = total(report.held, tier), total(report.planned, tier)
        if tier == "cpu" and "disk_path" in placement:
            # How many buffers are in flight at once depends on the disk's pace. Two thirds of the window always fill.
            assert held <= 1.05 * planned, report
            window = min(model._sharded.plan.disk_window, total(report.planned, "disk"))
            assert report.held["cpu", "buffers"] >= window * 2 / 3, report
        else:
            assert held == pytest.approx(planned, rel=0.05), report


@pytest.mark.parametrize(("tied", "frozen"), [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("device", "placement", "keywords"),
    [
        ("cpu", {}, {}),
        ("cpu", {}, {"shared_memory": False}),
        ("cpu", {"device_memory": "400KB"}, {"shared_memory": False}),
        ("cpu", {"device_memory": "100MB"}, {"shared_memory": False}),
        ("cpu", {}, {"shard_size": 1}),
        ("cpu", {"host_memory": "2MB", "disk_path": ...}, {}),
        ("simulated", {}, {}),
        ("simulated", {}, {"shard_size": 1}),
        ("simulated", {"update": "device"}, {}),
        ("simulated", {"device_memory": "1MB"}, {}),
        ("simulated", {"device_memory": "1GB"}, {}),
        ("simulated", {"params": "device"}, {}),
        ("simulated", {"device_memory": "1MB", "host_memory": "1.5MB", "disk_path": ...}, {}),
        ("simulated-no-link", {}, {}),
    ],
    ids=str,
)
def test_bytes_held_and_moved_are_the_planned_ones(device, placement, keywords, tied, frozen, tmp_path):
    placement = {key: tmp_path if value is ... else value for key, value in placement.items()}
    run_on_ranks(2, keeps_to_its_plan, device, placement, tied, frozen, **keywords)


def four_times_too_large():
    module = tiny_model(width=32, blocks=20)
    device = SimulatedDevice(capacity=flat(module.state_dict()).nbytes // 4)
    train_both(*wrap_with_reference(module, device=device), steps=2, clip=0.5)
    assert device.capacity / 2 < device.peak <= device.capacity


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_four_times_the_devices_capacity_trains(size):
    run_on_ranks(size, four_times_too_large)


def test_gradients_are_fp32_on_the_host_only_once_they_add_up():
    model = ShardedOffloadModel(tiny_model(), device=SimulatedDevice(), compute_dtype=torch.bfloat16)
    for bytes_each in (2, 4):
        model(torch.ones(1, 3, dtype=torch.long)).backward()
        assert model.memory_report().held["cpu", "grads"] == bytes_each * sum(b.size for b in model.layout.buckets)


def bytes_sent_and_buffered_on_the_cpu(placement):
    module = tiny_model(width=64, blocks=12)
    reference = copy.deepcopy(module)
    model, _ = wrap(module, "cpu", placement, shared_memory=False)
    train_both(model, reference, steps=1)
    return model.planned_traffic["sent"], model.memory_report().held["cpu", "buffers"]


def test_device_memory_keeps_a_cpus_weights_gathered_as_far_as_both_budgets_allow():
    budgets = [{}, {"device_memory": "600KB"}, {"device_memory": "9MB"}, {"device_memory": "1GB", "host_memory": "9MB"}]
    none, some, ample, crowded = (run_on_ranks(2, bytes_sent_and_buffered_on_the_cpu, each)[0] for each in budgets)
    assert none[0] > some[0] > ample[0] and some[1] < 600_000 < ample[1]
    assert crowded == none
