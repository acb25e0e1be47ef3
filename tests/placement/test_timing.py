"""The schedule, the predicted step time, and the placements that the planner picks by it."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.models import ARCHITECTURES
from shardoffload import Placement
from shardoffload.plan import (
    BucketTiers,
    Machine,
    Rates,
    Workload,
    automatic_groups,
    lay_out,
    loads,
    plan_memory,
    predict,
    schedule,
)
from shardoffload.plan.costs import total
from shardoffload.plan.loads import UpdatePart
from shardoffload.plan.rates import MACHINES, rates_of_gpu

SERVER = Machine(accelerator=True, host_memory=2**40)


@cache
def llama_3b():
    with torch.device("meta"):
        model = ARCHITECTURES["llama-3b"].build(128256)
    return lay_out(model, automatic_groups(model, None), torch.bfloat16)


def plan_and_seconds(workload, machine=SERVER, **placement):
    machine = replace(machine, accumulates=workload.micro_batches > 1)
    plan = plan_memory(llama_3b(), Placement(**placement), machine, workload)
    return plan, predict(llama_3b(), plan.tiers, plan.machine, workload).seconds


def test_updates_come_in_forward_order_and_commits_in_backward_order():
    order = schedule.order_of_updates([3, 0, 2], deferred=frozenset({0, 3}))
    assert [(bucket, part.name) for bucket, part in order] == [
        (0, "URGENT"),
        (2, "WHOLE"),
        (3, "URGENT"),
        (3, "COMMIT"),
        (0, "COMMIT"),
    ]


@given(backward_seconds=st.floats(0, 3), bandwidth=st.floats(1e9, 2e11))
def test_deferred_commits_fit_in_the_backward(backward_seconds, bandwidth):
    layout = llama_3b()
    tiers = [BucketTiers("cpu", "cpu", "cpu")] * len(layout.buckets)
    deferred = schedule.deferred_buckets(layout, tiers, SERVER, backward_seconds, bandwidth)
    committing = sum(26 * layout.buckets[each].size for each in deferred) / bandwidth
    everything = sum(26 * bucket.size for bucket in layout.buckets) / bandwidth
    assert committing <= backward_seconds
    assert committing >= min(0.9 * backward_seconds, everything) - 26 * layout.buckets[0].size / bandwidth


@pytest.mark.parametrize(
    ("part", "on_device", "expected"),
    [
        (UpdatePart.WHOLE, False, {"cores": 28}),
        (UpdatePart.URGENT, False, {"cores": 16}),
        (UpdatePart.COMMIT, False, {"cores": 26}),
        (UpdatePart.WHOLE, True, {"device": 28, "to_device": 14, "to_host": 14}),
        (UpdatePart.URGENT, True, {"device": 16, "to_device": 14, "to_host": 2}),
    ],
)
def test_an_updates_bytes_for_each_parameter(part, on_device, expected):
    bucket = llama_3b().buckets[1]
    load = loads.update(bucket, BucketTiers("cpu", "cpu", "cpu"), SERVER, part, on_device)
    assert +load == {route: count * bucket.size for route, count in expected.items()}


def test_spare_memory_goes_to_whole_buckets_or_to_what_each_micro_batch_moves():
    budget = {"device_memory": "16GB", "activation_memory": "5.5GB"}
    once, _ = plan_and_seconds(Workload(4096), **budget)
    often, seconds = plan_and_seconds(Workload(4096, micro_batches=16), **budget)
    assert once.planned["device", "optimizer"] > 2e9
    assert often.planned["device", "params"] + often.planned["device", "grads"] > 6e9
    assert seconds < 0.95 * predict(llama_3b(), once.tiers, once.machine, Workload(4096, micro_batches=16)).seconds


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("micro_batches", [1, 8])
def test_more_memory_is_used_and_makes_a_step_faster(machine, micro_batches):
    workload = Workload(4096, micro_batches)
    seconds = []
    for gigabytes in (10, 20, 30, 40):
        budget = {"device_memory": gigabytes * 10**9, "activation_memory": 5 * 10**9}
        plan, its_seconds = plan_and_seconds(workload, replace(SERVER, rates=MACHINES[machine]), **budget)
        assert 0.7 < total(plan.planned, "device") / ((gigabytes - 5) * 1e9) <= 1
        seconds.append(its_seconds)
    assert seconds == sorted(seconds, reverse=True) and seconds[-1] < seconds[0]


def test_it_names_what_limits_each_phase():
    def limits(rates, tokens):
        plan = plan_memory(llama_3b(), Placement(), replace(SERVER, rates=rates))
        return [phase.limit for phase in predict(llama_3b(), plan.tiers, plan.machine, Workload(tokens)).phases[:2]]

    assert limits(Rates(), 2**17) == ["compute", "compute"]
    assert limits(Rates(link=2e9), 4096) == ["the link", "the link"]
    assert limits(Rates(host_bandwidth=20e9), 4096) == ["the host's cores and memory"] * 2


def test_streaming_gives_way_to_a_budget_that_has_no_room_for_it():
    roomy = plan_memory(llama_3b(), Placement(), SERVER)
    tight = plan_memory(llama_3b(), Placement(), replace(SERVER, device_capacity=total(roomy.planned, "device") - 1))
    assert roomy.streams and not tight.streams
    assert not plan_memory(llama_3b(), Placement(), replace(SERVER, can_stream=False)).streams


@pytest.mark.parametrize(
    ("name", "flops"),
    [("NVIDIA A100-SXM4-80GB", 170e12), ("NVIDIA A10G", 55e12), ("NVIDIA L40S", 150e12), ("l4", 45e12)],
)
def test_a_gpu_is_known_by_its_name(name, flops):
    assert rates_of_gpu(name).flops == flops


@pytest.mark.parametrize("name", ["NVIDIA L40", "NVIDIA RTX A1000"])
def test_part_of_a_name_is_no_match(name):
    assert rates_of_gpu(name) is None
