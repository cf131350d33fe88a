"""Something to run, with its source and namespace where it has them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from nbperf.observe.usercode import frames, is_user_file, locate, names_in, variables_of
from nbperf.report.findings import Where


@dataclass(frozen=True)
class Statement:
    """One top-level statement of a cell, or the one call of a function."""

    run: Callable[[], object]
    line: int = 0
    code: CodeType | None = None
    #: The name of the function, where the statement is a ``def``.
    defines: str = ""
    #: Its source without comments or layout.
    text: str = ""
    #: Runs other code in the place of ``code``.
    run_code: Callable[[CodeType], object] | None = None


@dataclass(frozen=True)
class Workload:
    statements: tuple[Statement, ...] = ()
    #: The globals that the statements read and bind.
    namespace: dict[str, Any] = field(default_factory=dict)
    #: Every name that the statements mention.
    names: frozenset[str] = frozenset()
    #: Objects that the statements use, beside those in the namespace.
    objects: Mapping[str, object] = field(default_factory=dict)
    #: The file name under which a cell's source is in ``linecache``.
    filename: str = ""
    is_script: bool = False
    #: The function under study, where the workload is not a cell.
    function: Callable[..., object] | None = None
    #: Hides the front end's rich output while the workload is repeated.
    muted: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    #: Makes one function of some of a cell's statements, given the earlier values of the names that they rebind.
    as_function: Callable[[Sequence[Statement], Mapping[str, object]], Callable[[], object]] | None = None
    #: A cell's text, the function that makes a workload of other text, and the cells that ran before, latest first.
    source: str = ""
    parse: Callable[[str], Workload] | None = None
    earlier: Callable[[], Sequence[str]] = tuple

    @classmethod
    def of_call(cls, function: Callable[..., object], *args: object, **kwargs: object) -> Workload:
        name = getattr(function, "__name__", "model")
        objects = {name: function, **{f"input {i}": value for i, value in enumerate(args)}, **kwargs}
        statement = Statement(functools.partial(function, *args, **kwargs))
        return cls((statement,), names=frozenset([name]), objects=objects, function=function)

    @classmethod
    def of_frame(cls, frame: FrameType) -> Workload:
        """The body of a ``with`` block, which its caller runs."""
        local = {} if frame.f_locals is frame.f_globals else variables_of(frame)
        names = frozenset(names_in(frame.f_code))
        return cls(namespace=frame.f_globals, names=names, objects=local, filename=frame.f_code.co_filename)

    @property
    def cell(self) -> str:
        """The file name of the code that the user is looking at, which needs no label."""
        return "" if self.is_script else self.filename

    def roots(self) -> dict[str, object]:
        """The objects that the workload can name."""
        named = {name: self.namespace[name] for name in sorted(self.names) if name in self.namespace}
        return {**named, **self.objects}

    def run(self) -> object:
        value = None
        for statement in self.statements:
            value = statement.run()
        return value

    def where(self, filename: str, line: int, function: str = "") -> Where:
        return locate(filename, line, function, cell=self.cell)

    def where_called(self, frame: FrameType | None) -> Where:
        """The innermost line of the user's own code on a stack."""
        for each in frames(frame):
            if is_user_file(each.f_code.co_filename):
                return self.where(each.f_code.co_filename, each.f_lineno, each.f_code.co_name)
        return Where()
