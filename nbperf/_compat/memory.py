"""What autograd nodes have saved, torch's caches, and tensors that have shapes and no memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

from nbperf._compat import autograd
from nbperf._compat.patching import Patches


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


@contextlib.contextmanager
def without_recomputing() -> Iterator[None]:
    """Asking for what a checkpoint has left out would run the model."""

    def refuse(*args: object) -> None:
        raise RuntimeError

    with Patches() as patches:
        patches.set(torch.utils.checkpoint._recomputation_hook, "__init__", refuse)
        yield


def saved_by(node: Any) -> Iterator[Any]:
    """The tensors that a node still has. Call it ``without_recomputing``."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            raw = getattr(node, f"_raw{name}")
            if hasattr(raw[0] if isinstance(raw, tuple) and raw else raw, "unpack_hook"):
                yield from (each.data for each in (raw if isinstance(raw, tuple) else [raw]))
            else:
                yield getattr(node, "saved_tensors" if name == "_saved_tensors" else name)
        except RuntimeError:  # A backward pass has freed it.
            continue
    yield from getattr(node, "__dict__", {}).values()


def empty_caches() -> None:
    """Give what torch's allocators and the C library hold in reserve back to the system."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


class ShapesOnly(_python_dispatch.TorchDispatchMode):
    """Runs every operator on fake tensors, so that no real one changes, and adds up the memory that they would take.

    ``on_new`` gets each new storage's key and size.
    """

    def __init__(self, device: torch.device, on_new: Callable[[int, int], None]) -> None:
        super().__init__()
        self._fake = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._device, self._on_new = device, on_new
        self.live: dict[int, int] = {}
        self.bytes = self.peak = 0

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        with _python_dispatch._disable_current_modes():
            return self._fake.from_tensor(tensor.detach(), static_shapes=True)

    def _freed(self, key: int) -> None:
        self.bytes -= self.live.pop(key)

    def forget(self, tensor: torch.Tensor) -> None:
        """Count it as freed."""
        if (key := tensor.untyped_storage()._cdata) in self.live:
            self.bytes, self.live[key] = self.bytes - self.live[key], 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """None of the user's code runs below here, and a tracer would slow torch's own Python down threefold."""
        tracer, profiler = sys.gettrace(), sys.getprofile()
        try:
            sys.settrace(None)
            sys.setprofile(None)
            return self._run(func, args, kwargs)
        finally:
            sys.setprofile(profiler)
            sys.settrace(tracer)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = autograd.map_tensors(self._as_fake, (args, kwargs or {}))
        if func._opname in ("_local_scalar_dense", "equal"):  # Any value will do for a check or a log.
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype is torch.bool else 1
        with self._fake:
            result = func(*args, **kwargs)
        if func.namespace == "prim":
            return result
        given = {each.untyped_storage()._cdata for each in autograd.tensors_in((args, kwargs)) if not each.is_sparse}
        for tensor in autograd.tensors_in(result):
            if not tensor.is_sparse and tensor.device.type == self._device.type:
                storage = tensor.untyped_storage()
                if (key := storage._cdata) not in given and key not in self.live:
                    self.live[key] = size = storage.nbytes()
                    self.bytes += size
                    weakref.finalize(storage, self._freed, key)
                    self._on_new(key, size)
        self.peak = max(self.peak, self.bytes)
        return result

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        log = logging.getLogger(fake_tensor.__name__)
        with Patches() as patches, self, torch.autograd.set_multithreading_enabled(False):
            patches.set(log, "disabled", True)
            yield
