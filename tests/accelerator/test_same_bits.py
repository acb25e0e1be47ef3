"""Neither where state rests nor which processor updates it changes a bit, with clipping and with accumulation."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch

from shardoffload.memory import open_device
from shardoffload.memory.executors import Executor, Executors
from shardoffload.plan import schedule
from shardoffload.sharding.updater import Updater
from tests.accelerator.support import Accelerator, on_accelerators
from tests.accelerator.training import ADAMW, adamw, all_state, stack, train, wrap

PLACEMENTS = {
    "cores and link": {},
    "link": {"update": "device"},
    "weights on the device": {"params": "device"},
    "gradients on the device": {"grads": "device"},
    "state on the device": {"optimizer": "device"},
    "all on the device": {"params": "device", "grads": "device", "optimizer": "device"},
    "state on disk": {"optimizer": "disk", "params": "device"},
    "auto": {"device_memory": "auto"},
}


def trained(setup, micro_batches=1, build=adamw, clip=None, dtype=torch.bfloat16, **placement):
    """A GPU gets layers that are large enough for the compiled kernels. Small tiles make the model count as large."""
    width = 1024 if setup == "cuda" else 32
    device = Accelerator(setup).device
    if setup == "cuda":
        device = open_device(device)
    device.tile_elements = width * width // 16
    model = wrap(stack(4, width), device, dtype, **placement)
    optimizer = build(model)
    norms = train(model, optimizer, range(3), micro_batches=micro_batches, clip=clip)
    return norms, all_state(model, optimizer)


def assert_same(ours, expected):
    assert ours[0] == expected[0]
    assert torch.equal(ours[1], expected[1])


@pytest.mark.parametrize("micro_batches", [1, 3])
@on_accelerators(1, 2)
def test_any_placement(setup, micro_batches, tmp_path):
    expected = trained(setup, micro_batches, update="cpu")
    for placement in PLACEMENTS.values():
        assert_same(trained(setup, micro_batches, disk_path=tmp_path, **placement), expected)


@on_accelerators(1)
def test_in_fp32_where_the_weights_are_their_own_masters(setup):
    expected = trained(setup, dtype=None, update="cpu")
    for name in ("cores and link", "weights on the device", "auto"):
        assert_same(trained(setup, dtype=None, **PLACEMENTS[name]), expected)


@pytest.mark.parametrize("micro_batches", [1, 2])
@on_accelerators(1, 2)
def test_deferred_commits(setup, micro_batches):
    with patch.object(Updater, "_deferred", return_value=frozenset()):
        expected = trained(setup, micro_batches, update="cpu")
    with patch.object(Updater, "_deferred", return_value=frozenset({0, 1, 3})):
        for name in ("cores and link", "weights on the device"):
            assert_same(trained(setup, micro_batches, **PLACEMENTS[name]), expected)


@on_accelerators(1)
def test_whichever_tiles_the_cores_and_the_link_happen_to_take(setup):
    take = Executors._take
    taken = Counter()

    def in_turns(executors, executor, may_end):
        """Lets neither get far ahead, so that both are known to have had a share of each bucket."""
        other = Executor.CORES if executor is Executor.STREAMED else Executor.STREAMED
        with executors._condition:
            executors._condition.wait_for(lambda: taken[executor] <= taken[other] or not executors._threads[other])
            tile = take(executors, executor, may_end)
            taken[executor] += bool(tile)
            executors._condition.notify_all()
            return tile

    expected = trained(setup, update="cpu")
    with (
        patch.object(Executors, "_take", in_turns),
        patch.object(schedule, "deferred_buckets", return_value=frozenset()),
    ):
        assert_same(trained(setup), expected)
    assert min(taken[Executor.CORES], taken[Executor.STREAMED]) > 20


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
@on_accelerators(1, 2)
def test_stock_adamw_takes_the_same_update(setup, options):
    def stock(model):
        return torch.optim.AdamW(model.parameters(), **ADAMW, **options)

    clip = torch.nn.utils.clip_grad_norm_
    assert_same(trained(setup, build=stock, clip=clip), trained(setup, clip=clip, update="cpu"))
