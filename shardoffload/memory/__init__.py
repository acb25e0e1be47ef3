"""Tiers, buffer pools, and the only code that knows streams, events and pinning."""

from shardoffload.memory.cuda import CudaDevice
from shardoffload.memory.device import Device, Event, Stream
from shardoffload.memory.relay import Relay
from shardoffload.memory.select import open_device, open_ranks_device
from shardoffload.memory.slabs import Slab
from shardoffload.memory.tiers import Tiers

__all__ = ["CudaDevice", "Device", "Event", "Relay", "Slab", "Stream", "Tiers", "open_device", "open_ranks_device"]
