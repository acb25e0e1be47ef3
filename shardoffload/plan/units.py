"""Finds the units of a model: the modules whose weights arrive and leave together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from torch import nn

ClassesOrNames = Iterable[type | str]

# Without declared blocks, a module is one unit up to this share of the model and this many elements.
_UNIT_SHARE, _UNIT_ELEMENTS = 1 / 8, 2**28
# An exchange has a fixed cost, so neighbours share a bucket up to this size.
_GROUP_SHARE, _GROUP_ELEMENTS = 1 / 16, 2**22


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    parameters: tuple[nn.Parameter, ...]

    @property
    def numel(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)


def automatic_groups(model: nn.Module, no_split: ClassesOrNames | None) -> list[list[Unit]]:
    """The model's units in order, with runs of small neighbours grouped to share their buckets."""
    total = sum(parameter.numel() for parameter in model.parameters())
    units = find_units(model, no_split, whole_up_to=min(total * _UNIT_SHARE, _UNIT_ELEMENTS))
    groups: list[list[Unit]] = []
    room = 0.0
    for unit in units:
        if not groups or unit.numel > room or _parent(groups[-1][-1]) != _parent(unit):
            groups.append([])
            room = min(total * _GROUP_SHARE, _GROUP_ELEMENTS)
        groups[-1].append(unit)
        room -= unit.numel
    return groups


def find_units(model: nn.Module, no_split: ClassesOrNames | None, whole_up_to: float) -> list[Unit]:
    """Blocks, and other modules of up to `whole_up_to` elements, are whole units.

    Larger modules are split into their children, and the parameters that they hold themselves
    make a unit around those. Blocks are the `no_split` classes, else the ones the model declares.
    """
    block_names = _block_names(model, no_split)
    seen: set[nn.Module] = set()

    def is_block(module: nn.Module) -> bool:
        return any(base in block_names or base.__name__ in block_names for base in type(module).__mro__)

    @cache
    def holds_a_block(module: nn.Module) -> bool:
        return any(is_block(child) or holds_a_block(child) for child in module.children())

    def is_whole(module: nn.Module) -> bool:
        # Attention reads its children's weights without calling them.
        if is_block(module) or isinstance(module, nn.MultiheadAttention):
            return True
        return not holds_a_block(module) and sum(each.numel() for each in module.parameters()) <= whole_up_to

    def visit(name: str, module: nn.Module) -> Iterator[Unit]:
        if module in seen:
            return
        seen.add(module)
        if _is_called(module) and is_whole(module):
            yield Unit(name, tuple(module.parameters()))
            return
        if _is_called(module) or module is model:
            yield Unit(name, tuple(dict.fromkeys(_held_by(module))))
        for child_name, child in module.named_children():
            yield from visit(f"{name}.{child_name}" if name else child_name, child)

    return [unit for unit in visit("", model) if unit.parameters]


def _block_names(model: nn.Module, no_split: ClassesOrNames | None) -> set[type | str]:
    if no_split is None:
        return {name for module in model.modules() for name in getattr(type(module), "_no_split_modules", None) or ()}
    wanted: set[type | str] = {no_split} if isinstance(no_split, str | type) else set(no_split)
    present = {base for kind in {type(module) for module in model.modules()} for base in kind.__mro__}
    if unknown := wanted - present - {base.__name__ for base in present}:
        raise ValueError(
            f"no_split_module_classes names {sorted(map(str, unknown))}, but the model has no such module. "
            f"Its classes are {sorted({type(module).__name__ for module in model.modules()})}."
        )
    return wanted


def _is_called(module: nn.Module) -> bool:
    """Containers have no forward, so their hooks never fire."""
    containers = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict
    return not isinstance(module, containers) and type(module).forward is not nn.Module.forward


def _held_by(module: nn.Module) -> Iterator[nn.Parameter]:
    """A module's own parameters, and those of the containers right below it."""
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not _is_called(child):
            yield from _held_by(child)


def _parent(unit: Unit) -> str | None:
    return unit.name.rpartition(".")[0] if unit.name else None
