"""Switches one wait off in all of a run's processes at once, and notes which waits they reach.

The processes map one file, which has a byte for each wait.
"""

import mmap
import os
from pathlib import Path

UNREACHED, REACHED, REMOVED = range(3)

with Path(os.environ["WAIT_SWITCHES"]).open("r+b") as file:
    states = mmap.mmap(file.fileno(), 0)


def unless_removed(number, wait):
    if states[number] == REMOVED:
        return lambda *_, **__: None
    states[number] = REACHED
    return wait


def reset(removed=None):
    states[:] = bytes(REMOVED if number == removed else UNREACHED for number in range(len(states)))


def reached():
    return [number for number in range(len(states)) if states[number] == REACHED]
