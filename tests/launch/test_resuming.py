import shutil
import signal

import pytest
import torch

from shardoffload.checkpoint.leases import lock_folder
from tests.launch.faults import signal_in_step
from tests.launch.running import assert_refused, assert_same_bits, attempt, checkpoints, exported, run


@pytest.fixture
def options(tmp_path, model_with_dropout, chats):
    return f"--model {model_with_dropout} --data {chats} --batch-size 2 --steps 6 --output {tmp_path}"


def flip_a_bit(checkpoint):
    path = max(checkpoint.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("number", "extra"),
    [
        (signal.SIGTERM, "--hold-out 2 --eval-every 2"),
        (signal.SIGUSR1, "--lora-rank 2 --lora-dropout 0.1"),
        (signal.SIGTERM, "--dtype fp16 --batch-size 1 --sequence-length 30"),  # The scale drops before the save.
    ],
)
def test_a_signal_to_one_rank_saves_and_the_resumed_run_has_the_same_bits(tmp_path, options, number, extra):
    whole = run(2, f"{options} {extra} --output {tmp_path}/whole")
    stopped = attempt(2, f"{options} {extra}", signal_in_step(4, number))
    assert [outcome.status for outcome in stopped] == [128 + number] * 2
    assert checkpoints(tmp_path) == ["step-000004"]
    assert not (tmp_path / "model").exists()

    assert run(2, f"{options} {extra}").losses() == {step: whole.losses()[step] for step in (5, 6)}
    assert_same_bits(tmp_path, tmp_path / "whole")


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_on_other_ranks_keeps_the_place_in_the_data(tmp_path, options, model, ranks):
    options += f" --model {model} --batch-size 3"
    whole = run(2, f"{options} --output {tmp_path}/whole")
    attempt(2, options, signal_in_step(3))
    resumed = run(ranks, f"{options} --batch-size {6 // ranks}")
    assert resumed.losses() == pytest.approx({step: whole.losses()[step] for step in (4, 5, 6)}, abs=2e-4)
    torch.testing.assert_close(exported(tmp_path), exported(tmp_path / "whole"), rtol=0, atol=1e-4)
    assert "A step now takes" not in resumed.out


def test_a_finished_run_trains_again_only_with_more_steps(tmp_path, options):
    run(2, options)
    shutil.move(tmp_path / "model", tmp_path / "first/model")
    again = run(2, options)
    assert "Nothing is left to train" in again.out
    assert_same_bits(tmp_path, tmp_path / "first")

    longer = run(1, f"{options} --steps 8")
    assert list(longer.losses()) == [7, 8]
    assert "A step now takes 2 examples, not 4" in longer.out


def test_unsound_checkpoints_are_passed_over_and_kept(tmp_path, options):
    options += " --save-every 2 --keep 3"
    run(2, options)
    shutil.move(tmp_path / "model", tmp_path / "whole/model")
    (tmp_path / "checkpoints/step-000006/manifest.json").unlink()  # As if killed while saving.
    flip_a_bit(tmp_path / "checkpoints/step-000004")

    resumed = run(2, options)
    assert "Passing over step-000004" in resumed.out
    assert list(resumed.losses()) == [3, 4, 5, 6]
    assert_same_bits(tmp_path, tmp_path / "whole")
    names = [name.rstrip("0123456789") if "unsound" in name else name for name in checkpoints(tmp_path)]
    assert names == ["step-000002", "step-000004", "step-000004.unsound-", "step-000006"]


def test_training_never_starts_again_over_checkpoints_that_do_not_load(tmp_path, options):
    run(2, options)
    flip_a_bit(tmp_path / "checkpoints/step-000006")
    assert_refused(attempt(2, options), "No checkpoint loads")
    assert checkpoints(tmp_path) == ["step-000006"]


def test_old_checkpoints_go_and_nothing_else_does(tmp_path, options):
    options += " --save-every 1"
    run(2, f"{options} --steps 3 --keep 3")
    folder = tmp_path / "checkpoints"
    (folder / "step-000001").rename(tmp_path / "favourite")
    (folder / "step-000001").symlink_to(tmp_path / "favourite")
    shutil.copytree(folder / "step-000002", folder / "step-000002-best")
    (folder / "step-000002/notes.txt").write_text("mine")
    (folder / "step-000000").mkdir()
    (folder / "step-000000/manifest.json").write_text("{}")
    copies = {*(tmp_path / "favourite").iterdir(), *(folder / "step-000002-best").iterdir()}

    run(2, options)
    assert [name[5:].lstrip("0") for name in checkpoints(tmp_path)] == ["", "1", "2", "2-best", "5", "6"]
    assert [path.name for path in (folder / "step-000002").iterdir()] == ["notes.txt"]
    assert all(path.exists() for path in [*copies, folder / "step-000000/manifest.json"])


def test_another_runs_output_is_refused(tmp_path, options, model, chats):
    run(2, f"{options} --steps 1")
    for change in [f"--model {model}", f"--data {chats}", "--seed 1", "--lora-rank 2", "--sequence-length 50"]:
        assert_refused(attempt(2, f"{options} {change}"), f"holds another run: its {change.split()[0]} was")
    assert checkpoints(tmp_path) == ["step-000001"]


def test_the_same_data_resumes_after_moving_to_windows(tmp_path, options, chats):
    run(2, f"{options} --steps 1")
    copy = tmp_path / "copy.jsonl"
    copy.write_text(chats.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert list(run(2, f"{options.replace(str(chats), str(copy))} --steps 2").losses()) == [2]


def test_a_model_folder_that_is_not_ours_is_left_alone(tmp_path, options, model):
    shutil.copytree(model, tmp_path / "model")
    assert_refused(attempt(2, options), "was not written by finetune.py")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_two_jobs_cannot_share_an_output(tmp_path, options):
    with lock_folder(tmp_path, patience=0):
        assert_refused(attempt(2, options), "Another job is using")
