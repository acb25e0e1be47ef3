"""Decides which exchange all ranks do next.

Note [Ballots]
Collectives are matched by order alone, so ranks vote before each one. A ballot is one of three things:

    request   "I need this bucket gathered or reduced."
    meeting   "I am at this point of the program", with a value to combine.
    abort     "I raised, and will not be back."

An abort is raised everywhere. Otherwise one request wins, and every rank takes part in it, whether
it asked or not, and votes again. A meeting ends when it is all that anyone asks for.

Requests belong to a *region*, such as a forward or a backward, which ranks enter and leave by meeting.
Between regions weights may be changing, so a rank there serves nobody, and disagreement is an error.
A write changes only the writer's shard, so the next meeting checks that all ranks made the same ones.

Note [Voting is a promise]
A rank that skipped a collective after voting for it would pair each later collective with the wrong one. So a rank
does all that can fail, such as allocating, before it votes. One that only serves another's request could not prepare
in advance, so then all ranks vote once more, when they are ready. If a collective fails all the same, the job ends.
"""

import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch.distributed as dist

from shardoffload.comm.tree import Tree
from shardoffload.errors import RankError
from shardoffload.interrupts import raise_held_interrupt, uninterruptible

Ballot = dict[str, Any]
Combine = Callable[[Any, Any], Any]
Vote = Callable[[], int]  # Returns when all ranks are ready for an exchange, with the union of their masks.


class Participant(Protocol):
    """A wrapped model, as the sequencer sees it."""

    def before_region(self) -> None:
        """Makes this rank's shards fit to be read by the others."""

    def serve(self, action: str, bucket: int, vote: Vote) -> None:
        """Takes part in an exchange that only other ranks asked for. It calls `vote` once it has prepared."""

    def before_leaving(self) -> None:
        """Finishes reading the other ranks' shards."""

    def has_writes(self) -> bool:
        """Whether this rank wrote any weight during the region."""

    def settle_writes(self) -> None:
        """Runs on every rank, before a region ends in which any of them did."""

    def after_region(self, failed: bool) -> None:
        """Runs on every rank, even one that never used this model in the region."""


