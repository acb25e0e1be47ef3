from argparse import Namespace
from itertools import islice

import peft
import pytest
import torch
from finetuning.batches import shuffled_epochs
from finetuning.data import Data
from finetuning.examples import UNLABELLED, Corpus, Example, tokenize
from finetuning.job import Job
from finetuning.loading import load_model
from finetuning.options import parse_options
from finetuning.rows import read_rows
from finetuning.training import Trainer, scheduled_learning_rate
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.launch.faults import nan_in_steps
from tests.launch.running import assert_refused, assert_same_bits, attempt, checkpoints, exported, run
from tests.launch.tiny import build_tokenizer
from tests.ranks import run_on_ranks


def examples_of(path):
    return tokenize(read_rows([path]), build_tokenizer(), 64).examples


def mean_loss(module, examples):
    """One example at a time, so with no padding."""
    logits = torch.cat([module(torch.tensor(each.inputs).long()[None]).logits[0] for each in examples])
    return cross_entropy(logits, torch.cat([torch.tensor(each.targets).long() for each in examples]))


def train_plainly(model, chats):
    module = AutoModelForCausalLM.from_pretrained(model)
    matrices = [each for each in module.parameters() if each.ndim == 2]
    vectors = [each for each in module.parameters() if each.ndim == 1]
    optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors}], weight_decay=0)
    stream, losses = shuffled_epochs(examples_of(chats), seed=0), {}
    for step, learning_rate in enumerate([5e-3, 1e-2, 5.5e-3, 1e-3], start=1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        loss = mean_loss(module, list(islice(stream, 12)))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return module, losses


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, "--batch-size 4 --accumulation 3"),
        (2, "--batch-size 3 --accumulation 2"),
        (3, "--batch-size 2 --accumulation 2 --activation-checkpointing --no-shared-memory"),
        (2, "--batch-size 6 --shard-size 1 --params-on device --activations-on cpu"),
        (2, "--batch-size 6 --optimizer-on disk --disk-path {scratch} --host-memory 2GiB"),
    ],
)
def test_a_run_gives_plain_pytorchs_losses_and_weights(tmp_path, model, chats, ranks, options):
    common = f"--model {model} --data {chats} --eval-data {chats} --steps 4 --weight-decay 0.1 --output {tmp_path}"
    outcome = run(ranks, f"{common} {options.format(scratch=tmp_path)}")
    reference, losses = train_plainly(model, chats)

    assert outcome.losses() == pytest.approx(losses, abs=1e-4)
    final_loss = mean_loss(reference, examples_of(chats)).item()
    assert outcome.losses("evaluation loss")[4] == pytest.approx(final_loss, abs=1e-4)
    opened = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(opened.state_dict(), reference.state_dict(), rtol=0, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == build_tokenizer().chat_template


def step_with_one_labelled_example(model, chats):
    job = Job(parse_options(["--model", ""]).timeout)
    options = parse_options(f"--model {model} --accumulation 2 --dtype fp32".split())
    labelled, *others = examples_of(chats)[: 2 * job.ranks]
    examples = [labelled, *(Example(each.inputs, each.targets * 0 + UNLABELLED) for each in others)]
    step = Trainer(load_model(options), Data(None, Corpus(examples), Corpus()), options, job).step()
    return step.loss, step.gradient_norm


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_gradient_is_of_the_mean_over_tokens_when_ranks_have_none(model, chats, ranks):
    reference = AutoModelForCausalLM.from_pretrained(model)
    loss = mean_loss(reference, examples_of(chats)[:1])
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    for result in run_on_ranks(ranks, step_with_one_labelled_example, model, chats):
        assert result == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_the_default_text_trains_and_only_rank_0_reports(model):
    first, second = attempt(2, f"--model {model} --steps 10 --hold-out 3")
    before, after = first.losses("evaluation loss").values()
    assert after < before - 0.5
    assert "nothing will be saved" in first.out
    assert all(part in first.err for part in ["10/10", "loss", "tokens/s", "host"])
    assert second == (0, "", "")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_training_follows_fp32(tmp_path, model, chats, dtype):
    options = f"--model {model} --data {chats} --steps 6 --batch-size 4"
    narrow = run(2, f"{options} --dtype {dtype} --output {tmp_path}/narrow")
    overflowed = set(range(1, 7)) - set(narrow.losses())
    wide = run(2, f"{options} --output {tmp_path}/wide", nan_in_steps(*overflowed))
    assert len(overflowed) <= (2 if dtype == "fp16" else 0)
    assert narrow.losses() == pytest.approx(wide.losses(), abs=0.02)
    assert narrow.gradient_norms() == pytest.approx(wide.gradient_norms(), rel=0.05)
    with pytest.raises(AssertionError):
        assert_same_bits(tmp_path / "narrow", tmp_path / "wide")


def test_fp16_overflows_are_no_divergence_while_the_scale_comes_down(model, chats):
    # With the two tokens of "1</s>" as a step's only labels, the first scales overflow.
    options = f"--model {model} --data {chats} --sequence-length 30 --dtype fp16 --max-skipped-steps 1 --steps 8"
    outcome = run(1, options)
    assert "step 1: skipped" in outcome.out
    assert 8 in outcome.losses()


def test_lora_saves_and_exports_only_the_adapters(tmp_path, model, chats):
    options = f"--model {model} --data {chats} --eval-data {chats} --steps 4 --lora-rank 1 --output {tmp_path}"
    losses = run(2, f"{options} --activation-checkpointing").losses("evaluation loss")
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "model")
    assert mean_loss(opened, examples_of(chats)).item() == pytest.approx(losses[4], abs=1e-4)
    assert losses[4] < losses[0]
    assert all("lora_" in key for key in exported(tmp_path))
    saved = b"".join(path.read_bytes() for path in tmp_path.glob("checkpoints/*/*.safetensors"))
    assert b"lora_A" in saved
    assert b"embed_tokens" not in saved


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_step_with_non_finite_gradients_on_one_rank_changes_nothing(tmp_path, model, chats, dtype):
    options = f"--model {model} --data {chats} --schedule constant --batch-size 4 --dtype {dtype}"
    run(2, f"{options} --steps 2 --output {tmp_path}/two")
    outcome = run(2, f"{options} --steps 3 --output {tmp_path}/three", nan_in_steps(3))
    assert "step 3: skipped" in outcome.out
    assert_same_bits(tmp_path / "three", tmp_path / "two")


def test_only_skipped_steps_in_a_row_stop_the_run(tmp_path, model, chats):
    options = f"--model {model} --data {chats} --steps 9 --max-skipped-steps 3 --save-every 4 --output {tmp_path}"
    outcomes = attempt(2, options, nan_in_steps(1, 2, 5, 6, 7))
    assert_refused(outcomes, "not finite in 3 steps in a row, up to step 7")
    assert list(outcomes[0].losses()) == [3, 4]
    assert checkpoints(tmp_path) == ["step-000004"]
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("schedule", "warmup_steps", "rates"),
    [("cosine", 0, [0.775, 0.325, 0.1]), ("constant", 2, [0.5, 1, 1]), ("cosine", 4, [0.25, 0.5, 0.75])],
)
def test_learning_rates(schedule, warmup_steps, rates):
    options = Namespace(learning_rate=1.0, steps=3, schedule=schedule, warmup_steps=warmup_steps)
    assert [scheduled_learning_rate(step, options) for step in range(3)] == pytest.approx(rates)
