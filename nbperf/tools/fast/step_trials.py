"""Recording and timing one step's graph, and a second one with branches where that may be faster."""

from __future__ import annotations

import contextlib
from time import perf_counter as clock
from typing import NamedTuple

import torch

from nbperf._compat import cuda, graph_streams
from nbperf.speedups.calls import Unfit
from nbperf.speedups.graphs.branches import MOST_HELD_BYTES
from nbperf.speedups.graphs.step_audit import Recorder, StepAudit
from nbperf.speedups.graphs.step_graph import Pass, StepGraph
from nbperf.speedups.guard.call_trace import Strayed
from nbperf.tools.fast.run_state import RunState
from nbperf.tools.fast.trials import Timing, timed

#: Branches are tried in the hope of saving this share of the wait for the GPU, and have to gain this much.
_HOPED_SHARE, _BRANCH_GAIN = 0.25, 1.1
#: Operators that take longer on average fill the GPU on their own.
_SMALL_OPERATOR_S = 5e-6
#: About what a recording with branches takes, against one without.
_BRANCH_COST = 2
_TIMED_REPLAYS = 3


class _Recorded(NamedTuple):
    graph: StepGraph
    timing: Timing


def _branches_may_pay(without: Timing, operators: int, passes: int, cost_s: float) -> bool:
    wait_s = without.total_s - without.launch_s
    return without.launch_s < wait_s < _SMALL_OPERATOR_S * operators and _HOPED_SHARE * wait_s * passes > cost_s


def _branches_gain(without: Timing, with_branches: Timing) -> bool:
    """They can take longer to launch, which is all that a loop gets that never waits for the GPU."""
    saved_s, added_s = without.total_s - with_branches.total_s, with_branches.launch_s - without.launch_s
    return with_branches.total_s * _BRANCH_GAIN < without.total_s and saved_s > added_s


def _timing(graph: StepGraph, audit: StepAudit, one: Pass) -> Timing:
    found = []
    for _ in range(_TIMED_REPLAYS):
        with audit.trial(one) as own:
            found.append(timed(graph, own))
    return min(found)


class StepTrials:
    def __init__(self, shared: RunState) -> None:
        self._memory, self._ledger = shared.memory, shared.ledger
        self._may_branch = True

    def _record(self, record: Recorder, audit: StepAudit, one: Pass, device: torch.device, branches: bool) -> _Recorded:
        before = self._memory.bytes
        with self._memory.counting(device):
            graph = record(branches)
        return _Recorded(graph, _timing(graph, audit, one)._replace(bytes=self._memory.bytes - before))

    def best_graph(self, audit: StepAudit, one: Pass, passes_left: int) -> tuple[StepGraph, Timing]:
        """It has no effect, and may raise ``Unfit`` or ``Strayed``."""
        assert audit.guard is not None
        device, memory, before = (one.inputs or audit.guard.tensors)[0].device, self._memory, self._memory.bytes
        if not memory.has_room(device, cuda.reserved_and_allocated(device.index)[0] - before):
            raise Unfit("it would take too much of the GPU's memory")
        record, began = audit.recorder(one), clock()
        best = self._record(record, audit, one, device, branches=False)
        cost_s, began = _BRANCH_COST * (clock() - began), clock()
        if not (
            self._may_branch
            and _branches_may_pay(best.timing, audit.operators, passes_left, cost_s)
            and self._ledger.affords(cost_s, unsure=True)
            and memory.has_room(device, graph_streams.COUNT * best.timing.bytes + MOST_HELD_BYTES)
        ):
            return best
        with contextlib.suppress(Exception, Strayed):  # The first graph serves then.
            other = self._record(record, audit, one, device, branches=True)
            best = other if _branches_gain(best.timing, other.timing) else best
            del other
        memory.give_back(memory.bytes - before - best.timing.bytes)
        self._may_branch = best.graph.has_branches
        self._ledger.wasted_s += 0.0 if self._may_branch else clock() - began
        return best
