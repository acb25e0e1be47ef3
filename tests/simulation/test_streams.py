"""Each race between streams raises, and its ordered twin does not."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardoffload.testing import SimulatedDevice, StreamOrderError
from shardoffload.testing.sim import storage
from tests.simulation.support import on_strict_ranks


def settled(*shape):
    values = torch.zeros(shape, device="sim")
    torch.sim.synchronize()
    return values


ACCESSES = {"read": torch.sum, "write": torch.Tensor.zero_}


@pytest.mark.parametrize(("first", "second"), [("write", "read"), ("read", "write"), ("write", "write")])
@on_strict_ranks(1)
def test_a_race_names_both_operations_and_streams(first, second):
    values = settled(4)
    side = torch.sim.Stream()
    with side:
        ACCESSES[first](values)
    message = (
        rf"the {second} of bytes 0:16 by aten::\S+ on the default stream is not ordered after "
        rf"the {first} of bytes 0:16 by aten::\S+ on stream {side.stream_id}\."
    )
    with pytest.raises(StreamOrderError, match=message):
        ACCESSES[second](values)
    torch.sim.current_stream().wait_stream(side)
    ACCESSES[second](values)


def through_a_third_stream(side):
    third = torch.sim.Stream()
    third.wait_stream(side)
    torch.sim.current_stream().wait_stream(third)


def on(side, work):
    with side:
        work(torch.ones(2, device="sim"))


def on_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


ORDERING = {
    "an event": lambda side: side.record_event().wait(),
    "a third stream": through_a_third_stream,
    "the event's synchronize": lambda side: side.record_event().synchronize(),
    "another thread's synchronize": lambda side: on_another_thread(side.synchronize),
    "the device's synchronize": lambda side: torch.accelerator.synchronize(),
    "item": lambda side: on(side, lambda values: values[0].item()),
    "nonzero": lambda side: on(side, torch.nonzero),
    "a mask": lambda side: on(side, lambda values: values[values > 0]),
    "a download": lambda side: on(side, torch.Tensor.cpu),
    "an upload": lambda side: on(side, lambda values: values.copy_(torch.ones(2))),
    "a pageable download": lambda side: on(side, lambda values: torch.ones(2).copy_(values, non_blocking=True)),
}
NOT_ORDERING = {
    "waiting the other way": lambda side: side.wait_stream(torch.sim.current_stream()),
    "an event never recorded": lambda side: torch.sim.Event().wait(),
    "item on this stream": lambda side: torch.ones((), device="sim").item(),
    "indices": lambda side: on(side, lambda values: values[values.long()]),
    "a pageable upload": lambda side: on(side, lambda values: values.copy_(torch.ones(2), non_blocking=True)),
    "a pinned download": lambda side: on(side, lambda values: values.to("cpu", non_blocking=True)),
}


@pytest.mark.parametrize("name", [*ORDERING, *NOT_ORDERING])
@on_strict_ranks(1)
def test_what_orders_two_streams(name):
    values = settled(4)
    side = torch.sim.Stream()
    with torch.sim.stream(side):
        values.add_(1)
    (ORDERING | NOT_ORDERING)[name](side)
    if name in ORDERING:
        assert values.sum() == 4
    else:
        with pytest.raises(StreamOrderError):
            values.sum()
        side.synchronize()


@on_strict_ranks(1)
def test_batch_norm_writes_its_running_statistics():
    norm = torch.nn.BatchNorm1d(2).to("sim")
    side = torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    norm(torch.ones(3, 2, device="sim"))
    with side, pytest.raises(StreamOrderError, match="batch_norm"):
        norm.running_mean.sum()


@on_strict_ranks(1)
def test_a_side_stream_must_wait_before_it_touches_fresh_memory():
    device = SimulatedDevice(strict=True)
    stream = device.new_stream()
    stream.wait_for_compute()
    buffer = device.empty(4, torch.float32)
    with pytest.raises(StreamOrderError, match="the allocation in aten::empty on the default stream"):
        stream.run(buffer.zero_)
    stream.wait_for_compute()
    stream.run(buffer.zero_)
    stream.record_event().wait()


@pytest.mark.parametrize("remedy", [None, "wait", "synchronize", "record_stream"])
@pytest.mark.parametrize("following", ["operation", "synchronization"])
@on_strict_ranks(1)
def test_a_free_must_follow_the_last_use(remedy, following):
    values = settled(4)
    side = torch.sim.Stream()
    with side:
        values.sum()
    if remedy == "wait":
        torch.sim.current_stream().wait_stream(side)
    elif remedy == "synchronize":
        side.synchronize()
    elif remedy == "record_stream":
        values.record_stream(side)
    del values
    follow = torch.sim.synchronize if following == "synchronization" else lambda: torch.ones(1, device="sim")
    if remedy is None:
        with pytest.raises(StreamOrderError, match=r"was freed.*the read of bytes 0:16 by aten::sum"):
            follow()
    follow()


@on_strict_ranks(1)
def test_each_thread_has_its_own_current_stream():
    with torch.sim.Stream() as side:
        assert torch.sim.current_stream() is side
        assert on_another_thread(torch.sim.current_stream) is torch.sim.default_stream()
    assert torch.sim.current_stream() is torch.sim.default_stream()


@on_strict_ranks(1)
def test_backward_stays_on_a_side_stream():
    with torch.sim.Stream(), torch.autograd.set_multithreading_enabled(True):
        leaf = torch.ones(2, device="sim", requires_grad=True)
        leaf.square().sum().backward()
        assert leaf.grad.tolist() == [2, 2]


@on_strict_ranks(1)
def test_threads_with_streams_of_their_own_do_not_disturb_each_other():
    device = SimulatedDevice(strict=True)
    rows = settled(4, 8)
    on_host = device.host_pool.empty(32, torch.float32).view(4, 8)

    def count(row):
        stream = device.new_stream()
        for step in range(1, 101):
            stream.run(lambda: rows[row].copy_(rows[row] + 1))
            stream.copy(on_host[row], rows[row])
            stream.record_event().synchronize()
            assert on_host[row].tolist() == [step] * 8

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))
    assert device.allocated == rows.nbytes


@on_strict_ranks(1)
def test_the_history_of_a_storage_stays_small():
    values = settled(1000)
    for index in range(1000):
        with torch.sim.Stream() as side:
            values[index].add_(1)
        side.synchronize()
    for index in range(1000):
        values[index].item()
    assert len(storage.allocation_of(values).history) <= 64


STREAMS = st.integers(0, 2)
EVENTS = st.integers(0, 1)
PARTS = st.sampled_from(
    [slice(0, 8), slice(0, 4), slice(4, 8), slice(3, 5), slice(0, 8, 2), slice(1, 8, 2), slice(2, 2)]
)
STEPS = st.one_of(
    st.tuples(st.just("read"), STREAMS, PARTS),
    st.tuples(st.just("write"), STREAMS, PARTS),
    st.tuples(st.sampled_from(["record", "wait"]), STREAMS, EVENTS),
    st.tuples(st.just("wait_stream"), STREAMS, STREAMS),
    st.tuples(st.just("synchronize"), STREAMS, st.none() | EVENTS),
)


class Oracle:
    """Happens-before by brute force: each stream and event holds the set of all accesses that come before it."""

    def __init__(self):
        self.accesses = []
        self.before_stream = [set(), set(), set()]
        self.before_event = [set(), set()]
        self.before_host = set()

    def unordered(self, stream):
        ordered = self.before_stream[stream] | self.before_host
        return [access for number, access in enumerate(self.accesses) if number not in ordered]

    def is_race(self, action, stream, argument):
        """Takes one step, unless it is a race."""
        before = self.before_stream[stream]
        if action in ACCESSES:
            elements = set(range(8)[argument])
            if any(elements & others and "write" in (action, other) for other, others in self.unordered(stream)):
                return True
            if elements:
                before.add(len(self.accesses))
                self.accesses.append((action, elements))
        elif action == "record":
            self.before_event[argument] = set(before)
        elif action == "wait":
            before |= self.before_event[argument]
        elif action == "wait_stream":
            before |= self.before_stream[argument]
        else:
            self.before_host |= before if argument is None else self.before_event[argument]
        return False


def raises(function, *arguments):
    try:
        function(*arguments)
    except StreamOrderError:
        return True
    return False


def take_step(values, streams, events, action, stream, argument):
    with streams[stream] as current:
        if action in ACCESSES:
            ACCESSES[action](values[argument])
        elif action == "record":
            events[argument].record()
        elif action == "wait":
            events[argument].wait()
        elif action == "wait_stream":
            current.wait_stream(streams[argument])
        else:
            (current if argument is None else events[argument]).synchronize()


@on_strict_ranks(1)
def test_random_programs_raise_exactly_at_their_races():
    outcomes = set()

    @settings(derandomize=True, deadline=None, database=None, max_examples=200)
    @given(st.lists(STEPS, min_size=10, max_size=40))
    def check(program):
        values = settled(8)
        streams = [torch.sim.default_stream(), torch.sim.Stream(), torch.sim.Stream()]
        events = [torch.sim.Event(), torch.sim.Event()]
        oracle = Oracle()
        for step in program:
            is_race = oracle.is_race(*step)
            assert raises(take_step, values, streams, events, *step) == is_race
            outcomes.add((step[0], is_race))
        del values
        assert raises(torch.sim.synchronize) == bool(oracle.unordered(0))
        outcomes.add(("free", bool(oracle.unordered(0))))

    check()
    assert outcomes >= set(itertools.product(["read", "write", "free"], [False, True]))
