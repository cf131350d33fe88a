"""The report of compile_bench."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbperf.bench import view
from nbperf.bench.data import BenchData, Variant
from nbperf.render.blocks import Block
from nbperf.report import FrozenDict, Report


@dataclass(frozen=True, repr=False)
class CompileBenchReport(Report[BenchData]):
    kind = "compile_bench"
    _data_type = BenchData

    @property
    def variants(self) -> Mapping[str, Variant]:
        """``"eager"`` and each mode."""
        return FrozenDict(self._data.variants)

    @property
    def headline(self) -> str:
        return view.headline(self._data)

    def _blocks(self) -> list[Block]:
        return view.blocks(self._data)
