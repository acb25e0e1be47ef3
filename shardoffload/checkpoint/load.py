"""Loading: every rank checks all that it will read, and only when all agree does anything change."""

import os
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardoffload.checkpoint.reader import ATTEMPTS, Checkpoint
from shardoffload.checkpoint.save import wait_for_save
from shardoffload.checkpoint.state import (
    ModelState,
    Optimizers,
    fingerprint,
    fingerprint_share,
    set_random_state,
    state_to_fill,
    unwrap_model,
    unwrap_optimizers,
)
from shardoffload.checkpoint.task import Task
from shardoffload.checkpoint.values import decode
from shardoffload.collector import collector_paused
from shardoffload.errors import CheckpointError
from shardoffload.sharding import ShardedModule, ShardedTensor

# These choose how an optimizer runs on this machine, not what it computes.
_LOCAL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
_BUILD_ALIKE = "Build it as the saving run did."


def load_checkpoint(path: str | os.PathLike[str], model: ShardedModule, optimizer: Optimizers = None) -> Any:
    """Restores what `save_checkpoint` saved and returns its `extra`. Call it on every rank.

    The number of ranks and the placement may differ from the save's. If the checkpoint is unsound or does
    not fit the model, every rank raises `CheckpointError`, and nothing has changed. If another job replaces
    the checkpoint meanwhile, all ranks load the old one or all load the new.
    """
    wait_for_save()
    model = unwrap_model(model)
    optimizers = unwrap_optimizers(optimizer)
    task = Task(model.ranks, "load a checkpoint", path)
    attempts_left = ATTEMPTS
    while True:
        with task.step():
            checkpoint = Checkpoint.held_open(path, model.ranks.rank, model.ranks.size)
        try:
            return restore(checkpoint, model, optimizers)
        except CheckpointError:
            attempts_left -= 1
            if not attempts_left or not any(task.share(checkpoint.is_replaced())):
                raise


@collector_paused()
def restore(checkpoint: Checkpoint, model: ShardedModule, optimizer: Optimizers = None) -> Any:
    """`load_checkpoint`, from a checkpoint that is already open."""
    task = Task(model.ranks, "load a checkpoint", checkpoint.folder)
    load = _Load(checkpoint, model, unwrap_optimizers(optimizer))
    with closing(load), torch.inference_mode(False), torch.no_grad():
        with task.step():
            found = load.verify()
        with task.step():
            load.compare(task.share(found))
        with task.step():
            load.apply()
    return load.extra


