"""Asking about GPUs without starting work on them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from nbperf._compat.patching import Patches


def devices_in_use() -> list[int]:
    """The GPUs on which this process has a context. Touching any other would take memory there."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def started_generators() -> tuple[torch.Generator, ...]:
    """As ``generators``, but without starting a GPU's driver. A forked worker has none."""
    started = torch.cuda.is_initialized() or torch.xpu.is_initialized() or torch.backends.mps.is_available()
    return generators() if started else ()


def generators() -> tuple[torch.Generator, ...]:
    """Every GPU's default generator, an Apple or Intel one's too. Their state lives on the host."""
    if torch.backends.mps.is_available():
        return (torch.mps._get_default_mps_generator(),)
    if torch.xpu.is_available():
        torch.xpu.init()
        return tuple(torch.xpu.default_generators)
    if not torch.cuda.is_available():
        return ()
    torch.cuda.init()
    return tuple(torch.cuda.default_generators)


#: The call behind ``torch.cuda.synchronize``. User code names the public function, and compiled code guards on it.
SYNCHRONIZE = (torch._C, "_cuda_synchronize")


@functools.lru_cache(maxsize=16)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


def wait_for_current_stream(device: torch.device) -> None:
    """``current_stream(device).synchronize()``, past any wrapper on it, and without building the stream each time."""
    index = torch._C._cuda_getDevice() if device.index is None else device.index
    torch._C._CudaStreamBase.synchronize(_stream(*torch._C._cuda_getCurrentStream(index)))


def allocated(index: int) -> int:
    """``torch.cuda.memory_allocated``, several times faster for not flattening every statistic."""
    return int(torch._C._cuda_memoryStats(index)["allocated_bytes"]["all"]["current"])


def reserved_and_allocated(index: int | None) -> tuple[int, int]:
    """Zeros for the host, which has no index."""
    if index is None:
        return 0, 0
    found = torch._C._cuda_memoryStats(index)
    return int(found["reserved_bytes"]["all"]["current"]), int(found["allocated_bytes"]["all"]["current"])


def peak_allocated(index: int) -> int:
    return int(torch._C._cuda_memoryStats(index)["allocated_bytes"]["all"]["peak"])


def spin(seconds: float) -> None:
    """Keep the current stream busy for at least this long. No card's clock runs faster than 3 GHz."""
    torch.cuda._sleep(int(seconds * 3e9))


@contextlib.contextmanager
def as_if_capturing() -> Iterator[None]:
    """Libraries such as transformers then take the way that does not depend on a tensor's values."""
    with Patches() as patches:
        patches.set(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, which a synchronisation would ruin."""
    has_context = torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(torch._C._cuda_getDevice())
    return has_context and torch.cuda.is_current_stream_capturing()
