"""Virtual time for the strict simulated device. See docs/simulation.md.

Values are still computed at once. Beside that, each kernel, copy and host loop becomes a task with an amount of work
(`kernel_cost.py`, `streams.py`, `cores.py`), which `hardware.py` does at the machine's rates. Host threads run one at a
time, and time moves only while all of them wait (`threads.py`). So a program takes the same time on every run.
"""

from shardoffload.testing.clock.clock import Clock
from shardoffload.testing.clock.streams import Overheads
from shardoffload.testing.clock.threads import DeadlockError

__all__ = ["Clock", "DeadlockError", "Overheads"]
