"""The private parts of a DataLoader that a stand-in for its iterator needs, and of a data frame that a guard does."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import collate, fetch, pin_memory

from nbperf._compat.patching import Patches


def collate_with(samples: list[Any], more: dict[Any, Callable[..., Any]]) -> Any:
    return collate.collate(samples, collate_fn_map={**collate.default_collate_fn_map, **more})


#: Where ``SystemRandom``, ``secrets`` and so NumPy's unseeded generators get their bytes.
SYSTEM_RANDOMNESS = (random, "_urandom")
#: The attributes in which pandas' own kinds of array keep their values.
_ARRAY_PARTS = ("_pa_array", "_ndarray", "_data", "_mask", "_sparse_values", "_left", "_right")
#: Their ``fetch`` loads one batch, in a worker too.
FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)


def pinned(batch: Any) -> Any:
    return pin_memory.pin_memory(batch)


def iterates_as_written() -> bool:
    """Whether nobody has replaced ``DataLoader.__iter__``."""
    return getattr(DataLoader.__iter__, "__globals__", None) is vars(dataloader)


def makes_its_own_iterator(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is not DataLoader._get_iterator


def live_workers(loader: DataLoader[Any]) -> Any:
    """The iterator that has its persistent workers, or ``None``."""
    return vars(loader).get("_iterator")


def has_live_workers(loader: DataLoader[Any]) -> bool:
    return live_workers(loader) is not None


def has_batches_left(loader: DataLoader[Any]) -> bool:
    """Whether its persistent workers have been asked for one that has not been handed out."""
    iterator = live_workers(loader)
    return iterator is not None and iterator._rcvd_idx < iterator._send_idx


def start_idle_workers(loader: DataLoader[Any], generator: torch.Generator) -> None:
    """A persistent loader's own, as its first pass would. They load nothing until ``iter`` is called."""
    with Patches() as patches:
        patches.set(vars(loader), "batch_sampler", [])
        patches.set(vars(loader), "generator", generator)
        loader._iterator = loader._get_iterator()
    loader._iterator._index_sampler = loader._index_sampler


def draw_base_seed(generator: torch.Generator | None) -> int:
    """The one draw that a new iterator makes."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())


def stop_workers(loader: DataLoader[Any], *, at_once: bool = False) -> None:
    """``at_once`` is for workers that may hang. torch's take a ``terminate`` from their parent as a clean end."""
    iterator = live_workers(loader)
    if iterator is not None:
        vars(loader)["_iterator"] = None
        if at_once and hasattr(iterator, "_pin_memory_thread"):  # It would wait for the rest of a batch for ever.
            iterator._pin_memory_thread_done_event.set()
            iterator._worker_result_queue.put((None, None))
            iterator._pin_memory_thread.join()
        for worker in iterator._workers if at_once else ():
            worker.terminate()
        iterator._shutdown_workers()


def is_pandas_array(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("pandas.core.arrays.base"), "ExtensionArray", ()))


def frame_parts(frame: Any) -> Iterator[Any]:
    """What holds the values of a data frame, a series or one of pandas' arrays now. Rows come last in each array."""
    if is_pandas_array(frame):
        yield from (getattr(frame, name) for name in _ARRAY_PARTS if hasattr(frame, name))
        return
    yield from (*frame._mgr.axes, frame._attrs)
    for block in frame._mgr.blocks:
        yield from frame_parts(block.values) if is_pandas_array(block.values) else [block.values]
