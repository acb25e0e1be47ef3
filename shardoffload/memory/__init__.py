"""Tiers, buffer pools, and the only code that knows streams, events and pinning."""

from shardoffload.memory.cuda import CudaDevice
from shardoffload.memory.device import Device, Event, Lane
from shardoffload.memory.relay import Relay
from shardoffload.memory.select import open_device
from shardoffload.memory.slabs import Slab
from shardoffload.memory.tiers import Tiers

__all__ = ["CudaDevice", "Device", "Event", "Lane", "Relay", "Slab", "Tiers", "open_device"]
