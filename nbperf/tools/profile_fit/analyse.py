"""From a session's recordings to a report."""

from __future__ import annotations

import ast
import collections
import inspect
import linecache
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch

from nbperf.errors import describe
from nbperf.hardware import gpus, machine
from nbperf.observe.steps import StepKind
from nbperf.observe.usercode import file_label
from nbperf.profiles import calltree, profiler_cost, samples, series
from nbperf.profiles.data import Listing, ProfileData, PythonCalls, SourceLine, Window
from nbperf.profiles.facts import Generation, HotLine, Leak, Site
from nbperf.profiles.phases import EVALUATION, FORWARD, PHASES
from nbperf.profiles.recordings import Recordings
from nbperf.profiles.report import ProfileReport
from nbperf.profiles.rules.run import Run
from nbperf.profiles.rules.table import findings
from nbperf.report import units
from nbperf.report.environment import Environment
from nbperf.report.findings import Where
from nbperf.speedups.compiling import compile_code
from nbperf.tools.profile_fit import hot_lines, sampler
from nbperf.tools.profile_fit.collect import Session
from nbperf.trace import communication

_MOST_LINES = 400
_MOST_LISTINGS = 6


def _token_rates(found: Generation | None) -> tuple[float | None, float | None]:
    """From the calls that no profiler saw, where there are any."""
    if found is None:
        return None, None
    prompts = [each for each in found.prompts if not each[2]] or found.prompts
    tokens, seconds = found.decoded[0] if found.decoded[0][0] else found.decoded[1]
    return sum(each[0] for each in prompts) / sum(each[1] for each in prompts), tokens / seconds


