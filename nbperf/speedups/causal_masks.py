"""Knowing that an attention mask is the causal one in every call, so that the kernel can skip half its work.

Its values show that once. They stay if it is made from sizes and buffers alone, and the buffers stay as they were.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from nbperf._compat import autograd, cuda
from nbperf._compat.autograd import memory_of

#: Their result follows from their arguments.
_DETERMINED = {
    *("ones", "zeros", "full", "arange", "tril", "triu", "getitem", "view", "reshape", "unsqueeze", "expand"),
    *("eq", "ne", "gt", "ge", "lt", "le", "invert", "logical_not", "rsub", "sub", "bool", "float", "to"),
}
#: Buffers are compared before each call, so only this much of them can be relied on.
_MOST_BYTES = 2**26
_MOST_MASKS = 4096


class CausalMasks:
    """For one kind of call, while its guard holds. ``state`` has the tensors that the call may read.

    Without it, no mask counts as causal.
    """

    def __init__(self, state: Sequence[torch.Tensor] | None = None) -> None:
        self._is_on = state is not None
        self.buffers = {id(each): each for each in state or () if not each.requires_grad}
        self._known: dict[Hashable, bool] = {}
        self._relied_on: dict[int, torch.Tensor] = {}
        self._values: torch.Tensor | None = None

    def _values_now(self) -> torch.Tensor:
        return torch.cat([each.reshape(-1) for each in self._relied_on.values()])

    def hold(self) -> bool:
        """It waits for the GPU, where it relies on a buffer."""
        return self._values is None or torch.equal(self._values, self._values_now())

    def is_causal(self, place: Hashable, hidden: torch.Tensor, sources: frozenset[int]) -> bool:
        if self._is_on and place not in self._known and len(self._known) < _MOST_MASKS and not cuda.is_capturing():
            relied_on = self._relied_on | {each: self.buffers[each] for each in sources}
            fits = hidden.shape[-2:] == (hidden.shape[-1],) * 2
            fits &= sum(each.nbytes for each in relied_on.values()) <= _MOST_BYTES
            self._known[place] = fits and torch.equal(hidden, torch.ones_like(hidden).triu(1))
            if self._known[place] and len(relied_on) > len(self._relied_on):
                self._relied_on = relied_on
                self._values = self._values_now()
        return self._known.get(place, False)


class Origins:
    """Follows, through one call, which tensors are made from sizes and buffers alone."""

    def __init__(self, masks: CausalMasks, shape: Hashable) -> None:
        self._masks, self._shape, self._count = masks, shape, 0
        self._buffers: dict[int, torch.Tensor] = masks.buffers
        self._sources = WeakTensorKeyDictionary()
        self._written: set[int] = set()

    def _sources_of(self, tensor: torch.Tensor) -> frozenset[int] | None:
        if id(tensor) in self._buffers:
            return None if memory_of(tensor) in self._written else frozenset([id(tensor)])
        found: frozenset[int] | None = self._sources.get(tensor)
        return found

    def note(self, name: str, arguments: Any, result: Any) -> None:
        if name.strip("_") in _DETERMINED and isinstance(result, torch.Tensor) and not result.requires_grad:
            sources = [self._sources_of(each) for each in autograd.tensors_in(arguments)]
            if None not in sources and id(result) not in self._buffers:
                self._sources[result] = frozenset[int]().union(*filter(None, sources))

    def note_write(self, arguments: Any) -> None:
        self._sources.clear()
        self._written.update(memory_of(each) for each in autograd.tensors_in(arguments) if each.layout == torch.strided)

    def is_causal(self, hidden: torch.Tensor) -> bool:
        self._count += 1
        sources = self._sources_of(hidden)
        return sources is not None and self._masks.is_causal((self._shape, self._count), hidden, sources)
