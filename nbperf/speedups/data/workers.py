"""Whether a loader's workers would give the same data as the main process, and keeping them only while they do."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from nbperf._compat import loading
from nbperf._compat.patching import Patches
from nbperf.errors import NbperfError
from nbperf.speedups.data.batch_order import is_settled
from nbperf.speedups.data.dataset_writes import first_written
from nbperf.speedups.data.pinning import leave_shared_memory
from nbperf.speedups.guard.guard import Guard, Limits

#: Checking more than this in each epoch would take longer than starting workers does.
_LIMITS = Limits(items=500_000, host_bytes=2**28)
Loader = TypeVar("Loader", bound=DataLoader[Any])


class DatasetGuard:
    """All that a loader's data set and collate function read, as it is now."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._guard = Guard([("dataset", loader.dataset), ("collate_fn", loader.collate_fn)], _LIMITS)
        self._batches = self._last = 0
        with contextlib.suppress(TypeError):  # A data set need not have a length. Another sampler's may draw.
            self._last = len(loader) if is_settled(loader.batch_sampler) else 0

    def begin_pass(self) -> None:
        self._batches = 0

    def after_batch(self) -> str:
        """Why the pass cannot have workers, or nothing. It looks after batch 1, 2, 4 and so on, and the last."""
        self._batches += 1
        if self._batches == 1:
            return self.why_no_workers()
        changed = self._guard.change() if self._batches.bit_count() == 1 or self._batches == self._last else ""
        return changed and f"{changed} changes within a pass, and workers would not see that"

    def why_no_workers(self) -> str:
        """To be asked just after the first batch was loaded in this process."""
        if generator := next(iter(self._guard.own_generators), ""):
            return f"each worker would get a copy of {generator}, and repeat the others' draws"
        if changed := self._guard.change() or next(iter(self._guard.iterators), ""):
            return f"loading a sample changes {changed}, which a worker would do only to its own copy"
        written = first_written(self._guard.codes)
        return written and f"loading a sample may change `{written}`, which a worker would do only to its own copy"

    def why_no_lasting_workers(self) -> str:
        if changed := self._guard.change():
            return f"{changed} changes between passes, and workers that stay alive would not see that"
        blind = self._guard.blind_spot
        return blind and f"the data set reads {blind}, and workers that stay alive would not see it change"


class _LastingPass:
    """torch has one iterator for all passes, which does not show whether a loop still holds it."""

    def __init__(self, batches: Any) -> None:
        self._batches, self.is_over = batches, False

    def __iter__(self) -> _LastingPass:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LastingPass, (self._batches,)

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if self.is_over:  # The iterator may be another pass's by now.
            raise StopIteration
        try:
            return leave_shared_memory(next(self._batches))
        except StopIteration:
            self.is_over = True
            raise


class LastingLoader(DataLoader[Any]):
    """The class that ``keep_workers`` gives a loader."""

    #: The data set as the workers have it.
    _guard: DatasetGuard | None = None
    _last_pass: weakref.ref[_LastingPass] | None = None

    def __iter__(self) -> Any:
        if not self.num_workers:
            return super().__iter__()
        earlier = self._last_pass() if self._last_pass else None
        is_taken = earlier is not None and not earlier.is_over and loading.has_batches_left(self)
        if earlier is not None and not is_taken and loading.has_live_workers(self):
            earlier.is_over = True
        if self._guard is None or is_taken or self._guard.why_no_lasting_workers():
            self._guard, self._iterator = DatasetGuard(self), None
        with Patches() as patches:  # A loader that is built from this one's settings, as by Accelerate, has no guard.
            patches.set(vars(self), "persistent_workers", True)
            self._last_pass = weakref.ref(one := _LastingPass(super().__iter__()))
        return one

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None, "_last_pass": None, "_iterator": None}


def keep_workers(loader: Loader) -> Loader:
    """Keep a loader's workers alive between epochs, and start new ones whenever its data set has changed.

    With ``persistent_workers=True`` alone, they would go on with the data set as it was. Returns the loader.
    """
    if type(loader) not in (DataLoader, LastingLoader):
        raise NbperfError(f"nbperf.keep_workers takes torch's own DataLoader, not a {type(loader).__name__}.")
    vars(loader)["persistent_workers"] = False
    loader.__class__ = LastingLoader  # type: ignore[assignment]
    return loader
