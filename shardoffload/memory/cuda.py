"""A CUDA GPU, with its streams and events."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardoffload.memory.device import Device, Event, Stream
from shardoffload.memory.host import cores_near, link_bandwidth
from shardoffload.memory.pinning import pin_for_cuda


class AcceleratorEvent(Event):
    """An event of torch.cuda, or of a device module with the same interface. It is recorded when it is made."""

    def __init__(self, stream: torch.Stream) -> None:
        self._device = stream.device
        self._module = torch.get_device_module(stream.device)
        self._event = self._module.Event(blocking=True)  # A spinning wait would take a core from the update.
        self._event.record(stream)

    def wait(self) -> None:
        self._module.current_stream(self._device).wait_event(self._event)

    def synchronize(self) -> None:
        self._event.synchronize()


class AcceleratorStream(Stream):
    """A side stream of torch.cuda, or of a device module with the same interface, such as the simulated device's."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device, priority=-1)

    def wait_for_compute(self) -> None:
        self._stream.wait_stream(self._module.current_stream(self._stream.device))

    def copy(self, destination: Tensor, source: Tensor) -> None:
        self.run(lambda: destination.copy_(source, non_blocking=True))

    def run(self, work: Callable[[], object]) -> None:
        # A background thread starts on GPU 0, and returning to its stream there would create a context.
        with self._module.device(self._stream.device), self._module.stream(self._stream):
            work()

    def record_event(self) -> Event:
        return AcceleratorEvent(self._stream)


class CudaDevice(Device):
    accelerator = True

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self.torch_device = device
        gpu: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the PCI address.
        slot = Path(f"/sys/bus/pci/devices/{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
        self.capacity, self.link_bandwidth, self.near_cores = gpu.total_memory, link_bandwidth(slot), cores_near(slot)
        others = [index for index in range(torch.cuda.device_count()) if index != device.index]
        # A rank that sees only its own GPU cannot tell, and leaves the choice of route to NCCL.
        self.peer_access = not others or any(torch.cuda.can_device_access_peer(device, i) for i in others)
        self.pin = partial(pin_for_cuda, device=device) if pin_memory else None
        super().__init__()

    def allocate(self, numel: int, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device=self.torch_device)

    def new_stream(self) -> Stream:
        return AcceleratorStream(self.torch_device)
