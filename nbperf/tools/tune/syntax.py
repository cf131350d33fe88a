"""Source code as a tree that keeps its comments, its layout, IPython's own syntax and its original line numbers."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, PositionProvider

from nbperf.observe import variables
from nbperf.observe.usercode import IPYTHON_LINE

Statement = Any
Block = cst.Module | cst.IndentedBlock


class Unfit(Exception):
    """The code is not in a shape that a rewrite can take. The message says why."""


def masked(text: str) -> tuple[str, list[str]]:
    """Python for a cell, with a name in place of each line that only IPython can read, and those lines."""
    hidden: list[str] = []
    while True:
        try:
            ast.parse(text)
        except SyntaxError as error:
            lines = text.split("\n")
            number = min((error.lineno or 1), len(lines)) - 1
            if not (found := IPYTHON_LINE.match(lines[number])):
                raise Unfit("its source cannot be read") from None
            lines[number] = f"{found[1]}_nbperf_magic_{len(hidden)}_"
            hidden.append(found[2])
            text = "\n".join(lines)
        else:
            return text, hidden


def find(node: cst.CSTNode, matcher: Any) -> list[Any]:
    """Outer nodes first, the node itself included."""
    return list(matchers.findall(node, matcher))


def code_of(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def plain(statements: Sequence[Statement]) -> ast.Module:
    return ast.parse("".join(map(code_of, statements)))


def bare(statement: Statement) -> str:
    """Without comments."""
    return ast.unparse(plain([statement]))


def flow(statements: Sequence[Statement]) -> tuple[list[str], list[str]]:
    """The names that statements read before binding them, and those that they bind."""
    return variables.flow(plain(statements))


class _Mapper(cst.CSTTransformer):
    def __init__(self, change: Callable[[Any, Any], Any], lines: dict[cst.CSTNode, range]) -> None:
        self._change, self._lines = change, lines

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        span = self._lines.get(original_node)
        if span is not None:
            self._lines[updated_node] = span
        result = self._change(original_node, updated_node)
        for node in result if isinstance(result, list) else [result]:
            if span is not None:
                self._lines.setdefault(node, span)
        return cst.FlattenSentinel(result) if isinstance(result, list) else result


def mapped(node: Any, change: Callable[[Any, Any], Any]) -> Any:
    return node.visit(_Mapper(change, {}))


class Tree:
    def __init__(self, text: str, first_line: int) -> None:
        source, self._hidden = masked(text)
        try:
            wrapper = MetadataWrapper(cst.parse_module(source))
        except cst.ParserSyntaxError:
            raise Unfit("its source cannot be read") from None
        self.module = wrapper.module
        self._lines = {
            node: range(span.start.line + first_line - 1, span.end.line + first_line)
            for node, span in wrapper.resolve(PositionProvider).items()
        }

    def covers(self, node: cst.CSTNode, lines: Collection[int]) -> bool:
        return any(line in self._lines.get(node, ()) for line in lines)

    def loops_around(self, lines: Collection[int]) -> list[Any]:
        """Outer ones first."""
        return [node for node in find(self.module, matchers.For() | matchers.While()) if self.covers(node, lines)]

    def inherit(self, node: Any, source: cst.CSTNode) -> Any:
        self._lines[node] = self._lines.get(source, range(0))
        return node

    def change(self, change: Callable[[Any, Any], Any]) -> None:
        """``change`` gets each node as it was and with its children changed. For a statement it may give a list."""
        self.module = self.module.visit(_Mapper(change, self._lines))

    def text(self, node: cst.CSTNode | None = None) -> str:
        code = self.module.code if node is None else self.module.code_for_node(node)
        return re.sub(r"_nbperf_magic_(\d+)_", lambda found: self._hidden[int(found[1])], code)
