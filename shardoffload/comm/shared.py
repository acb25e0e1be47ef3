"""Memory that the ranks of one replica map together."""

import mmap
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from shardoffload.comm.ranks import Ranks
from shardoffload.memory.linux import MAP_NORESERVE, has_written_pages


@dataclass(frozen=True)
class SharedRegion:
    """A bucket's whole weights in shared memory.

    A CPU computes on `private`, a copy-on-write mapping of the same pages. It follows `values` at no cost, but a
    write in one rank's forward stays that rank's own, and can be dropped again.
    """

    values: Tensor
    private: Tensor
    drop_private_writes: Callable[[], None]

    def has_private_writes(self) -> bool:
        return has_written_pages(self.private.data_ptr(), self.private.nbytes)


def map_shared(ranks: Ranks, nbytes: int) -> tuple[mmap.mmap, mmap.mmap] | None:
    """`nbytes` of zeros, mapped as shared and as private. `None` on all ranks if any of them cannot have it.

    A memfd has no name to leave behind after a kill, and the size of /dev/shm does not limit it.
    """
    with ExitStack() as cleanup:
        offer = pages = None
        if ranks.shard_rank == 0:
            with suppress(OSError):
                descriptor = os.memfd_create(name := f"shardoffload-{secrets.token_hex(8)}")
                cleanup.callback(os.close, descriptor)
                os.posix_fallocate(descriptor, 0, nbytes)  # Running short later would be a SIGBUS.
                offer = [f"/proc/{os.getpid()}/fd/{descriptor}", name]
        if offer := ranks.gather("offer shared memory", offer)[ranks.first_of_replica]:
            with suppress(OSError):
                path, name = Path(offer[0]), offer[1]
                if name in str(path.readlink()):  # In another container, that path is someone else's.
                    with path.open("r+b") as file:
                        private = mmap.mmap(file.fileno(), nbytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
                        pages = mmap.mmap(file.fileno(), nbytes), private
        return pages if ranks.meet("map shared memory", pages is not None, min) else None
