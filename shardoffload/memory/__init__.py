"""Where bytes are and who is using them: tiers, buffer pools, background work, and all streams, events and pinning."""

from shardoffload.memory.allocator import Allocator
from shardoffload.memory.cuda import CudaDevice
from shardoffload.memory.device import Device, Event, Stream
from shardoffload.memory.executors import Executors
from shardoffload.memory.select import open_device, open_ranks_device
from shardoffload.memory.slabs import Slab
from shardoffload.memory.sweeps import Access, Job, Sweep
from shardoffload.memory.transfers import Transfers

__all__ = [
    "Access",
    "Allocator",
    "CudaDevice",
    "Device",
    "Event",
    "Executors",
    "Job",
    "Slab",
    "Stream",
    "Sweep",
    "Transfers",
    "open_device",
    "open_ranks_device",
]
