"""Laying out a plot. It is sent as an image, which survives where a notebook strips ``<svg>`` and scripts."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nbperf.render.blocks import Plot

WIDTH, HEIGHT = 640, 220
LEFT, RIGHT, TOP, BOTTOM = 56, 620, 22, 180


def ticks(largest: float, whole: bool = False) -> list[float]:
    """Round numbers from zero to just past ``largest``."""
    largest = largest if largest > 0 else 1.0
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if largest / (power * factor) <= 6)
    step = max(step, 1.0) if whole else step
    return [index * step for index in range(math.ceil(largest / step - 1e-9) + 1)]


@dataclass(frozen=True)
class Layout:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    #: Each series' points in pixels.
    points: list[list[tuple[float, float]]]


def lay_out(plot: Plot) -> Layout:
    everything = [point for series in plot.series for point in series.points]
    xs = ticks(max((x for x, _ in everything), default=1), whole=True)
    ys = ticks(max((y for _, y in everything), default=1))

    def across(x: float) -> float:
        return round(LEFT + x / xs[-1] * (RIGHT - LEFT), 1)

    def up(y: float) -> float:
        return round(BOTTOM - y / ys[-1] * (BOTTOM - TOP), 1)

    return Layout(
        [(across(x), f"{x:,.10g}") for x in xs],
        [(up(y), f"{y:,.10g}") for y in ys],
        [[(across(x), up(y)) for x, y in series.points] for series in plot.series],
    )
