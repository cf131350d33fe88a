"""The tools from Python. The ``run_*`` functions are the same tools for the magics, which bring a cell.

Each tool is imported when it is first used, since all of them together take half a second.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import nn

from nbperf import integrations
from nbperf.errors import NbperfError
from nbperf.hardware import gpus
from nbperf.observe.workload import Workload
from nbperf.report.progress import Progress, silent

if TYPE_CHECKING:
    from nbperf.profiles.report import ProfileReport
    from nbperf.report.base import Shown
    from nbperf.report.blocks import Page
    from nbperf.tools.compile_bench.report import CompileBenchReport
    from nbperf.tools.fast.report import FastReport
    from nbperf.tools.fast.run import Session as FastSession
    from nbperf.tools.memory.report import MemoryReport
    from nbperf.tools.optimize.report import OptimizeReport
    from nbperf.tools.profile_fit.windows import Schedule
    from nbperf.tools.tc_check.report import TensorCoreReport
    from nbperf.tools.tune.report import TuneReport

Model = TypeVar("Model")
Result = TypeVar("Result")


def _step_limit(steps: int | None) -> int | None:
    if steps is not None and (type(steps) is not int or steps < 1):
        raise NbperfError(f"steps must be a whole number of at least 1, not {steps!r}.")
    return steps


def _call(function: Any, args: Sequence[object]) -> Workload:
    if not callable(function):
        raise NbperfError(f"Expected a model or a function, not a {type(function).__name__}.")
    return Workload.of_call(function, *args)


def run_compile_bench(
    workload: Workload, deliver: Callable[[CompileBenchReport], None], progress: Progress = silent, **options: Any
) -> None:
    from nbperf.tools.compile_bench import run as bench
    from nbperf.tools.compile_bench.options import Options

    bench.compile_bench(workload, Options(**options), integrations.imported, progress, deliver)


def compile_bench(
    fn: Callable[..., object],
    *inputs: object,
    mode: str | Sequence[str] = "default",
    backend: str | Callable[..., Any] = "inductor",
    dynamic: bool | None = None,
    fullgraph: bool = False,
    cold: bool = False,
    budget: float = 10.0,
) -> CompileBenchReport:
    """Time ``fn(*inputs)`` eagerly and compiled, then roll back all that it changed.

    The models that it calls are compiled or, where it calls none, the function itself.
    """
    options = {"mode": mode, "backend": backend, "dynamic": dynamic, "fullgraph": fullgraph, "cold": cold}
    reports: list[CompileBenchReport] = []
    run_compile_bench(_call(fn, inputs), reports.append, silent, names=(), budget=budget, **options)
    return reports[0]


def compile(
    model: Model,
    *,
    mode: str | None = None,
    backend: str | Callable[..., Any] = "inductor",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    options: dict[str, Any] | None = None,
) -> Model:
    """Compile a model in place, and return it. Its checkpoints keep their keys.

    Of a LightningModule, its inner networks are compiled; of a DeepChem model, the network that it wraps.
    """
    from nbperf.speedups.compiling import compile_in_place
    from nbperf.tools.compile_bench.options import check_compile_options

    check_compile_options(mode or "default", backend)
    arguments = {"mode": mode, "backend": backend, "fullgraph": fullgraph, "dynamic": dynamic, "options": options}
    compile_in_place(model, integrations.imported(), arguments)
    return model


def optimize(
    model: nn.Module, example_inputs: object, *, backend: str | Callable[..., Any] = "inductor", budget: float = 3.0
) -> OptimizeReport:
    """Simplify a copy of a model for inference with FX passes, and time it beside eager and ``torch.compile``.

    ``example_inputs`` is a tensor, or a tuple or list of the model's arguments. The copy is the report's ``model``.
    """
    from nbperf.tools.compile_bench.options import check_budget, check_compile_options
    from nbperf.tools.optimize import run as optimizing

    if not isinstance(model, nn.Module):
        raise NbperfError(f"nbperf.optimize takes a torch.nn.Module, not a {type(model).__name__}.")
    check_compile_options("default", backend)
    check_budget(budget)
    inputs = tuple(example_inputs) if isinstance(example_inputs, (tuple, list)) else (example_inputs,)
    return optimizing.optimize(model, inputs, backend, budget)


def run_tc_check(
    workload: Workload,
    deliver: Callable[[TensorCoreReport], None],
    *,
    gpu: str | None,
    steps: int | None,
    progress: Progress = silent,
    preview: Callable[[TensorCoreReport], None] | None = None,
) -> None:
    from nbperf.tools.tc_check import run as tensorcores

    named = None if gpu is None else gpus.find(gpu)
    tensorcores.observe(
        workload,
        integrations.imported,
        deliver,
        named=named,
        stop_after=_step_limit(steps),
        progress=progress,
        preview=preview,
    )


def scan(model: object, *, gpu: str | None) -> TensorCoreReport:
    from nbperf.tools.tc_check import run as tensorcores

    # A trainer's wrapper keeps its network under one of these names.
    found = (
        each
        for each in (model, getattr(model, "model", None), getattr(model, "module_", None))
        if isinstance(each, nn.Module)
    )
    module = next(found, None)
    if module is None:
        raise NbperfError(
            f"Only a torch.nn.Module can be scanned, not a {type(model).__name__}. To run code, use %%tc_check."
        )
    return tensorcores.scan(module, None if gpu is None else gpus.find(gpu), integrations.imported)


def tc_check(
    model_or_fn: object, *inputs: object, gpu: str | None = None, steps: int | None = None
) -> TensorCoreReport:
    """Run ``model_or_fn(*inputs)`` once and judge its matrix operators. A model without inputs is scanned, not run."""
    if not inputs and (isinstance(model_or_fn, nn.Module) or not callable(model_or_fn)):
        return scan(model_or_fn, gpu=gpu)
    reports: list[TensorCoreReport] = []
    run_tc_check(_call(model_or_fn, inputs), reports.append, gpu=gpu, steps=steps)
    return reports[0]


def run_tune(
    workload: Workload,
    deliver: Callable[[TuneReport], None],
    progress: Progress = silent,
    *,
    budget: float,
    exact: bool,
    gpu: str | None,
) -> None:
    from nbperf.tools.compile_bench.options import check_budget
    from nbperf.tools.tune import run as tuning

    check_budget(budget)
    options = tuning.Options(budget, bool(exact), None if gpu is None else gpus.find(gpu))
    tuning.tune(workload, options, integrations.imported, progress, deliver)


def tune(
    fn: Callable[..., object], *inputs: object, budget: float = 180.0, exact: bool = False, gpu: str | None = None
) -> TuneReport:
    """Find what makes ``fn(*inputs)`` faster from outside, then roll back all that it changed.

    The report's ``code`` sets that up and makes the call, by the names that the caller has for things.
    An interrupt gives the best so far.
    """
    from nbperf.tools.tune.function_as_cell import as_cell

    _call(fn, inputs)
    caller = sys._getframe(1)
    workload = as_cell(fn, inputs, {**caller.f_globals, **caller.f_locals})
    reports: list[TuneReport] = []
    try:
        run_tune(workload, reports.append, budget=budget, exact=exact, gpu=gpu)
    except KeyboardInterrupt:
        if not reports:
            raise
    return reports[0]


def graphed(fn: Callable[..., Any] | None = None, *, max_graphs: int = 4) -> Any:
    """Run a step function as one CUDA graph. Use it as a decorator, with or without arguments.

    Every call makes exactly one step. The first few for each shape of input run as they are, and later ones are
    replayed. Where a replay could differ from a real call, the function runs as it is, and a warning says why.
    The wrapper's ``status`` has ``graphs``, ``replays`` and ``reasons``.
    """
    from nbperf.speedups.graphs import stepper

    if type(max_graphs) is not int or max_graphs < 1:
        raise NbperfError(f"max_graphs must be a whole number of at least 1, not {max_graphs!r}.")
    if fn is None:
        return functools.partial(graphed, max_graphs=max_graphs)
    if not callable(fn):
        raise NbperfError(f"nbperf.graphed takes a function, not a {type(fn).__name__}.")
    return stepper.wrap(fn, max_graphs)


def run_memory(namespace: Mapping[str, Any], *, free: bool) -> MemoryReport:
    from nbperf.tools.memory.run import survey

    return survey(namespace, free=free)


def memory(*, free: bool = False) -> MemoryReport:
    """List what holds host and GPU memory now, under the caller's names.

    ``free`` first releases the last traceback's frames and torch's caches. It never touches a variable or an output.
    """
    caller = sys._getframe(1)
    own = caller.f_locals
    return run_memory(own if own is caller.f_globals else {**caller.f_globals, **own}, free=bool(free))


def run_setup_check() -> Shown:
    from nbperf.tools.setup.run import check_setup

    return check_setup()


def _schedule(**options: Any) -> Schedule:
    from nbperf.tools.profile_fit.windows import Schedule

    return Schedule(**{name: value for name, value in options.items() if value is not None})


def run_profile_fit(
    workload: Workload,
    deliver: Callable[[ProfileReport], None],
    *,
    steps: int | None,
    progress: Progress = silent,
    preview: Callable[[ProfileReport], None] | None = None,
    live: Callable[[Page], None] | None = None,
    before: Callable[[], None] = lambda: None,
    **schedule: Any,
) -> None:
    """``before`` is called once the options have been checked."""
    from nbperf.tools.profile_fit import run as fit
    from nbperf.tools.profile_fit.collect import Session

    session = Session(
        workload,
        _schedule(**schedule),
        stop_after=_step_limit(steps),
        frameworks=integrations.imported,
        progress=progress,
    )
    before()
    with fit.profiling(session, deliver, preview, live):
        for statement in workload.statements:
            session.run(statement)


class _Block(Generic[Result]):
    """A tool around the body of a ``with`` block."""

    def __init__(self) -> None:
        self._reports: list[Result] = []
        self._running: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    @property
    def report(self) -> Result:
        if not self._reports:
            raise NbperfError("There is no report until the with block has ended.")
        return self._reports[-1]

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        running, self._running = self._running, contextlib.nullcontext()
        return bool(running.__exit__(kind, error, traceback))


class profile_fit(_Block["ProfileReport"]):
    """Profile the body of a ``with`` block. Afterwards, also after an exception, ``report`` has the result.

    ``steps`` ends the block early. The torch.profiler window opens after ``wait`` and ``warmup`` steps and
    covers ``active``. ``memory`` adds peak memory by phase and each operator's allocations.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        wait: int = 3,
        warmup: int = 1,
        active: int | None = None,
        memory: bool = False,
    ) -> None:
        self._steps, self._schedule = (
            _step_limit(steps),
            _schedule(wait=wait, warmup=warmup, active=active, memory=memory),
        )
        super().__init__()

    def __enter__(self) -> profile_fit:
        from nbperf.tools.profile_fit import run as fit
        from nbperf.tools.profile_fit.collect import Session

        frame = sys._getframe(1)
        session = Session(
            Workload.of_frame(frame),
            self._schedule,
            stop_after=self._steps,
            frameworks=integrations.imported,
            progress=silent,
            frame=frame,
        )
        self._running = fit.profiling(session, self._reports.append)
        self._running.__enter__()
        return self


