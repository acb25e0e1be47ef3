"""The buckets beside fairscale's, and where they deliberately differ."""

from unittest import mock

import pytest
import torch
from fairscale.nn import misc as fairscale
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shardoffload
from shardoffload import GradBucket, ParamBucket
from shardoffload.plan import Unit, lay_out

CPU = torch.device("cpu")
shapes = st.lists(st.lists(st.integers(1, 4), max_size=3), min_size=1, max_size=5)


def parameters_of(shapes):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]


def state_of(bucket, tensors):
    """The buffer, and each tensor's values and place in it."""
    start = bucket.buffer.data_ptr()
    return bucket.buffer.clone(), [None if t is None else (t.detach().clone(), t.data_ptr() - start) for t in tensors]


@given(shapes, st.integers(0, 3), st.lists(st.sampled_from([torch.float16, torch.float32, torch.float64]), max_size=2))
def test_param_bucket_matches_fairscale(shapes, spare, casts):
    def history(library):
        parameters = parameters_of(shapes)
        bucket = library.ParamBucket(sum(map(torch.numel, parameters)) + spare, torch.float32, CPU)
        for parameter in parameters:
            bucket.add_param(parameter)
        yield state_of(bucket, parameters)
        for dtype in casts:
            bucket.to(CPU, dtype)
            bucket.buffer.mul_(2)
            yield state_of(bucket, parameters)

    torch.testing.assert_close(list(history(shardoffload)), list(history(fairscale)), rtol=0, atol=0)


@given(shapes, st.lists(st.sampled_from(["backward", "zero", "shrink", "collapse", "rebuild", "to", "check", "reset"])))
def test_grad_bucket_matches_fairscale(shapes, actions):
    def history(library):
        parameters = parameters_of(shapes)
        bucket = library.GradBucket(sum(map(torch.numel, parameters)) + 2, torch.float32, CPU, 3)
        parameters[0].grad = torch.ones_like(parameters[0])
        for parameter in parameters:
            yield bucket.can_add_grad_view(parameter)
            bucket.add_grad(parameter)
            yield bucket.can_add_grad_view(parameter)
        for action in actions:
            collapsed = not bucket.buffer.numel()
            if action == "backward":
                sum(each.square().sum() for each in parameters).backward()
            elif action == "check":
                bucket.params_checked_in += 1
            elif action == "reset":
                bucket.reset_checked_in()
            elif action == "to":
                bucket.to(CPU)
            elif not (collapsed and action in ("shrink", "collapse")):
                getattr(bucket, action)()
            if bucket.buffer.numel():
                yield state_of(bucket, [each.grad for each in parameters])
            yield [each.grad is None for each in parameters], bucket.buffer.numel(), bucket.destination
            yield bucket.params_checked_in, bucket.all_checked_in, bucket.sent, bucket.callback

    torch.testing.assert_close(list(history(shardoffload)), list(history(fairscale)), rtol=0, atol=0)


def test_an_exact_fit_counts():
    bucket, parameter = GradBucket(4, torch.float32, None, 0), nn.Parameter(torch.ones(4))
    assert bucket.can_add_grad_view(parameter) and not bucket.can_add_grad_view(nn.Parameter(torch.ones(5)))


def test_to_returns_the_bucket_and_can_leave_members_behind():
    bucket, parameter = ParamBucket(2, torch.float32, CPU), nn.Parameter(torch.ones(2))
    bucket.add_param(parameter)
    assert bucket.to(CPU, torch.float64, keep_param_alignment=False) is bucket
    assert (bucket.buffer.dtype, parameter.dtype) == (torch.float64, torch.float32)


@pytest.mark.parametrize("of_gradients", [False, True])
def test_a_refused_member_changes_nothing(of_gradients):
    bucket = GradBucket(4, torch.float32, CPU, 0) if of_gradients else ParamBucket(4, torch.float32, CPU)
    add = bucket.add_grad if of_gradients else bucket.add_param
    add(member := nn.Parameter(torch.ones(2)))
    for wrong, message in [
        (member, "already in the bucket"),
        (nn.Parameter(torch.ones(1, dtype=torch.float64)), "torch.float64"),
        (nn.Parameter(torch.ones(1, device="meta")), "meta"),
        (nn.Parameter(torch.ones(3)), "room for 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            add(wrong)
    add(nn.Parameter(torch.ones(2)))


@given(st.data(), shapes, st.sampled_from([1, 8, 2**14]), st.booleans())
def test_packing_any_range_gives_the_gradients_where_the_layout_has_them(data, shapes, small, adding):
    members = nn.ParameterList(parameters_of(shapes))
    (layout,) = lay_out(members, [[Unit("", tuple(members))]]).buckets
    bucket, whole = GradBucket.from_layout(layout, torch.empty(0), destination=0), torch.zeros(layout.size)
    for position in data.draw(st.lists(st.integers(0, len(shapes) - 1))):
        gradient, span = members[position].detach(), layout.members[position].span
        bucket.check_in(position, gradient.mT.contiguous().mT if gradient.ndim > 1 else gradient)
        whole[span.start : span.stop] += gradient.flatten()
    cut = data.draw(st.integers(0, layout.size))
    with mock.patch.object(shardoffload.buckets, "_SMALL", small):
        for span in range(cut), range(cut, layout.size):
            onto = torch.ones(len(span)) if adding else None
            packed = bucket.pack(span, torch.full((len(span),), torch.nan), 0.5, onto)
            torch.testing.assert_close(packed, whole[span.start : span.stop] / 2 + adding)
