"""Finds the package's waits in its syntax trees, and rewrites them so that each can be switched off."""

import ast
import re
from dataclasses import dataclass

# A wait is known by its name. One of ours that is named otherwise must be added here.
_WAIT = re.compile(r"_?wait(_\w+)?|synchronize|result|catch_up|finish_gathers|finish_reductions|let_go|make_ready")
# These are waits only when nothing uses their value: `thread.join()` and `tensor.item()`.
_WAIT_IF_UNUSED = ("join", "item")
# These wait for other ranks to get somewhere, not for this rank's streams or threads.
_MEETINGS = re.compile(r"store\.wait|.*\.(wait_for_everyone|_wait_until_all_are_ready)")


@dataclass(frozen=True)
class Wait:
    path: str
    line: int
    code: str

    def __str__(self):
        return f"{self.path}:{self.line}: {self.code}"


def make_switchable(package, only=""):
    """Rewrites a copy of the package in place, and returns its waits in the order of their numbers.

    Files whose paths do not match the regular expression `only` are left alone.
    """
    waits = []
    for path in sorted(package.rglob("*.py")):
        name = str(path.relative_to(package.parent))
        if package / "testing" not in path.parents and re.search(only, name):
            rewriter = _Rewriter(name, waits)
            path.write_text(ast.unparse(rewriter.visit(ast.parse(path.read_text()))))
    return waits


class _Rewriter(ast.NodeTransformer):
    """Turns `event.wait` into `switch.unless_removed(number, event.wait)`, whether it is called there or passed on."""

    def __init__(self, path, waits):
        self._path = path
        self._waits = waits

    def visit_Attribute(self, node):
        is_wait = isinstance(node.ctx, ast.Load) and _WAIT.fullmatch(node.attr)
        return self._switched(node) if is_wait else self.generic_visit(node)

    def visit_Call(self, node):
        if _is_a_pause(node):
            return node
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and _WAIT.fullmatch(node.func.id):
            node.func = self._switched(node.func)
        return node

    def visit_Expr(self, node):
        match node.value:
            case ast.Call(func=ast.Attribute(attr=name)) if name in _WAIT_IF_UNUSED:
                node.value.func = self._switched(node.value.func)
                return node
        return self.generic_visit(node)

    def _switched(self, node):
        code = ast.unparse(node)
        if _MEETINGS.fullmatch(code):
            return node
        number = len(self._waits)
        self._waits.append(Wait(self._path, node.lineno, code))
        switch = "__import__('importlib').import_module('tests.ordering.switch')"
        return ast.parse(f"{switch}.unless_removed({number}, {code})", mode="eval").body


def _is_a_pause(call):
    """A loop that polls sleeps in `stopped.wait(POLL_SECONDS)`, which orders nothing."""
    match call:
        case ast.Call(func=ast.Attribute(attr="wait"), args=[ast.Name(id=name)]):
            return name.endswith("_SECONDS")
    return False
