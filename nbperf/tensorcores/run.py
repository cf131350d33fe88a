"""From observed or scanned operators to verdicts and a report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbperf._compat import cuda, dynamo, flags
from nbperf.core import gpus, hardware, units
from nbperf.core.errors import describe as describe_error
from nbperf.core.findings import Where
from nbperf.core.frameworks import Framework
from nbperf.core.gpus import Gpu
from nbperf.tensorcores import describe, rules
from nbperf.tensorcores.collect import Collector, Sighting, origin_of
from nbperf.tensorcores.data import CheckData, Op
from nbperf.tensorcores.predict import predict
from nbperf.tensorcores.report import TensorCoreReport
from nbperf.trace import kernels

_ASSUMED = "A100"
Deliver = Callable[[TensorCoreReport], None]


@dataclass(frozen=True)
class _Card:
    gpu: Gpu
    basis: Any
    notes: tuple[str, ...] = ()


def _card(named: Gpu | None, device: torch.device) -> _Card:
    if torch.cuda.is_available() and not torch.version.hip:
        index = device.index if device.type == "cuda" else next(iter(cuda.devices_in_use()), 0)
        name = torch.cuda.get_device_name(index)
        present = gpus.known(name) or gpus.by_capability(name, torch.cuda.get_device_capability(index))
        if named is None or named == present:
            return _Card(present, "in use")
    if named is not None:
        return _Card(named, "named")
    why = "There is no NVIDIA GPU here"
    if device.type == "mps" or torch.version.hip:
        maker = "Apple" if device.type == "mps" else "AMD"
        why = f"nbperf knows the shapes and dtypes below, but not what this {maker} GPU's matrix units make of them"
    return _Card(
        gpus.find(_ASSUMED), "assumed", (f"{why}, so an {_ASSUMED} is assumed. Choose a card with `--gpu T4`.",)
    )


def _row(sighting: Sighting, card: _Card, layer_name: Callable[[tuple[str, str]], str]) -> rules.Row:
    work, origin = sighting.work, sighting.origin
    predicted, reason = predict(work, card.gpu)
    verdict: bool | None = predicted
    measured = bool(sighting.kernels) and card.basis == "in use"
    if measured:
        verdicts = {kernels.uses_tensor_cores(name) for name in sighting.kernels}
        verdict = True if True in verdicts else None if None in verdicts else False
        if verdict is not predicted:
            reason = {
                None: "an unknown kernel",
                True: "its kernel uses them",
                False: "the library chose a kernel without them",
            }[verdict]
    if measured and verdict and kernels.uses_tensor_cores(sighting.kernels[0]) is False:
        reason = "but not in its longest kernel"
    module = layer_name(origin.place) if origin.place else ""
    calls = max(1, round(sighting.calls))
    op = Op(
        module,
        work.op,
        work.shapes,
        work.dtype,
        float(round(work.flops * sighting.calls)),
        verdict,
        "measured" if measured else "predicted",
        reason,
        sighting.backward,
        calls,
        sighting.kernels if measured else (),
        sighting.gpu_s * calls if measured and sighting.gpu_s else None,
        str(origin.where),
    )
    return rules.Row(op, work, Where(layer=module) if module else origin.where, origin.weight_sizes)


def _report(
    rows: Iterable[rules.Row],
    card: _Card,
    device: torch.device,
    steps: int | None,
    notes: Iterable[str],
    framework: Framework | None = None,
    matrix_time_share: float | None = None,
) -> TensorCoreReport:
    rows = list(rows)
    data = CheckData(tuple(row.op for row in rows), card.gpu.name, card.basis, steps, matrix_time_share)
    found = rules.findings(rules.Check(data, rows, card.gpu, framework, flags.uses_new_tf32_api()))
    return TensorCoreReport(data, found, hardware.environment(device), (*(card.notes if rows else ()), *notes))


def _notes(collector: Collector, card: _Card, device: torch.device) -> Iterator[str]:
    watcher = collector.watcher
    if watcher.stopped:
        yield f"Stopped after {units.count(watcher.steps.count, 'step')}: the rest of the cell did not run."
    if watcher.steps.count > (collector.observed_steps or 0):
        yield (
            f"The first {units.count(collector.observed_steps or 0, 'step')} were observed. The rest ran at full speed."
        )
    if collector.saw_compiled:
        yield "Compiled code ran eagerly while it was observed. Compiled, it may pad sizes or choose other kernels."
    if collector.sightings and device.type == "cuda" and card.basis == "in use" and collector.gpu_s is None:
        yield (
            "GPU tracing is unavailable (CUPTI did not start, or another profiler runs), so the verdicts are predicted."
        )
    if collector.overflowed:
        yield (
            f"The cell has more than {len(collector.sightings):,} different operators and shapes. Later ones "
            "are left out."
        )
    if fault := collector.fault or watcher.fault:
        yield f"nbperf failed to read part of the run ({describe_error(fault)}), so operators may be missing."


def _observed(collector: Collector, named: Gpu | None) -> TensorCoreReport:
    discovery = collector.watcher.discovery
    device = collector.device or discovery.device()
    card = _card(named, device)
    rows = (_row(sighting, card, discovery.layer_name) for sighting in collector.sightings.values())
    share = collector.matrix_gpu_s / collector.gpu_s if collector.gpu_s and card.basis == "in use" else None
    notes = _notes(collector, card, device)
    return _report(rows, card, device, collector.observed_steps, notes, collector.watcher.framework, share)


def observe(collector: Collector, named: Gpu | None, deliver: Deliver, preview: Deliver | None) -> None:
    """Run the workload once. The user's exception is raised again unchanged, after a report on what was seen."""
    if preview is not None:
        collector.on_observed = lambda: preview(_observed(collector, named))
    try:
        with collector.running():
            for statement in collector.workload.statements:
                collector.watcher.run(statement)
    except BaseException:
        try:
            if collector.sightings:
                deliver(_observed(collector, named))
        except Exception as fault:
            warnings.warn(f"nbperf could not report on what ran ({describe_error(fault)}).", stacklevel=2)
        raise
    deliver(_observed(collector, named))


def scan(model: nn.Module, named: Gpu | None) -> TensorCoreReport:
    weight = next(model.parameters(), None)
    device = weight.device if weight is not None else torch.device("cpu")
    card = _card(named, device)
    rows = []
    for name, layer in model.named_modules():
        origin = origin_of(layer, (type(model).__name__, dynamo.plain_layer_name(name)))
        rows += [
            _row(Sighting(work, origin, False, 1), card, lambda place: place[1] or place[0])
            for work in describe.of_layer(layer)
        ]
    note = (
        "The model was scanned, not run: dtypes are those of its weights, FLOPs are for one row or position, and "
        "autocast, attention and products in its own code are not seen. %%tc_check above a step sees them."
    )
    return _report(rows, card, device, None, [note])
