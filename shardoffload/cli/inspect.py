"""Show what a checkpoint holds, and check every byte of it."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path

from humanfriendly import format_size
from tabulate import tabulate

from shardoffload.checkpoint.reader import Checkpoint
from shardoffload.errors import CheckpointError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a folder written by save_checkpoint")
    parser.add_argument("--tensors", action="store_true", help="also list every tensor")


def run(arguments: Namespace) -> None:
    checkpoint = Checkpoint.held_open(arguments.checkpoint)
    print(_summary(checkpoint), flush=True)
    if arguments.tensors:
        rows = [(key, each["dtype"], each["shape"], len(each["pieces"])) for key, each in checkpoint.tensors.items()]
        print("", tabulate(rows, headers=("tensor", "dtype", "shape", "pieces")), sep="\n")
    faults = _faults(checkpoint.verify_file, checkpoint.files) or _faults(checkpoint.verify, checkpoint.tensors)
    if faults:
        raise CheckpointError("\n".join(["the checkpoint is not sound.", *faults]))
    print("\nAll checksums match.")


def _summary(checkpoint: Checkpoint) -> str:
    manifest = checkpoint.manifest

    def count(stored: bool) -> str:
        shapes = [each["shape"] for each in manifest["parameters"].values() if ("tensor" in each) == stored]
        return f"{sum(map(math.prod, shapes)):,} in {len(shapes)} tensors"

    extra = manifest["ranks"][0]["extra"]
    keys = [str(key) for key, _ in extra.get("dict", [])] if isinstance(extra, dict) else []
    size = format_size(sum(file["size"] for file in checkpoint.files.values()), binary=True)
    rows = {
        "format version": manifest["version"],
        "saved": manifest["created"],
        "ranks": len(manifest["ranks"]),
        "size": f"{size} in {len(checkpoint.files)} files",
        "parameters": count(stored=True),
        "left out as frozen": count(stored=False),
        "buffers": len(manifest["ranks"][0]["buffers"]),
        "optimizers": ", ".join(each["class"] for each in manifest["optimizers"]) or "none",
        "extra": ", ".join(keys) or ("none" if extra is None else "present"),
    }
    return tabulate(rows.items(), tablefmt="plain")


def _faults(verify: Callable[[str], None], names: Iterable[str]) -> list[str]:
    faults = []
    for name in names:
        try:
            verify(name)
        except CheckpointError as error:
            faults.append(str(error))
    return faults
