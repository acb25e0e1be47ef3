"""A budget is filled and never exceeded, and a job that cannot fit is told what would."""

import os
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardoffload import Placement, ShardedOffloadModel
from shardoffload.errors import MemoryBudgetError
from shardoffload.memory.pages import Pool
from shardoffload.plan import Machine, automatic_groups, lay_out, plan_memory
from shardoffload.plan.costs import total
from shardoffload.testing import SimulatedDevice
from tests.placement.training import held_on, matches_the_reference, tiny_model, train, wrap
from tests.ranks import run_on_ranks
from tests.reference import call_model

SIZES = {"width": 32, "blocks": 8}  # about 600 kB of state


def stays_within(device, placement, micro_batches):
    model = matches_the_reference(device, placement, micro_batches, torch.bfloat16, tiny_model(**SIZES))
    if budget := placement.get("host_memory"):
        assert held_on(model, "disk") > 0
        assert held_on(model, "cpu") <= budget // 2, model.memory_report()
    if budget := placement.get("device_memory"):
        assert 0.4 * budget < model._device.peak <= 0.7 * budget


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize(
    ("device", "budgets"),
    [
        ("cpu", {"host_memory": 300_000}),
        ("cpu", {"host_memory": 550_000}),
        ("simulated", {"host_memory": 290_000}),
        ("simulated", {"device_memory": 200_000}),
        ("simulated", {"device_memory": 560_000}),
        ("simulated-no-link", {"device_memory": 200_000, "host_memory": 300_000}),
    ],
    ids=str,
)
def test_budgets_hold_with_and_without_accumulation(device, budgets, micro_batches, tmp_path):
    run_on_ranks(2, stays_within, device, budgets | {"disk_path": tmp_path}, micro_batches)


def refuses_a_stock_optimizer(device, placement):
    model, ours = wrap(tiny_model(**SIZES), device, placement)
    before = model.full_state_dict()
    call_model(model, 0, 0).backward()
    with pytest.raises(MemoryBudgetError, match=r"stock optimizer's state.*shardoffload\.AdamW"):
        torch.optim.NAdam(model.parameters()).step()
    assert held_on(model, "cpu") <= placement["host_memory"] // 2
    torch.testing.assert_close(model.full_state_dict(), before, rtol=0, atol=0)
    ours.step()


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_a_stock_optimizer_is_refused_where_it_would_break_a_budget(device, tmp_path):
    run_on_ranks(2, refuses_a_stock_optimizer, device, {"host_memory": 500_000, "disk_path": tmp_path})


def fits_as_advised(device, budget):
    module = tiny_model(**SIZES)
    with pytest.raises(MemoryBudgetError, match="would fit with") as refusal:
        wrap(module, device, {budget: 20_000})
    (advised,) = re.findall(rf"{budget}='(\w+)'", str(refusal.value))
    train(*wrap(module, device, {budget: advised}), steps=range(2))  # The refused model is as it was.


@pytest.mark.parametrize(
    ("device", "budget"), [("cpu", "host_memory"), ("simulated", "host_memory"), ("simulated", "device_memory")]
)
def test_a_job_that_cannot_fit_says_what_would(device, budget):
    run_on_ranks(2, fits_as_advised, device, budget)


def test_a_budget_counts_for_no_more_than_the_hardware_has():
    device = SimulatedDevice(capacity=200_000)
    model = ShardedOffloadModel(tiny_model(**SIZES), device=device, placement=Placement(device_memory="1TB"))
    assert 0 < total(model.memory_report().planned, "device") <= 0.7 * device.capacity
    with torch.device("meta"):
        huge = torch.nn.Linear(2**20, 2**20)
    with pytest.raises(MemoryBudgetError, match="Each host needs 16 TiB"):
        ShardedOffloadModel(huge, device="cpu", placement=Placement(host_memory="100TB"))


def test_a_pool_at_its_limit_gives_up_free_buffers():
    events = []
    pool = Pool(pin=lambda pages: events.append(len(pages)) or (lambda: events.append(-len(pages))))
    pool.limit = 1000
    for nbytes in (600, 600, 400, 700):
        pool.empty(nbytes, torch.uint8)
    assert events == [600, 400, -600, -400, 700]
    assert pool.nbytes == 700


def forks_a_worker():
    model, optimizer = wrap(tiny_model(), "cpu", {}, compute_dtype=torch.bfloat16)
    train(model, optimizer, [0])
    weight = next(model.parameters())
    values = weight.local()
    if (child := os.fork()) == 0:
        try:
            weight.local()
        except RuntimeError as error:
            os._exit(0 if "forked process" in str(error) and not values.any() else 1)
        os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert values.any()


def test_a_forked_worker_keeps_no_copy_of_the_state():
    run_on_ranks(1, forks_a_worker)


@given(
    shards=st.integers(1, 4),
    accelerator=st.booleans(),
    shared_memory=st.booleans(),
    device_memory=st.integers(50_000, 2_000_000),
    host_memory=st.integers(50_000, 1_000_000),
)
def test_a_plan_is_refused_or_fits_even_if_micro_batches_add_up(
    shards, accelerator, shared_memory, device_memory, host_memory
):
    module = tiny_model(**SIZES)
    layout = lay_out(module, automatic_groups(module, None), torch.bfloat16, shards)
    placement = Placement(device_memory=device_memory, disk_path="scratch")
    machine = {"shared_memory": shared_memory and shards > 1, "peer_access": False}
    try:
        plans = [
            plan_memory(layout, placement, Machine(accelerator, host_memory, accumulates=each, **machine))
            for each in (False, True)
        ]
    except MemoryBudgetError:
        assert host_memory < 300_000 or device_memory < 100_000
        return
    assert plans[0].tiers == plans[1].tiers
    for plan in plans:
        assert total(plan.planned, "cpu") <= host_memory
        assert total(plan.planned, "device") <= 0.7 * device_memory + 1
        assert total(plan.planned, "disk") <= plan.disk_space


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"params": "gpu"}, "not a tier"),
        ({"grads": "disk"}, "needs disk_path"),
        ({"host_memory": "20 gallons"}, "not a size"),
        ({"device_memory": -1}, "not a size"),
        ({"activation_memory": "1,5GB"}, "not a size"),
        ({"update": "disk"}, "not a processor"),
    ],
)
def test_a_bad_placement_says_why(keywords, message):
    with pytest.raises(ValueError, match=message):
        Placement(**keywords)
