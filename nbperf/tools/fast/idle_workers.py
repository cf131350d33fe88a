"""Standing in for a loader's persistent workers, which have the data set as it was at their first pass.

They are started as ever, and left idle for as long as the data set stays so. After a change they take over.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader

from nbperf._compat import autograd, loading
from nbperf._compat.interrupts import deferred
from nbperf.speedups.data.sample_guard import SampleGuard
from nbperf.speedups.data.workers import LastingLoader

#: The attribute of the workers' iterator that has the guard of their data set. It goes with them.
_GUARD = "nbperf_guard"
#: A guard stays for later cells unless it has copied more than this.
_MOST_KEPT_BYTES = 2**26


def keeps_its_dataset(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and not isinstance(loader, LastingLoader)


def _guard(loader: DataLoader[Any]) -> SampleGuard | None:
    return getattr(loading.live_workers(loader), _GUARD, None)


def start(loader: DataLoader[Any], guard: SampleGuard, seed: int) -> None:
    """``seed`` is the pass's own, whose draws they must not repeat."""
    with deferred():
        loading.start_idle_workers(loader, torch.Generator().manual_seed(seed ^ 1))
        setattr(loading.live_workers(loader), _GUARD, guard)


def can_stand_in(loader: DataLoader[Any], checked: SampleGuard | None) -> bool:
    """``checked`` is a guard that has just held."""
    if not (keeps_its_dataset(loader) and loading.has_live_workers(loader)):
        return True
    guard, (_, _, collate) = _guard(loader), autograd.loader_parts(loading.live_workers(loader))
    return guard is not None and collate is loader.collate_fn and (guard is checked or not guard.change())


def stop_standing_in(loader: DataLoader[Any]) -> None:
    if _guard(loader) is not None:
        delattr(loading.live_workers(loader), _GUARD)


def drop_large_guard(loader: DataLoader[Any]) -> None:
    if (guard := _guard(loader)) is not None and guard.copied_bytes > _MOST_KEPT_BYTES:
        stop_standing_in(loader)
