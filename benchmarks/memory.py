"""Host memory as summed PSS, which counts a page once however many ranks map it."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil

SAMPLE_INTERVAL_SECONDS = 0.01


def summed_pss(pids: Iterable[int]) -> int:
    """Walks each process's page tables and stalls its page faults, so never call it in a timed step."""
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)


def peak_pss_during(work: Callable[[], object], pids: list[int]) -> int:
    finished = Event()

    def sample() -> int:
        peak = summed_pss(pids)
        while not finished.wait(SAMPLE_INTERVAL_SECONDS):
            peak = max(peak, summed_pss(pids))
        return peak

    with ThreadPoolExecutor(max_workers=1) as sampler:
        peak = sampler.submit(sample)
        try:
            work()
        finally:
            finished.set()
        return peak.result()
