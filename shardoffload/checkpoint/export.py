"""Whole weights in ordinary safetensors files, with one tensor, or a few small ones, in memory at a time."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardoffload.checkpoint.files import DTYPES, Source, make_folder, write_safetensors
from shardoffload.checkpoint.leftovers import INDEX, WEIGHTS, plan_export
from shardoffload.checkpoint.reader import Checkpoint
from shardoffload.checkpoint.staging import Progress, staged
from shardoffload.checkpoint.state import ModelState
from shardoffload.checkpoint.task import Task
from shardoffload.errors import CheckpointError
from shardoffload.memory.host import return_freed_memory
from shardoffload.sharding import ShardedModule
from shardoffload.sharding.copies import copies_on_first_rank, gathering_batches

MAX_FILE_BYTES = 5 * 10**9

# By their keys in the module's state_dict. Tied weights are one object under several keys.
Weights = Mapping[str, Source]


@dataclass(frozen=True)
class Export:
    """The contents of an exported folder. A file named `WEIGHTS` is split when it is large."""

    files: Mapping[str, Weights]
    write_configs: Callable[[Path], None] = lambda folder: None

    @classmethod
    def plain(cls, weights: Weights) -> "Export":
        return cls({WEIGHTS: weights})

    def write(self, directory: Path, progress: Progress = lambda: None) -> None:
        """An earlier export stays until this one is on the disk. `plan_export` says what becomes of it then."""
        with staged(directory, plan_export, progress) as new:
            self.write_configs(new)
            for name, weights in self.files.items():
                make_folder((new / name).parent)
                (_write_split if name == WEIGHTS else write_safetensors)(new / name, weights)


def _write_split(path: Path, weights: Weights) -> None:
    parts: list[dict[str, Source]] = [{}]
    filled = 0
    for key, source in weights.items():
        if parts[-1] and filled + source.nbytes > MAX_FILE_BYTES:
            parts.append({})
            filled = 0
        parts[-1][key] = source
        filled += source.nbytes
    if len(parts) == 1:
        write_safetensors(path, weights)
        return
    files = {f"model-{at:05}-of-{len(parts):05}.safetensors": part for at, part in enumerate(parts, 1)}
    for name, part in files.items():
        write_safetensors(path.with_name(name), part)
    index = {
        "metadata": {"total_size": sum(source.nbytes for source in weights.values())},
        "weight_map": {key: name for name, part in files.items() for key in part},
    }
    path.with_name(INDEX).write_text(json.dumps(index, indent=2))


def export_model(model: ShardedModule, directory: Path, arrange: Callable[[Weights], Export]) -> None:
    task, state = Task(model.ranks, "export the model", directory), ModelState(model)
    with task.step():
        state.require_values()
    gathering = _Gathering(task, state)
    with task.step(), torch.no_grad():
        if model.ranks.rank:
            gathering.serve()
        else:
            with closing(gathering):
                arrange(gathering.weights()).write(directory, model.ranks.report_progress)


class _Gathering:
    """Rank 0 calls for each batch of weights as it comes to it. The other ranks serve it until it closes."""

    def __init__(self, task: Task, state: ModelState) -> None:
        self._task, self._state = task, state
        self._batches = gathering_batches(each.tensor for each in state.parameters.values())
        self._latest: dict[int, list[Tensor]] = {}  # It also serves a fused weight that is written as many slices.
        self._sizes = [sum(each.piece.split.numel for each in batch) for batch in self._batches]
        self._largest, self._room = max(self._sizes), 0

    def weights(self) -> Weights:
        places = {each: (number, at) for number, batch in enumerate(self._batches) for at, each in enumerate(batch)}
        weights = {key: Source.of(value) for key, value in self._state.buffers.items() if isinstance(value, Tensor)}
        for parameter in self._state.parameters.values():
            source = Source(parameter.shape, parameter.dtype, partial(self._read, *places[parameter.tensor]))
            weights |= dict.fromkeys(parameter.names, source)
        return weights

    def serve(self) -> None:
        while (number := self._task.share(None)[0]) is not None:
            self._gather(number)

    def close(self) -> None:
        self._task.share(None)

    def _read(self, number: int, position: int) -> Tensor:
        if number not in self._latest:
            self._latest.clear()
            self._task.share(number)
            self._latest[number] = self._gather(number)
        return self._latest[number][position]

    def _gather(self, number: int) -> list[Tensor]:
        # Holes left by earlier tensors could add up to the whole model. Up to the largest one, they raise no peak.
        if self._sizes[number] > self._room:
            return_freed_memory()
            self._room = self._largest
        self._room -= self._sizes[number]
        return copies_on_first_rank(self._batches[number])


def saved_weights(checkpoint: Checkpoint) -> Weights:
    """A checkpoint's weights and rank 0's buffers, in the dtypes that the model had before wrapping."""

    def read(name: str, key: str | None, dtype: torch.dtype) -> Tensor:
        if key is None:
            raise CheckpointError(
                f"{checkpoint.folder} was saved with frozen=False, and lacks {name}. Load it into the model "
                "that it was trained from, and call model.export()."
            )
        return checkpoint.read(key, dtype)

    weights = {}
    for name, node in checkpoint.manifest["ranks"][0]["buffers"].items():
        if isinstance(node, dict) and (key := node.get("tensor")):
            weights[name] = Source(checkpoint.shape(key), checkpoint.dtype(key), partial(checkpoint.read, key))
    for name, saved in checkpoint.manifest["parameters"].items():
        dtype = DTYPES[saved["dtype"]]
        source = Source(tuple(saved["shape"]), dtype, partial(read, name, saved.get("tensor"), dtype))
        weights |= dict.fromkeys(saved["names"], source)
    return weights
