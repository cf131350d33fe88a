"""An array's values as they were at one moment, compared where they lie and without a further copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

#: Shorter rows are gathered, and compared in one piece.
_LONG_ROW_BYTES = 2048


def _as_numpy(array: Any) -> np.ndarray[Any, Any]:
    """As plain bytes: NumPy lacks some of torch's types, and a copy of records leaves their gaps unset."""
    if isinstance(array, torch.Tensor):  # After .numpy(), it could never be resized.
        return np.from_dlpack(array.detach().cpu().resolve_conj().resolve_neg().unsqueeze(-1).view(torch.uint8))
    values = np.asarray(array)
    return values.view(f"V{values.itemsize}") if values.dtype.names and not values.dtype.hasobject else values


def bytes_of(value: object) -> bytes | None:
    """Those of an ordinary array or tensor of numbers."""
    is_dense = (
        type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    )
    return _as_numpy(value).tobytes() if is_dense or (type(value) is np.ndarray and not value.dtype.hasobject) else None


class SavedArray:
    """Of a NumPy array or a tensor. Bits are compared, so a NaN is equal to itself."""

    def __init__(self, array: Any) -> None:
        self._array, values = array, _as_numpy(array)
        self._layout = self._layout_now()
        self._axes = sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))
        self._has_long_rows = self._axes[:1] == [0] and values.nbytes >= _LONG_ROW_BYTES * len(values) > 0
        ordered = values.transpose(self._axes)
        self._bytes = ordered.tobytes()
        #: The array's own memory, where that is one block on the host.
        is_shared = not isinstance(array, torch.Tensor) or values.ctypes.data == array.data_ptr()
        self._memory = ordered if is_shared and ordered.flags.c_contiguous else None

    def _layout_now(self) -> object:
        array = self._array
        if not isinstance(array, torch.Tensor):
            return array.shape, array.dtype, array.strides
        passes_gradients = array.requires_grad and torch.is_grad_enabled()
        return array.shape, array.dtype, array.stride(), array.data_ptr(), passes_gradients

    def holds(self, rows: Sequence[int] | None = None) -> bool:
        """Whether those rows, or all, are as they were."""
        if self._layout_now() != self._layout:
            return False
        now: Any = _as_numpy(self._array).transpose(self._axes) if self._memory is None else self._memory
        # bytes.startswith is a memcmp with any buffer.
        if rows is None:
            return self._bytes.startswith(now if now.flags.c_contiguous else now.tobytes())
        if self._has_long_rows and self._memory is not None:
            count, starts_with = len(now), self._bytes.startswith
            size = now.nbytes // count
            return all(starts_with(now[row, ...], row % count * size) for row in rows)
        then = np.frombuffer(self._bytes, now.dtype).reshape(now.shape)
        chosen: Any = (*[slice(None)] * self._axes.index(0), np.asarray(rows))
        return bool(now[chosen].tobytes() == then[chosen].tobytes())
