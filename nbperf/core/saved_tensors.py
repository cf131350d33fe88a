"""Copies of tensors and arrays that go back in place, bit for bit."""

from __future__ import annotations

import collections
import contextlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbperf._compat import autograd
from nbperf.core import hardware, units
from nbperf.core.errors import NbperfError

#: Data outside models and optimizers is copied up to this many bytes, smallest first. The rest is checksummed.
MOST_DATA = 512 * 2**20
# A step needs most of a GPU for its activations, so a copy stays there only if it is small beside what is free.
_GPU_SHARE = 0.1
_HOST_SHARE = 0.8
_CHUNK = 2**24
_HOST = torch.device("cpu")


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's whole storage as bytes: the same for tied weights and views, and exact for NaNs."""
    if tensor.layout != torch.strided or tensor.is_quantized or autograd.is_wrapper_subclass(tensor):
        return tensor
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _checksum(memory: Any) -> int:
    if isinstance(memory, np.ndarray):
        chunks = np.nditer(memory, ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHUNK // 8)
        return hash(tuple(zlib.crc32(np.asarray(chunk).tobytes()) for chunk in chunks))
    if memory.is_cpu:
        return zlib.crc32(memory.numpy())
    words = memory[: len(memory) // 8 * 8].view(torch.int64)
    return hash(tuple(int(chunk.sum()) for chunk in words.split(_CHUNK)))


@dataclass
class _Block:
    """One stretch of memory: a storage, an array, or a tensor that has no storage of its own."""

    path: str
    live: Any
    owned: bool
    copy: Any = None
    checksum: int | None = None

    @property
    def raw(self) -> bool:
        return isinstance(self.live, np.ndarray) or (self.live.dtype == torch.uint8 and not self.live.is_sparse)

    @property
    def device(self) -> torch.device:
        return _HOST if isinstance(self.live, np.ndarray) else self.live.device

    @property
    def size(self) -> int:
        if getattr(self.live, "is_sparse", False):
            return int(self.live._values().nbytes + self.live._indices().nbytes)
        return int(self.live.nbytes if self.raw else self.live.numel() * self.live.element_size())

    def save(self, device: torch.device) -> None:
        self.copy = self.live.copy() if isinstance(self.live, np.ndarray) else self.live.to(device, copy=True)

    def restore(self) -> None:
        if self.copy is None:
            return
        if isinstance(self.live, np.ndarray):
            np.copyto(self.live, self.copy)
        elif not self._is_foreign() or not np.array_equal(self.live.numpy(), self.copy.numpy()):
            self.live.copy_(self.copy)

    def _is_foreign(self) -> bool:
        """Memory that torch did not allocate may be a read-only mapping, where even an equal write would crash."""
        return bool(self.raw and self.live.is_cpu and not self.live.untyped_storage().resizable())


class _Header:
    """All of a tensor but its values: which memory it points at, its class, gradient and hooks."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.kind = tensor, type(tensor)
        self.data = autograd.detached(tensor)
        self.requires_grad = tensor.requires_grad
        self.is_leaf = tensor.is_leaf
        self.grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
        self.hooks = {key for hooks in autograd.tensor_hooks(tensor) for key in hooks}

    def _moved(self) -> bool:
        now, then = autograd.detached(self.tensor), self.data
        if now.dtype != then.dtype or now.device != then.device:
            return True
        plain = then.layout == torch.strided and not (then.is_meta or then.is_nested or then.is_quantized)
        if not plain or autograd.is_wrapper_subclass(then):
            return False
        return (now.data_ptr(), now.shape, now.stride()) != (then.data_ptr(), then.shape, then.stride())

    def restore(self) -> None:
        tensor = self.tensor
        if self.is_leaf and not tensor.is_leaf:
            tensor.detach_()  # `total += loss` has tied it into a graph.
        if self._moved():
            tensor.data = self.data
        if type(tensor) is not self.kind:
            tensor.__class__ = self.kind
        if self.is_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad
        for hooks in autograd.tensor_hooks(tensor):
            for key in hooks.keys() - self.hooks:
                del hooks[key]

    def restore_grad(self) -> None:
        if (self.is_leaf or self.tensor.retains_grad) and self.tensor.grad is not self.grad:
            self.tensor.grad = self.grad


def _choose_homes(blocks: list[_Block]) -> dict[torch.device, torch.device]:
    """Where each device's copies go. Raises where they fit nowhere."""
    needs: collections.Counter[torch.device] = collections.Counter()
    for block in blocks:
        needs[block.device] += block.size
    room = _HOST_SHARE * hardware.free_host_memory() - needs[_HOST]
    homes = dict.fromkeys(needs, _HOST)
    for device in needs.keys() - {_HOST}:
        free = hardware.free_gpu_memory(device) if device.type == "cuda" else 0
        if needs[device] <= _GPU_SHARE * free or room < needs[device] <= 0.5 * free:
            homes[device] = device
        else:
            room -= needs[device]
    if room < 0:
        raise NbperfError(
            f"Rolling back needs a copy of the model and optimizer ({units.size(sum(needs.values()))}), which does "
            f"not fit in free memory ({units.size(hardware.free_host_memory())} on the host). Free some memory or "
            "try a smaller model. %%profile_fit and %%tc_check need no copy."
        )
    return homes


class SavedTensors:
    def __init__(self) -> None:
        self._headers: dict[int, tuple[str, _Header]] = {}
        self._blocks: dict[object, _Block] = {}

    def _blocks_of(self, path: str, value: Any, owned: bool) -> Iterator[tuple[object, _Block]]:
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject and not isinstance(value, np.memmap):
                yield id(value), _Block(path, value, owned)
        elif id(value) not in self._headers:
            header = _Header(value)
            if not header.data.is_meta:
                # A sparse tensor's `data` is a copy, which a write would not get through.
                memory = _memory_of(header.data if value.layout == torch.strided else value)
                whole = memory is header.data or memory is value
                key = id(value) if whole else (memory.device, memory.data_ptr(), len(memory))
                yield key, _Block(path, memory, owned or value.requires_grad)
            self._headers[id(value)] = path, header
            if header.grad is not None:
                yield from self._blocks_of(f"{path}.grad", header.grad, True)

    def add(self, found: Iterable[tuple[str, Any, bool]]) -> None:
        """Copy tensors and arrays, given with their paths and whether a model or an optimizer owns them."""
        new: dict[object, _Block] = {}
        with torch.inference_mode(False), torch.no_grad():
            for each in found:
                # The output of a CUDA graph that has been replayed since has no values left, and raises.
                with contextlib.suppress(RuntimeError):
                    for key, block in self._blocks_of(*each):
                        if key not in self._blocks:
                            new.setdefault(key, block).owned |= block.owned
            copied, allowance = [], MOST_DATA
            for block in sorted(new.values(), key=lambda block: block.size):
                allowance -= 0 if block.owned else block.size
                if block.owned or allowance >= 0 or not block.raw:
                    copied.append(block)
                else:
                    block.checksum = _checksum(block.live)
            homes = _choose_homes(copied)
            for block in copied:
                block.save(homes[block.device])
        self._blocks.update(new)

    def restore(self) -> set[str]:
        """Put everything back, and return the paths of what would not go."""
        failed = set()
        steps = [(path, header.restore) for path, header in self._headers.values()]
        steps += [(path, header.restore_grad) for path, header in self._headers.values()]
        steps += [(block.path, block.restore) for block in self._blocks.values()]
        with torch.no_grad():
            for path, step in steps:
                try:
                    step()
                except (RuntimeError, TypeError, ValueError):
                    failed.add(path)
        return failed

    def changed_without_copy(self) -> list[str]:
        watched = (block for block in self._blocks.values() if block.checksum is not None)
        return [block.path for block in watched if _checksum(block.live) != block.checksum]

    def bytes_by_device(self) -> dict[str, int]:
        """Where the copies are."""
        sizes: collections.Counter[str] = collections.Counter()
        for block in self._blocks.values():
            if block.copy is not None:
                sizes[str(getattr(block.copy, "device", _HOST))] += block.size
        return dict(sizes)
