"""The findings of tc_check: one small function each, listed in ``RULES``."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbperf.core import units
from nbperf.core.findings import Finding, Where
from nbperf.core.frameworks import Framework
from nbperf.core.gpus import Gpu
from nbperf.tensorcores import predict
from nbperf.tensorcores.data import CheckData, Op
from nbperf.tensorcores.work import Work

_LEAST_FLOPS, _LEAST_TIME = 0.03, 0.01
_MOST_SIZES = 3
#: Layers narrower than this, such as a ten-class head or an RGB stem, are not the author's to choose.
_NARROWEST = 32


class Row(NamedTuple):
    op: Op
    work: Work
    where: Where
    weight_sizes: frozenset[int]


@dataclass(frozen=True)
class Check:
    data: CheckData
    rows: Sequence[Row]
    gpu: Gpu
    framework: Framework | None
    new_tf32_api: bool

    def share(self, rows: Sequence[Row]) -> float:
        """Of the GPU's time where that was measured, else of the matrix FLOPs."""
        timed = self.data.time_share(sum(row.op.gpu_s or 0.0 for row in rows))
        return sum(row.op.flops for row in rows) / (self.data.flops or 1.0) if timed is None else timed

    def matter(self, rows: Sequence[Row]) -> bool:
        return self.share(rows) >= (_LEAST_FLOPS if self.data.matrix_time_share is None else _LEAST_TIME)

    def finding(self, code: str, rows: Sequence[Row], message: str, fix: str) -> tuple[float, Finding]:
        """``{share}`` in the message stands for what the rows amount to."""
        whole = "the matrix FLOPs" if self.data.matrix_time_share is None else "the GPU's time"
        by_place: dict[Where, float] = {}
        for row in rows:
            by_place[row.where] = by_place.get(row.where, 0.0) + (row.op.gpu_s or row.op.flops)
        seconds = sum(row.op.gpu_s or 0.0 for row in rows) / max(1, self.data.steps or 1) or None
        text = message.replace("{share}", f"{units.percent(self.share(rows))} of {whole}")
        return self.share(rows), Finding(code, text, max(by_place, key=by_place.__getitem__), fix, seconds)

    def mixed_precision(self) -> str:
        dtype = "bfloat16" if self.gpu.takes("bfloat16") else "float16"
        own = self.framework.precision_fix(dtype) if self.framework else ""
        scaling = "" if dtype == "bfloat16" else '\n# and scale the loss with torch.amp.GradScaler("cuda")'
        return own or f'with torch.autocast("cuda", dtype=torch.{dtype}):\n    ...  # forward pass and loss{scaling}'


Ranked = Iterator[tuple[float, Finding]]


def nothing_to_use(check: Check) -> Ranked:
    if not check.rows:
        message = "There is no matrix product or convolution here, so neither Tensor Cores nor TF32 can help."
        yield 1.0, Finding("no-matmul", message, fix="%%profile_fit  # shows where the time goes instead")
    elif not check.gpu.has_tensor_cores:
        message = (
            f"The {check.gpu.name} has no Tensor Cores. Half precision saves memory there, and padding gains nothing."
        )
        yield 1.0, Finding("no-tensor-cores", message, fix="%%tc_check --gpu T4  # predicts for a card that has them")


def tf32_off(check: Check) -> Ranked:
    rows = [row for row in check.rows if row.op.tensor_cores is False and row.op.reason == predict.TF32_OFF]
    # A tiny product takes its time in launching, which TF32 does not shorten.
    if rows and check.matter(rows) and sum(row.op.flops for row in rows) >= _LEAST_TIME * check.data.flops:
        by_cudnn = [row for row in rows if row.work.family in ("convolution", "rnn")]
        switches = {
            False: ('torch.set_float32_matmul_precision("high")', "torch.backends.cudnn.allow_tf32 = True"),
            True: (
                'torch.backends.cuda.matmul.fp32_precision = "tf32"',
                'torch.backends.cudnn.fp32_precision = "tf32"',
            ),
        }[check.new_tf32_api]
        fix = "\n".join(line for line, due in zip(switches, (len(by_cudnn) < len(rows), by_cudnn), strict=True) if due)
        message = (
            "TF32 is off, so float32 operators that make up {share} use no Tensor Cores. "
            "TF32 keeps float32's range with fewer digits, which training rarely notices."
        )
        yield check.finding("tf32-off", rows, message, fix)


def unsupported_dtype(check: Check) -> Ranked:
    for dtype, code in (("float32", "no-autocast"), ("bfloat16", "bfloat16-unsupported")):
        rows = [row for row in check.rows if row.op.reason == predict.UNSUPPORTED.format(dtype)]
        if rows and check.matter(rows):
            message = (
                f"Operators in {dtype} make up {{share}}, and get no Tensor Cores on the {check.gpu.name}. "
                "Use float16, with loss scaling."
            )
            yield check.finding(code, rows, message, check.mixed_precision())


def padded(size: int, multiple: int) -> int:
    """A large size goes up to a whole tile, which costs it next to nothing."""
    step = 64 if size > 4096 else multiple
    return -(-size // step) * step


def misaligned(check: Check) -> Ranked:
    using = [row for row in check.rows if row.op.tensor_cores]
    by_size: dict[int, list[Row]] = {}
    for row in using:
        for size in row.work.odd_widths:
            # Only a weight's size is advised on: the others are a batch or a sequence length.
            own = size in row.weight_sizes if row.where.layer else not row.work.batched and size in row.work.sizes[1:]
            if own and size >= _NARROWEST and not (row.op.backward and not row.where.layer):
                by_size.setdefault(size, []).append(row)
    for size, rows in sorted(by_size.items(), key=lambda pair: -check.share(pair[1]))[:_MOST_SIZES]:
        if check.matter(rows):
            multiple = rows[0].work.multiple
            wider = padded(size, multiple)
            message = (
                f"The size {size:,} is not a multiple of {multiple}, so operators that make up {{share}} get slow "
                f"Tensor Core kernels. Pad it to {wider:,}. That changes the weight's shape, so old "
                "checkpoints will not load as they are."
            )
            fix = f"# Build the layer with {wider} in place of {size}."
            if any("lm_head" in row.where.layer for row in rows):
                fix = f"model.resize_token_embeddings({wider})  # then build the optimizer again"
            yield check.finding("misaligned", rows, message, fix)
    views = [row for row in using if row.work.offset]
    if views and check.matter(views):
        message = (
            "An operand is a view that starts off a 16-byte boundary, so operators that make up {share} get "
            "slow kernels."
        )
        yield check.finding("misaligned", views, message, "x = x.contiguous()  # or slice at a multiple of 8")


RULES: tuple[Callable[[Check], Ranked], ...] = (nothing_to_use, tf32_off, unsupported_dtype, misaligned)


def findings(check: Check) -> tuple[Finding, ...]:
    found = [pair for rule in RULES for pair in rule(check)]
    return tuple(finding for _, finding in sorted(found, key=lambda pair: -pair[0]))
