"""The loop's door: giving the user's code a switch before the statements around each backward pass."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nbperf._compat import dynamo, graphs, modes
from nbperf._compat.patching import Patches
from nbperf.observe import reach
from nbperf.observe.usercode import is_user_class, names_in
from nbperf.speedups.graphs.statements import Statements
from nbperf.speedups.graphs.step_source import with_switches
from nbperf.tools.fast.modules import ModuleDoor
from nbperf.tools.fast.run_state import RunState
from nbperf.tools.fast.steps import Step

_MOST_FUNCTIONS = 200
#: Code that uses one of these sees to its own step.
_OWN_SPEED_UPS = {"compile", "graphed", "CUDAGraph", "make_graphed_callables"}


class StepDoor:
    """``on_pass`` is told how many modules' calls a pass has stood for."""

    def __init__(
        self, shared: RunState, modules: ModuleDoor, is_open: Callable[[], bool], on_pass: Callable[[int], None]
    ) -> None:
        self.shared, self.modules, self._is_open, self.on_pass = shared, modules, is_open, on_pass
        self._steps: list[Step] = []
        self._patches = Patches()
        self._seen: dict[int, object] = {}

    def admits(self) -> bool:
        if self.modules.closed or self.modules.in_call or not (graphs.started() and self._is_open()):
            return False
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return False
        return modes.allows_own_work()

    def install(self, patches: Patches) -> None:
        self._patches = patches

    def _new_step(self, statements: Statements) -> Step:
        self._steps.append(Step(statements, self))
        return self._steps[-1]

    def _functions(self, words: Iterable[str], names: dict[str, Any]) -> Iterator[types.FunctionType]:
        """The user's functions that these words lead to, and the methods of the user's objects among them."""
        pending = [names[word] for word in words if word in names]
        while pending and len(self._seen) < _MOST_FUNCTIONS:
            found = pending.pop()
            kind = found if issubclass(type(found), type) else type(found)
            key = found if kind in (types.FunctionType, types.ModuleType) else kind
            if id(key) in self._seen:
                continue
            if reach.is_user_function(found):
                pending += (found.__globals__[word] for word in names_in(found.__code__) if word in found.__globals__)
                yield found
            elif (kind is types.ModuleType and reach.is_user_module(found)) or is_user_class(kind):
                own = (each for each in vars(key).values() if type(each) is types.FunctionType)
                pending += (*own, *getattr(key, "__bases__", ()))
            else:
                continue
            self._seen[id(key)] = key

    def adopt(self, code: types.CodeType, names: dict[str, Any]) -> types.CodeType:
        """Give switches to a top-level statement, and for the rest of the run to the functions that it names."""
        if not graphs.may_start() or dynamo.has_compiled():
            return code
        functions = list(self._functions(names_in(code), names))
        if any(_OWN_SPEED_UPS & names_in(each) for each in (code, *(each.__code__ for each in functions))):
            return code
        with self.shared.ledger.spending(), contextlib.suppress(Exception):  # The code then runs as it is.
            for function in functions:
                if (new := with_switches(function.__code__, self._new_step)) is not function.__code__:
                    self._patches.set(function, "__code__", new)
            return with_switches(code, self._new_step)
        return code

    @property
    def has_graphs(self) -> bool:
        return any(step.has_graphs for step in self._steps)

    def yield_memory(self) -> None:
        for step in self._steps:
            step.stop("the GPU's memory ran short" * step.has_graphs)

    def release(self) -> None:
        """Hold no model and no GPU memory."""
        for step in self._steps:
            step.release()

    def close(self) -> None:
        while self._steps:
            self._steps.pop().stop()
        self._seen.clear()
