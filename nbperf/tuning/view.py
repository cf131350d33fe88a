"""What a tune report shows."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterator

from nbperf.core import stats, units
from nbperf.render import blocks as b
from nbperf.render.blocks import Block, Cell, Column, Figure, Tab, Table, Text
from nbperf.tuning.data import Sameness, Trial, TuneData

#: An interval narrower than this is no sign of noise.
_PRECISE = 0.05


def _with_interval(ratio: float | None, interval: tuple[float, float] | None) -> str:
    return f"{units.ratio(ratio)} ({units.interval(*interval)})" if interval else units.MISSING


def _lost_in_noise(trial: Trial) -> bool:
    return trial.status == "no gain" and (trial.speedup or 0) > 1.1


def headline(data: TuneData) -> str:
    interrupted = data.ending == "interrupted"
    if data.moves:
        times = (
            f"{units.interval(*data.speedup_interval)}; {units.seconds(data.original_s)} → "
            f"{units.seconds(data.tuned_s)} a step"
        )
        subject = "Interrupted. The best cell so far" if interrupted else "The tuned cell"
        same = "trains" if data.sameness and data.sameness.original_losses else "computes"
        measures = data.sameness.measures if data.sameness else ()
        telling = [each.what for each in measures if each.telling]
        if telling == ["losses"] and len(measures) > 1:
            check = ", and has the same losses in a short check"
        elif telling:
            check = f", and {same} the same in a short check"
        else:
            check = f". A short check cannot tell if it {same} the same"
        return f"{subject} is {units.ratio(data.speedup)} as fast ({times}){check}."
    step = f" A step takes {units.seconds(data.original_s)}." if data.original_s else ""
    if interrupted:
        return f"Interrupted before anything had helped, so the cell is unchanged.{step}"
    if data.samples:
        return f"The best candidate was not clearly faster on fresh samples, so the cell is unchanged.{step}"
    if any(map(_lost_in_noise, data.trials)):
        return f"The timings were too noisy to show a gain, so the cell is unchanged. Try a larger `--budget`.{step}"
    if any(trial.status == "kept" and trial.reason for trial in data.trials):
        return f"Only a loss of precision made this cell faster, and by little, so it is unchanged.{step}"
    short = " within the budget" * any("budget" in trial.reason for trial in data.trials)
    return f"Nothing made this cell faster{short}, so it is unchanged.{step}"


def _diff(data: TuneData) -> b.Diff:
    old, new, lines = data.original.strip("\n").split("\n"), data.code.strip("\n").split("\n"), []
    for kind, old_start, old_end, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        lines += [("-", line) for line in old[old_start:old_end] if kind != "equal"]
        lines += [(" " if kind == "equal" else "+", line) for line in new[start:end]]
    return b.Diff(lines, data.code)


def _gains(data: TuneData) -> Table:
    most = max(math.log(max(gain.speedup, 1.001)) for gain in data.gains)
    rows = [
        [
            Cell(gain.move),
            Cell(units.ratio(gain.speedup), gain.speedup, math.log(max(gain.speedup, 1.0)) / most),
            Cell(units.interval(*gain.speedup_interval)),
        ]
        for gain in sorted(data.gains, key=lambda gain: -gain.speedup)
    ]
    columns = [
        Column("Move"),
        Column(
            "Gain", "number", "With the move against without it. Gains overlap, so they need not multiply to the whole."
        ),
        Column(f"{stats.CONFIDENCE:.0%} interval", "number"),
    ]
    return Table(columns, rows, "What each move gained", sortable=False, text_rows=20)


def _change(trial: Trial) -> str:
    return " + ".join(trial.added) or f"without {trial.dropped[0]}"


def _result(trial: Trial) -> str:
    slower = trial.speedup_interval is not None and stats.verdict(*trial.speedup_interval) == "slower"
    if not trial.added and trial.speedup:
        if trial.status == "kept":
            return f"dropped: {trial.reason or 'it adds nothing'}"
        if slower:
            return "it is needed"
        low, high = trial.speedup_interval or (0.0, math.inf)
        return "stays: it gains a little, if anything" if high - low < _PRECISE else "stays: too noisy to tell"
    if trial.status == "no gain" and slower:
        return "slower"
    if _lost_in_noise(trial):
        return "too noisy to tell"
    return trial.status + f": {trial.reason}" * bool(trial.reason)


def _trials(data: TuneData) -> Table:
    columns = [
        Column("Change"),
        Column("Result"),
        Column("Step", "number"),
        Column("Speed-up", "number", "Against the best before it."),
    ]
    rows = [
        [
            Cell(_change(trial), hint=", ".join(trial.moves)),
            Cell(_result(trial).replace("`", "")),
            Cell(units.seconds(trial.median_s), trial.median_s),
            Cell(_with_interval(trial.speedup, trial.speedup_interval), trial.speedup),
        ]
        for trial in data.trials
    ]
    return Table(columns, rows, text_rows=40)


def _sameness(check: Sameness) -> Iterator[Block]:
    reference = "the original in float64" if check.in_float64 else "the original"
    rows = [
        [
            each.what,
            f"{each.error:.2g}",
            f"{each.allowed:.2g}",
            "the same" if each.telling else "cannot tell",
        ]
        for each in check.measures
        if each.error is not None
    ]
    columns = [
        Column("Compared"),
        Column("Difference", "number", f"Relative, from {reference}."),
        Column("Allowed", "number", "A few times what rounding does to the original."),
        Column("Result"),
    ]
    yield Table(
        columns,
        rows,
        f"From one snapshot, over {units.count(check.steps, 'step')}, against {reference}",
        sortable=False,
    )
    curves = (("original", check.original_losses, b.ORANGE, "circle"), ("tuned", check.tuned_losses, b.BLUE, "line"))
    series = []
    for label, losses, colour, style in curves:
        points = [(number, loss) for number, loss in enumerate(losses, 1) if loss is not None]
        series.append(b.Series(label, points, colour, style, [f"{label}, batch {n}: {loss:.5g}" for n, loss in points]))
    if all(each.points for each in series):
        ends = " and ".join(f"{each.points[-1][1]:.5g} ({each.label})" for each in series)
        yield b.Plot("", "batch", "loss", series, f"The last losses are {ends}.")
    loose = "The model draws random numbers, which differ between kernels, so the check is a loose one. " * check.random
    yield Text(
        f"{loose}A few steps cannot prove that a long run ends at the same accuracy, or that nothing overflows later. "
        "Compare one full run before you rely on it.",
        quiet=True,
    )


def blocks(data: TuneData) -> list[Block]:
    shown: list[Block] = []
    tabs = [Tab("Trials", [_trials(data)])] if data.trials else []
    if data.moves:
        pays = f"{units.count(data.break_even, 'step')}" if data.break_even else units.MISSING
        figures = [
            Figure("One-time cost", units.seconds(data.one_time_s), "Set-up, compiling and warming up."),
            Figure("Break-even", pays, "The steps after which that has paid for itself."),
            Figure("Tuning took", f"{units.seconds(data.spent_s)} of {units.seconds(data.budget_s)}"),
        ]
        shown += [_diff(data), b.Figures(figures), *([_gains(data)] if data.gains else [])]
        parts = [b.Code(data.setup_code.strip("\n"), "Run once")] * bool(data.setup_code)
        tabs = [
            *([Tab("Trains the same", list(_sameness(data.sameness)))] if data.sameness else []),
            *tabs,
            Tab("As two cells", [*parts, b.Code(data.step_code.strip("\n"), "In the cell's place")], in_text=False),
        ]
    for trial in data.trials:
        if trial.status in ("rejected", "failed", "skipped") and trial.added:
            shown.append(Text(f"{trial.status.capitalize()} {_change(trial)}: {trial.reason.rstrip('.')}.", quiet=True))
        elif trial.status == "kept" and trial.reason:
            shown.append(Text(f"Left out {trial.dropped[0]}: {trial.reason}.", quiet=True))
    return [*shown, *([b.Tabs(tabs)] if tabs else [])]
