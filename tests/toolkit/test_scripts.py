"""The two launch scripts, as their help shows them."""

import contextlib
import io

import mix_losses
import offload_one_process
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launch.tiny import save_model
from tests.ranks import run_on_ranks

TEXT = "One process, one GPU, and a model that does not fit. "


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8-sig")  # The byte-order mark must not become a token.
    return ["--model", str(save_model(tmp_path / "model")), "--text", str(tmp_path / "text")]


def test_one_process_saves_what_plain_training_gives(arguments, tmp_path):
    options = ["--steps", "2", "--tokens", str(len(TEXT)), "--learning-rate", "0.01", "--output", str(tmp_path / "out")]
    offload_one_process.main(arguments + options)
    reference = AutoModelForCausalLM.from_pretrained(arguments[1])
    tokens = AutoTokenizer.from_pretrained(tmp_path / "out")(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, fused=True)
    for _ in range(2):
        reference(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(trained.state_dict(), reference.state_dict())


def test_too_short_a_text_is_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        offload_one_process.main(arguments)
    assert f"from 2 to {len(TEXT)}" in capsys.readouterr().err


def printed_by_mixing(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        mix_losses.main(list(arguments))
    return printed.getvalue().splitlines()


def test_mixing_lowers_both_losses_and_prints_a_table(tmp_path):
    lines, silence = run_on_ranks(2, printed_by_mixing, "--steps", "20", "--plot", str(tmp_path / "plot.png"))
    first, last = ([float(word) for word in line.split()[3::2]] for line in lines[:2])
    assert all(after < before / 2 for before, after in zip(first, last, strict=True))
    assert [line.split()[0] for line in lines[4:]] == [f"layers.{at}.weight" for at in range(4)]
    assert not silence and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
