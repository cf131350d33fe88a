"""Statements that have been lifted out of a training step, and running them apart from their loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from nbperf.observe.usercode import Place

#: Is given each part to run.
Around = Callable[[Callable[[], None]], object]


class Part(NamedTuple):
    code: CodeType
    #: The variables that it reads, and those that it binds for other code.
    given: tuple[str, ...]
    bound: tuple[str, ...]


@dataclass(frozen=True)
class Statements:
    """One part, or two with an optimizer's step between them. That step is no part of any graph."""

    parts: tuple[Part, ...]
    #: Gives that optimizer, and a function that makes its step from the user's own line.
    update: CodeType | None
    place: Place
    #: Whether the variables are globals. Otherwise each part's code is a function of them.
    at_top: bool
    #: Those of ``given`` that stand for a call such as ``x.to(device)``, each with its ``x`` and that call.
    moves: dict[str, tuple[str, CodeType]]

    @functools.cached_property
    def given(self) -> tuple[str, ...]:
        first, last = self.parts[0], self.parts[-1]
        return tuple(dict.fromkeys([*first.given, *(name for name in last.given if name not in first.bound)]))

    @functools.cached_property
    def bound(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for part in self.parts for name in part.bound))

    def values(self, names: dict[str, Any], variables: Mapping[str, Any]) -> tuple[list[Any], Any] | None:
        """Those of ``given`` and ``update``, or ``None`` where one is missing."""
        if any(type(variables.get(batch)) is not torch.Tensor for batch, _ in self.moves.values()):
            return None
        try:
            found = [eval(self.moves[n][1], names, variables) if n in self.moves else variables[n] for n in self.given]
            return found, self.update and eval(self.update, names, variables)
        except Exception:  # The statements raise it themselves.
            return None

    def _run_part(self, part: Part, names: dict[str, Any], variables: dict[str, Any]) -> None:
        if self.at_top:
            exec(part.code, names)
        else:
            results = FunctionType(part.code, names)(*(variables[name] for name in part.given))
            variables.update(zip(part.bound, results, strict=True))

    def run(
        self, names: dict[str, Any], values: Sequence[Any], around: Around, between: Callable[[], object]
    ) -> dict[str, Any]:
        """Where the variables are globals, they have to hold ``values`` already."""
        variables = dict(zip(self.given, values, strict=True))
        moved = {name: variables[name] for name in self.moves if self.at_top}
        try:
            names.update(moved)
            for index, part in enumerate(self.parts):
                if index:
                    between()
                around(functools.partial(self._run_part, part, names, variables))
        finally:
            for name in moved:
                names.pop(name, None)
        left = names if self.at_top else variables
        return {name: left[name] for name in self.bound if name in left}
