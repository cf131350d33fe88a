"""A bounded number of bars that show a window on a time axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbperf.trace import kernels
from nbperf.trace.events import Rows, Span, uncovered
from nbperf.trace.summary import Lane

PHASE_LANE, OPERATOR_LANE, IDLE_LANE = "Host phase", "Operators", "GPU idle"
_MOST_BARS = 3000
_MOST_STREAMS = 4
_SHORTEST_IDLE_NS = 10_000
_Bars = list[tuple[int, int, str]]


def _thinned(bars: _Bars) -> _Bars:
    """Join short neighbours until few enough are left. A bar that is long enough to see stays as it is."""
    if len(bars) <= _MOST_BARS:
        return bars
    grain = 2 * (bars[-1][1] - bars[0][0]) / _MOST_BARS
    joined: _Bars = []
    for start, end, label in bars:
        if joined and end - joined[-1][0] <= grain:
            first, last, before = joined.pop()
            joined.append((first, max(end, last), label if label == before else "several short events"))
        else:
            joined.append((start, end, label))
    return joined


def lanes(
    names: Sequence[str], spans: Sequence[Span], operators: Rows, work: Rows
) -> tuple[tuple[Lane, ...], tuple[str, ...]]:
    """The lanes, and the labels that their bars refer to."""
    origin = spans[0].start
    used = {*np.unique(operators["name"]).tolist(), *np.unique(work["name"]).tolist()}
    short = {i: kernels.short_name(names[i].removeprefix("autograd::engine::evaluate_function: ")) for i in used}

    def bars(rows: Rows) -> _Bars:
        columns = (rows[column].tolist() for column in ("start", "duration", "name"))
        return [(start, start + duration, short[name]) for start, duration, name in zip(*columns, strict=True)]

    found = {PHASE_LANE: [(span.start, span.end, span.phase) for span in spans], OPERATOR_LANE: bars(operators)}
    streams, counts = np.unique(work["lane"], return_counts=True)
    for stream in sorted(streams[np.argsort(-counts)][:_MOST_STREAMS]):
        found[f"GPU stream {stream}"] = bars(work[work["lane"] == stream])
    if len(work):
        fresh = work[uncovered(work) > 0]
        free = np.concatenate(([origin], fresh["start"] + fresh["duration"]))
        busy = np.concatenate((fresh["start"], [spans[-1].end]))
        longest = np.sort(np.argsort(free - busy)[:_MOST_BARS])
        gaps = zip(free[longest].tolist(), busy[longest].tolist(), strict=True)
        found[IDLE_LANE] = [(start, end, "idle") for start, end in gaps if end - start >= _SHORTEST_IDLE_NS]
    labels: dict[str, int] = {}
    result = tuple(
        Lane(
            name,
            tuple(
                (
                    round((start - origin) * 1e-9, 7),
                    round((end - start) * 1e-9, 7),
                    labels.setdefault(text, len(labels)),
                )
                for start, end, text in _thinned(each)
            ),
        )
        for name, each in found.items()
    )
    return result, tuple(labels)
