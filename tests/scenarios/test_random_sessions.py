"""Random sequences of what users do, beside a plain model. Each action matches, or is refused and changes nothing."""

import copy
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardoffload
from tests.reference import assert_same_gradients, assert_same_weights, sgd, tokens_for, wrap_with_reference
from tests.scenarios.harness import run_in_setup
from tests.scenarios.models import Routed
from tests.scenarios.test_loops import RUNS

ADAM = {"lr": 0.01, "eps": 1e-4}
OPTIMIZERS = {
    "sgd": (sgd, sgd),
    "adamw": (lambda each: shardoffload.AdamW(each, **ADAM), lambda each: torch.optim.AdamW(each, **ADAM)),
}
WRITES = [
    lambda weight: weight.mul_(0.9),
    lambda weight: weight.data.clamp_(-0.3, 0.3),
    lambda weight: weight.view(-1)[:2].fill_(0.1),
    lambda weight: setattr(weight, "data", weight.data * 0.5),
]


class Session:
    """A wrapped model and a plain one that take the same actions. Each action's number chooses its details."""

    def __init__(self, setup, optimizer, folder):
        self.model, self.reference = self.models = wrap_with_reference(Routed().double(), setup)
        self.optimizers = [
            make(each.parameters()) for make, each in zip(OPTIMIZERS[optimizer], self.models, strict=True)
        ]
        self.folder = folder
        self.losses = []  # pairs that have had no backward yet
        self.hooks = []
        self.saved = None

    def parameters(self, number):
        return [list(each.parameters())[number % 20] for each in self.models]

    def run_forward(self, number, run):
        def loss_of(model, rank):
            route = [(0, 1, 2), (2, 0), (1, 1)][(number + rank * (number % 2)) % 3]
            return model(tokens_for(number, rank), route, run)

        ours = loss_of(self.model, dist.get_rank())
        theirs = [loss_of(self.reference, rank) for rank in range(dist.get_world_size())]
        torch.testing.assert_close(ours, theirs[dist.get_rank()])
        return ours, torch.stack(theirs).mean()

    def forward(self, number):
        self.losses.append(self.run_forward(number, RUNS["plain"]))

    def train(self, number):
        self.losses.append(self.run_forward(number, RUNS[["plain", "non-reentrant"][number % 2]]))
        self.backward(-1)

    def evaluate(self, number):
        with [torch.no_grad, torch.inference_mode][number % 2]():
            self.run_forward(number, RUNS["plain"])

    def backward(self, number):
        if not self.losses:
            return
        ours, theirs = self.losses.pop(number % len(self.losses))
        if not theirs.requires_grad:
            assert not ours.requires_grad
            return
        try:
            ours.backward()
        except RuntimeError as error:  # A weight has changed since forward. PyTorch too keeps part of the gradient.
            assert "modified by an inplace operation" in str(error), error
            self.zero_grad(0)
        else:
            theirs.backward()

    def freeze(self, number):
        for each in self.models:
            [*each.blocks, each.embedding, each.blocks[1].up][number % 5].requires_grad_(number % 2 == 0)

    def freeze_in_forward(self, number):
        def run(block, hidden):
            block.norm.requires_grad_(number % 2 == 0)
            return block(hidden)

        self.losses.append(self.run_forward(2 * number, run))

    def write(self, number):
        for parameter in self.parameters(number):
            with torch.no_grad():
                WRITES[number % len(WRITES)](parameter)

    def write_in_forward(self, number):
        def run(block, hidden):
            block.down.weight.data.clamp_(-0.15, 0.15)
            return block(hidden)

        self.losses.clear()  # A plain model would silently use the new values in the earlier forwards' backward.
        self.losses.append(self.run_forward(2 * number, run))

    def write_differently(self, number):
        def run(block, hidden):
            block.up.weight.data.add_(1 + dist.get_rank())
            return block(hidden)

        if dist.get_world_size() > 1:
            with pytest.raises(RuntimeError, match="not in the same way on all ranks"):
                self.model(tokens_for(number, 0), run=run)

    def hook(self, number):
        if self.parameters(number)[1].requires_grad:
            self.hooks.append(
                [each.register_hook(lambda slope: slope.clamp(-0.01, 0.02)) for each in self.parameters(number)]
            )

    def unhook(self, _):
        for handle in self.hooks.pop() if self.hooks else ():
            handle.remove()

    def clip(self, number):
        ours = self.model.clip_grad_norm_(0.1) if number % 2 else nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        assert ours.item() == pytest.approx(nn.utils.clip_grad_norm_(self.reference.parameters(), 0.1).item())

    def step(self, _):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, number):
        for each in self.optimizers if number % 3 else self.models:
            each.zero_grad(set_to_none=number % 2 == 0)

    def save(self, _):
        shardoffload.save_checkpoint(self.folder, self.model, self.optimizers[0])
        self.saved = copy.deepcopy((self.reference.state_dict(), self.optimizers[1].state_dict()))

    def load(self, _):
        if self.saved:
            shardoffload.load_checkpoint(self.folder, self.model, self.optimizers[0])
            self.reference.load_state_dict(self.saved[0])
            self.optimizers[1].load_state_dict(copy.deepcopy(self.saved[1]))

    def interrupt(self, number):
        def run(block, hidden):
            block(hidden)
            raise KeyboardInterrupt

        called = self.model if number % 2 else self.model.module
        with (
            pytest.raises((KeyboardInterrupt, shardoffload.RankError)),
            torch.no_grad() if number % 3 else nullcontext(),
        ):
            called(tokens_for(0, 0).to(self.model.device), run=run)

    def create_graph(self, number):
        ours, theirs = self.run_forward(2 * number, RUNS["plain"])
        if theirs.requires_grad:
            with pytest.raises(RuntimeError, match="create_graph"):
                ours.backward(create_graph=True)

    def compare(self):
        assert_same_weights(self.model, self.reference)
        assert_same_gradients(self.model, self.reference)
        ours, theirs = ([parameter.requires_grad for parameter in each.parameters()] for each in self.models)
        assert ours == theirs


COMMON = ["train", "train", "forward", "backward", "step", "step", "zero_grad", "clip", "freeze", "write", "hook"]
RARE = ["evaluate", "freeze_in_forward", "write_in_forward", "write_differently", "unhook", "interrupt", "create_graph"]
actions = st.tuples(st.sampled_from([*COMMON, *RARE, "save", "load"]), st.integers(0, 59))
sessions = st.lists(actions, min_size=12, max_size=24)


def play(setup, optimizer, sequence, folder):
    session = Session(setup, optimizer, folder)
    for at, (action, number) in enumerate(sequence):
        try:
            getattr(session, action)(number)
            session.compare()
        except Exception as error:
            error.add_note(f"at action {at}: {action}({number})")
            raise


PLACES = [("shared-memory", 1), ("shared-memory", 2), ("process-group", 3), ("simulated-no-link", 2), ("strict", 2)]


@pytest.mark.parametrize("examples", [6, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("setup", "size"), PLACES)
def test_random_sessions(setup, size, examples):
    @settings(max_examples=examples)
    @given(st.sampled_from(list(OPTIMIZERS)), sessions)
    def check(optimizer, sequence):
        with tempfile.TemporaryDirectory() as folder:
            run_in_setup(setup, size, play, setup, optimizer, sequence, Path(folder))

    check()
