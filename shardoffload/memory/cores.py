"""The host's cores, as the library's background threads use them."""

import threading
import time
from collections.abc import Callable

import torch

from shardoffload.memory.host import stay_on


class Cores:
    """Starts threads, lets them wait for each other, and tells the time.

    Background work uses nothing else for those, so a simulated device can run it on a clock of its own.
    """

    def __init__(self, near: frozenset[int] = frozenset()) -> None:
        self.near = near  # the cores of the device's NUMA node, if known

    @property
    def count(self) -> int:
        """How many threads the rank may keep busy."""
        return torch.get_num_threads()

    def start_thread(self, name: str, work: Callable[[], None]) -> None:
        def work_near_the_device() -> None:
            stay_on(self.near)
            work()

        threading.Thread(target=work_near_the_device, name=f"shardoffload-{name}").start()

    def new_condition(self) -> threading.Condition:
        return threading.Condition()

    def now(self) -> float:
        return time.perf_counter()

    def moved(self, nbytes: int) -> None:
        """Hears that the calling thread has just read and written this many bytes. Real ones have taken their time."""
