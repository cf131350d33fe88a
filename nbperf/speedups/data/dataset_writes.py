"""What a data set's code may change as it loads, also on lines that only a rare sample reaches."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

_FILLING = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "remove", "discard", "pop"}
#: A lambda's source is its whole statement, and a special method such as ``__setstate__`` is there for other callers.
_NOT_LOADING = re.compile(r"<|__(?!getitem|call)")


class _Function:
    def __init__(self, code: CodeType, names: Mapping[str, Any]) -> None:
        self.code, self._names, self._nodes = code, names, list[ast.AST]()
        with contextlib.suppress(OSError, SyntaxError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user has had those.
            self._nodes += ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code))))
        self._stored = {each.id for each in self._all(ast.Name) if isinstance(each.ctx, ast.Store)}
        self._own = self._stored | {each.arg for each in self._all(ast.arg)} - {"self"}

    def _all(self, kind: Any) -> list[Any]:
        return [each for each in self._nodes if isinstance(each, kind)]

    def _outlives(self, node: ast.expr) -> bool:
        """Whether it is a part of ``self`` or of a global object."""
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            node = node.value
        is_outer = isinstance(node, ast.Name) and node.id not in self._own
        return is_outer and not issubclass(type(self._names.get(ast.unparse(node))), ModuleType)

    def attributes(self) -> set[str]:
        """Of such objects."""
        return {each.attr for each in self._all(ast.Attribute) if self._outlives(each)}

    def written(self) -> Iterator[str]:
        for node in self._nodes:
            changed: ast.expr | None = None
            match node:
                case ast.Global(names):
                    yield from sorted(self._stored.intersection(names))
                case ast.Nonlocal(names):
                    yield from sorted(self._stored.intersection(names, self.code.co_freevars))
                case ast.Attribute(ctx=ast.Store()):
                    changed = node
                case ast.Subscript(value, ctx=ast.Store()):
                    changed = value
                case ast.Expr(ast.Call(ast.Attribute(value, name))) if name in _FILLING:
                    changed = value
            if changed is not None and self._outlives(changed):
                yield ast.unparse(changed)


def first_written(codes: Mapping[CodeType, Mapping[str, Any]]) -> str:
    """``codes`` are the user's functions that loading may run, each with its globals."""
    functions = [_Function(code, names) for code, names in codes.items() if not _NOT_LOADING.match(code.co_name)]
    methods = {"__getitem__", "__getitems__", "__call__", "forward"}.union(*(each.attributes() for each in functions))
    called = (each for each in functions if each.code.co_name in methods or each.code.co_varnames[:1] != ("self",))
    return next((name for each in called for name in each.written()), "")
