"""Following values that 16 bits would round to exactly 0 or 1, to see whether that would harm.

In bfloat16 the sigmoid of 6.3 is already 1, and ``log(1 - p)`` infinite. A check on a new network cannot show that.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from nbperf._compat import autograd

#: A bounded value harms in a logarithm. A probability also does as an output, whose logarithm the loss may take.
_ORDINARY, _BOUNDED, _PROBABILITY, _NEITHER = range(4)
_SOURCES = {"sigmoid": _PROBABILITY, "special_expit": _PROBABILITY, "tanh": _BOUNDED, "rand_like": _BOUNDED}
_LOGARITHMS = {"log", "log1p", "log2", "log10", "logit", "xlogy", "atanh", "binary_cross_entropy"}
#: These mix many values, or take only a tensor's shape.
_ENDS = re.compile(r".*(mm|conv|attention|softmax|_norm|_like).*|linear|matmul|einsum|new_\w+")


class Saturation:
    def __init__(self) -> None:
        self._kinds: dict[int, int] = {}
        self._has_logarithm = False

    def _kind(self, tensor: torch.Tensor) -> int:
        return self._kinds.get(autograd.dense_memory_of(tensor), _ORDINARY)

    def note(self, name: str, inputs: Sequence[torch.Tensor], result: Any) -> None:
        """Of each operator of one call, in order."""
        name = name.removesuffix("_")
        if not self._kinds and name not in _SOURCES:
            return
        kind = max((self._kind(each) for each in inputs if each.dim()), default=_ORDINARY)
        self._has_logarithm |= bool(kind) and name in _LOGARITHMS
        if name in _SOURCES or _ENDS.fullmatch(name):
            kind = _SOURCES.get(name, _ORDINARY)
        elif name == "mul" and any(each.grad_fn and self._kind(each) < kind for each in inputs):  # A gate, and no mask.
            kind = _BOUNDED
        for each in autograd.tensors_in(result):
            self._kinds[autograd.dense_memory_of(each)] = kind if each.is_floating_point() else _ORDINARY

    def harms(self, outputs: Sequence[torch.Tensor]) -> bool:
        return self._has_logarithm or _PROBABILITY in map(self._kind, outputs)


def harms_behind(outputs: Sequence[torch.Tensor]) -> bool:
    """The same from the autograd graph of a call that has been made, and so with no need to watch it."""
    pending: list[tuple[Any, int]] = [(each.grad_fn, _PROBABILITY) for each in outputs]
    seen = set()
    while pending:
        node, harmful = state = pending.pop()
        if node is None or state in seen:
            continue
        seen.add(state)
        name = autograd.operator_of(node)
        if _SOURCES.get(name, _ORDINARY) >= harmful:
            return True
        before = [each for each, _ in node.next_functions]
        computed = [each is not None and not hasattr(each, "variable") for each in before]
        is_gate = name == "mul" and harmful == _PROBABILITY and all(computed)
        ends = is_gate or name in _SOURCES or _ENDS.fullmatch(name)
        pending += ((each, _BOUNDED if name in _LOGARITHMS else _NEITHER if ends else harmful) for each in before)
    return False
