"""A CUDA GPU, with its streams and events."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardoffload.memory.cores import Cores
from shardoffload.memory.device import Device, Event, Stopwatch, Stream
from shardoffload.memory.host import cores_near, link_bandwidth
from shardoffload.memory.pinning import pin_for_cuda
from shardoffload.plan.rates import Rates, rates_of_gpu

_LINK_EFFICIENCY = 0.83  # the share of its specification that PCIe delivers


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


class AcceleratorStopwatch(Stopwatch):
    """A pair of timing events on the current stream."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self._stream = module.current_stream(device)
        self._start = self._stream.record_event(module.Event(enable_timing=True))
        self._end = module.Event(enable_timing=True)

    def stop(self) -> None:
        self._end.record(self._stream)

    def seconds(self) -> float:
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


class CudaDevice(Device):
    accelerator = True

    def __init__(self, device: torch.device, pin_memory: bool) -> None:
        self.torch_device = device
        gpu: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the PCI address.
        slot = Path(f"/sys/bus/pci/devices/{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
        self.capacity = gpu.total_memory
        self.cores = Cores(cores_near(slot))
        rates = rates_of_gpu(gpu.name) or Rates()
        self.rates = replace(rates, link=link_bandwidth(slot) * _LINK_EFFICIENCY or rates.link)
        self.copies_beside_the_host = pin_memory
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

    def record_event(self) -> Event:
        return AcceleratorEvent(torch.cuda.current_stream(self.torch_device))

    def start_stopwatch(self) -> Stopwatch:
        return AcceleratorStopwatch(self.torch_device)

    @property
    def identity(self) -> Hashable:
        return self.torch_device

    def usable_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.torch_device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.torch_device))
        return min(allowed, free + torch.cuda.memory_reserved(self.torch_device))

    def peak_bytes(self) -> int:
        # `max_memory_allocated` flattens and sorts all the statistics, which is too slow for every forward.
        return torch.cuda.memory_stats_as_nested_dict(self.torch_device)["allocated_bytes"]["all"]["peak"]

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch_device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()