class Assembler:
    """Builds a session's report, in mid-run or at its end. The windows are analysed once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._analysed: tuple[object, object] | None = None
        self._window: Window | None = None
        self._python: PythonCalls | None = None
        self._recordings = Recordings()
        self._faults: list[str] = []
        self._environment: Environment | None = None

    def _analyse(self, device: torch.device, trained: bool) -> None:
        session = self._session
        operators, python = session.windows.kept_operators, session.windows.kept_python
        if self._analysed is not None and self._analysed[0] is operators and self._analysed[1] is python:
            return
        self._analysed = operators, python
        try:
            analysis = operators.analyse(trained) if operators else None
            if operators and analysis:
                index = -1 if device.type != "cuda" else device.index or 0
                summary = analysis.summary(index, operators.memory_before.get(index, 0))
                if summary.upload_bytes is None and operators.uploaded:  # Older torch does not give a copy's size.
                    summary = msgspec.structs.replace(summary, upload_bytes=operators.uploaded)
                self._window = Window(operators.first, operators.steps, summary, communication.measure(analysis))
                self._recordings = Recordings(analysis)
            if python:
                stats = python.stats()
                graph = calltree.CallGraph(
                    stats, python.qualified_names(), session.workload.cell, device.type == "cuda"
                )
                self._python = PythonCalls(python.first, python.steps, graph.tree(), graph.functions())
                self._recordings = self._recordings._replace(stats=stats)
        except Exception as error:
            self._faults.append(
                f"nbperf could not analyse its recording ({describe(error)}). The phases are not affected."
            )

    def _line_times(self, kept_share: float) -> dict[tuple[str, int], float]:
        """Each line's time with that of the functions that it calls."""
        times: dict[tuple[str, int], float] = collections.defaultdict(float)
        for lines, scale in zip(self._session.clock.lines, (1.0, kept_share), strict=True):
            for position, seconds in lines.items():
                for line in set(position):
                    times[line] += seconds * scale
        return times

    def _listings(self, times: dict[tuple[str, int], float]) -> Iterator[Listing]:
        workload = self._session.workload
        # A cell's first line is the magic.
        first, title = (1, file_label(workload.filename)) if workload.is_script else (2, "This cell")
        whole = workload.filename, first, len(linecache.getlines(workload.filename))
        spans = {whole: title} if workload.statements else {}
        for code in self._session.lines.drivers.values():
            if code.co_filename != workload.filename or not workload.statements:
                numbers = [line for _, _, line in code.co_lines() if line]
                timed = [line for line in numbers if (code.co_filename, line) in times]
                # Of the file or function around a `with` block, only the block.
                own = (
                    timed if code.co_filename == workload.filename and id(code) in self._session.outermost else numbers
                )
                if timed:
                    name = f"{code.co_name}()" if code.co_flags & inspect.CO_OPTIMIZED else file_label(code.co_filename)
                    spans[code.co_filename, min(own), max(own)] = name
        for (filename, first, last), title in list(spans.items())[:_MOST_LISTINGS]:
            numbers = list(range(first, last + 1))
            if len(numbers) > _MOST_LINES:
                numbers = sorted(sorted(numbers, key=lambda n: -times.get((filename, n), 0.0))[:_MOST_LINES])
            lines = (
                SourceLine(n, linecache.getline(filename, n).rstrip()[:200], times.get((filename, n), 0.0))
                for n in numbers
            )
            yield Listing(title, tuple(lines))

    def _samples_per_step(self) -> float | None:
        facts, steps = self._session.inspector.facts, self._session.watcher.steps
        sources = sorted((each for each in facts.sources if not each.evaluation_s), key=lambda each: -each.calls)
        sizes = [source.batch_size for source in sources or facts.sources if source.batch_size]
        if facts.sequence_first and not sizes:
            return None
        # Sequence-first and packed inputs do not have the batch as their first dimension, but the loader knows it.
        rows = facts.batches * sizes[0] if sizes and facts.most_rows not in sizes and facts.batches > 2 else facts.rows
        if steps.cycle > 1:  # One batch goes through several models and updates.
            return (rows and (sizes[0] if sizes else facts.most_rows) / steps.cycle) or None
        return rows / facts.steps if rows and facts.steps else None

    def _where(self, filename: str, line: int) -> Where:
        codes = (code for code in self._session.lines.drivers.values() if code.co_filename == filename)
        function = next((code.co_name for code in codes if any(line == each[2] for each in code.co_lines())), "")
        return self._session.workload.where(filename, line, function)

    def _inside(self, line: tuple[str, int]) -> HotLine | None:
        samples = self._session.sampler.where(lambda each: each.during == sampler.OUTSIDE and line in each.position)
        return hot_lines.hot_line(samples, self._session.workload)

    def _complete_facts(self, times: dict[tuple[str, int], float]) -> None:
        session = self._session
        facts, framework = session.inspector.facts, session.watcher.framework
        discovery = session.watcher.discovery
        model = next(iter(discovery.models()), None)
        name = "model" if model is None else discovery.variable(model)
        facts.graphs_fix = compile_code(name, model, {"mode": "reduce-overhead"}, framework)
        facts.dynamic_fix = compile_code(name, model, {"dynamic": True}, framework)
        if timed := [line for line in session.clock.data_lines if line in times]:
            line = max(timed, key=times.__getitem__)
            facts.slowest_data_line, facts.hot_data_line = self._where(*line), self._inside(line)
        if idle := set().union(*session.clock.elsewhere).difference(*session.clock.working):
            line = max(idle, key=times.__getitem__)
            facts.slowest_other_line = Site(self._where(*line), seconds=times[line])
            facts.hot_other_line = self._inside(line)
        samples = session.sampler.where
        loading = samples(lambda each: each.during == sampler.WORKER)
        # Without a line of the user's inside the loader, the sample shows the loop's own.
        loading = loading or [
            (each._replace(place=None) if each.place and each.place[:2] in each.position else each, seconds)
            for each, seconds in samples(lambda each: each.during == sampler.LOADING)
        ]
        facts.hot_loading_line = hot_lines.hot_line(loading, session.workload)
        generation = session.needless.generation
        facts.generation = generation.facts if generation.is_generating else None
        if grower := session.growth.grower:
            where = session.workload.where(*grower.place) if grower.place else Where()
            source = ast.unparse(grower.statement) if grower.statement else ""
            facts.leak = Leak(
                grower.name, grower.bytes_a_step, grower.keeps_graphs, grower.on_gpu, where, source, grower.scalars
            )
        if framework is not None:
            own = samples(lambda each: each.during == sampler.OUTSIDE)
            facts.framework, facts.framework_function = framework.name, hot_lines.busiest_function(own)
            facts.output_share, facts.quiet_fix = hot_lines.output_share(own), framework.quiet_fix
            inner = [
                (each._replace(place=None) if each.place and each.place[:2] in each.position[-1:] else each, s)
                for each, s in own
            ]
            facts.hot_other_line = facts.hot_other_line or hot_lines.hot_line(inner, session.workload)
            facts.workers_fix, facts.lasting_fix = framework.workers_fix, framework.lasting_fix
            facts.pin_fix, facts.fused_fix = framework.pin_fix, framework.fused_fix

    def _notes(self, data: ProfileData) -> Iterator[str]:
        session, steps = self._session, self._session.watcher.steps
        if data.ended == "stopped":
            yield (
                f"Stopped after {units.count(data.steps, 'step')}: the rest of the code did not run, nor did a "
                "trainer's final callbacks and checkpoint."
            )
        elif session.stop_after and data.steps > session.stop_after:
            yield (
                "The run was not stopped early: its code seemed about to train, and calls before training are no steps."
            )
        untrained = data.steps and steps.kind is StepKind.CALL and not steps.settled
        if untrained:
            yield "The code mentions training, but no backward pass ran. So a step here is one call of the model."
        if not data.clean and untrained:
            yield "The phases include the profiler's overhead, since it was waiting for training to begin."
        elif not data.clean and data.steps:
            yield (
                "With so few steps, the phases include the profiler's overhead and the first step's warm-up. "
                "Run ten steps or more for clean figures and the Python call tree."
            )
        if session.clock.own_s > 0.05 * data.wall_s:
            own = units.seconds(session.clock.own_s)
            if not session.clock.sets_own_work_apart:
                yield f"The phases include {own} of nbperf's own bookkeeping, since the loop makes many small calls."
            elif session.clock.own_s > 0.1 and session.clock.true_share == 1:
                yield (
                    f"The loop makes many small calls, and timing them slowed it. {own} of that counts as `overhead`. "
                    "The rest is mixed into the other phases, so a step is shorter without nbperf."
                )
        if session.windows.is_putting_off and data.steps > 3:
            yield "Recording a warm step, with its many calls, would take longer than this run. `--active 1` does so."
        if (unplaced_s := session.fast_clock.unplaced_s + session.calibration.unplaced_s) > 0.01 * data.wall_s:
            pause = units.seconds(unplaced_s)
            yield (
                f"A pause of {pause} came between very fast steps, where lines are not followed. It counts as `other`."
            )
        if session.workload.is_script and not data.steps:
            yield "Processes that the script starts are not seen. Launch ranks with `torchrun -m nbperf profile`."
        if steps.cycle > 1:
            yield f"Optimizers take turns here. Each update is a step, so one pass of the loop is {steps.cycle} steps."
        if session.watcher.fault is not None:
            yield (
                f"nbperf's clock failed in mid-run ({describe(session.watcher.fault)}), so the figures are incomplete."
            )
        yield from (*session.windows.problems, *self._faults)

    def report(self, ended: Any, error: BaseException | None = None) -> ProfileReport:
        session = self._session
        failure, first = session.memory.explain(error)
        steps, clock = session.watcher.steps, session.clock
        device, trained = session.watcher.discovery.device(), steps.kind is not StepKind.CALL
        self._analyse(device, trained)
        rows, outside = clock.series.rows(), np.array(clock.outside)
        for phases in (rows.T, outside) if not trained else ():
            phases[FORWARD] += phases[EVALUATION]
            phases[EVALUATION] = 0
        rows[:, series.LONGEST] = np.maximum(rows[:, series.LONGEST], profiler_cost.step_times(rows))
        timed = profiler_cost.phase_times(rows, outside.tolist())
        warm = rows[timed.warmup :]
        times = self._line_times(timed.kept_share)
        self._complete_facts(times)
        environment = self._environment = self._environment or machine.environment(device)
        precision, card = session.inspector.facts.precision, gpus.known(environment.gpu or "")
        peak = card and {"float32": card.fp32, "tf32": card.tf32, "float16": card.fp16, "bfloat16": card.fp16}.get(
            precision
        )
        prefill_rate, decoding_rate = _token_rates(session.inspector.facts.generation)
        data = ProfileData(
            steps=steps.count,
            step_kind=steps.kind.name.lower(),  # type: ignore[arg-type]
            ended=ended,
            phases=dict(zip(PHASES, timed.totals.tolist(), strict=True)),
            step_phases=dict(zip(PHASES, timed.rate.tolist(), strict=True)),
            clean=timed.clean,
            samples_per_step=self._samples_per_step(),
            series=samples.of_steps(rows, timed.warmup),
            series_phases=samples.phases_of_steps(rows),
            listings=tuple(self._listings(times)),
            window=self._window,
            python=self._python,
            precision=precision,
            peak_flops=peak * 1e12 if card and peak and (precision == "float32" or card.takes(precision)) else None,
            phase_samples=samples.of_phases(warm[warm[:, series.RECORDED] == 0]),
            out_of_memory=failure,
            prefill_rate=prefill_rate,
            decoding_rate=decoding_rate,
        )
        found = *first, *findings(Run(data, session.inspector.facts, environment))
        notes = tuple(self._notes(data))
        return ProfileReport(data, found, environment, notes, _recordings=self._recordings._replace(rows=rows))
