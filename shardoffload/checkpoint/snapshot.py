"""A copy of what a rank has to write, so that training can go on changing the original."""

import mmap
from contextlib import suppress
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch

from shardoffload.checkpoint.contents import Piece
from shardoffload.checkpoint.files import Source
from shardoffload.errors import MemoryBudgetError
from shardoffload.memory import Allocator
from shardoffload.memory.host import available_memory
from shardoffload.memory.pages import anonymous_pages, tensor_over

_ALIGNMENT = 64

# Fresh pages cost as much as the copy into them, so a model's next snapshot reuses these. Until then the
# kernel may take them back.
_spare_pages: WeakKeyDictionary[Allocator, mmap.mmap] = WeakKeyDictionary()


def fits(pieces: dict[Piece, Source], allocator: Allocator, ranks_on_host: int) -> bool:
    nbytes = _offsets(pieces)[-1]
    with suppress(MemoryBudgetError):
        allocator.require_room("cpu", "buffers", nbytes)
        return nbytes * ranks_on_host <= available_memory()
    return False


def take(pieces: dict[Piece, Source], allocator: Allocator) -> dict[Piece, Source]:
    """The copy counts against the host's budget until the result is dropped."""
    *offsets, nbytes = _offsets(pieces)
    pages = _spare_pages.pop(allocator, None)
    if pages is None or len(pages) < nbytes:
        pages = anonymous_pages(nbytes + 2**20)  # `extra` tends to grow a little.
    buffer = tensor_over(pages, nbytes, torch.uint8, lambda: _set_aside(pages, allocator))
    allocator.charge(buffer.untyped_storage(), "cpu", "buffers", nbytes)
    return {
        piece: Source.of(buffer[at : at + source.nbytes].view(source.dtype).copy_(source.read()))
        for at, (piece, source) in zip(offsets, pieces.items(), strict=True)
    }


def _set_aside(pages: mmap.mmap, allocator: Allocator) -> None:
    pages.madvise(mmap.MADV_FREE)
    _spare_pages[allocator] = pages


def _offsets(pieces: dict[Piece, Source]) -> list[int]:
    return list(accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each in pieces.values()), initial=0))
