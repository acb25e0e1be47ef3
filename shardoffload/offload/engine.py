"""The hooks that lend each unit its weights, and hand its gradients on.

    forward    unit starts ─▶ drop the last ─▶ fetch ─▶ prefetch the next unit ─▶ lend plain tensors
    backward   autograd needs a saved weight ─▶ drop, fetch and prefetch again    (Note [Saved weights])
               a checkpoint recomputes a unit ─▶ the same, and lend
               all of a bucket's gradients are done ─▶ GradBucket ─▶ sink

Nothing depends on the order in which units run: the order of the last pass only guides prefetching. Nor does a
unit have to be called. Reading one of its weights announces it just as well, which is how the engine follows a
fused loss that takes the head's weight, or a block that recomputes inside its own `forward`.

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
from shardoffload.compiler import keep_compiler_out
from shardoffload.interrupts import uninterruptible
from shardoffload.meter import Meter
from shardoffload.offload.backward import expose_backward_errors, however_backward_ends
from shardoffload.offload.interfaces import GradientSink, Passes, WeightSource
from shardoffload.offload.later_loans import follow_later_loans
from shardoffload.offload.nested import tensors_in
from shardoffload.offload.open_loans import OpenLoans
from shardoffload.offload.residency import Buckets, Phase, Residency
from shardoffload.offload.saved import SavedTensorHooks, hooks_that_drop_weights, mark_as_lent
from shardoffload.offload.unsent import UnsentGradients
from shardoffload.plan import Layout


@dataclass
class _Call:
    """A call in progress."""

    module: nn.Module | None
    buckets: Buckets
    handling: BaseException | None  # what the caller was already handling, which is no failure of this call
    is_forward: bool = True  # Otherwise it becomes one only if it calls a module.
    saved_tensor_hooks: SavedTensorHooks | None = None  # those that were entered for this call


class Engine:
    """Follows a model through forward and backward, and has each unit's weights in its modules when they are needed.

    It says when a pass starts and ends. `Residency` owns the gathered buffers, `OpenLoans` the lent weights, and
    `UnsentGradients` the whole gradients. Once a pass has ended, however it did, the modules hold their own
    parameters again. `kept` and `resident` are buckets that stay on the device, as `Residency` explains.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        source: WeightSource,
        sink: GradientSink,
        passes: Passes,
        meter: Meter,
        kept: Collection[int] = (),
        resident: Collection[int] = (),
        saved_tensor_hooks: SavedTensorHooks | None = None,
    ) -> None:
        self._layout = layout
        self._source = source
        self._sink = sink
        self._passes = passes
        self._meter = meter
        self._loans = OpenLoans(model, layout, source, sink, self._receive)
        self._residency = Residency(layout, source, meter, kept, resident)
        self._unsent = UnsentGradients(layout, sink, passes)
        self._module_names = [name for name, _ in model.named_modules()]
        self._given_hooks = saved_tensor_hooks
        self._follow_the_source()

        self._calls: list[_Call] = []
        self._forward: ExitStack | None = None
        self._backward: Callable | None = None  # while one is open, stops listening for its end
        self._handles: list[RemovableHandle] = []
        self._check: Callable[[], Callable[[], None] | None] = lambda: None

    @property
    def active(self) -> bool:
        """Whether the model is being called or differentiated."""
        return self.in_a_pass or any(call.is_forward for call in self._calls)

    @property
    def in_a_pass(self) -> bool:
        """Unlike `active`, it is false until a call has computed with a weight, or called a module."""
        return bool(self._forward or self._backward)

    @property
    def in_a_call(self) -> bool:
        return bool(self._calls)

    @property
    def is_between_modules(self) -> bool:
        """Whether no module is computing. A pass may still be open, as it is between the tokens of `generate`."""
        return not self._backward and not any(call.module is not None for call in self._calls)

    @contextmanager
    def moving_weights(self, buckets: Collection[int], kept: Collection[int]) -> Iterator[None]:
        """Inside it, the source may change where these buckets rest. The engine must be between modules."""
        self._end_loans(keep=())
        self._residency.finish(keep=())
        self._residency.unpark(keep=lambda _: False)
        for bucket in filter(self._source.in_place, buckets):
            self._residency.becomes_a_copy(bucket)
        try:
            yield
        finally:
            self._residency.keep(kept)
            self._follow_the_source()

    def _follow_the_source(self) -> None:
        self._residency.expect(self._module_names)
        self._drops_weights = not all(self._source.in_place(bucket.index) for bucket in self._layout.buckets)
        self._saved_tensor_hooks = self._given_hooks or (SavedTensorHooks() if self._drops_weights else nullcontext())

    def attach(self, model: nn.Module, check: Callable[[], None]) -> None:
        """Hooks the units, and the modules above them, since any of those may be what the user calls.

        `check` is a method that may refuse a forward by raising. See Note [No way back to the model].
        """
        self._check = weakref.WeakMethod(check)
        keep_compiler_out()
        follow_later_loans()
        expose_backward_errors()
        before = torch_private.never_compile(partial(self._enter_module))
        after = torch_private.never_compile(partial(self._leave_module))
        for name, module in self.hooked_modules(model).items():
            buckets = self._layout.units.get(name, ())
            self._handles.append(module.register_forward_pre_hook(partial(before, name, buckets), prepend=True))
            self._handles.append(module.register_forward_hook(after, always_call=True))

    def hooked_modules(self, model: nn.Module) -> dict[str, nn.Module]:
        """The units, and the modules above them, by name."""
        paths = [unit.split(".") for unit in self._layout.units]
        names = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
        return {name: model.get_submodule(name) for name in names}

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._pop_calls(0)  # An interrupt skips the modules' own hooks.
        self._finish_call(None, "an interrupt")
        self._end_failed_backward()
        self._residency.unpark(keep=lambda _: False)

    @contextmanager
    def calling(self, outputs: list[Any], is_forward: bool = True) -> Iterator[None]:
        """Makes one pass of everything inside. Backward is expected from what is put in `outputs`.

        Unless it `is_forward`, the pass starts only when a module is called, and not when a weight is read.
        """
        depth = len(self._calls)
        failure = None
        self._calls.append(_Call(None, (), None, is_forward))
        try:
            yield
        except BaseException as error:
            failure = repr(error)
            raise
        finally:
            self._pop_calls(depth)  # An interrupt skips the modules' own hooks.
            self._finish_call(outputs, failure)

    def guard_calls(self, model: nn.Module) -> None:
        """An interrupt skips a module's forward hooks, so this ends the pass that a direct call would leave open."""
        for module in self.hooked_modules(model).values():
            torch_private.wrap_call(module, self._guarded_call)

    def follow_requires_grad(self, bucket: int, position: int) -> None:
        self._loans.lenders[bucket][position].follow_requires_grad()

    @uninterruptible
    def borrow(self, bucket: int, position: int, keep_others: bool = False) -> Tensor:
        """A weight that is read outside the call of its own unit. `keep_others` lets no other loan end for it."""
        with torch_private.without_dispatch_modes():
            if self._calls:
                self._begin_pass()
            # A unit that reads another's weight is still at work, so nothing is dropped or prefetched for that.
            inside_a_unit = not self._needed_by_calls().isdisjoint(self._residency.current)
            if bucket not in self._loans and not (inside_a_unit or keep_others):
                self._arrive_at(*self._residency.needed_with(bucket), _computing_phase())
            self._lend(bucket, for_a_call=False)
            return self._loans.weight(bucket, position)

    def notice_backward(self) -> None:
        """Opens the pass if backward has got here by a way that no hook announced, such as a penalty."""
        if torch_private.in_backward_node():
            self._begin_backward()

    def gradients_of(self, bucket: int) -> GradBucket:
        """What will be sent when backward is done with the bucket's loan, or else when it ends."""
        self._begin_receiving()
        return self._unsent.of(bucket)

    @uninterruptible
    def deposit(self, bucket: int, position: int, gradient: Tensor) -> None:
        """Takes a gradient that reached a parameter by no loan."""
        self._begin_receiving()
        self._unsent.deposit(bucket, position, gradient)

    # Forward, and its recomputation in backward

    def _guarded_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        depth = len(self._calls)
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            if len(self._calls) > depth:
                self._pop_calls(depth)
                self._finish_call(None, repr(error))
            raise

    @uninterruptible
    def _enter_module(self, name: str, buckets: Buckets, module: nn.Module, _: Any) -> None:
        call = _Call(module, buckets, sys.exception())
        self._calls.append(call)
        # Selective checkpointing expects the same operations in forward and in recomputation, and ours differ.
        with torch_private.without_dispatch_modes():
            self._begin_pass()
            if not buckets:
                return
            self._arrive_at(name, buckets, _computing_phase())
            for bucket in buckets:
                self._lend(bucket, for_a_call=True)
        if self._drops_weights and (hooks := hooks_that_drop_weights()):
            hooks.__enter__()
            call.saved_tensor_hooks = hooks

    @uninterruptible
    def _leave_module(self, module: nn.Module, _: Any, output: Any) -> None:
        if self._calls and self._calls[-1].module is module:
            error = sys.exception()
            failure = None if error is self._calls[-1].handling else repr(error)
            self._pop_calls(len(self._calls) - 1)
            self._finish_call(output, failure)

    def _pop_calls(self, depth: int) -> None:
        while len(self._calls) > depth:
            if hooks := self._calls.pop().saved_tensor_hooks:
                hooks.__exit__()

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
            self._residency.unpark(keep=self._residency.is_up_to_date)
            self._residency.refresh_escaped()
            # Hooks that are already set, such as a checkpoint's, must go on seeing what they will see in backward.
            if not torch_private.active_saved_tensor_hooks():
                self._forward.enter_context(self._saved_tensor_hooks)

    @uninterruptible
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
                self._unsent.send_all()
        except BaseException as error:
            self._passes.leave(repr(error))
            raise
        with self._meter.waiting("agree"):
            self._passes.leave(failure)

    # Backward

    @uninterruptible
    def _begin_backward(self) -> None:
        if self._backward:
            return
        with self._meter.waiting("agree"):
            self._passes.enter("backward")
        self._sink.expect_gradients()
        self._residency.unpark(keep=lambda _: True)
        # Backward may be called inside a forward, whose calls outlast it. Those of a recomputation do not.
        outer_calls = len(self._calls) if self._forward else 0
        self._backward = however_backward_ends(self._end_backward, partial(self._end_failed_backward, outer_calls))

    @uninterruptible
    def _end_backward(self, failure: str | None = None) -> None:
        stop_listening, self._backward = self._backward, None
        if stop_listening:
            stop_listening()
            self._end_pass(failure)

    def _end_failed_backward(self, outer_calls: int | None = None) -> None:
        if outer_calls is not None:
            # An interrupt leaves a recomputation's calls open. Autograd has already put the saved-tensor hooks back.
            del self._calls[outer_calls:]
        self._unsent.discard()
        self._end_backward(repr(sys.exception()) if sys.exception() else "an exception")

    @uninterruptible
    def _fetch_again(self, bucket: int) -> Tensor:
        self._begin_backward()
        self._arrive_at(*self._residency.needed_with(bucket), Phase.BACKWARD)
        return self._residency.take(bucket).buffer

    @uninterruptible
    def _receive(self, bucket: int, recomputed: bool, by_position: dict[int, Tensor]) -> dict[int, Tensor]:
        if by_position:
            self._begin_receiving()
        return self._unsent.receive(bucket, by_position, more_may_follow=recomputed)

    def _begin_receiving(self) -> None:
        self._begin_backward()
        if self._sink.can_wait and torch.is_grad_enabled():
            raise RuntimeError(
                "backward(create_graph=True) cannot give sharded parameters a gradient that has a graph. For a penalty "
                "on the gradient of inputs, use torch.autograd.grad(outputs, inputs, create_graph=True)."
            )

    # Loans

    def _arrive_at(self, unit: str, buckets: Buckets, phase: Phase) -> None:
        """Lets go of what the pass has left behind, fetches this unit's weights, and prefetches the next one's."""
        if phase is not Phase.FORWARD:
            self._unsent.send_all_but(buckets)
        self._passes.module_name = unit
        if self._residency.is_a_move(buckets):
            keep = self._residency.staying(phase).union(buckets, self._needed_by_calls())
            if phase is Phase.FORWARD:
                keep.update(self._loans.held(ignoring=keep))
            self._end_loans(keep)
            self._residency.move_to((unit, phase), buckets, keep)

    def _lend(self, bucket: int, for_a_call: bool) -> None:
        if bucket not in self._loans:
            arrival = self._residency.take(bucket)
            if not self._source.in_place(bucket):
                mark_as_lent(arrival.buffer, partial(self._fetch_again, bucket))
            self._loans.open(bucket, arrival.views, for_a_call)

    def _end_loans(self, keep: Collection[int]) -> None:
        self._loans.end_all_but(keep)
        if not self._calls:
            self._loans.reclaim_slots()

    def _needed_by_calls(self) -> set[int]:
        return {bucket for call in self._calls for bucket in call.buckets}


def _computing_phase() -> Phase:
    return Phase.RECOMPUTATION if torch_private.in_backward() else Phase.FORWARD
