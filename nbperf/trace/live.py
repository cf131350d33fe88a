"""Reading a finished torch.profiler recording into the event table."""

from __future__ import annotations

import re
from typing import Any

from nbperf.trace.events import EventTable, Kind
from nbperf.trace.flops import FORMULAS

LAYER_PREFIX, MARK_PREFIX = "nbperf::layer::", "nbperf::mark::"
_RUNTIME = re.compile(r"(cuda|cu|hip)[A-Z]")
_BYTES = re.compile(r'"bytes": ?(\d+)')
_TRACER_OWN = re.compile(
    r"Activity Buffer Request|Runtime Triggered Module Loading|Lazy Function Loading|Command Buffer Full|Unrecognized"
    r"|Instrumentation|Buffer Flush|Resource$|Driver Compiler|\[OutOfMemory\]|(Stream|Context|Event) (Sync|Wait)"
)


def _classify(name: str, event: Any, on_gpu: bool) -> Kind | None:
    if _TRACER_OWN.match(name):
        return None
    if name == "[memory]":
        return Kind.MEMORY
    if event.is_user_annotation():
        return None if on_gpu else Kind.ANNOTATION
    if on_gpu:
        return Kind.COPY if name.startswith("Memcpy") else Kind.FILL if name.startswith("Memset") else Kind.KERNEL
    if name.startswith("nbperf::"):
        return Kind.LAYER if name.startswith(LAYER_PREFIX) else Kind.MARK
    return Kind.RUNTIME if _RUNTIME.match(name) else Kind.OPERATOR


def _flops(formula: Any, event: Any) -> float:
    try:
        return float(formula(event.shapes(), event.concrete_inputs()))
    except (IndexError, TypeError, ValueError):  # Shapes were not recorded, or the tensors are nested.
        return 0.0


def read(result: Any) -> EventTable:
    """Every call on a raw event crosses into C++, so each kind is asked only for what it has."""
    names: list[str] = []
    known: dict[tuple[str, int], tuple[int, Kind | None, Any]] = {}
    rows: list[tuple[Any, ...]] = []
    for event in result.events():
        name, device = event.name(), int(event.device_type())
        entry = known.get((name, device))
        if entry is None:
            formula = FORMULAS.get(name[6:]) if name.startswith("aten::") else None
            entry = known[name, device] = len(names), _classify(name, event, device != 0), formula
            names.append(name.removeprefix(LAYER_PREFIX).removeprefix(MARK_PREFIX))
        index, kind, formula = entry
        if kind is None:
            continue
        timed = index, kind, event.start_ns(), event.duration_ns()
        if kind <= Kind.MARK:
            flops = _flops(formula, event) if formula else 0.0
            rows.append((*timed, event.start_thread_id(), event.correlation_id(), 0, event.sequence_nr(), flops))
        elif kind is Kind.MEMORY:
            rows.append((*timed, event.device_index() if device else -1, 0, 0, -1, event.nbytes()))
        else:
            size = (
                _BYTES.search(event.metadata_json()) if kind is Kind.COPY and hasattr(event, "metadata_json") else None
            )
            links = event.correlation_id(), event.linked_correlation_id()
            rows.append((*timed, event.device_resource_id(), *links, -1, int(size[1]) if size else 0))
    return EventTable.of(names, rows)
