"""Whatever is done to deferred tensors, they end with the values that plain ones would have."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardoffload.integrations.deferred import Deferred, ReadOnAssignment


def deferred(values, reads=None):
    def read():
        if reads is not None:
            reads.append(1)
        return values

    return Deferred(values, read)


def assign(a, b):
    holder = a.clone()
    holder.data = torch.full((4, 4), 7.0) if b.dtype == torch.float32 else b.detach() + 1
    return holder


REARRANGEMENTS = [
    lambda a, b: a.t(),
    lambda a, b: a.clone(),
    lambda a, b: a.detach(),
    lambda a, b: a.data,
    lambda a, b: a.to(torch.bfloat16),
    lambda a, b: a.float(),
    lambda a, b: a.t().reshape(16).view(4, 4),
    lambda a, b: torch.cat([a, b]).chunk(2)[1],
    lambda a, b: torch.stack([a, b], 1)[:, 1],
    lambda a, b: copy.deepcopy(a.clone()),
]
COMPUTATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.mul_(1.1),
    lambda a, b: (a[1].zero_(), a)[1],
    lambda a, b: (a[:2].copy_(b[2:].clone()), b)[1],
    assign,
]


def steps(operations):
    return st.lists(st.tuples(st.sampled_from(operations), st.integers(0, 9), st.integers(0, 9)), max_size=8)


def play(program, tensors):
    for operation, first, second in program:
        tensors.append(operation(tensors[first % len(tensors)], tensors[second % len(tensors)]))
    return tensors


@given(steps(REARRANGEMENTS + COMPUTATIONS))
def test_any_program_gives_the_values_of_plain_tensors(program):
    on_disk = [torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]
    untouched = [each.clone() for each in on_disk]
    expected = play(program, [each.clone() for each in on_disk])
    for actual, wanted in zip(play(program, [deferred(each) for each in on_disk]), expected, strict=True):
        assert actual.dtype == wanted.dtype
        assert torch.equal(actual, wanted)
        if isinstance(actual, Deferred):
            assert torch.equal(actual.read_range(range(3, 9)), wanted.reshape(-1)[3:9])
    assert all(map(torch.equal, on_disk, untouched))


@given(steps(REARRANGEMENTS))
def test_rearranging_reads_nothing(program):
    reads = []
    play(program, [deferred(torch.ones(4, 4), reads)])
    assert not reads


def test_casting_and_copying_a_module_reads_nothing():
    values, reads = torch.randn(3, 2), []
    layer = nn.Linear(2, 3, bias=False)
    layer.weight = nn.Parameter(deferred(values, reads))
    twin = copy.deepcopy(layer.to(torch.bfloat16))
    assert isinstance(twin.weight, nn.Parameter) and twin.weight.requires_grad and not reads
    assert torch.equal(twin.weight, values.bfloat16())


def test_reshaping_in_place_is_refused():
    with pytest.raises(NotImplementedError, match="in place"):
        deferred(torch.ones(2, 3)).t_()


def test_a_plain_parameter_can_be_given_deferred_data():
    parameter, values = nn.Parameter(torch.zeros(3)), torch.randn(3)
    with ReadOnAssignment():
        parameter.data = deferred(values).data
    assert torch.equal(parameter, values)
