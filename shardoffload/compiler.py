"""Keeps `torch.compile` out of the library.

Votes, streams, weak references and callbacks mean nothing in a graph, and tracing them crashes. Any of the library's
functions may be called from compiled code, by a user or by autograd, so whole files are hidden and not single calls.
"""

from functools import cache
from pathlib import Path

from shardoffload import torch_private

_PACKAGE = Path(__file__).parent
# These files take part in the model's own operations, where the graph must not break.
_TRACEABLE = {_PACKAGE / "sharding" / "deferred.py", _PACKAGE / "sharding" / "casts.py"}


@cache
def keep_compiler_out() -> None:
    torch_private.hide_from_compiler(str(path) for path in _PACKAGE.rglob("*.py") if path not in _TRACEABLE)
