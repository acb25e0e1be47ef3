"""What is on the disk. `version-1/` must load in every release, so it is never written again."""

import json
import math
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from shardoffload import AdamW, ShardedOffloadModel, load_checkpoint
from shardoffload.checkpoint.files import DTYPES, Source, write_safetensors
from shardoffload.checkpoint.state import fingerprint, fingerprint_share
from shardoffload.checkpoint.values import decode, encode
from shardoffload.cli import main
from tests.ranks import run_on_ranks

VERSION_1 = Path(__file__).with_name("version-1")
EXTRA = {
    "numbers": [1, 2**70, 0.1, -math.inf, None, True],
    3: ("text", b"\x00\xff", {1, 2}, frozenset([3]), Counter(a=2), Path("data"), torch.bfloat16),
}


def fixture_model():
    module = nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9, affine=False), nn.Linear(9, 9))
    module[2].weight = module[0].weight
    module.frozen = nn.Parameter(torch.arange(70).bfloat16(), requires_grad=False)
    return ShardedOffloadModel(module)


def opens_version_1():
    model = fixture_model()
    optimizer = AdamW(model.parameters())
    extra = load_checkpoint(VERSION_1, model, optimizer)
    assert extra.pop("tensor").tolist() == extra.pop("array").tolist() == [[1, 2], [3, 4]]
    assert extra.pop("scalar") == np.float32(0.5)
    assert extra == EXTRA
    weight, counting = model.module[2].weight, torch.arange(81.0).view(9, 9)
    assert torch.equal(weight.whole(), counting)
    assert torch.equal(optimizer.state[weight]["exp_avg"].whole(), -counting)
    assert (optimizer.state[weight]["step"], optimizer.param_groups[0]["betas"]) == (5, (0.5, 0.75))
    return model.module[1].running_mean[0].item(), torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize(("size", "running_means"), [(1, [10]), (2, [10, 11]), (3, [10, 10, 10])])
def test_version_1_loads(size, running_means):
    results = run_on_ranks(size, opens_version_1)
    assert [each[0] for each in results] == running_means
    for seed, (_, *draws) in enumerate(results[:2]):
        first_of_torch = torch.rand((), generator=torch.Generator().manual_seed(seed)).item()
        assert draws == [first_of_torch, random.Random(seed).random(), np.random.RandomState(seed).rand()]


def test_inspect_describes_it(capsys):
    main(["inspect", str(VERSION_1), "--tensors"])
    report = " ".join(capsys.readouterr().out.split())
    for line in (
        "ranks 2",
        "parameters 99 in 3 tensors",
        "frozen 70 in 1",
        "AdamW",
        "parameters/0.weight F32 [9, 9]",
        "All checksums match",
    ):
        assert line in report


KEYS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary())
VALUES = st.recursive(
    KEYS | st.floats(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(VALUES)
def test_values_come_back_through_strict_json_with_their_types(value):
    text = json.dumps(encode(value, "extra", store=None), allow_nan=False)
    assert repr(decode(json.loads(text), fetch=None)) == repr(value)


@given(st.lists(st.tuples(st.sampled_from(list(DTYPES.values())), st.lists(st.integers(0, 3), max_size=3)), max_size=5))
def test_the_safetensors_library_reads_what_we_write(tmp_path_factory, kinds):
    tensors = {
        f"tensor {at}": (torch.arange(math.prod(shape)) + at).view(shape).to(dtype).transpose(0, -1)
        for at, (dtype, shape) in enumerate(kinds)
    }
    path = tmp_path_factory.mktemp("written") / "file"
    write_safetensors(path, {key: Source.of(tensor) for key, tensor in tensors.items()})
    describe = lambda found: {key: (each.dtype, each.shape, each.tolist()) for key, each in found.items()}  # noqa: E731
    assert describe(load_file(path)) == describe(tensors)


@given(st.lists(st.integers(0, 150_000), max_size=4))
def test_a_fingerprint_does_not_depend_on_the_cuts(cuts):
    values, bounds = torch.linspace(-1, 1, 150_000), [0, *sorted(cuts), 150_000]
    shares = [fingerprint_share(values[start:stop], start) for start, stop in pairwise(bounds)]
    assert fingerprint(shares) == fingerprint([fingerprint_share(values, 0)])
