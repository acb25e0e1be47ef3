"""Each route that a reduced gradient can take to its shard."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from shardoffload.sharding.landing import Landing, Route
from tests.ordering.cores import EarlyCores, LateCores
from tests.ordering.support import on_strict_ranks
from tests.ordering.training import compare, layers

# Each placement, and the routes of a first and a second micro-batch.
ROUTES = [
    ({"grads": "device"}, [Route.ON_DEVICE, Route.ON_DEVICE]),
    ({"update": "cpu"}, [Route.COPIED, Route.BY_CORES]),
    ({"update": "device"}, [Route.COPIED, Route.STREAMED]),
    ({"grads": "disk"}, [Route.BY_CORES, Route.BY_CORES]),
]


@pytest.mark.parametrize("cores", [EarlyCores, LateCores])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("placement", "expected"), ROUTES, ids=[str(placement) for placement, _ in ROUTES])
@on_strict_ranks(1)
def test_micro_batches_add_up_with_their_squares(placement, expected, mixed, cores, tmp_path):
    """With one bucket, nothing else orders a landing after the last."""
    choose = Landing._route
    routes = []

    def choose_and_note(*arguments, **keywords):
        routes.append(choose(*arguments, **keywords))
        return routes[-1]

    def add_up_and_take_the_norm(run):
        for number in range(3):
            run.backward(number)
        run.results.append(torch.nn.utils.get_total_norm([each.grad for each in run.parameters]))
        run.backward(3)  # From now on, the squares are summed by member.
        run.results.append(torch.nn.utils.get_total_norm([each.grad for each in run.parameters]))

    options = {"mixed": mixed, "cores": cores(threads=2), "placement": {**placement, "disk_path": tmp_path}}
    with patch.object(Landing, "_route", choose_and_note):
        compare(add_up_and_take_the_norm, partial(layers, 1), large=True, **options)
    assert [routes[0], routes[-1]] == expected
