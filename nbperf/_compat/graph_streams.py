"""Streams that fork from the one on which a CUDA graph is being recorded, and so become the graph's branches."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nbperf._compat.interrupts import deferred

COUNT = 4
#: Runs work on a stream after some events. Returns the work's result, and the event at its end.
Launch = Callable[[int, Iterable[Any], Callable[[], Any]], tuple[Any, Any]]


@functools.cache
def _streams(index: int) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(index) for _ in range(COUNT)]


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _last_nodes(stream: torch.cuda.Stream) -> list[int]:
    """Those of the graph that the stream's next kernel would follow. Only the driver can tell."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    results = ctypes.byref(status), None, None, ctypes.byref(nodes), ctypes.byref(count)
    if error := _driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream.cuda_stream), *results):
        raise RuntimeError(f"CUDA driver error {error}")
    return [nodes[index] for index in range(count.value)]


@contextlib.contextmanager
def forked(device: torch.device) -> Iterator[Launch]:
    """Raises if the block has launched a kernel in any other way, as Triton and some extensions do."""
    if torch.cuda.get_allocator_backend() != "native":
        raise RuntimeError("only torch's own allocator keeps each stream's memory apart")
    trunk, streams = torch.cuda.current_stream(device), _streams(device.index)
    at_the_fork = _last_nodes(trunk)

    def launch(index: int, after: Iterable[Any], work: Callable[[], Any]) -> tuple[Any, Any]:
        stream = streams[index]
        for event in after:
            stream.wait_event(event)
        torch.cuda.set_stream(stream)
        try:
            return work(), stream.record_event()
        finally:
            torch.cuda.set_stream(trunk)

    try:
        for each in streams:
            each.wait_stream(trunk)
        yield launch
        if _last_nodes(trunk) != at_the_fork:
            raise RuntimeError("a kernel was launched outside torch's operators")
    finally:
        with deferred():
            torch.cuda.set_stream(trunk)
            for each in streams:
                with contextlib.suppress(RuntimeError):  # The end of a recording that has failed says so itself.
                    trunk.wait_stream(each)
