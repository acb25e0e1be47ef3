"""What these tests share. They run on the strict simulated device, and on a GPU if there is one."""

import gc

import torch

from shardoffload.plan.costs import total
from tests.reference import SETUPS
from tests.scenarios.harness import in_setups


def on_accelerators(*sizes):
    """Runs `body(setup, ...)` on each number of simulated ranks, and on one rank with a GPU.

    Two ranks could share that GPU only over gloo, whose collectives take memory that no plan counts.
    """
    return in_setups({"strict": sizes, "cuda": [1]})


class Accelerator:
    """A fresh device of a setup, and the memory that has been used on it since. Pass `device` when wrapping."""

    def __init__(self, setup):
        gc.collect()
        self.device = SETUPS[setup]()["device"]
        self._is_gpu = setup == "cuda"
        self.torch_device = torch.device("cuda") if self._is_gpu else self.device.torch_device
        if self._is_gpu:
            ones = torch.ones(8, 8, device="cuda")
            torch.addmm(ones[0], ones @ ones, ones)  # cuBLAS keeps its workspaces.
            self._before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            self.reset_peak()

    @property
    def peak(self):
        if self._is_gpu:
            return torch.cuda.memory_stats()["requested_bytes.all.peak"] - self._before
        return self.device.peak

    def reset_peak(self):
        if self._is_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            self.device.peak = self.device.allocated


def planned_on_device(model):
    return total(model.memory_report().planned, "device")
