"""On the simulated clock, the real engine keeps to its schedule. Virtual time does not depend on the machine."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from benchmarks.twin import Twin
from shardoffload.memory import Allocator, pages
from shardoffload.plan import Workload, predict
from shardoffload.plan.rates import MACHINES
from tests.simulation.support import on_strict_ranks

DEPTH = 12


def timed(machine="server", tokens=4096, micro_batches=1, stock=False, **placement):
    """A steady step's seconds, and the planner's prediction of them."""
    twin = Twin(MACHINES[machine], depth=DEPTH)
    model = twin.sharded_model(**placement)
    timing = twin.time(twin.training_step(model, stock), tokens, micro_batches, warm_up=3, steps=1)
    plan = model._sharded.plan
    workload = Workload(tokens // twin.shrink, micro_batches)
    return timing.seconds, predict(model.layout, plan.tiers, plan.machine, workload).seconds


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"tokens": 16384},
        {"micro_batches": 2, "device_memory": "12GB", "activation_memory": "5.5GB"},
        {"machine": "desktop"},
        {"stock": True},
    ],
    ids=str,
)
@on_strict_ranks(1)
def test_the_planner_predicts_the_step(case):
    seconds, predicted = timed(**case)
    assert seconds == pytest.approx(predicted, rel=0.15)


@on_strict_ranks(1)
def test_with_four_threads_the_link_takes_a_share_of_the_update():
    assert timed("small-cloud")[0] < 0.7 * timed("small-cloud", update="cpu")[0]


@on_strict_ranks(1)
def test_a_steady_step_allocates_only_passing_buffers_on_the_device_and_nothing_on_the_host():
    twin = Twin(replace(MACHINES["server"], threads=2), depth=DEPTH)
    model = twin.sharded_model(device_memory="12GB", activation_memory="5.5GB")
    step = twin.training_step(model)
    twin.time(step, 4096, 2, warm_up=3, steps=1)
    with patch.object(pages, "anonymous_pages") as for_pools, patch.object(Allocator, "_new_storage") as for_slabs:
        twin.time(step, 4096, 2, warm_up=0, steps=2)
    assert not for_pools.called and not for_slabs.called