class _Load:
    """One rank's part in a load: a list of changes, each checked before the first is made."""

    def __init__(self, checkpoint: Checkpoint, model: ShardedModule, optimizers: list[Optimizer]) -> None:
        self._checkpoint = checkpoint
        self._model = model
        self._optimizers = optimizers
        self._changes: list[Callable[[], object]] = []
        self.extra: Any = None

    def close(self) -> None:
        """The changes refer back to this object, and that cycle would keep the checkpoint's files open."""
        self._changes.clear()

    def verify(self) -> dict[str, Any]:
        """Plans this rank's changes, and returns what must be compared between ranks."""
        ranks = self._model.ranks
        checkpoint = self._checkpoint
        self._state = ModelState(self._model)
        checkpoint.verify_share(ranks.rank, ranks.size)
        saved = checkpoint.manifest
        shares = self._plan_parameters(saved["parameters"])
        if self._optimizers and len(self._optimizers) != len(saved["optimizers"]):
            raise CheckpointError(
                f"It holds {len(saved['optimizers'])} optimizers, not {len(self._optimizers)}. Pass those it was "
                "saved with, or none to load the weights alone."
            )
        for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=False):
            self._plan_optimizer(optimizer, state)
        own = saved["ranks"][ranks.rank if len(saved["ranks"]) == ranks.size else 0]
        self._plan_buffers({key: checkpoint.value(node) for key, node in own["buffers"].items()})
        for optimizer, values in zip(self._optimizers, own.get("outside", ()), strict=False):
            self._plan_outside(self._state.outside(optimizer), checkpoint.value(values))
        self.extra = checkpoint.value(own["extra"])
        if ranks.rank < len(saved["ranks"]):  # A new rank keeps its own, so that no two draw alike.
            random = checkpoint.value(saved["ranks"][ranks.rank]["random"])
            self._changes.append(partial(set_random_state, random, self._model.device))
        return {"id": saved["id"], "fingerprint_shares": shares}

    def compare(self, findings: list[dict[str, Any]]) -> None:
        saved = self._checkpoint.manifest
        if saved["id"] != findings[0]["id"]:
            raise CheckpointError("This is not the checkpoint that rank 0 sees. Use a folder that all hosts share.")
        replica = [each["fingerprint_shares"] for each in findings[: self._model.ranks.shard_size]]
        for name in replica[0]:
            if fingerprint(each[name] for each in replica) != saved["parameters"][name]["fingerprint"]:
                raise CheckpointError(
                    f"It was saved with frozen=False, and the model's {name} is not the weight that was left out. "
                    "Start from the same frozen weights as the run that saved it."
                )

    def apply(self) -> None:
        for change in self._changes:
            change()

    def _plan_parameters(self, saved: dict[str, Any]) -> dict[str, int]:
        _require_same("parameters", saved, self._state.parameters)
        shares = {}
        for name, parameter in self._state.parameters.items():
            tensor, entry = parameter.tensor, saved[name]
            _require_same(f"names for {name}", entry["names"], parameter.names)
            _require_shape(name, entry["shape"], parameter.shape)
            if key := entry.get("tensor"):
                _require_castable(name, self._checkpoint.dtype(key), tensor.dtype)
                self._checkpoint.verify(key, tensor.piece.split.span)
                self._changes.append(partial(self._fill, tensor, key))
            else:
                shares[name] = fingerprint_share(tensor.local(), tensor.span.start)
            self._model.ranks.report_progress()
        return shares

    def _plan_buffers(self, saved: dict[str, Any]) -> None:
        _require_same("buffers", saved, self._state.buffers)
        for key, value in saved.items():
            path, _, name = key.rpartition(".")
            owner = self._state.module.get_submodule(path)
            if name == "_extra_state":
                self._changes.append(partial(owner.set_extra_state, value))
                continue
            buffer = self._state.buffers[key]
            _require_shape(key, value.shape, buffer.shape)
            if buffer.is_meta:
                self._changes.append(partial(setattr, owner, name, value.to(self._model.device, buffer.dtype)))
            else:
                self._changes.append(partial(buffer.copy_, value))

    def _plan_outside(self, parameters: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
        _require_same("parameters outside the model", saved, parameters)
        for name, parameter in parameters.items():
            _require_shape(f"The optimizer's parameter {name}", saved[name].shape, parameter.shape)
            self._changes.append(partial(parameter.copy_, saved[name]))

    def _plan_optimizer(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        checkpoint, groups = self._checkpoint, self._state.groups(optimizer)
        if (saved["class"], len(saved["groups"])) != (type(optimizer).__name__, len(groups)):
            raise CheckpointError(
                f"It holds {saved['class']} with {len(saved['groups'])} parameter groups, not "
                f"{type(optimizer).__name__} with {len(groups)}. Build the optimizer as the saving run did, or "
                "pass none to load the weights alone."
            )
        packed = checkpoint.value(saved["rest"]) | {"param_groups": []}
        parameters: dict[str, Tensor] = {}
        for members, current, group in zip(groups, optimizer.param_groups, saved["groups"], strict=True):
            _require_same("parameters in an optimizer's group", group["parameters"], members)
            local = {option: current[option] for option in _LOCAL_OPTIONS if option in current}
            # torch searches these for every tensor, which in a list would take quadratic time.
            indices = range(len(parameters), len(parameters) + len(members))
            options = current | checkpoint.value(group["options"]) | local
            packed["param_groups"].append(options | {"params": indices})
            parameters |= members

        plain: dict[str, Tensor] = {}
        for name, node in saved["state"].items():
            decode(node, partial(self._verify_state, parameters[name], plain))
            if not parameters[name].requires_grad:
                self._changes.insert(0, partial(_restore_master, parameters[name]))

        def restore() -> None:
            for index, (name, parameter) in enumerate(parameters.items()):
                if name in saved["state"]:
                    packed["state"][index] = self._read_state(optimizer, parameter, saved["state"][name], plain)
            optimizer.load_state_dict(packed)

        self._changes.append(restore)

    def _verify_state(self, parameter: Tensor, plain: dict[str, Tensor], key: str) -> Tensor:
        """State that is cut like its parameter is read later, in place. The rest goes into `plain` now."""
        sharded = self._checkpoint.tensors[key]["sharded"] and self._checkpoint.shape(key) == parameter.shape
        if sharded and isinstance(parameter, ShardedTensor):
            self._checkpoint.verify(key, parameter.piece.split.span)
        elif key not in plain:
            plain[key] = self._checkpoint.read(key)
        self._model.ranks.report_progress()
        return plain.get(key, parameter)

    def _read_state(self, optimizer: Optimizer, parameter: Tensor, node: Any, plain: dict[str, Tensor]) -> Any:
        room_for = state_to_fill(optimizer, parameter)

        def fetch(name: str, key: str) -> Tensor:
            if key in plain:
                return plain[key].clone()  # Equal tensors share a key.
            return self._fill(room_for(name), key)

        return {name: decode(value, partial(fetch, name)) for name, value in node["dict"]}

    def _fill(self, tensor: Any, key: str) -> Tensor:
        local = tensor.piece.load(writing=True)
        self._checkpoint.read_into(local, key, tensor.piece.split.span)
        tensor.piece.store(local)
        self._model.ranks.report_progress()
        return tensor


def _restore_master(parameter: Tensor) -> None:
    """It was trained and is frozen for now. Unfreezing it once makes room for all of its precision."""
    parameter.requires_grad_(True).requires_grad_(False)


def _require_same(what: str, saved: Collection[str], present: Collection[str]) -> None:
    sides = {"checkpoint": set(saved) - set(present), "model": set(present) - set(saved)}
    if differences := [f"only the {side} has {', '.join(sorted(names)[:5])}" for side, names in sides.items() if names]:
        raise CheckpointError(f"The {what} differ: {'; '.join(differences)}. {_BUILD_ALIKE}")


def _require_shape(name: str, saved: Collection[int], present: Collection[int]) -> None:
    if list(saved) != list(present):
        raise CheckpointError(
            f"{name} has shape {list(saved)} in the checkpoint and {list(present)} in the model. {_BUILD_ALIKE}"
        )


def _require_castable(name: str, saved: torch.dtype, present: torch.dtype) -> None:
    if saved != present and not (saved.is_floating_point and present.is_floating_point):
        raise CheckpointError(f"{name} is {saved} in the checkpoint and {present} in the model. {_BUILD_ALIKE}")
