"""Bad input gets a clear error on every rank, and leaves the model as it was."""

import copy
import errno
import logging
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from shardoffload import Placement, RankError, ShardedOffloadModel
from tests.ranks import run_on_ranks
from tests.reference import TinyModel, call_model, train_both, wrap_with_reference


def different_on_rank_one(module, keywords, difference):
    mine, options = (module, keywords) if dist.get_rank() == 1 else (TinyModel(), {})
    before = copy.deepcopy(mine.state_dict())
    with pytest.raises(ValueError, match=f"different things: rank 0 has .* where rank 1 has .*{difference}"):
        ShardedOffloadModel(mine, device="cpu", **options)
    torch.testing.assert_close(mine.state_dict(), before)


@pytest.mark.parametrize(
    ("module", "keywords", "difference"),
    [
        (TinyModel(width=12), {}, r"\(23, 12\)"),
        (TinyModel(blocks=4), {}, "blocks.3"),
        (TinyModel(tied=False), {}, "head.weight"),
        (TinyModel().requires_grad_(False), {}, "frozen"),
        (TinyModel(), {"compute_dtype": torch.bfloat16}, "bfloat16"),
        (TinyModel(), {"shared_memory": False}, "shared_memory=False"),
    ],
)
def test_ranks_that_wrap_different_things(module, keywords, difference):
    run_on_ranks(3, different_on_rank_one, module, keywords, difference)


def bad_option_on_rank_one():
    bad = dist.get_rank() == 1
    with pytest.raises(ValueError if bad else RankError, match="shard_size=5 must be"):
        ShardedOffloadModel(TinyModel(), device="cpu", shard_size=5 if bad else None)


def test_a_bad_option_on_one_rank_is_raised_on_all():
    run_on_ranks(2, bad_option_on_rank_one)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"compute_dtype": "bf16"}, "compute_dtype='bf16' is not one of"),
        ({"compute_dtype": torch.int8}, "is not one of"),
        ({"placement": "cpu"}, "is not a Placement"),
        ({"timeout": 60}, "not a positive timedelta"),
        ({"device": "tpu"}, "cannot be used here"),
        ({"device": "meta"}, "not supported"),
        ({"shard_size": 0}, "positive divisor"),
        ({"no_split_module_classes": ["Blok"]}, r"\['Blok'\], but the model has no such module.*'Block'"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardedOffloadModel(TinyModel(), **keywords)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (TinyModel, "Expected an nn.Module"),
        (nn.ReLU(), "no parameters"),
        (nn.LazyLinear(3), "Run one forward"),
        (nn.Linear(2, 2, dtype=torch.complex64), "plain, dense, real"),
        (nn.Embedding(4, 2, max_norm=1), "max_norm"),
    ],
)
def test_modules_that_cannot_be_sharded(module, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardedOffloadModel(module)


def test_wrapping_twice():
    model = ShardedOffloadModel(TinyModel(), device="cpu")
    for again in (model, model.module, model.module.blocks[0], nn.Sequential(model)):
        with pytest.raises(ValueError, match="already sharded"):
            ShardedOffloadModel(again)
    assert call_model(model, 0, 0).isfinite()


def test_moving_or_casting_afterwards():
    model = ShardedOffloadModel(TinyModel(), device="cpu")
    assert model.to("cpu").float() is model
    for each in (model, model.module):
        with pytest.raises(RuntimeError, match="compute_dtype"):
            each.half()


def test_a_parameter_renamed_afterwards():
    model = ShardedOffloadModel(TinyModel(), device="cpu")
    call_model(model, 0, 0)
    model.embedding.original = model.embedding.weight
    del model.embedding.weight
    with pytest.raises(RuntimeError, match=r"'embedding.weight' was added or replaced"):
        call_model(model, 0, 0)


def test_a_parameter_added_afterwards():
    model = ShardedOffloadModel(TinyModel(), device="cpu")
    call_model(model, 0, 0)
    model.module.head = nn.Linear(11, 23)
    with pytest.raises(RuntimeError, match=r"'head.weight' was added or replaced"):
        call_model(model, 0, 0)


@pytest.mark.parametrize(
    ("text", "count"),
    [("20GB", 20 * 10**9), ("20 gib", 20 * 2**30), (" 1.5 GiB ", 3 * 2**29), ("512m", 512 * 10**6), (1000, 1000)],
)
def test_sizes_as_people_type_them(text, count):
    assert Placement(host_memory=text).host_memory == count


@pytest.mark.parametrize("text", ["", "lots", "20 gallons", "1,5GB", "-1GB", 0, True])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        Placement(host_memory=text)


def without_shared_memory(broken):
    refusal = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch(broken, side_effect=refusal), mock.patch.object(logging.Logger, "warning") as warning:
        model, reference = wrap_with_reference(TinyModel())
        train_both(model, reference)
    return [call.args[0] for call in warning.call_args_list]


@pytest.mark.parametrize("broken", ["os.memfd_create", "os.posix_fallocate", "pathlib.Path.readlink"])
def test_where_shared_memory_cannot_be_had_it_says_so_once_and_trains(broken):
    run_on_ranks(2, without_shared_memory, "os.getlogin")  # The first model on these ranks reads /proc.
    (warning,), nothing = run_on_ranks(2, without_shared_memory, broken)
    assert "process group" in warning
    assert not nothing


def shared_files():
    _keeps_it_mapped = wrap_with_reference(TinyModel())
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[5] for line in maps if " rw-s " in line and "shardoffload" in line}


def test_shared_memory_has_no_name_for_a_killed_job_to_leave_behind():
    first, second = run_on_ranks(2, shared_files)
    assert first & second
    assert all(name.startswith("/memfd:") and name.endswith("(deleted)") for name in first | second)
