"""Virtual times that can be worked out by hand. None of them depends on the speed of the machine that runs them."""

import threading
from dataclasses import replace

import pytest
import torch
from pytest import approx
from torch.nn.functional import scaled_dot_product_attention

from shardoffload.plan.rates import MACHINES, Rates
from shardoffload.testing import Clock, DeadlockError, Overheads, SimulatedDevice, StreamOrderError
from shardoffload.testing.clock.kernel_cost import MATMUL_SPEEDUP
from tests.simulation.support import on_strict_ranks

# Matrix products run at 1,000 flops a second. One thread alone moves 200 bytes a second, two 320 and four 3200/7.
RATES = Rates(
    flops=1000 / MATMUL_SPEEDUP,
    device_bandwidth=1000,
    link=100,
    host_bandwidth=800,
    thread_bandwidth=800 / 3,
    threads=4,
)
FREE = Overheads(launch=0.0, kernel=0.0)


def clocked(overheads=FREE, **rates):
    return SimulatedDevice(strict=True, clock=Clock(replace(RATES, **rates), overheads=overheads))


def on_device(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="sim")


def pinned(nbytes):
    return torch.zeros(nbytes, dtype=torch.uint8).pin_memory()


def compute_for(seconds):
    on_device(1000 * seconds).zero_()


def start_upload(nbytes):
    """On a stream of its own. Returns its event."""
    with torch.sim.Stream() as stream:
        on_device(nbytes).copy_(pinned(nbytes), non_blocking=True)
    return stream.record_event()


def start_download(nbytes):
    with torch.sim.Stream() as stream:
        pinned(nbytes).copy_(on_device(nbytes), non_blocking=True)
    return stream.record_event()


def when_idle(device):
    torch.sim.synchronize()
    return device.clock.now()


def when_reached(device, event):
    event.synchronize()
    return device.clock.now()


def run_threads(cores, *jobs):
    """Runs each job on a thread of its own, and returns the times at which they ended."""
    changed = cores.new_condition()
    ends = {}

    def run(number):
        jobs[number]()
        with changed:
            ends[number] = cores.now()
            changed.notify_all()

    for number in range(len(jobs)):
        cores.start_thread(f"job-{number}", lambda number=number: run(number))
    with changed:
        changed.wait_for(lambda: len(ends) == len(jobs))
    return [ends[number] for number in range(len(jobs))]


# Kernels


def blank(*shape):
    return torch.empty(shape, device="sim")


def attend(is_causal):
    return scaled_dot_product_attention(*(blank(1, 1, 50, 10) for _ in range(3)), is_causal=is_causal)


KERNELS = {
    "product": (lambda: blank(20, 30) @ blank(30, 50), 2 * 20 * 30 * 50 / 1000),
    "product with bias": (lambda: torch.addmm(blank(50), blank(20, 30), blank(30, 50)), 2 * 20 * 30 * 50 / 1000),
    "product bound by memory": (lambda: blank(1, 10) @ blank(10, 10), 4 * (10 + 100 + 10) / 1000),
    "attention": (lambda: attend(False), 4 * 50 * 50 * 10 / 1000),
    "causal attention": (lambda: attend(True), 2 * 50 * 50 * 10 / 1000),
    "sum of two": (lambda: blank(250) + blank(250), 3),
    "in place": (lambda: blank(250).add_(blank(250)), 3),
    "broadcast": (lambda: blank(250) + blank(1).expand(250), 2.004),
    "cast": (lambda: blank(250).bfloat16(), 1.5),
    "view": (lambda: blank(250).view(10, 25).t(), 0),
}


@pytest.mark.parametrize("name", KERNELS)
@on_strict_ranks(1)
def test_a_kernel_takes_the_longer_of_its_flops_and_its_bytes(name):
    device = clocked()
    kernel, seconds = KERNELS[name]
    kernel()
    assert when_idle(device) == approx(seconds)


@on_strict_ranks(1)
def test_kernels_on_two_streams_share_the_device():
    device = clocked()
    compute_for(3)
    with torch.sim.Stream() as side:
        compute_for(1)
    assert when_reached(device, side.record_event()) == approx(2)
    assert when_idle(device) == approx(4)


@on_strict_ranks(1)
def test_one_kernel_replaces_the_operations_inside_on_their_stream():
    device = clocked(Overheads(launch=0.5, kernel=0.25))
    side = torch.sim.Stream()
    with device.one_kernel(2000), side:
        for _ in range(14):
            compute_for(1)
    assert when_reached(device, torch.sim.current_stream().record_event()) == approx(0.5)
    assert when_reached(device, side.record_event()) == approx(0.5 + 0.25 + 2)
    compute_for(1)
    assert when_idle(device) == approx(2.75 + 0.5 + 0.25 + 1)