class Sequencer:
    """One per process group, shared by all the models wrapped on it."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.timeout = timedelta(minutes=10)
        self.phases: list[str] = []  # the open region, and those nested in it
        self.module_name = ""
        self.differentiable = False  # whether this region's result is; once it has ended, on any rank
        self.stepping = False  # whether an optimizer is taking a step that the ranks have agreed on
        self._writes: Counter[tuple[str, str]] = Counter()  # since the last meeting
        self._tree = Tree(group, self._position) if group is not None and self.size > 1 else None
        self.hosts = self._tree.hosts if self._tree else [""]
        self._participants: weakref.WeakValueDictionary[int, Participant] = weakref.WeakValueDictionary()
        self._numbers = count()
        self._agreed_error: str | None = None
        self._aborting: threading.Thread | None = None

    def register(self, participant: Participant) -> int:
        number = self.meet("finish wrapping a model", next(self._numbers), max)
        self._numbers = count(number + 1)
        self._participants[number] = participant
        return number

    def report_progress(self) -> None:
        """Restarts the `timeout` of the ranks that are waiting. Any thread may call it."""
        if self._tree:
            self._tree.watchdog.report_progress()

    def resign(self) -> None:
        if self._tree:
            self._tree.resign()

    def close(self) -> None:
        if self._tree:
            self._tree.close()

    def note_write(self, what: str, how: str) -> None:
        """Has the next meeting check that every rank made this write."""
        self._writes[what, how] += 1

    @property
    def has_unchecked_writes(self) -> bool:
        return bool(self._writes)

    @uninterruptible
    def meet(self, purpose: str, value: Any = None, combine: Combine = lambda mine, _: mine) -> Any:
        """Waits until every rank is here, and returns their values combined. They must be JSON."""
        ballot = {"meetings": {purpose + self._take_writes(): self.rank}, "value": value, "serving": bool(self.phases)}
        try:
            outcome = self._vote(ballot, purpose, combine)
        except RankError as error:
            # Ctrl-C may have caught the others waiting somewhere else. This error frees them to come here too.
            if self.phases or not isinstance(error.__context__, KeyboardInterrupt):
                raise
            outcome = self._vote(ballot, purpose, combine)
        while "request" in outcome:
            self._serve(outcome)
            outcome = self._vote(ballot, purpose, combine)
        return outcome["value"]

    def request(self, participant: int, action: str, bucket: int, mask: int = 0, overtakes: bool = False) -> int:
        """Returns when it is this exchange's turn, with the union of the masks of all who asked for it.

        One that `overtakes` goes before any that does not.
        """
        # The rank that is furthest behind goes first, so that the others' next requests can coincide.
        order = -bucket if self.phases[-1] == "backward" else bucket
        request = [[not overtakes, order], action, bucket, participant]
        ballot: Ballot = {"request": request, "mask": hex(mask), "by": self.rank, "votes": 1}
        purpose = f"{action} a bucket in {self.phases[-1]}"
        while (outcome := self._vote(ballot, purpose, max))["request"] != request:
            self._serve(outcome)
        return self._wait_until_all_are_ready(outcome)

    @contextmanager
    def past_the_vote(self, purpose: str) -> Iterator[None]:
        """Ends the job if the block raises, since the other ranks have gone ahead. See Note [Voting is a promise]."""
        try:
            yield
        except BaseException as error:
            if self._tree:
                self._tree.watchdog.fail(
                    f"Rank {self.rank} raised {error!r} after all ranks had agreed to {purpose}, so they cannot go "
                    "on together. Resume from a checkpoint."
                )
            raise

    def enter(self, phase: str) -> None:
        if not self.phases:
            for participant in list(self._participants.values()):
                participant.before_region()
            self.meet(f"start {phase}")
            self.differentiable = False
            self.stepping = False  # A step that raised has not said that it ended.
        self.phases.append(phase)

    def leave(self, failure: str | None = None) -> None:
        """Serves the others until they are done too, or tells them why this rank gave up."""
        if len(self.phases) > 1:
            self.phases.pop()
            return
        participants, failed = list(self._participants.values()), True
        try:
            for participant in participants:
                participant.before_leaving()
            if not failure:
                self.module_name = ""
                self._finish_together()
                failed = False
            elif self._tree and not self._agreed_error:
                self._abort(f"Rank {self.rank} raised {failure} while it was {self._position()}.")
        finally:
            self.phases.clear()
            self._agreed_error, self.module_name = None, ""
            for participant in participants:
                participant.after_region(failed)

    def _finish_together(self) -> None:
        def combine(mine: list, theirs: list) -> list:
            return [mine[0] or theirs[0], sorted({*mine[1], *theirs[1]})]

        written = [number for number, each in self._participants.items() if each.has_writes()]
        self.differentiable, written = self.meet(f"finish {self.phases[0]}", [self.differentiable, written], combine)
        for number in written:
            self._participants[number].settle_writes()

    @contextmanager
    def region(self, phase: str) -> Iterator[None]:
        self.enter(phase)
        try:
            yield
        except BaseException as error:
            self.leave(repr(error))
            raise
        self.leave()

    def _take_writes(self) -> str:
        if not self._writes:
            return ""
        writes = self._writes
        self._writes = Counter()
        checksum = zlib.crc32(repr(sorted(writes.items())).encode())
        return f" after writing {min(writes)[0]} ({writes.total()} writes in all, checksum {checksum:x})"

    def _vote(self, ballot: Ballot, purpose: str, combine: Combine) -> Ballot:
        if not self._tree:
            return ballot
        if self._aborting:
            self._aborting.join()
            self._aborting = None
        error = self._agreed_error
        if not error:
            outcome = self._tree.all_reduce(ballot, partial(_merge, combine), purpose, self.timeout)
            if not (error := outcome.get("abort") or _disagreement(outcome)):
                return outcome
        if self.phases:  # Everyone has heard it, so this region needs no abort and no farewell meeting.
            self._agreed_error = error
        raise_held_interrupt(expected="KeyboardInterrupt" in error)
        raise RankError(error)

    def _abort(self, reason: str) -> None:
        """Votes from a thread, so that the exception need not wait for the others' next ballot."""

        def vote(tree: Tree) -> None:
            with suppress(RankError):  # The next vote raises it again.
                tree.all_reduce({"abort": reason}, partial(_merge, max), "report an error", self.timeout)

        self._aborting = threading.Thread(target=vote, args=[self._tree], name="shardoffload-abort", daemon=True)
        self._aborting.start()

    def _serve(self, outcome: Ballot) -> None:
        _, action, bucket, participant = outcome["request"]
        self._participants[participant].serve(action, bucket, partial(self._wait_until_all_are_ready, outcome))

    def _wait_until_all_are_ready(self, outcome: Ballot) -> int:
        """Waits for the ranks that did not ask for the winning request to prepare. Returns the request's mask."""
        if outcome["votes"] < self.size:
            purpose = f"start to {outcome['request'][1]} a bucket"
            self._vote({"meetings": {purpose: self.rank}, "value": 0, "serving": False}, purpose, max)
        return int(outcome["mask"], 16)

    def _position(self) -> str:
        if not (phases := self.phases[:]):
            return "outside the model's forward and backward"
        return f"in {phases[-1]}" + (f" at module '{self.module_name}'" if self.module_name else "")


def _merge(combine: Combine, mine: Ballot, theirs: Ballot) -> Ballot:
    if "abort" in mine or "abort" in theirs:
        return {"abort": mine.get("abort") or theirs["abort"]}
    merged = theirs | mine
    if "request" in mine and "request" in theirs:
        if mine["request"] == theirs["request"]:
            # In hexadecimal, because Python refuses to write very long decimal numbers.
            merged["mask"] = hex(int(mine["mask"], 16) | int(theirs["mask"], 16))
            merged["votes"] = mine["votes"] + theirs["votes"]
        elif theirs["request"] < mine["request"]:
            merged |= {key: theirs[key] for key in ("request", "mask", "by", "votes")}
    if "meetings" in mine and "meetings" in theirs:
        merged["meetings"] = theirs["meetings"] | mine["meetings"]
        merged["serving"] &= theirs["serving"]
        if len(merged["meetings"]) == 1 and "request" not in merged:
            merged["value"] = combine(mine["value"], theirs["value"])
    return merged


def _disagreement(outcome: Ballot) -> str | None:
    wishes = outcome.get("meetings", {})
    if "request" in outcome:
        if outcome.get("serving", True):
            return None
        wishes = wishes | {f"{outcome['request'][1]} a bucket": outcome["by"]}
    if len(wishes) == 1:
        return None
    listed = ", but ".join(f"rank {rank} wants to {wish}" for wish, rank in sorted(wishes.items(), key=lambda w: w[1]))
    return (
        f"The ranks are out of step: {listed}. Every rank must take part in each forward, backward, step, save, "
        "read of a whole weight, and write to a weight or gradient, with the same numbers. Put uneven evaluation "
        "inside model.join()."
    )
