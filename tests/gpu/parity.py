"""Trains on every route that a device has, and compares with plain PyTorch on that device.

torchrun --standalone --nproc-per-node 2 -m tests.gpu.parity cuda FOLDER nccl
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardoffload
from tests.placement.training import matches_the_reference, tiny_model, train, wrap

SIZES = {"width": 48, "blocks": 4}  # about 600 kB of state

# A placement, micro-batches per step, the compute dtype, and keywords for wrapping.
ROUTES = {
    "offloaded": ({"update": "cpu"}, 1, torch.float32, {}),
    "offloaded-bf16": ({"update": "cpu"}, 1, torch.bfloat16, {}),
    "accumulating": ({"update": "cpu"}, 2, torch.bfloat16, {}),
    "not-pinned": ({}, 1, torch.float32, {"pin_memory": False}),
    "streamed-update": ({"update": "device"}, 1, torch.bfloat16, {}),
    "activations-offloaded": ({"activations": "cpu"}, 1, torch.float32, {}),
    "weights-on-device": ({"params": "device"}, 1, torch.float32, {}),
    "partly-promoted": ({"device_memory": "400kB"}, 2, torch.bfloat16, {}),
    "all-on-device": ({"params": "device", "grads": "device", "optimizer": "device"}, 2, torch.float32, {}),
    "all-on-disk": ({"params": "disk", "grads": "disk", "optimizer": "disk"}, 2, torch.float32, {}),
    "replicas": ({}, 1, torch.float32, {"shard_size": 1}),
}


def trains(route, device, folder):
    placement, micro_batches, dtype, keywords = ROUTES[route]
    placement = placement | {"disk_path": folder}
    matches_the_reference(device, placement, micro_batches, dtype, tiny_model(**SIZES), **keywords)


def resumes_bit_for_bit(device, folder):
    """The saved step's update may still be running, on the host and on the device."""
    first, second = (
        wrap(tiny_model(**SIZES), device, {"device_memory": "400kB"}, compute_dtype=torch.bfloat16) for _ in range(2)
    )
    train(*first, steps=[0])
    shardoffload.save_checkpoint(folder / "checkpoint", *first)
    shardoffload.load_checkpoint(folder / "checkpoint", *second)
    assert torch.equal(train(*first, steps=[1, 2]), train(*second, steps=[1, 2]))


def main(device, folder, backend):
    if device.startswith("cuda"):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend)
    for route in ROUTES:
        print(f"rank {dist.get_rank()}: {route}", flush=True)
        trains(route, device, folder)
    resumes_bit_for_bit(device, Path(folder))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
