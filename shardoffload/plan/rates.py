"""How fast a machine computes and moves bytes. The planner predicts from these, and the simulated clock uses them."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rates:
    """What one rank can sustain, per second. The defaults are those of an H200 on a 16-thread Xeon host."""

    flops: float = 440e12  # in a transformer's 16-bit forward and backward
    device_bandwidth: float = 4.0e12  # bytes of the device's own memory
    link: float = 53e9  # bytes in each direction between the host and the device
    host_bandwidth: float = 200e9  # bytes of host memory, for cores and link together. Threads only approach it.
    thread_bandwidth: float = 25e9  # bytes that one thread moves while the memory is otherwise idle
    threads: int = 16
    network: float = 20e9  # bytes sent to other ranks
    disk: float = 2e9  # bytes, read and written together

    def cores(self, link_traffic: float = 0.0) -> float:
        """The bytes per second that all threads move together, while copies take `link_traffic` of the bandwidth.

        Each thread slows down in proportion to the share of the memory's bandwidth that is in use.
        """
        unhindered = self.threads * self.thread_bandwidth
        left = max(self.host_bandwidth - link_traffic, 0.0)
        return unhindered * left / (self.host_bandwidth + unhindered)


# Only the H200's are measured. The others scale them by the makers' specifications.
GPUS = {
    "H200": Rates(),
    "H100": Rates(flops=420e12, device_bandwidth=2.8e12),
    "A100": Rates(flops=170e12, device_bandwidth=1.6e12, link=25e9),
    "L40S": Rates(flops=150e12, device_bandwidth=0.7e12, link=25e9),
    "A10": Rates(flops=55e12, device_bandwidth=0.5e12, link=25e9),
    "L4": Rates(flops=45e12, device_bandwidth=0.25e12, link=25e9),
    "T4": Rates(flops=25e12, device_bandwidth=0.25e12, link=12e9),
    "5090": Rates(flops=160e12, device_bandwidth=1.5e12, link=50e9),
    "4090": Rates(flops=115e12, device_bandwidth=0.85e12, link=25e9),
    "3090": Rates(flops=55e12, device_bandwidth=0.8e12, link=25e9),
}

MACHINES = {
    "server": GPUS["H200"],
    "small-cloud": replace(GPUS["H200"], threads=4),
    "desktop": replace(GPUS["4090"], host_bandwidth=60e9, threads=8),
}


def rates_of_gpu(name: str) -> Rates | None:
    """Looks for a known model in a name such as "NVIDIA GeForce RTX 4090"."""
    return next((rates for model, rates in GPUS.items() if re.search(rf"\b{model}G?\b", name, re.IGNORECASE)), None)
