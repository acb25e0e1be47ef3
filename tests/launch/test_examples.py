from itertools import groupby, islice

import numpy as np
import pytest
from finetuning import JobError
from finetuning.batches import deal, shuffled_epochs
from finetuning.examples import UNLABELLED, Example, tokenize
from finetuning.rows import Conversation
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.tiny import CHAT_TEMPLATE, build_tokenizer, chat

TOKENIZER = build_tokenizer()
words = st.text("ab é語🙂\n", min_size=1, max_size=12)


def conversation(*turns):
    return Conversation(chat(*turns)["messages"], tools=None, where="chats.jsonl, line 4")


def labelled_passages(example):
    runs = groupby(example.targets.tolist(), key=lambda target: target != UNLABELLED)
    return [TOKENIZER.decode(list(run)) for labelled, run in runs if labelled]


@given(st.lists(words, min_size=1, max_size=4), st.integers(1, 20))
def test_packing_predicts_every_token_once(texts, length):
    examples = tokenize(texts, TOKENIZER, length).examples
    tokens = TOKENIZER.encode("".join(f"{text}</s>" for text in texts))
    assert np.concatenate([example.inputs for example in examples]).tolist() == tokens[:-1]
    assert np.concatenate([example.targets for example in examples]).tolist() == tokens[1:]
    assert all(len(example.inputs) == length for example in examples[:-1])


@given(st.lists(words, min_size=2, max_size=7))
def test_only_the_replies_and_their_end_tokens_are_labelled(turns):
    (example,) = tokenize([conversation(*turns)], TOKENIZER, 1000).examples
    assert labelled_passages(example) == [f"{reply}</s>" for reply in turns[1::2]]
    labelled = example.targets[:-1] != UNLABELLED
    assert (example.targets[:-1] == example.inputs[1:])[labelled].all()


def test_a_template_that_rewrites_history_gives_each_reply_its_own_context():
    forgets_reasoning = CHAT_TEMPLATE.replace(
        "message.content", "message.content if loop.last else message.content.split('|')[-1]"
    )
    rows = [conversation("Q1", "hmm|A1", "Q2", "well|A2")]
    first, second = tokenize(rows, build_tokenizer(forgets_reasoning), 1000).examples
    assert (labelled_passages(first), labelled_passages(second)) == (["hmm|A1</s>"], ["well|A2</s>"])
    assert "assistant\nA1</s>" in TOKENIZER.decode(second.inputs)


def test_tools_reach_the_template_and_calls_are_labelled():
    template = "{{ tools[0].name }}" + CHAT_TEMPLATE.replace("content", "content or message.tool_calls[0].name")
    messages = [{"role": "user", "content": "Time?"}, {"role": "assistant", "tool_calls": [{"name": "now"}]}]
    rows = [Conversation(messages, tools=[{"name": "clock"}], where="")]
    (example,) = tokenize(rows, build_tokenizer(template), 1000).examples
    assert TOKENIZER.decode(example.inputs).startswith("clock")
    assert labelled_passages(example) == ["now</s>"]


def test_truncated_rows_are_counted_and_dropped_when_no_reply_is_left():
    rows = [conversation("Q", "fits"), conversation("Q", "is cut short"), conversation("Q" * 30, "is lost")]
    corpus = tokenize(rows, TOKENIZER, 24)
    assert [labelled_passages(example) for example in corpus.examples] == [["fits</s>"], ["is cu"]]
    assert str(corpus) == (
        "2 examples, 10 labelled tokens; rows truncated at --sequence-length: 2, "
        "of which dropped for having no reply left: 1"
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "need a chat template"), ("{{ raise_exception('Roles must alternate') }}", "must alternate")],
)
def test_a_row_the_tokenizer_cannot_render_is_named(template, cause):
    with pytest.raises(JobError, match=f"chats.jsonl, line 4: .*{cause}"):
        tokenize([conversation("Q", "A")], build_tokenizer(template), 100)


@given(st.integers(1, 9), st.integers(0, 30), st.integers(0, 5))
def test_the_order_resumes_anywhere_and_each_epoch_is_whole(size, start, seed):
    order = list(islice(shuffled_epochs(range(size), seed), start + 2 * size))
    assert list(islice(shuffled_epochs(range(size), seed, start), 2 * size)) == order[start:]
    assert sorted(order[:size]) == sorted(order[size : 2 * size]) == list(range(size))


def test_each_epoch_and_seed_has_its_own_order():
    order, other = (list(islice(shuffled_epochs(range(20), seed), 40)) for seed in (0, 1))
    assert order[:20] != order[20:]
    assert order != other


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 4))
def test_ranks_get_equally_many_batches_and_every_example_once(size, batch_size, ranks):
    examples = [Example(np.full(n % 3 + 1, n), np.full(n % 3 + 1, n)) for n in range(size)]
    shares = [list(deal(examples, batch_size, rank, ranks)) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    targets = np.concatenate([batch.targets.flatten() for share in shares for batch in share])
    assert sorted(targets[targets != UNLABELLED]) == [n for example in examples for n in example.targets]
