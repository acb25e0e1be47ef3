"""The order of the examples, and each rank's share of them.

The order depends on the seed alone. So one number, the count of examples used, is the place in the data
for any number of ranks.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from finetuning.examples import UNLABELLED, Example

# What a rank runs when the examples do not go round: it keeps in step and adds nothing to the loss.
FILLER = Example(np.array([0]), np.array([UNLABELLED]))


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


def shuffled_epochs(examples: Sequence[Example], seed: int, start: int = 0) -> Iterator[Example]:
    """Every example once per epoch, without end, leaving out the first `start`."""
    first_epoch, offset = divmod(start, len(examples))
    for epoch in count(first_epoch):
        for index in np.random.default_rng([seed, epoch]).permutation(len(examples))[offset:]:
            yield examples[index]
        offset = 0


def deal(examples: Sequence[Example], batch_size: int, rank: int, ranks: int) -> Iterator[Batch]:
    """This rank's batches. Every rank gets the same number of them."""
    for start in range(0, len(examples), batch_size * ranks):
        yield collate(examples[start + rank : start + batch_size * ranks : ranks] or [FILLER])


def collate(examples: Sequence[Example]) -> Batch:
    """Pads on the right, where a causal model's real tokens never look, so no attention mask is needed."""
    inputs = [torch.tensor(example.inputs, dtype=torch.long) for example in examples]
    targets = [torch.tensor(example.targets, dtype=torch.long) for example in examples]
    return Batch(
        pad_sequence(inputs, batch_first=True),
        pad_sequence(targets, batch_first=True, padding_value=UNLABELLED),
    )
