"""What has been spent on speed-ups and what they have saved, which decides what may be spent next."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from time import perf_counter as clock
from types import FrameType
from typing import NamedTuple

from msgspec import structs

from nbperf._compat import graphs
from nbperf.observe.discovery import Discovery
from nbperf.observe.frameworks import Frameworks
from nbperf.observe.loop_length import planned_passes
from nbperf.observe.usercode import Place, frames, is_user_file, place_in
from nbperf.observe.workload import Workload
from nbperf.report.findings import Where
from nbperf.speedups.data.draws import Streams
from nbperf.tools.fast.data import Applied, Declined

#: The share of a cell's time that may go into models which turn out not to gain, and that which may go into all.
UNSURE, LIKELY = 0.03, 0.15
#: This share of the savings may be spent again.
_REINVESTED = 0.5
_MOST_ENTRIES = 200
MODELS, OPTIMIZERS, LOADERS = "models", "optimizers", "loaders"


class Ledger:
    """With a GPU, ``allowance_s`` may be spent on any cell. Loops outside ``base`` are not the cell's."""

    def __init__(self, workload: Workload, frameworks: Frameworks, allowance_s: float, base: FrameType | None) -> None:
        self._workload, self._frameworks, self._allowance_s, self._base = workload, frameworks, allowance_s, base
        self.began = clock()
        self.spent_s = self._horizon_s = 0.0
        #: The part of ``spent_s`` that has led to nothing.
        self.wasted_s = 0.0
        self.saved_s = dict.fromkeys((MODELS, OPTIMIZERS, LOADERS), 0.0)
        #: Whether a pass did without starting the workers that its loader would have.
        self.spared_workers = False
        self.updates = self.backwards = self.calls = 0
        self.applied: dict[tuple[str, str], Applied] = {}
        #: By the calls that it is about. For what is applied, the calls that still use it.
        self._declined: dict[tuple[str, str], dict[str, Declined]] = {}
        self._users: dict[tuple[str, str], set[str]] = {}

    @property
    def steps(self) -> int:
        return self.updates or self.backwards or self.calls

    @property
    def elapsed_s(self) -> float:
        return clock() - self.began

    def plain_clock(self) -> float:
        """The time at which the cell as written would be where this one is."""
        return clock() - self.spent_s + sum(self.saved_s.values())

    def affords(self, cost_s: float, horizon_s: float = 0.0, *, unsure: bool = False) -> bool:
        """``horizon_s`` is how long the cell is known to take. What is ``unsure`` may lead to no speed-up at all."""
        self._horizon_s = max(self._horizon_s, horizon_s, self.elapsed_s)
        free_s = self._allowance_s * graphs.started() + _REINVESTED * sum(self.saved_s.values()) - cost_s
        if unsure and self.wasted_s > free_s + UNSURE * self._horizon_s:
            return False
        return self.spent_s <= free_s + LIKELY * self._horizon_s

    def mentions(self, words: set[str]) -> bool:
        """Whether the code that is running, or a function of the user's that it names, has one of these words."""
        workloads = [self._workload, *map(Workload.of_frame, self.running())]
        return any(not words.isdisjoint(Discovery(each).words) for each in workloads)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        began, before = clock(), self.spent_s
        try:
            yield
        finally:
            self.spent_s = before + clock() - began

    def _stack(self) -> list[FrameType]:
        """Without the caller's frame: holding that list, it would keep itself and the user's variables alive."""
        found = []
        for frame in frames(sys._getframe(2)):
            found.append(frame)
            if frame is self._base:
                break
        return found

    def running(self) -> list[FrameType]:
        """The frames of the user's code in this cell."""
        return [each for each in self._stack() if is_user_file(each.f_code.co_filename)]

    def planned(self) -> tuple[int, int]:
        """How often the caller's line is to run by the user's loops, and the steps that a trainer is to make."""
        with self.spending():
            stack, streams = self._stack(), Streams()
            by_loops = planned_passes([each for each in stack if is_user_file(each.f_code.co_filename)])
            if streams.moved():  # A sampler's `__len__` may run the sampler.
                streams.restore()
            modules = {each.module.__name__: each for each in self._frameworks()}
            own = ((modules.get(each.f_globals.get("__name__", "")), each) for each in stack)
            steps = (framework.planned_steps(each.f_locals.get("self")) for framework, each in own if framework)
            return by_loops, max(steps, default=0)

    def place(self) -> Place | None:
        """The innermost line of the user's that is running."""
        return place_in((frame, frame.f_lineno) for frame in self._stack())

    def apply(self, name: str, target: str, calls: str = "") -> None:
        """``calls`` tells a model's training from its evaluation, each of which has speed-ups of its own."""
        if (key := (name, target)) not in self.applied and len(self.applied) < _MOST_ENTRIES:
            self.applied[key], self._users[key] = Applied(name, target, self.steps + 1), set()
        if key in self._users:
            self._users[key].add(calls)

    def decline(self, name: str, target: str, reason: str, place: Place | None = None, calls: str = "") -> None:
        users = self._users.get(key := (name, target), set())
        was_in_use = calls in users
        users.discard(calls)
        if was_in_use and not users and self.applied[key].since_step > self.steps > 0:  # It has served no step.
            del self.applied[key], self._users[key]
        elif was_in_use and self.steps:
            reason = f"from step {self.steps + 1:,} on, {reason}"
        if calls not in self._declined.get(key, ()) and len(self._declined) < _MOST_ENTRIES:
            where = self._workload.where(*place) if place else Where()
            self._declined.setdefault(key, {})[calls] = Declined(name, target, reason, where)

    def take_back(self, name: str, target: str, calls: str) -> None:
        """That it was declined."""
        self._declined.get((name, target), {}).pop(calls, None)

    @property
    def declined(self) -> tuple[Declined, ...]:
        """A reason names its calls where others still use the speed-up, or do without it for another."""
        found = []
        for key, by_calls in self._declined.items():
            is_partial = len(set(by_calls.values())) > 1 or self._users.get(key, set()) - by_calls.keys()
            for calls, each in by_calls.items():
                found.append(structs.replace(each, reason=f"in {calls}, " * bool(calls and is_partial) + each.reason))
        return tuple(dict.fromkeys(found))


class Entries(NamedTuple):
    """What the ledger is told about one kind of call of one model."""

    ledger: Ledger
    target: str
    calls: str

    def apply(self, name: str) -> None:
        self.ledger.apply(name, self.target, self.calls)

    def decline(self, name: str, reason: str, place: Place | None = None) -> None:
        self.ledger.decline(name, self.target, reason, place, self.calls)

    def take_back(self, name: str) -> None:
        self.ledger.take_back(name, self.target, self.calls)
