"""Memory that the ranks of one replica map together."""

import mmap
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

from shardoffload.comm.ranks import Ranks


def map_shared(ranks: Ranks, nbytes: int) -> mmap.mmap | None:
    """`nbytes` of zeros, or `None` on all ranks if any of them cannot have it.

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
                        pages = mmap.mmap(file.fileno(), nbytes)
        return pages if ranks.meet("map shared memory", pages is not None, min) else None
