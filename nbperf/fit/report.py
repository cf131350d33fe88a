"""The report of profile_fit."""

from __future__ import annotations

import marshal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nbperf.core import files
from nbperf.core.errors import NbperfError
from nbperf.fit import view, viewers
from nbperf.fit.calltree import Stats
from nbperf.fit.data import ProfileData
from nbperf.fit.series import Rows
from nbperf.render.blocks import Block
from nbperf.report import FrozenDict, Report
from nbperf.trace import chrome
from nbperf.trace.analysis import Analysis
from nbperf.trace.summary import Kernel, Layer, Operator


class Recordings(NamedTuple):
    """The raw material behind a report. It stays in the kernel and is not saved."""

    analysis: Analysis | None = None
    steps: Sequence[tuple[int, int, int]] = ()
    stats: Stats | None = None
    rows: Rows | None = None


@dataclass(frozen=True, repr=False)
class ProfileReport(Report[ProfileData]):
    """Phases cover the whole run. Operators, kernels, layers and GPU times cover ``recorded_steps``."""

    kind = "profile_fit"
    _data_type = ProfileData
    _recordings: Recordings = field(default=Recordings(), compare=False)

    @property
    def steps(self) -> int:
        return self._data.steps

    @property
    def wall_s(self) -> float:
        return self._data.wall_s

    @property
    def phases(self) -> Mapping[str, float]:
        """Host seconds by phase. They sum to ``wall_s``."""
        return FrozenDict(self._data.phases)

    @property
    def step_s(self) -> float | None:
        """The mean time of a warm step."""
        return self._data.step_s or None

    @property
    def recorded_steps(self) -> range:
        """The steps that ran under torch.profiler, counted from 1."""
        window = self._data.window
        return range(window.first, window.first + window.steps) if window else range(0)

    @property
    def gpu(self) -> str | None:
        return self.environment.gpu

    @property
    def gpu_phases(self) -> Mapping[str, float] | None:
        """The GPU's busy seconds by the phase that launched the work. Empty without a GPU, ``None`` if not traced."""
        traced = self._data.window.summary.gpu_phases if self._data.window else {}
        if not traced:
            return None if self.gpu else FrozenDict()
        return FrozenDict({**dict.fromkeys(self._data.phases, 0.0), **traced})

    @property
    def gpu_busy_s(self) -> float | None:
        """0.0 where no GPU was used, and ``None`` where tracing it failed."""
        return None if self.gpu_phases is None else sum(self.gpu_phases.values(), 0.0)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self._data.window.summary.kernels if self._data.window else ()

    @property
    def operators(self) -> tuple[Operator, ...]:
        return self._data.window.summary.operators if self._data.window else ()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._data.window.summary.layers if self._data.window else ()

    @property
    def ranks(self) -> tuple[ProfileReport, ...]:
        """A report for each process. A cell is one process."""
        return (self,)

    @property
    def headline(self) -> str:
        return view.headline(self._data, self.gpu)

    def _blocks(self) -> list[Block]:
        return view.blocks(self._data, self.gpu)

    def _missing(self, what: str, recorded: object, steps: str) -> NbperfError:
        why = "a saved report keeps only its summary" if recorded else f"none was recorded. {steps}"
        return NbperfError(f"There is no {what}: {why}.")

    def _python_stats(self) -> bytes:
        if self._recordings.stats is None:
            raise self._missing("Python profile", self._data.python, "Run ten steps or more")
        return marshal.dumps(self._recordings.stats)

    def export_prof(self, path: files.PathLike) -> Path:
        """Write the cProfile window as a ``.prof`` file, for pstats and SnakeViz."""
        return files.write_atomically(path, self._python_stats())

    def export_trace(self, path: files.PathLike) -> Path:
        """Write the torch.profiler window as a Chrome trace (JSON), for Perfetto."""
        if self._recordings.analysis is None:
            raise self._missing("trace", self._data.window, "The report's notes say why")
        return files.write_atomically(path, chrome.encode(self._recordings.analysis, self._recordings.steps, self.gpu))

    def snakeviz(self) -> viewers.SnakeViz | viewers.InlineView:
        """Start SnakeViz on loopback; the result has its ``url`` and ``stop()``.

        On Colab and Binder, where the browser cannot reach it, this gives the inline call tree instead.
        """
        if viewers.is_hosted() and self._data.python is not None:
            return viewers.InlineView(view.python_page(self._data.python))
        return viewers.SnakeViz(self._python_stats())

    def explore(self) -> Any:
        """An ipywidgets explorer for any range of steps and any layer's operators. It needs a running kernel."""
        from nbperf.explorer import Explorer

        return Explorer(self).widget
