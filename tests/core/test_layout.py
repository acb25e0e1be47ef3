"""Units and flat layouts, as pure values."""

from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardoffload.plan import automatic_groups, lay_out
from shardoffload.plan.layout import ALIGNMENT
from tests.reference import Block, TinyModel


def unit_names(model, no_split=None):
    return [[unit.name for unit in group] for group in automatic_groups(model, no_split)]


def test_declared_blocks_are_units():
    assert unit_names(TinyModel()) == [["embedding"], ["blocks.0"], ["blocks.1"], ["blocks.2"], ["head"]]


def test_blocks_of_a_plain_module_are_found_by_size():
    assert unit_names(nn.Sequential(*(Block(8) for _ in range(10)))) == [[str(index)] for index in range(10)]


def test_large_blocks_are_split_unless_named():
    model = nn.Sequential(Block(64), Block(64))
    assert ["0.up"] in unit_names(model)
    assert unit_names(model, [Block]) == unit_names(model, "Block") == [["0"], ["1"]]


def test_tiny_neighbours_share_buckets():
    groups = unit_names(nn.Sequential(*(nn.Linear(4, 4) for _ in range(2000))))
    assert len(groups) == 16
    assert [name for group in groups for name in group] == [str(index) for index in range(2000)]


def test_a_tied_weight_has_one_bucket_that_both_units_need():
    model = TinyModel()
    tied, *others = lay_out(model, automatic_groups(model, None)).buckets
    assert (tied.units, tied.members[0].names) == (("embedding", "head"), ("embedding.weight", "head.weight"))
    assert tied.tied
    assert not any(bucket.tied for bucket in others)


def test_weights_beside_running_statistics_stay_in_fp32():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    buckets = lay_out(model, automatic_groups(model, None), torch.bfloat16).buckets
    assert [bucket.compute_dtype for bucket in buckets] == [torch.bfloat16, torch.float32]


shapes = st.lists(st.integers(0, 9), max_size=3)
parameters = st.tuples(shapes, st.sampled_from([torch.float32, torch.bfloat16]), st.booleans())


@given(st.lists(st.lists(parameters, min_size=1, max_size=4), min_size=1, max_size=6), st.integers(1, 9))
def test_shards_cover_every_element_exactly_once(layers, shards):
    model = nn.Sequential(*(nn.Identity() for _ in layers))
    for layer, descriptions in zip(model, layers, strict=True):
        for index, (shape, dtype, trainable) in enumerate(descriptions):
            layer.register_parameter(f"p{index}", nn.Parameter(torch.empty(shape, dtype=dtype), trainable))
    layout = lay_out(model, automatic_groups(model, None), shards=shards)

    names = [member.name for bucket in layout.buckets for member in bucket.members]
    assert sorted(names) == sorted(dict(model.named_parameters()))
    for bucket in layout.buckets:
        assert all(before.span.stop <= after.span.start for before, after in pairwise(bucket.members))
        assert bucket.shard_size % ALIGNMENT == 0
        for position, member in enumerate(bucket.members):
            parameter = model.get_parameter(member.name)
            assert (parameter.dtype, parameter.requires_grad) == (bucket.dtype, bucket.trainable)
            spans = [bucket.member_span(position, shard) for shard in range(shards)]
            assert [element for span in spans for element in span] == list(range(parameter.numel()))
            for shard, span in enumerate(spans):
                assert all(member.offset + element in bucket.shard_span(shard) for element in span)
