import re
from contextlib import chdir
from dataclasses import fields
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
from finetuning.options import build_parser, parse_options

from shardoffload import Placement
from tests.launch.running import assert_refused, attempt


def forbid_loading():
    return patch("finetune.load_model", side_effect=AssertionError("The model was loaded first."))


def in_own_folder(parent):
    """As on hosts that do not share a file system."""
    return chdir(parent / str(dist.get_rank()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data {folder}/absent.txt", "absent.txt: No such file"),
        ("--data {folder}/empty.txt", "empty.txt holds no text"),
        ("--data {chats} --eval-data {folder}/bad.jsonl", "bad.jsonl, line 2: invalid JSON"),
        ("--data {chats} --sequence-length 8", "dropped for having no reply left: 11. Raise --sequence-length"),
        ("--data {chats} --hold-out 11", "leaves none of the 11 examples"),
        ("--data {chats} --sequence-length 129", "takes at most 128 tokens"),
        ("--data {chats} --model {folder}", "Cannot open --model"),
        ("--data {chats} --output {folder}/empty.txt", "Cannot use --output"),
    ],
)
def test_mistakes_reach_every_rank_before_the_model_loads(tmp_path, model, chats, options, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": \n')
    options = options.format(folder=tmp_path, chats=chats)
    assert_refused(attempt(2, f"--model {model} {options}", forbid_loading), message)


@pytest.mark.parametrize(
    ("second_text", "message"),
    [
        (None, "On rank 1: Cannot read a.txt"),
        ("Other text", "Rank 1 read other data than rank 0"),
        ("Some text", "Use one that all hosts share"),
    ],
)
def test_hosts_that_see_different_files_are_named(tmp_path, model, second_text, message):
    for rank, text in enumerate(["Some text", second_text]):
        (tmp_path / str(rank)).mkdir()
        if text:
            (tmp_path / str(rank) / "a.txt").write_text(text)
    assert_refused(attempt(2, f"--model {model} --data a.txt --output out", partial(in_own_folder, tmp_path)), message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shard-size 3", "shard_size=3"),
        ("--lora-rank 2 --lora-modules absent", "absent"),
        ("--host-memory 1kB", "host"),
    ],
)
def test_what_the_model_refuses_is_a_message_on_every_rank(model, chats, options, message):
    assert_refused(attempt(2, f"--model {model} --data {chats} {options}"), message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "--steps: expected a whole number from 1, not '0'"),
        ("--batch-size 1.5", "--batch-size: expected a whole number"),
        ("--learning-rate nan", "--learning-rate: expected a number above 0"),
        ("--lora-alpha 8", "need --lora-rank"),
        ("--eval-data a.txt --hold-out 2", "Pass one of them"),
        ("--host-memory lots", "is not a size"),
        ("--optimizer-on disk", "needs disk_path"),
    ],
)
def test_bad_options_are_named(capsys, options, message):
    with pytest.raises(SystemExit):
        parse_options(f"--model any {options}".split())
    assert message in capsys.readouterr().err


def test_sizes_are_read_as_people_type_them():
    options = parse_options(["--model", "any", "--device-memory", "20 gib", "--host-memory", "20GB"])
    assert options.placement == Placement(device_memory=20 * 2**30, host_memory=20 * 10**9)


def test_every_field_of_placement_is_an_option():
    assert {field.name for field in fields(Placement)} <= vars(parse_options(["--model", "any"])).keys()


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[2] / "docs/finetune.md").read_text()
    options = set(re.findall(r"^  (--[a-z-]+)", build_parser().format_help(), re.MULTILINE))
    assert len(options) > 30
    assert options <= set(re.findall(r"--[a-z-]+", manual))
