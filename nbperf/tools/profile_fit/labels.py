"""Which phase an activity belongs to. A model's call is training or evaluation by what follows it."""

from __future__ import annotations

import sys
from typing import Any

import torch

from nbperf.observe import watch
from nbperf.observe.watch import Watcher
from nbperf.profiles import phases
from nbperf.profiles.facts import Site
from nbperf.tools.profile_fit.batch_lines import batch_lines
from nbperf.tools.profile_fit.clock import GAP, UNDECIDED, PhaseClock, Position
from nbperf.tools.profile_fit.inspector import Inspector
from nbperf.tools.profile_fit.lines import LineFollower

LABELS = {
    watch.FETCH: phases.DATA,
    watch.PREPARE: phases.DATA,
    watch.CALL: phases.FORWARD,
    watch.STEP_CODE: phases.FORWARD,
    watch.EVALUATION_CODE: phases.EVALUATION,
    watch.BACKWARD: phases.BACKWARD,
    watch.UPDATE: phases.OPTIMIZER,
    watch.CLOSURE: GAP,
    watch.OPTIMIZER_AID: phases.OPTIMIZER,
    watch.COMPILE: phases.COMPILE,
    watch.TRANSFER: phases.TRANSFER,
    watch.GPU_WAIT: phases.GPU_WAIT,
}


class CallLabels:
    def __init__(self, watcher: Watcher, clock: PhaseClock, lines: LineFollower, inspector: Inspector) -> None:
        self._watcher, self._clock, self._lines, self._inspector = watcher, clock, lines, inspector
        #: The lines that have been studied, each with whether for a model's call or a backward pass.
        self.sites: set[tuple[Position, bool]] = set()
        #: The models whose calls no backward pass has followed yet, with the site of those that kept gradients.
        self.undecided: dict[int, Site | None] = {}
        #: Whether the inspector has been shown the current batch.
        self.has_counted = False

    def study_site(self, position: Position, is_call: bool) -> Position:
        """On a line's first model call or backward: follow the functions around it, and find what feeds it."""
        self.sites.add((position, is_call))
        frames = self._lines.adopt(sys._getframe())
        calls = {key[0] for key, was_call in self.sites if was_call and key}
        for frame in frames:
            filename = frame.f_code.co_filename
            # After another model's call, what a line reads is that model's output and no batch.
            first = is_call and not self.undecided and not self.has_counted
            lines = batch_lines(filename, frame.f_lineno, follow_names=first)
            self._clock.data_lines |= {(filename, line) for line in lines} - calls
        position = self._lines.position(sys._getframe())
        self.sites.add((position, is_call))
        return position

    def of_call(self, module: torch.nn.Module, arguments: Any, weighted: bool) -> int:
        enclosing, inspector = self._clock.current[0], self._inspector
        trains = torch.is_grad_enabled() and (module.training or not weighted)
        if weighted and id(module) in self.undecided and (trains or not torch.is_grad_enabled()):
            self.settle_untrained()
        if not self.has_counted and (weighted or not self._watcher.steps.lead_has_weights):
            self.has_counted = True
            inspector.batch(module, arguments)
        if enclosing == phases.FORWARD or (trains and (weighted or not self.undecided)):
            return phases.FORWARD
        with_gradients = weighted and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        inspector.facts.evaluation = inspector.facts.evaluation or inspector.here()
        self.undecided[id(module)] = Site(inspector.here()) if with_gradients else None
        return phases.EVALUATION if enclosing == phases.EVALUATION else UNDECIDED

    def settle_untrained(self, own_batch: bool = False) -> None:
        facts = self._inspector.facts
        if own_batch:
            self._inspector.evaluated()
        for site in filter(None, self.undecided.values()):
            facts.evaluation_with_gradients = facts.evaluation_with_gradients or site
            facts.evaluation_with_gradients.calls += 1
        self.undecided.clear()
        self.has_counted = False
        self._clock.settle_untrained(own_batch)

    def settle_trained(self) -> None:
        self.undecided.clear()
        self.has_counted = False
        self._inspector.used()
        self._clock.settle_trained()

    def finish(self) -> None:
        facts = self._inspector.facts
        for site in filter(None, self.undecided.values()):
            facts.evaluation_with_gradients = facts.evaluation_with_gradients or site
