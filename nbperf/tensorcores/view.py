"""What a tc_check report shows."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbperf.core import units
from nbperf.render import blocks as b
from nbperf.render.blocks import Block, Cell, Column, Table, Text
from nbperf.tensorcores.data import CheckData, Op
from nbperf.trace import kernels

_VERDICTS = {
    True: ("yes", "on Tensor Cores", b.GREEN),
    False: ("no", "off them", b.ORANGE),
    None: ("unknown", "unknown", b.GREY),
}
_MOST_ROWS = 400


def _time(ops: Sequence[Op]) -> float:
    return sum(op.gpu_s or 0.0 for op in ops)


def headline(data: CheckData) -> str:
    if not data.ops:
        return (
            "No matrix operator ran, so Tensor Cores have nothing to do."
            if data.steps is not None
            else "This model has no matrix layer, so Tensor Cores have nothing to do."
        )
    share = data.flop_share(True)
    amount = "None" if share == 0 else "All" if share > 1 - 1e-9 else units.percent(share)
    unknown = (
        f" Another {units.percent(data.flop_share(None))} ran in unknown kernels." if data.flop_share(None) else ""
    )
    if any(op.evidence == "measured" for op in data.ops):
        timed = data.time_share(_time([op for op in data.ops if op.tensor_cores]))
        time = f". These took {units.percent(timed)} of the GPU's time" if timed else ""
        return f"{amount} of the matrix FLOPs are in operators that used the {data.gpu}'s Tensor Cores{time}.{unknown}"
    card = f"the {data.gpu}" + " (assumed)" * (data.basis == "assumed")
    return f"Predicted for {card}: {amount.lower()} of the matrix FLOPs would run on Tensor Cores."


def _layers(ops: Sequence[Op]) -> Cell:
    """Identical layers under one name, such as ``blocks.*.mlp.fc1 (12)``."""
    names = list(dict.fromkeys(op.module or op.where or "outside any layer" for op in ops))
    if len(names) == 1:
        return Cell(names[0][-100:])
    parts = [re.split(r"(\d+)", name) for name in names]
    pattern = "".join(options[0] if len(set(options)) == 1 else "*" for options in zip(*parts, strict=True))
    return Cell(
        f"{pattern[-100:]} ({len(names)})" if pattern != "*" else units.listing(names), hint=units.listing(names, 16)
    )


def _table(data: CheckData) -> Table:
    groups: dict[object, list[Op]] = {}
    for op in data.ops:
        key = (
            re.sub(r"\d+", "0", op.module) or op.where,
            op.op,
            op.shapes,
            op.dtype,
            op.backward,
            op.tensor_cores,
            op.reason,
        )
        groups.setdefault(key, []).append(op)
    timed, steps = _time(data.ops), max(1, data.steps or 1)
    columns = [
        Column("Layer", "code"),
        Column("Operator", "term"),
        Column("Shapes", "term"),
        Column("dtype"),
        Column("GPU time", "number", "In a step.")
        if timed
        else Column("FLOPs", "number", "The share of the matrix FLOPs."),
        Column("Tensor Cores"),
        *[Column("Kernel", "code")] * bool(timed),
    ]
    rows = []
    for ops in sorted(groups.values(), key=lambda ops: (-_time(ops), -sum(op.flops for op in ops)))[:_MOST_ROWS]:
        first, flops = ops[0], sum(op.flops for op in ops)
        work = f"{units.flops(flops / steps)} in {units.count(sum(op.calls for op in ops) / steps, 'call')} a step"
        if timed:
            cost = Cell(units.seconds(_time(ops) / steps or None), _time(ops), _time(ops) / timed, work)
        else:
            cost = Cell(units.percent(flops / data.flops), flops, flops / data.flops, work)
        verdict = _VERDICTS[first.tensor_cores][0]
        verdict += "" if first.reason == first.dtype else f": {first.reason}"
        verdict += " (predicted)" * (bool(timed) and first.evidence == "predicted")
        names = [kernels.short_name(name) for name in first.kernels]
        kernel = Cell(
            names[0][:34] + "…" * (len(names[0]) > 34) if names else units.MISSING, hint="\n".join(names)[:600]
        )
        operator = first.op.removesuffix("_backward") + ", backward" * first.backward
        rows.append(
            [
                _layers(ops),
                Cell(operator),
                Cell(first.shapes),
                Cell(first.dtype),
                cost,
                Cell(verdict),
                *[kernel] * bool(timed),
            ]
        )
    cut = f" (the top {_MOST_ROWS} of {len(groups):,})" if len(groups) > _MOST_ROWS else ""
    return Table(columns, rows, f"Matrix operators{cut}", text_rows=12)


def blocks(data: CheckData) -> list[Block]:
    if not data.ops:
        return []
    steps = max(1, data.steps or 1)
    parts = [
        b.Part(label, data.flop_share(verdict), units.flops(data.flop_share(verdict) * data.flops / steps), colour)
        for verdict, (_, label, colour) in _VERDICTS.items()
    ]
    shown: list[Block] = [b.Stack("Matrix FLOPs" + " in a step" * bool(data.steps), parts)]
    if data.matrix_time_share is not None:
        rest = units.percent(1 - data.matrix_time_share)
        shown.append(
            Text(
                f"Verdicts are from the kernels that ran. {rest} of the GPU's time went to other work than "
                "matrix operators.",
                quiet=True,
            )
        )
    return [*shown, _table(data)]