@on_strict_ranks(1)
def test_the_host_pays_for_launches_and_runs_ahead_until_it_needs_a_value():
    device = clocked(Overheads(launch=0.1, kernel=0.0))
    for _ in range(3):
        compute_for(1)
    assert device.clock.now() == approx(0.3)
    blank().item()
    assert device.clock.now() == approx(0.1 + 3 + 0.1)


@on_strict_ranks(1)
def test_slow_launches_starve_the_device():
    device = clocked(Overheads(launch=2.0, kernel=0.0))
    for _ in range(3):
        compute_for(1)
    assert when_idle(device) == approx(3 * 2 + 1)
    assert device.clock.busy_seconds()["compute"] == approx(3)


@on_strict_ranks(1)
def test_backward_is_on_the_clock_of_its_caller():
    device = clocked(device_bandwidth=1e15)
    product = blank(20, 30).requires_grad_() @ blank(30, 50).requires_grad_()
    product.backward(blank(20, 50))
    assert when_idle(device) == approx(3 * 60)


@on_strict_ranks(1)
def test_a_query_tells_the_truth_and_a_loop_that_polls_ends():
    device = clocked(link=1e5, host_bandwidth=1e6)
    uploaded = start_upload(100)
    assert not uploaded.query()
    while not uploaded.query():
        pass
    assert device.clock.now() == approx(0.001, rel=0.02)


# Copies


@pytest.mark.parametrize(("waits", "seconds"), [(False, 3), (True, 5)])
@on_strict_ranks(1)
def test_a_copy_overlaps_compute_unless_compute_waits_for_it(waits, seconds):
    device = clocked()
    uploaded = start_upload(200)
    if waits:
        uploaded.wait()
    compute_for(3)
    assert device.clock.now() == 0
    assert when_idle(device) == approx(seconds)


@on_strict_ranks(1)
def test_each_direction_takes_one_copy_at_a_time():
    device = clocked()
    first = start_upload(100)
    second = start_upload(300)
    download = start_download(200)
    assert [when_reached(device, event) for event in (first, download, second)] == approx([1, 2, 4])
    assert device.clock.busy_seconds() == approx({"compute": 0, "upload": 4, "download": 2, "cores": 0})


@on_strict_ranks(1)
def test_copies_cannot_exceed_the_hosts_bandwidth():
    device = clocked(host_bandwidth=100)
    start_upload(100)
    start_download(100)
    assert when_idle(device) == approx(2)


@on_strict_ranks(1)
def test_a_pageable_copy_stops_the_host_and_passes_through_its_memory():
    device = clocked()
    values = torch.zeros(100, dtype=torch.uint8).to("sim")
    assert device.clock.now() == approx(1 + 1)
    compute_for(3)
    values.cpu()
    assert device.clock.now() == approx(2 + 3 + 1 + 1)


@on_strict_ranks(1)
def test_the_passing_of_time_orders_nothing():
    device = clocked()
    values = on_device(100).zero_()
    device.cores.moved(10_000)
    with torch.sim.Stream(), pytest.raises(StreamOrderError):
        values.zero_()


# Host threads


@pytest.mark.parametrize(("threads", "bandwidth"), [(1, 200), (2, 320), (4, 3200 / 7), (8, 3200 / 7)])
def test_threads_share_the_bandwidth_and_gain_nothing_beyond_the_cores(threads, bandwidth):
    cores = Clock(RATES).cores
    ends = run_threads(cores, *[lambda: cores.moved(1600)] * threads)
    assert ends == approx([threads * 1600 / bandwidth] * threads)


def test_a_thread_speeds_up_when_another_ends():
    cores = Clock(RATES).cores
    assert run_threads(cores, lambda: cores.moved(160 + 400), lambda: cores.moved(160)) == approx([3, 1])


@on_strict_ranks(1)
def test_copies_take_bandwidth_from_the_cores():
    device = clocked()
    start_upload(200)
    start_download(100)
    # The thread moves 150 bytes a second beside two copies, 175 beside one, and then 200.
    assert run_threads(device.cores, lambda: device.cores.moved(150 + 175 + 200)) == approx([3])


@on_strict_ranks(1)
def test_a_thread_that_waits_for_the_device_holds_up_no_other():
    device = clocked()
    downloaded = start_download(500)
    assert run_threads(device.cores, downloaded.synchronize, lambda: device.cores.moved(175)) == approx([5, 1])


