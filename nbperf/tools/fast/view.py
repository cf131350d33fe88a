"""What a fast report shows."""

from __future__ import annotations

import math

from nbperf.allocations import view as allocations
from nbperf.measure import stats
from nbperf.report import units
from nbperf.report.blocks import Block, Cell, Column, Figure, Figures, Table, Text
from nbperf.tools.fast.data import FastData

#: Savings come from a few timings each, and can be off by this share.
_MARGIN = 0.3
_MOST_DECLINED = 8
_NOTICEABLE = 1.05


def speedups(data: FastData) -> tuple[float, float, float]:
    """The estimate, between the ends of its range."""
    low, middle, high = sorted(data.plain_s(trust) / data.wall_s for trust in (1 - _MARGIN, 1, 1 + _MARGIN))
    return low, middle, math.inf if data.saved_more else high


def headline(data: FastData) -> str:
    if data.out_of_memory:
        return allocations.headline(data.out_of_memory)
    opening = {"finished": "The cell took", "interrupted": "Interrupted after", "failed": "The cell failed after"}
    took = f"{opening[data.ending]} {units.seconds(data.wall_s)}."
    if not data.applied:
        return f"{took} It ran as written" + ("." if data.declined else ": no speed-up would have paid in that time.")
    low, speedup, high = speedups(data)
    if stats.verdict(low, high) != "faster" or speedup < _NOTICEABLE:
        return f"{took} That is about as long as it would have taken as written{', or less' * data.saved_more}."
    plain, gain = units.seconds(data.plain_s()), f"{units.digits(speedup, 2)}× as fast"
    if data.saved_more:
        return f"{took} As written it would have taken about {plain} or longer, so that is an estimated {gain} or more."
    return (
        f"{took} As written it would have taken about {plain}, so that is an estimated {gain} ({low:.1f}–{high:.1f})."
    )


def blocks(data: FastData) -> list[Block]:
    shown: list[Block] = allocations.blocks(data.out_of_memory) if data.out_of_memory else []
    if data.applied:
        saved = [
            Figure(f"Saved in {door}", units.seconds(s), "An estimate.") for door, s in data.saved_s.items() if s > 0
        ]
        spent = Figure("Spent on checks", units.seconds(data.spent_s), "Part of the time taken.")
        rows = [
            [Cell(each.name), Cell(each.target), Cell(f"{each.since_step:,}", each.since_step)] for each in data.applied
        ]
        columns = [Column("Applied"), Column("To", "code"), Column("From step", "number")]
        shown += [
            Figures([Figure("Steps", f"{data.steps:,}"), *saved, spent]),
            Table(columns, rows, sortable=False, text_rows=20),
        ]
    for each in data.declined[:_MOST_DECLINED]:
        place = f" See {str(each.where).removesuffix(': ' + each.where.text)}: `{each.where.text}`" * bool(
            each.where.text
        )
        shown.append(Text(f"No {each.name} for `{each.target}`: {each.reason}.{place}", quiet=not place))
    if (more := len(data.declined) - _MOST_DECLINED) > 0:
        shown.append(Text(f"The report's `declined` has {more} more.", quiet=True))
    return shown
