"""Runs a test's body on the strict device, where nothing synchronizes by chance."""

import functools
import gc

from tests.ordering.cores import finish_background_work
from tests.simulation import support


def on_strict_ranks(size):
    """Collecting an earlier model unpins its memory, which synchronizes the device. So the collector is paused."""

    def decorate(body):
        @functools.wraps(body)
        def undisturbed(**arguments):
            gc.collect()
            gc.disable()
            try:
                body(**arguments)
                finish_background_work()
            finally:
                gc.enable()

        return support.on_strict_ranks(size)(undisturbed)

    return decorate
