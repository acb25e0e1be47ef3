"""Stand-ins for a GPU, so that device code is tested on any machine. See docs/simulation.md."""

from shardoffload.testing.clock import Clock, DeadlockError, Overheads
from shardoffload.testing.device import SimulatedDevice
from shardoffload.testing.sim.order import StreamOrderError

__all__ = ["Clock", "DeadlockError", "Overheads", "SimulatedDevice", "StreamOrderError"]
