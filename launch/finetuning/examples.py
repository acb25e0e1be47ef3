"""Turns rows into examples: text is packed, and conversations are labelled on the assistant's turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jinja2
import numpy as np
from transformers import PreTrainedTokenizerBase

from finetuning import JobError
from finetuning.rows import Conversation, Row

UNLABELLED = -100  # The target that cross_entropy ignores.


class Example(NamedTuple):
    """`targets[i]` is the token that follows `inputs[i]`, or UNLABELLED."""

    inputs: np.ndarray
    targets: np.ndarray

    @property
    def labelled_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != UNLABELLED))


@dataclass
class Corpus:
    examples: list[Example] = field(default_factory=list)
    truncated_rows: int = 0
    dropped_rows: int = 0  # Those of the truncated rows that have no labelled token left.

    def __str__(self) -> str:
        labelled = sum(example.labelled_tokens for example in self.examples)
        summary = f"{len(self.examples):,} examples, {labelled:,} labelled tokens"
        if self.truncated_rows:
            summary += f"; rows truncated at --sequence-length: {self.truncated_rows:,}"
        if self.dropped_rows:
            summary += f", of which dropped for having no reply left: {self.dropped_rows:,}"
        return summary


class _Transcript(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # Ranges of characters.


def tokenize(rows: Sequence[Row], tokenizer: PreTrainedTokenizerBase, length: int) -> Corpus:
    corpus = Corpus(_pack([row for row in rows if isinstance(row, str)], tokenizer, length))
    for row in rows:
        if isinstance(row, Conversation):
            whole = [_label(transcript, tokenizer) for transcript in _transcripts(row, tokenizer)]
            cut = [Example(example.inputs[:length], example.targets[:length]) for example in whole]
            kept = [example for example in cut if example.labelled_tokens]
            corpus.examples += kept
            corpus.truncated_rows += any(len(example.inputs) > length for example in whole)
            corpus.dropped_rows += not kept
    return corpus


def _pack(texts: list[str], tokenizer: PreTrainedTokenizerBase, length: int) -> list[Example]:
    """Joins the texts with end-of-text tokens and cuts them up, so that every token is predicted once."""
    if not texts:
        return []
    documents = []
    for text in texts:
        ids = tokenizer.encode(text, verbose=False)
        if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
            ids.append(tokenizer.eos_token_id)
        documents.append(np.array(ids, dtype=np.int32))
    tokens = np.concatenate(documents)
    inputs, targets = tokens[:-1], tokens[1:]
    return [Example(inputs[i : i + length], targets[i : i + length]) for i in range(0, len(inputs), length)]


def _transcripts(conversation: Conversation, tokenizer: PreTrainedTokenizerBase) -> Iterator[_Transcript]:
    """A reply is whatever the chat template adds to the prompt for it, so templates need no markers.

    Most templates only append, and give one transcript. One that rewrites earlier turns (to drop their
    reasoning, say) gives one per rewrite, so that each reply is learnt in the context it is generated in.
    """
    text = ""
    replies: list[tuple[int, int]] = []
    for index in conversation.replies:
        prompt = _render(conversation, index, tokenizer, add_generation_prompt=True)
        answered = _render(conversation, index + 1, tokenizer).rstrip()
        if not answered.startswith(text):
            yield _Transcript(text, replies)
            replies = []
        text = answered
        replies.append((_shared_length(prompt, text), len(text)))
    yield _Transcript(text, replies)


def _shared_length(prompt: str, text: str) -> int:
    """Some generation prompts end with an opening, such as <think>, that a stored reply lacks."""
    if text.startswith(prompt):
        return len(prompt)
    return next((i for i, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), len(text))


def _render(conversation: Conversation, turns: int, tokenizer: PreTrainedTokenizerBase, **flags: Any) -> str:
    if not tokenizer.chat_template:
        raise JobError(
            f'{conversation.where}: "messages" need a chat template, and {tokenizer.name_or_path} has none. '
            'Use an instruction-tuned model, or rows with "text".'
        )
    messages = conversation.messages[:turns]
    try:
        return str(tokenizer.apply_chat_template(messages, conversation.tools, tokenize=False, **flags))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise JobError(f"{conversation.where}: the model's chat template refuses this row: {error}") from None


def _label(transcript: _Transcript, tokenizer: PreTrainedTokenizerBase) -> Example:
    encoded = tokenizer(transcript.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = np.array(encoded["input_ids"], dtype=np.int32)
    starts, ends = np.array(encoded["offset_mapping"]).T
    in_reply = np.any([(starts < end) & (ends > start) for start, end in transcript.replies], axis=0)
    return Example(tokens[:-1], np.where(in_reply, tokens, UNLABELLED)[1:])
