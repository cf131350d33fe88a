"""Noticing that loading a sample has drawn random numbers."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nbperf._compat import cuda, loading
from nbperf._compat.patching import Patches

#: Where a seed leaves a Mersenne Twister.
_SEEDED_POSITION = 624


class Streams:
    """Where the global random generators stand, a GPU's too."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = [(each, each.get_state()) for each in (torch.default_generator, *cuda.started_generators())]

    def _moved_in_torch(self) -> list[tuple[torch.Generator, torch.Tensor]]:
        return [(generator, state) for generator, state in self._torch if not torch.equal(state, generator.get_state())]

    def moved(self) -> bool:
        now: Any = np.random.get_state()
        same_numpy = all(map(np.array_equal, now[1:], self._numpy[1:]))  # type: ignore[index]
        return not same_numpy or self._python != random.getstate() or bool(self._moved_in_torch())

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._moved_in_torch():
            generator.set_state(state)


def just_seeded() -> set[str]:
    """Which of NumPy's and Python's global generators have made no draw since their seed."""
    positions = {"numpy": np.random.get_state()[2], "python": random.getstate()[1][-1]}  # type: ignore[index]
    return {name for name, position in positions.items() if position == _SEEDED_POSITION}


def note_new_generators(patches: Patches, note: Callable[[], None]) -> None:
    """One that is made without a seed, as by ``np.random.default_rng()``, moves none of the global ones."""

    def seeding(original: Callable[..., None]) -> Callable[..., None]:
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            if a is None:
                note()
            original(generator, a, version)

        return seed

    def reading(original: Callable[[int], bytes]) -> Callable[[int], bytes]:
        def read(size: int) -> bytes:
            note()
            return original(size)

        return read

    patches.wrap(random.Random, "seed", seeding)
    patches.wrap(*loading.SYSTEM_RANDOMNESS, reading)
