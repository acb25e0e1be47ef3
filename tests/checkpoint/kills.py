"""What a kill would leave on the disk, at every point of a save."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch.distributed as dist


@contextmanager
def copies_at_each_change(folder, store):
    """Copies `folder` to `store/0`, `store/1` and so on, before each rename or removal that rank 0 makes."""
    with subprocess.Popen(["true"]) as ended:
        pass
    seen = []

    def copy_file(source, target):
        """In the copy, the leases are those of a process that has ended."""
        shutil.copy2(source, re.sub(r"-\d+\.lease$", f"-{ended.pid}.lease", target))

    def copy():
        # Changes within a staging folder, and among the files that have been discarded, matter to no reader.
        paths = (path for path in folder.rglob("*") if not re.search(r"\.saving-\w+/|\.incoming/old", str(path)))
        state = {(path, path.stat().st_ino) for path in paths if path.is_file()}
        if state not in seen[-1:]:
            shutil.copytree(folder, store / str(len(seen)), copy_function=copy_file)
            seen.append(state)

    def copying_first(change):
        return lambda *arguments, **keywords: (copy(), change(*arguments, **keywords))[1]

    with ExitStack() as stack:
        if not dist.is_initialized() or dist.get_rank() == 0:
            stack.callback(copy)
            for name in ("rename", "replace", "unlink"):
                stack.enter_context(patch.object(os, name, copying_first(getattr(os, name))))
        yield
    if dist.is_initialized():
        dist.barrier()


def copies_in(store):
    return sorted(store.iterdir(), key=lambda path: int(path.name))
