"""The host's memory for batches. From pinned memory, the user's own ``.to(device)`` is several times as fast."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import numpy as np
import torch

from nbperf._compat import autograd, cuda

#: It is scarce, so a loop that keeps its batches gets no more of it than this.
_MOST_BYTES = 2**29
#: A smaller tensor gains nothing.
_LEAST_BYTES = 2**16
_NUMPY_TYPES = {torch.float32, torch.float64, torch.float16, torch.uint8, torch.int32, torch.int64}
_IN_USE: dict[int, int] = {}
_KEYS = itertools.count()


def _is_worth_it(size: int) -> bool:
    return _LEAST_BYTES <= size <= _MOST_BYTES - sum(_IN_USE.values())


def _counted(pinned: torch.Tensor) -> torch.Tensor:
    _IN_USE[key := next(_KEYS)] = pinned.nbytes
    weakref.finalize(pinned.untyped_storage(), _IN_USE.pop, key)
    return pinned


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Pinned, where that helps and there is room."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.requires_grad or not _is_worth_it(tensor.nbytes):
        return tensor.cpu()
    return _counted(torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor))


def leave_shared_memory(batch: Any) -> Any:
    """A worker sends its tensors there, where each that the loop keeps would hold a file open."""
    for each in autograd.tensors_in(batch):
        if each.is_cpu and each.layout == torch.strided and not each.is_nested and each.is_shared():
            each.data = each.detach().clone()
    return batch


def _suits_numpy(column: torch.Tensor) -> bool:
    return column.is_cpu and column.is_contiguous() and not column.requires_grad and column.dtype in _NUMPY_TYPES


def scatter(column: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    """Set those rows of it, on one thread where it can."""
    if _suits_numpy(column):
        column.numpy()[rows.numpy()] = values.numpy(force=True)
    else:
        column[rows.to(column.device)] = values.to(column.device)


def gather(column: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Those rows of it. Pinned memory is used again, and so also spares a large batch its page faults."""
    if not (_suits_numpy(column) and _is_worth_it(len(rows) * column.nbytes // len(column)) and cuda.devices_in_use()):
        return column.index_select(0, rows.to(column.device, non_blocking=True))
    result = torch.empty(len(rows), *column.shape[1:], dtype=column.dtype, device="cpu", pin_memory=True)
    # On one thread: waking torch's others can take longer than the copy.
    np.from_dlpack(column).take(rows.numpy(), 0, result.numpy(), mode="clip")
    return _counted(result)
