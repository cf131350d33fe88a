"""Noticing that loading a sample has drawn random numbers."""

from __future__ import annotations

import pickle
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
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch = [(each, each.get_state()) for each in (torch.default_generator, *cuda.started_generators())]

    def _moved_in_torch(self) -> list[tuple[torch.Generator, torch.Tensor]]:
        return [(generator, state) for generator, state in self._torch if not torch.equal(state, generator.get_state())]

    def moved(self) -> bool:
        same_numpy = pickle.dumps(np.random.get_state(legacy=False)) == pickle.dumps(self._numpy)
        return not same_numpy or self._python != random.getstate() or bool(self._moved_in_torch())

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._moved_in_torch():
            generator.set_state(state)


def just_seeded() -> set[bytes]:
    """The states of those of NumPy's and Python's global generators that may have made no draw since their seed."""
    numpy: Any = np.random.get_state(legacy=False)
    states = (numpy, numpy["state"].get("pos", _SEEDED_POSITION)), (python := random.getstate(), python[1][-1])
    return {pickle.dumps(state) for state, position in states if position == _SEEDED_POSITION}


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