@on_strict_ranks(1)
def test_host_operations_are_charged_to_all_cores_only_on_request():
    device = clocked()
    values = torch.zeros(800)
    values.add_(values)
    assert device.clock.now() == 0
    with device.clock.charging_host_operations():
        values.view(20, 40).add_(torch.empty(20, 40))
        compute_for(1)
    assert device.clock.now() == approx(3 * 3200 / (3200 / 7))


def test_a_waiting_thread_goes_on_at_the_time_of_its_notification():
    cores = Clock(RATES).cores
    changed = cores.new_condition()
    tiles = []

    def produce():
        cores.moved(400)
        with changed:
            tiles.append(200)
            changed.notify_all()

    def consume():
        with changed, changed:  # A wait gives up a lock that is held twice, too.
            changed.wait_for(lambda: tiles)
        cores.moved(tiles.pop())

    assert run_threads(cores, consume, produce) == approx([3, 2])


def test_work_under_a_lock_does_not_overlap():
    cores = Clock(RATES).cores
    lock = cores.new_condition()

    def work():
        with lock:
            cores.moved(200)

    assert run_threads(cores, work, work, work) == approx([1, 2, 3])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_waiting_for_a_thread_that_has_failed_raises_with_its_error():
    cores = Clock(RATES).cores
    with pytest.raises(DeadlockError, match="the main thread waits for a notification") as caught:
        run_threads(cores, lambda: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    for thread in threading.enumerate():
        if thread.name == "shardoffload-job-0":
            thread.join()  # Its error must be reported during this test.


def test_a_deadlock_raises_and_names_the_threads():
    cores = Clock(RATES).cores
    first = cores.new_condition()
    second = cores.new_condition()

    def take(outer, inner):
        with outer:
            cores.moved(160)
            with inner:
                pass

    cores.start_thread("worker", lambda: take(second, first))
    message = "the main thread waits for a lock that shardoffload-worker holds; shardoffload-worker waits for a lock"
    with pytest.raises(DeadlockError, match=message):
        take(first, second)
    assert run_threads(cores, lambda: cores.moved(200)) == approx([2])  # The clock is still sound.


def test_what_the_clock_cannot_time_is_refused():
    clock = Clock(RATES)
    errors = []

    def ask_the_time():
        with pytest.raises(RuntimeError) as caught:
            clock.now()
        errors.append(str(caught.value))

    stranger = threading.Thread(target=ask_the_time)
    stranger.start()
    stranger.join()
    assert "device.cores.start_thread" in errors[0]
    with pytest.raises(RuntimeError, match="must hold"):
        clock.cores.new_condition().notify_all()
    with pytest.raises(ValueError, match="timeout"):
        clock.cores.new_condition().wait(1.0)
    with pytest.raises(ValueError, match="strict=True"):
        SimulatedDevice(clock=clock)


@on_strict_ranks(1)
def test_a_thread_stays_on_its_clock_after_another_device_is_made():
    earlier = clocked()
    later = clocked()
    assert run_threads(earlier.cores, lambda: (compute_for(2), torch.sim.synchronize())) == approx([2])
    assert when_idle(later) == 0


# Twins


@pytest.mark.parametrize("shrink", [1, 4])
@on_strict_ranks(1)
def test_a_twin_takes_the_seconds_of_the_full_size(shrink):
    device = SimulatedDevice(strict=True, clock=Clock(RATES, shrink=shrink, overheads=FREE))
    width = 40 // shrink
    start_upload(width * width).wait()
    blank(width, width) @ blank(width, width)
    torch.sim.synchronize()
    device.cores.moved(width * width)
    assert device.clock.now() == approx(1600 / 100 + 2 * 40**3 / 1000 + 1600 / 200)
    assert width * width / device.rates.link == approx(1600 / 100)
    assert device.tile_elements * shrink**2 == 2**22


@pytest.mark.parametrize(("tokens", "measured"), [(4096, 0.25), (16384, 0.93)])
@on_strict_ranks(1)
def test_the_twin_of_llama_3b_has_the_floor_of_an_h200(tokens, measured):
    from benchmarks.twin import Twin

    twin = Twin(MACHINES["server"], shrink=64)
    assert twin.time(twin.floor_step(), tokens, warm_up=0, steps=1).seconds == approx(measured, rel=0.05)


@on_strict_ranks(1)
def test_the_engine_with_everything_on_the_device_takes_the_time_and_memory_that_it_does_on_an_h200():
    from benchmarks.twin import Twin

    twin = Twin(MACHINES["server"])
    model = twin.sharded_model(params="device", grads="device", optimizer="device")
    timing = twin.time(twin.training_step(model), 4096, warm_up=1, steps=1)
    assert timing.seconds == approx(0.30, rel=0.15)
    assert timing.peak_bytes == approx(59e9, rel=0.15)
