"""Observing the matrix operators of a workload's first steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from nbperf._compat import autograd, dynamo, flags, profiler
from nbperf._compat.dispatch import OperatorMode
from nbperf._compat.patching import Patches
from nbperf.core import hardware, watch
from nbperf.core.findings import Where
from nbperf.core.frameworks import Frameworks
from nbperf.core.interrupts import deferred
from nbperf.core.progress import Progress
from nbperf.core.watch import Observer, Watcher
from nbperf.core.workload import Workload
from nbperf.tensorcores import describe
from nbperf.tensorcores.work import Work
from nbperf.trace import live
from nbperf.trace.events import Kind

OBSERVED_STEPS = 3
#: Bounds for a cell in which no step ends, such as a long evaluation before training.
_MOST_RECORDED_CALLS = 20_000
_MOST_SIGHTINGS = 5_000
_RANGE = "nbperf-matrix-operator::"


@dataclass(frozen=True)
class Origin:
    """The layer, or else the line, that an operator comes from."""

    place: tuple[str, str] | None = None
    where: Where = field(default_factory=Where)
    #: The sizes of the layer's own weights, which are the ones that its author can change.
    weight_sizes: frozenset[int] = frozenset()
    recurrent: bool = False


@dataclass
class Sighting:
    work: Work
    origin: Origin
    backward: bool
    calls: float = 0
    #: The kernels of its latest recorded call, and their time.
    kernels: tuple[str, ...] = ()
    gpu_s: float | None = None


def origin_of(layer: nn.Module, place: tuple[str, str]) -> Origin:
    own = [weight for weight in layer.parameters(recurse=False) if not nn.parameter.is_lazy(weight)]
    sizes = frozenset(size for weight in own for size in weight.shape[:2])
    return Origin(place, weight_sizes=sizes, recurrent=isinstance(layer, nn.RNNBase))


class Collector(Observer):
    def __init__(self, workload: Workload, frameworks: Frameworks, stop_after: int | None, progress: Progress) -> None:
        self.workload, self._progress = workload, progress
        self.watcher = Watcher(workload, self, frameworks=frameworks, stop_after=stop_after)
        self.sightings: dict[tuple[Work, Origin, bool], Sighting] = {}
        self.observed_steps: int | None = None
        #: The time of all kernels, and of those in matrix operators, in the recording.
        self.gpu_s: float | None = None
        self.matrix_gpu_s = 0.0
        self.saw_compiled = self.overflowed = False
        self.device: torch.device | None = None
        self.fault: Exception | None = None
        #: Called when observing ends while the workload goes on.
        self.on_observed: Callable[[], None] | None = None
        self._mode = OperatorMode(describe.DESCRIBERS.__contains__, describe.is_composite, self._operator)
        self._observing = contextlib.ExitStack()
        self._layers: list[Origin] = []
        self._origins: dict[int, tuple[Origin, Work | None]] = {}
        self._attention: Work | None = None
        self._recording: profiler.Recording | None = None
        self._recorded: list[Sighting] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.watcher:
            try:
                # A dispatch mode cannot see into compiled code, and raises under fullgraph.
                self._observing.enter_context(torch.compiler.set_stance("force_eager"))
                # Gone before compiled code runs again, which guards on this function.
                patches = self._observing.enter_context(Patches())
                patches.wrap(nn.functional, "scaled_dot_product_attention", self._as_one_operator)
                self.watcher.patches.wrap(*profiler.PREPARE, self._giving_way)
                self.watcher.layers = True
                self._mode.start()
                yield
            finally:
                with deferred():
                    self._stop_observing()

    def _stop_observing(self) -> None:
        self._mode.stop()
        self.watcher.layers = False
        self._observing.close()
        self._origins.clear()
        if self.observed_steps is None:
            self.observed_steps = self.watcher.steps.count
        self._stop_recording()

    def _giving_way(self, prepare: Callable[..., None]) -> Callable[..., None]:
        def yielding(*args: Any, **kwargs: Any) -> None:
            self._stop_recording()
            prepare(*args, **kwargs)

        return yielding

    def _start_recording(self) -> None:
        if not profiler.is_busy():
            with contextlib.suppress(RuntimeError):  # The verdicts are then predicted, and say so.
                self._recording = profiler.Recording()
                self._recording.start()

    def _stop_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        with contextlib.suppress(RuntimeError):
            hardware.synchronize()
        table = live.read(recording.stop())
        kernels, ranges = table.only(Kind.KERNEL), table.only(Kind.OPERATOR)
        ranges = ranges[np.array([table.names[name].startswith(_RANGE) for name in ranges["name"]], dtype=bool)]
        launched = table.launch_times(kernels)
        kernels, launched = kernels[np.argsort(launched)], np.sort(launched)
        for name, start, duration in ranges[["name", "start", "duration"]].tolist():
            own = kernels[slice(*np.searchsorted(launched, (start, start + duration)))]
            if len(own):
                sighting = self._recorded[int(table.names[name].removeprefix(_RANGE))]
                sighting.kernels = tuple(
                    dict.fromkeys(table.names[each] for each in own[np.argsort(-own["duration"])]["name"])
                )
                sighting.gpu_s = float(own["duration"].sum()) * 1e-9
                self.matrix_gpu_s += sighting.gpu_s
        self.gpu_s = float(kernels["duration"].sum()) * 1e-9 or None

    # The watcher's events.

    def enter(self, activity: str, subject: Any, detail: Any) -> None:
        if activity is watch.CALL and self._mode.listening:
            self.saw_compiled |= dynamo.is_compiled(subject) or dynamo.under_compile_entry()
            weight = next(subject.parameters(), None)
            self._meet(weight.device if weight is not None else None)

    def _meet(self, device: torch.device | None) -> None:
        """The profiler starts only once a GPU is in use, so that a CPU run never pays for it."""
        if device is not None and (self.device is None or (device.type == "cuda" and self.device.type != "cuda")):
            self.device = device
            if device.type == "cuda" and autograd.running_sequence_nr() is None:
                self._start_recording()

    def descend(self, module: nn.Module) -> None:
        self._layers.append(origin_of(module, self.watcher.discovery.place(module)))

    def ascend(self, module: nn.Module) -> None:
        self._layers.pop()

    def boundary(self, done: int) -> None:
        steps = self.watcher.steps
        self._progress(f"{done:,} steps so far")
        if len(self._recorded) > _MOST_RECORDED_CALLS:
            self._stop_recording()
        if (
            self._mode.listening
            and done >= OBSERVED_STEPS
            and done % steps.cycle == 0
            and (steps.settled or done > 500)
        ):
            self._stop_observing()
            if self.on_observed is not None:
                self.on_observed()

    # Operators.

    def _origin(self) -> Origin:
        return self._layers[-1] if self._layers else Origin(where=self.workload.where_called(sys._getframe()))

    def _sight(self, work: Work, origin: Origin, backward: bool) -> Sighting:
        if (work, origin, backward) not in self.sightings and len(self.sightings) >= _MOST_SIGHTINGS:
            self.overflowed = True
            return Sighting(work, origin, backward)
        sighting = self.sightings.setdefault((work, origin, backward), Sighting(work, origin, backward))
        sighting.calls += 1
        return sighting

    def _note(self, name: str, args: tuple[Any, ...]) -> Sighting | None:
        work = describe.DESCRIBERS[name](name, args)
        if work is None or not work.flops:
            return None
        self._meet(next(arg.device for arg in args if isinstance(arg, torch.Tensor)))
        node = autograd.running_sequence_nr()
        # A checkpointed layer's forward runs again during backward, with gradients on.
        if node is not None and not (torch.is_grad_enabled() and self._layers):
            origin, attention = self._origins.get(node, (Origin(), None))
            backward = True
        else:
            origin, attention, backward = self._origin(), self._attention, False
            if len(self._origins) < 50 * _MOST_RECORDED_CALLS:
                # Autograd has just made this operator's node. For an RNN or a fused kernel it may come right after.
                made = autograd.next_sequence_nr()
                self._origins[made - 1] = origin, attention
                self._origins.setdefault(made, (origin, attention))
        if attention is not None:
            return self._sight_attention_part(attention, work, origin, backward)
        if origin.recurrent and work.family == "matmul":  # What a CPU does step by step, cuDNN does in one call.
            work = dataclasses.replace(work, family="rnn", tf32=flags.tf32_allowed("rnn"))
        return self._sight(work, origin, backward)

    def _sight_attention_part(self, attention: Work, part: Work, origin: Origin, backward: bool) -> Sighting | None:
        """Off a GPU, attention may be done by plain products in float32. A GPU would use one fused kernel."""
        whole = dataclasses.replace(
            attention, op="attention_backward" if backward else "attention", flops=attention.flops * (1 + backward)
        )
        sighting = self._sight(whole, origin, backward)
        sighting.calls += part.flops / whole.flops - 1
        return sighting

    def _operator(self, name: str, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        try:
            sighting = self._note(name, args)
        except Exception as error:
            sighting, self.fault = None, error
        if sighting is None or self._recording is None:
            return run()
        self._recorded.append(sighting)
        with profiler.Range(f"{_RANGE}{len(self._recorded) - 1}"):
            return run()

    def _as_one_operator(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(attend)
        def attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
            if self._mode.listening and isinstance(query, torch.Tensor) and not query.is_cuda and query.dim() > 1:
                work = describe.attention("attention", query, key, value)
                if work is not None and query.is_cpu and torch.is_autocast_enabled("cpu") and work.dtype == "float32":
                    work = dataclasses.replace(work, dtype=str(torch.get_autocast_dtype("cpu"))[6:], itemsize=2)
                self._attention = work
            try:
                return attend(query, key, value, *args, **kwargs)
            finally:
                self._attention = None

        return attention