def _speeding_up(
    workload: Workload,
    base: FrameType | None,
    deliver: Callable[[FastReport], None],
    progress: Progress,
    exact: bool,
    gpu: str | None,
) -> contextlib.AbstractContextManager[FastSession]:
    from nbperf.tools.fast import run

    card = None if gpu is None else gpus.find(gpu)
    session = run.Session(workload, integrations.imported, base, exact=bool(exact), gpu=card, progress=progress)
    return run.running(session, deliver, only_if_applied=base is None)


def run_fast(
    workload: Workload,
    deliver: Callable[[FastReport], None],
    *,
    exact: bool,
    gpu: str | None,
    progress: Progress = silent,
) -> None:
    with _speeding_up(workload, sys._getframe(), deliver, progress, exact, gpu) as session:
        for each in workload.statements:
            each.run_code(session.adopt(each.code, workload.namespace)) if each.run_code and each.code else each.run()


class fast(_Block["FastReport"]):
    """Make the body of a ``with`` block end sooner. Afterwards, also after an exception, ``report`` says how.

    ``exact`` keeps the precision and every random stream. ``gpu`` names a card whose precision to keep to.
    """

    def __init__(self, *, exact: bool = False, gpu: str | None = None) -> None:
        super().__init__()
        self._options = exact, gpu

    def __enter__(self) -> fast:
        frame = sys._getframe(1)
        workload = Workload(filename=frame.f_code.co_filename)
        self._running = _speeding_up(workload, frame, self._reports.append, silent, *self._options)
        self._running.__enter__().adopt(frame.f_code, {**frame.f_globals, **frame.f_locals})
        return self


def for_every_cell(*, exact: bool, gpu: str | None) -> Callable[..., contextlib.AbstractContextManager[FastSession]]:
    """Gives a block for each cell, from its text and the functions that deliver its report and show its progress."""
    if gpu is not None:
        gpus.find(gpu)
    importlib.import_module("nbperf.tools.fast.run")  # Not in the next cell's time.
    return lambda text, deliver, progress: _speeding_up(Workload(source=text), None, deliver, progress, exact, gpu)
