"""From the options to the examples for training and evaluation."""

import hashlib
from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import transformers
from transformers import PreTrainedTokenizerBase

from finetuning import JobError
from finetuning.examples import Corpus, tokenize
from finetuning.job import Job
from finetuning.rows import python_documentation, read_rows


@dataclass(frozen=True)
class Data:
    tokenizer: PreTrainedTokenizerBase
    training: Corpus
    evaluation: Corpus


def load_data(options: Namespace, job: Job) -> Data:
    """Every rank holds all the examples."""
    if job.rank:
        transformers.logging.disable_progress_bar()
    with job.together("read the data"):
        data = _prepare(options)
    seen = job.gather("compare the data", [fingerprint(data.training), fingerprint(data.evaluation)])
    if differing := [rank for rank, each in enumerate(seen) if each != seen[0]]:
        raise JobError(f"Rank {differing[0]} read other data than rank 0. Give every host the same files.")
    job.say(f"Training data: {data.training}")
    if data.evaluation.examples:
        job.say(f"Evaluation data: {data.evaluation}")
    return data


def _prepare(options: Namespace) -> Data:
    training_rows = read_rows(options.data) if options.data else python_documentation()
    evaluation_rows = read_rows(options.eval_data)
    tokenizer = _load_tokenizer(options.model, options.sequence_length)
    training = tokenize(training_rows, tokenizer, options.sequence_length)
    evaluation = tokenize(evaluation_rows, tokenizer, options.sequence_length)
    for flag, rows, corpus in [
        ("--data", training_rows, training),
        ("--eval-data", evaluation_rows, evaluation),
    ]:
        if rows and not corpus.examples:
            raise JobError(f"{flag} gives {corpus}. Raise --sequence-length, or add data.")
    if options.hold_out:
        evaluation = _hold_out(training, options.hold_out, options.seed)
    return Data(tokenizer, training, evaluation)


def fingerprint(corpus: Corpus) -> str:
    """Of the tokens, so that it survives moving a file or saving it with other line ends."""
    digest = hashlib.sha256()
    for example in corpus.examples:
        digest.update(example.inputs.tobytes() + example.targets.tobytes())
    return digest.hexdigest()[:16]


def _load_tokenizer(model: str, sequence_length: int) -> PreTrainedTokenizerBase:
    try:
        config = transformers.AutoConfig.from_pretrained(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot open --model {model}: {error}") from None
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < sequence_length:
        raise JobError(f"{model} takes at most {limit} tokens. Pass --sequence-length {limit} or less.")
    return tokenizer


def _hold_out(training: Corpus, count: int, seed: int) -> Corpus:
    """Moves `count` random examples out of `training`."""
    examples = training.examples
    if count >= len(examples):
        raise JobError(f"--hold-out {count} leaves none of the {len(examples)} examples. Lower it.")
    held = set(np.random.default_rng(seed).choice(len(examples), count, replace=False).tolist())
    training.examples = [example for index, example in enumerate(examples) if index not in held]
    return Corpus([examples[index] for index in sorted(held)])
