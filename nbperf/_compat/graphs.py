"""Recording a CUDA graph so that a failure leaves CUDA usable."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

DEVICE = "cuda"


def available() -> bool:
    return torch.cuda.is_available()


def started() -> bool:
    """Unlike ``available``, this leaves the driver alone, which reads ``CUDA_VISIBLE_DEVICES`` only once."""
    return bool(torch.cuda.is_initialized())


def may_start() -> bool:
    return started() or bool(torch.backends.cuda.is_built())


@functools.cache
def _stream(index: int) -> torch.cuda.Stream:
    """One for each GPU, since the allocator reuses memory only on the stream that it was taken for."""
    return torch.cuda.Stream(index)


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Run on the stream that graphs are recorded on, in order with the work before and after."""
    side, current = _stream(device.index), torch.cuda.current_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


def renew_accumulators(weights: Sequence[torch.Tensor]) -> None:
    """A leftover loss keeps its weights' gradient nodes alive, and these would wait on their old stream.

    A change of dtype makes a weight forget its node. DistributedDataParallel's hooks sit on those nodes, so
    there they stay.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.collect()
        return
    for weight in (each for each in weights if each.requires_grad):
        data = weight.data
        try:
            weight.data = data.new_empty(0, dtype=torch.float64 if data.dtype != torch.float64 else torch.float32)
        finally:
            weight.data = data


def _recover(device: torch.device, pool: Any) -> None:
    """A capture that CUDA has refused leaves the allocator and the random generator in their capturing state."""
    for release in (torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool):
        with contextlib.suppress(RuntimeError):
            release(device.index, pool)
    for _ in range(2):  # The first call may only collect the error.
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device=device).add_(1)
    with contextlib.suppress(RuntimeError):
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


def generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """cuBLAS's workspace has to come from the graph's pool, since torch may free any other while the graph lives."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def record(device: torch.device, run: Callable[[], Any], pool: Any = None) -> tuple[Callable[[], None], Any]:
    """The function that replays ``run``'s GPU work, and ``run``'s result. None of that work has been done yet.

    Without a ``pool``, the graph gets its own, and the allocator's cache, which it cannot use, is emptied for it.
    """
    if pool is None:
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    graph, pool, collects = torch.cuda.CUDAGraph(), pool or new_pool(), gc.isenabled()
    gc.disable()  # Freeing another graph in mid-capture would ruin this one.
    try:
        with torch.cuda.device(device), side_stream(device), _own_workspace(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            # The generator's tensors are made here, and have to be writable later.
            with torch.inference_mode(False):
                # A loader's pinning thread goes on calling CUDA meanwhile.
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = run()
            except BaseException:
                try:
                    graph.capture_end()
                except RuntimeError:
                    _recover(device, pool)
                raise
            try:
                graph.capture_end()
            except RuntimeError:
                _recover(device, pool)
                raise
    finally:
        if collects:
            gc.enable()
    return graph.replay, result
