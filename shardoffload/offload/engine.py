"""The hooks that lend each unit its weights, and hand its gradients on.

    forward    unit starts ─▶ fetch ─▶ lend plain tensors ─▶ prefetch the next unit ─▶ drop the last
    backward   autograd needs a saved weight ─▶ fetch again        (Note [Saved weights])
               all of a bucket's gradients are done ─▶ GradBucket ─▶ sink

Nothing depends on the order in which units run. A weight that is read where no hook announced it is
fetched by `borrow`, and the order of the last pass only guides prefetching.

Note [No way back to the model]
Autograd's graphs hold the engine, and modules may hold graphs, as one that stores its last loss does. The
garbage collector cannot see through a graph, so if the engine held a module, neither would ever be freed.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardoffload import torch_private
from shardoffload.buckets import GradBucket
from shardoffload.meter import Meter
from shardoffload.offload.backward import however_backward_ends
from shardoffload.offload.interfaces import GradientSink, Passes, WeightSource
from shardoffload.offload.loan import WRITTEN_IN_A_PASS, Loan, Slot, reclaim, slots_of
from shardoffload.offload.nested import tensors_in
from shardoffload.offload.residency import Residency
from shardoffload.offload.saved import SavedTensorHooks, mark_as_lent
from shardoffload.plan import Layout


@dataclass
class _Call:
    """A call in progress."""

    module: nn.Module | None
    buckets: tuple[int, ...]
    handling: BaseException | None  # what the caller was already handling, which is no failure of this call


class Engine:
    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        source: WeightSource,
        sink: GradientSink,
        passes: Passes,
        meter: Meter,
        kept: Collection[int] = (),  # `Residency` explains these two.
        resident: Collection[int] = (),
        saved_tensor_hooks: SavedTensorHooks | None = None,
        worth_sending: int = 0,  # elements. Smaller buckets of gradients wait for the next ones.
    ) -> None:
        self._layout, self._meter = layout, meter
        self._source, self._sink, self._passes = source, sink, passes
        self._worth_sending = worth_sending
        self._slots = [slots_of(model, bucket) for bucket in layout.buckets]
        self._residency = Residency(layout, source, meter, kept, resident)
        self._residency.expect(name for name, _ in model.named_modules())
        nothing_to_drop = all(source.in_place(bucket.index) for bucket in layout.buckets)
        self._saved_tensor_hooks = saved_tensor_hooks or (nullcontext() if nothing_to_drop else SavedTensorHooks())

        self._calls: list[_Call] = []
        self._loans: dict[int, Loan] = {}
        self._taken_slots: list[Slot] = []  # by `torch.func.functional_call`, when their loans ended
        self._forward: ExitStack | None = None
        self._backward: Callable | None = None  # while one is open, stops listening for its end
        self._unsent: dict[int, GradBucket] = {}
        self._handles: list[RemovableHandle] = []
        self._check: Callable[[], Callable[[], None] | None] = lambda: None

    @property
    def active(self) -> bool:
        """Whether the model is being called or differentiated."""
        return bool(self._calls or self._backward)

    @property
    def in_a_call(self) -> bool:
        return bool(self._calls)

    def attach(self, model: nn.Module, check: Callable[[], None]) -> None:
        """Hooks the units, and the modules above them, since any of those may be what the user calls.

        `check` is a method that may refuse a forward by raising. See Note [No way back to the model].
        """
        self._check = weakref.WeakMethod(check)
        before = torch_private.never_compile(partial(self._enter_module))
        after = torch_private.never_compile(partial(self._leave_module))
        paths = [unit.split(".") for unit in self._layout.units]
        for name in {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}:
            module, buckets = model.get_submodule(name), self._layout.units.get(name, ())
            self._handles.append(module.register_forward_pre_hook(partial(before, name, buckets), prepend=True))
            self._handles.append(module.register_forward_hook(after, always_call=True))

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._calls.clear()  # An interrupt skips the modules' own hooks.
        self._finish_call(None, "an interrupt")
        self._end_failed_backward()
        self._residency.unpark(keep=False)

    @contextmanager
    def calling(self, outputs: list[Any]) -> Iterator[None]:
        """Makes one pass of everything inside. Backward is expected from what is put in `outputs`."""
        depth, failure = len(self._calls), None
        self._calls.append(_Call(None, (), None))
        try:
            yield
        except BaseException as error:
            failure = repr(error)
            raise
        finally:
            del self._calls[depth:]  # An interrupt skips the modules' own hooks.
            self._finish_call(outputs, failure)

    def borrow(self, bucket: int, position: int) -> Tensor:
        """A weight that is read outside the call of its own unit."""
        if self._calls:
            self._begin_pass()
        return self._lend(bucket).weights[position]

    def notice_backward(self) -> None:
        """Opens the pass if backward has got here by a way that no hook announced, such as a penalty."""
        if torch_private.in_backward_node():
            self._begin_backward()

    def gradients_of(self, bucket: int) -> GradBucket:
        """What will be sent when backward is done with the bucket's loan, or else when it ends."""
        self._begin_backward()
        if bucket not in self._unsent:
            layout = self._layout.buckets[bucket]
            self._unsent[bucket] = GradBucket.from_layout(layout, torch.empty(0), destination=bucket)
        return self._unsent[bucket]

    def deposit(self, bucket: int, position: int, gradient: Tensor) -> None:
        """A gradient that reached a parameter by no loan. Those of one bucket tend to come together."""
        for other in self._waiting_beside(bucket):
            self._send(other)
        self.gradients_of(bucket).check_in(position, gradient)

    # Forward, and its recomputation in backward

    def _enter_module(self, name: str, buckets: tuple[int, ...], module: nn.Module, _: Any) -> None:
        self._calls.append(_Call(module, buckets, sys.exception()))
        self._begin_pass()
        if buckets:
            self._move_to(name, buckets)
            for bucket in buckets:
                self._lend(bucket)

    def _leave_module(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._calls and self._calls[-1].module is module:
            call, error = self._calls.pop(), sys.exception()
            self._finish_call(output, None if error is call.handling else repr(error))

    def _begin_pass(self) -> None:
        if torch_private.in_backward():
            self._begin_backward()
        elif not self._forward:
            self._end_failed_backward()
            if check := self._check():
                check()
            with self._meter.waiting("agree"):
                self._passes.enter("forward")
            self._forward = ExitStack()
            self._residency.unpark(keep=False)
            self._residency.refresh_escaped()
            # Hooks that are already set, such as a checkpoint's, must go on seeing every saved tensor.
            if not torch_private.saved_tensor_hooks_are_active():
                self._forward.enter_context(self._saved_tensor_hooks)

    def _finish_call(self, output: Any, failure: str | None) -> None:
        if self._calls or not self._forward:
            return
        self._forward.close()
        self._forward = None
        if nodes := {tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn}:
            parked = self._residency.park()
            for node in nodes:
                node.register_prehook(lambda _, parked=parked: self._begin_backward())  # type: ignore[misc]
        self._end_pass(failure)

    def _end_pass(self, failure: str | None) -> None:
        needed = self._needed_by_calls()
        try:
            with ExitStack() as cleanup:
                cleanup.callback(self._end_loans, needed)
                cleanup.callback(self._residency.finish, needed)
                for bucket in sorted(self._unsent, reverse=True):
                    self._send(bucket)
        except BaseException as error:
            self._passes.leave(repr(error))
            raise
        with self._meter.waiting("agree"):
            self._passes.leave(failure)

    # Backward

    def _begin_backward(self) -> None:
        if self._backward:
            return
        with self._meter.waiting("agree"):
            self._passes.enter("backward")
        self._residency.unpark(keep=True)
        self._backward = however_backward_ends(self._end_backward, self._end_failed_backward)

    def _end_backward(self, failure: str | None = None) -> None:
        stop_listening, self._backward = self._backward, None
        if stop_listening:
            stop_listening()
            self._end_pass(failure)

    def _end_failed_backward(self) -> None:
        self._unsent.clear()
        self._end_backward("an exception")

    def _fetch_again(self, bucket: int) -> Tensor:
        self._begin_backward()
        self._move_to(*self._residency.needed_with(bucket))
        return self._residency.take(bucket).buffer

    def _receive(self, bucket: int, by_position: dict[int, Tensor]) -> dict[int, Tensor]:
        if not by_position and bucket not in self._unsent:
            return {}
        waiting = self._waiting_beside(bucket)
        must_wait = sum(self._layout.buckets[each].size for each in (*waiting, bucket)) < self._worth_sending
        for position, gradient in by_position.items():  # It may be an activation's too, which a kernel overwrites.
            self.gradients_of(bucket).check_in(position, gradient.clone() if must_wait else gradient)
        if must_wait:
            return {}
        for other in waiting:
            self._send(other)
        return self._send(bucket)

    def _waiting_beside(self, bucket: int) -> list[int]:
        """Not those that hold only deferred gradients, whose loans backward has yet to reach."""
        return [each for each, held in self._unsent.items() if each != bucket and held.checked_in]

    def _send(self, bucket: int) -> dict[int, Tensor]:
        self._passes.module_name = self._layout.buckets[bucket].units[0]
        return self._sink.receive(bucket, self._unsent.pop(bucket))

    # Loans

    def _move_to(self, unit: str, buckets: tuple[int, ...]) -> None:
        self._passes.module_name = unit
        if self._residency.is_a_move(buckets):
            in_backward = torch_private.in_backward()
            keep = self._residency.staying(in_backward).union(buckets, self._needed_by_calls())
            self._end_loans(keep)
            self._residency.move_to((unit, in_backward), buckets, keep)

    def _lend(self, bucket: int) -> Loan:
        if bucket not in self._loans:
            arrival = self._residency.take(bucket)
            if not self._source.in_place(bucket):
                mark_as_lent(arrival.buffer, partial(self._fetch_again, bucket))
            stamps, anchors = self._source.stamps(bucket), self._sink.anchors(bucket)
            receive = partial(self._receive, bucket)
            self._loans[bucket] = Loan(arrival.views, stamps, anchors, self._slots[bucket], receive)
        return self._loans[bucket]

    def _end_loans(self, keep: Collection[int]) -> None:
        """Loans outlast their unit's call, so that neighbours in one bucket share one."""
        written = []
        for bucket in [each for each in self._loans if each not in keep]:
            loan = self._loans.pop(bucket)
            self._taken_slots += loan.end()
            written += [self._layout.buckets[bucket].members[at] for at in loan.written()]
        while self._taken_slots and not self._calls:
            reclaim(self._taken_slots.pop())
        if written:
            raise RuntimeError(f"'{written[0].name}' {WRITTEN_IN_A_PASS}")

    def _needed_by_calls(self) -> set[int]:
        return {bucket for call in self._calls for bucket in call.buckets}
