"""Ballots give one outcome however the tree of ranks is shaped, and deep trees work."""

import operator
from functools import partial, reduce
from unittest import mock

import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from shardoffload.comm import links
from shardoffload.comm.sequencer import Sequencer, _merge
from tests.ranks import run_on_ranks

requests = st.tuples(st.integers(0, 2), st.integers(0, 7)).map(
    lambda pair: {"request": [pair[0], "reduce", pair[0], 0], "mask": hex(pair[1]), "by": 0, "votes": 1}
)
meetings = st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.booleans()).map(
    lambda triple: {"meetings": {triple[0]: 0}, "value": triple[1], "serving": triple[2]}
)


@given(st.lists(requests | meetings, min_size=2, max_size=8), st.data())
def test_merging_in_any_grouping_gives_the_outcome_of_all_ballots(ballots, data):
    merge, cut = partial(_merge, operator.add), data.draw(st.integers(1, len(ballots) - 1))
    outcome = merge(reduce(merge, ballots[:cut]), reduce(merge, ballots[cut:]))

    asked, met = ([ballot for ballot in ballots if key in ballot] for key in ("request", "meetings"))
    assert outcome.get("request") == min((ballot["request"] for ballot in asked), default=None)
    if asked:
        masks = [int(ballot["mask"], 16) for ballot in asked if ballot["request"] == outcome["request"]]
        assert int(outcome["mask"], 16) == reduce(operator.or_, masks)
        assert outcome["votes"] == len(masks)
    assert set(outcome.get("meetings", ())) == {purpose for ballot in met for purpose in ballot["meetings"]}
    assert outcome.get("serving", True) == all(ballot["serving"] for ballot in met)
    if not asked and len(outcome["meetings"]) == 1:
        assert outcome["value"] == sum(ballot["value"] for ballot in met)


def merged_mask():
    sequencer = Sequencer(dist.group.WORLD)
    with sequencer.region("backward"):
        return sequencer.request(0, "reduce", 0, 1 << 50_000 * sequencer.rank) == 1 | 1 << 50_000


def test_a_bucket_may_have_very_many_members():
    assert all(run_on_ranks(2, merged_mask))


def messages_in_a_chain():
    with mock.patch.object(links, "FAN_OUT", 1):
        sequencer = Sequencer(dist.group.WORLD)
    with mock.patch.object(links.Link, "send", autospec=True, side_effect=links.Link.send) as send:
        assert sequencer.meet("add", 10**sequencer.rank, operator.add) == 111
    return send.call_count


def test_a_rank_talks_only_to_its_neighbours_in_the_tree():
    assert run_on_ranks(3, messages_in_a_chain) == [1, 2, 1]
