"""Cuts a model into a given number of consecutive blocks."""

from collections import defaultdict
from collections.abc import Sequence

from torch import nn

from shardoffload.plan.layout import Layout, lay_out
from shardoffload.plan.units import Unit


def even_blocks(units: Sequence[Unit], count: int) -> list[list[Unit]]:
    """`count` runs of about equal bytes, or one for each unit if there are fewer."""
    sizes = [sum(parameter.nbytes for parameter in unit.parameters) for unit in units]
    blocks: list[list[Unit]] = []
    left, room = sum(sizes), 0.0
    for at, (unit, size) in enumerate(zip(units, sizes, strict=True)):
        unopened = count - len(blocks)
        if not blocks or (unopened and (size / 2 > room or len(units) - at <= unopened)):
            blocks.append([])
            room = left / unopened
        blocks[-1].append(unit)
        left, room = left - size, room - size
    return blocks


def lay_out_blocks(model: nn.Module, units: Sequence[Unit], count: int) -> tuple[Layout, list[int]]:
    """The layout, and those of its buckets that several blocks need.

    These hold tied weights, and the own weights of modules that enclose parts of several blocks.
    """
    blocks = even_blocks(units, count)
    blocks_within = defaultdict(set)
    for number, block in enumerate(blocks):
        for unit in block:
            path = unit.name.split(".")
            for depth in range(len(path) + 1):
                blocks_within[".".join(path[:depth])].add(number)
    enclosing = {unit.name for unit in units if len(blocks_within[unit.name]) > 1}
    groups = [[unit for unit in block if unit.name not in enclosing] for block in blocks]
    layout = lay_out(model, groups + [[unit] for unit in units if unit.name in enclosing])
    return layout, [bucket.index for bucket in layout.buckets if bucket.tied or bucket.units[0] in enclosing]
