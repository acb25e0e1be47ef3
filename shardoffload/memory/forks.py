"""Host pages that can be pinned, and that a forked process can read without getting a copy.

Note [Pinned pages and fork]
A fork copies every pinned private page at once, so each data loader's worker would get its own copy of them. Pages
that no child needs are wiped in the child instead; see `anonymous_pages`. But a plain model's weights must stay
readable, so they are a shared mapping of a file in memory, which a fork does not copy.

A child then maps the same file privately. Its writes stay its own, as after any fork. Until it writes to a page it
sees that page's current values, and not those of the moment of the fork.
"""

import mmap
import os
import threading
import weakref

from shardoffload.memory import linux
from shardoffload.memory.pages import in_whole_pages


class _MemoryFile:
    """One descriptor for many ranges, since a model may have more buckets than a process may have open files.

    A dropped range is freed at once, unless a child may still be reading it. Then it goes with the file's last range.
    """

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("shardoffload-weights")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.was_inherited = False
        self._size = 0

    def grow(self, nbytes: int) -> int:
        """Adds a range, and returns its offset."""
        offset = self._size
        os.posix_fallocate(self.descriptor, offset, nbytes)  # Running short later would be a SIGBUS.
        self._size += nbytes
        return offset

    def free(self, offset: int, nbytes: int) -> None:
        if not self.was_inherited:
            linux.punch_hole(self.descriptor, offset, nbytes)


_shared: weakref.WeakKeyDictionary[mmap.mmap, tuple[_MemoryFile, int]] = weakref.WeakKeyDictionary()  # with offsets
_lock = threading.Lock()


def pages_shared_with_forks(nbytes: int) -> mmap.mmap:
    """Zeros that go back to the system when dropped. See Note [Pinned pages and fork]."""
    nbytes = in_whole_pages(max(nbytes, 1))
    with _lock:
        # An inherited file gets no more ranges, so that it can go.
        file = next((each for each, _ in _shared.values() if not each.was_inherited), None) or _MemoryFile()
        offset = file.grow(nbytes)
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        weakref.finalize(pages, file.free, offset, nbytes).atexit = False
        linux.map_over(pages, mmap.MAP_SHARED, file.descriptor, offset)
        _shared[pages] = file, offset
    return pages


def _before_fork() -> None:
    _lock.acquire()
    for file, _ in _shared.values():
        file.was_inherited = True


def _after_fork_in_child() -> None:
    for pages, (file, offset) in list(_shared.items()):
        linux.map_over(pages, mmap.MAP_PRIVATE | linux.MAP_NORESERVE, file.descriptor, offset)
    _shared.clear()  # They are private now, and mapping them again for a grandchild would lose this child's writes.
    _lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_after_fork_in_child)
