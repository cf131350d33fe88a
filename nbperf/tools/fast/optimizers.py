"""The optimizer's door. It stands where ``step`` hands over its tensors, so the optimizer itself stays as it is."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from time import perf_counter as clock
from typing import Any

import torch

from nbperf._compat import cuda, modes, updates
from nbperf._compat.patching import Patches
from nbperf._compat.updates import Lists
from nbperf.errors import describe
from nbperf.speedups.graphs.update_graph import UpdateGraph
from nbperf.tools.fast.ledger import OPTIMIZERS, Ledger

#: So many updates are timed as written, of which the first is cold, and so many are then timed with the speed-up.
_PLAIN_STEPS, _TIMED_STEPS = 5, 7
_MOST_GROUPS = 1024


class _Group:
    def __init__(self, ledger: Ledger, name: str, function: Callable[..., Any]) -> None:
        self._ledger, self._name, self._function = ledger, name, function
        self._label = "fused optimizer" if name in updates.FUSED else "graphed optimizer"
        self._quick: Callable[..., bool] | None = updates.FUSED.get(name, lambda: UpdateGraph(function))()
        self._plain_times: list[float] = []
        self._times: list[float] = []
        self._plain_s = 0.0

    def _give_up(self, reason: str) -> None:
        self._quick = None
        self._ledger.decline(self._label, self._name, reason)

    def _step_quickly(self, lists: Lists, options: dict[str, Any]) -> bool:
        if self._quick is None or not self._plain_s:
            return False
        began = clock()
        try:
            if not self._quick(self._name, lists, options):
                return False
        except (RuntimeError, TypeError) as error:  # Kernels check their arguments before they change any.
            self._give_up(f"torch refused it ({describe(error, 120)})")
            return False
        self._ledger.saved_s[OPTIMIZERS] += self._plain_s - (seconds := clock() - began)
        if len(self._times) < _TIMED_STEPS:
            self._times.append(seconds)
            self._ledger.apply(self._label, self._name)
            # On a GPU, the host's time may be a wait for earlier work.
            if len(self._times) == _TIMED_STEPS and lists[0][0].is_cpu and min(self._times) > self._plain_s:
                self._give_up("it was no faster")
        return True

    def step(self, lists: Lists, options: dict[str, Any]) -> None:
        if not self._step_quickly(lists, options):
            began = clock()
            self._function(*lists, **options)
            if not self._plain_s:
                self._plain_times.append(clock() - began)
                if len(self._plain_times) == _PLAIN_STEPS:
                    self._plain_s = statistics.median_low(self._plain_times[1:])


class OptimizerDoor:
    def __init__(self, ledger: Ledger, is_open: Callable[[], bool]) -> None:
        self._ledger, self._is_open = ledger, is_open
        self._groups: dict[tuple[str, int, int], _Group] = {}

    def install(self, patches: Patches) -> None:
        for module, name in updates.functions():
            patches.wrap(module, name, functools.partial(self._standing_in, name))
        patches.wrap(*updates.ENTER_LABEL, updates.without_idle_labels)

    def release(self) -> None:
        self._groups.clear()

    def _standing_in(self, function: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def update(*lists: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling() or not (self._is_open() and updates.is_plain(lists, options)):
                return original(*lists, **options)
            if not modes.is_ordinary() or (lists[0][0].is_cuda and cuda.is_capturing()):
                return original(*lists, **options)
            name = updates.optimizer_name(function, options)
            key = name, id(lists[0][0]), len(lists[0])
            if key not in self._groups:
                if len(self._groups) >= _MOST_GROUPS:
                    self.release()
                self._groups[key] = _Group(self._ledger, name, original)
            return self._groups[key].step(lists, options)

        return update
