"""Running attention that is written out as two products and a softmax as one fused kernel.

A batched product is put off, and so are the scaling, masks, softmax and dropout that follow it. If a second product
ends that chain, one kernel does it all. Any other use computes the chain as written.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nbperf._compat import graphs, modes
from nbperf.speedups.calls import Call, Result
from nbperf.speedups.causal_masks import CausalMasks, Origins
from nbperf.speedups.narrow_layers import Groups, Merging

#: A score that is filled with this or less has no weight left after the softmax.
HIDING = -1e4
_PRODUCTS = {"matmul", "bmm", "__matmul__"}
_CASTS = {"float", "half", "bfloat16", "contiguous", "type_as", "to", "type"}
_ABOUT = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype"}
_IN_PLACE = {f"__i{each}__" for each in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")}
_IN_PLACE |= {"__ixor__", "__setitem__", "__set__"}
_MARK = "_nbperf_deferred"
#: In float32, a score that is added to this or less is lost.
_ABSORBING = -1e7
#: A mask of ``finfo(dtype).min`` is this under float16, and would have been absorbing without it.
_LOWEST_FLOAT16 = torch.finfo(torch.float16).min


class NotFused(Exception):
    """Why a call's attention has to run as written. Without a reason, none was found."""


def _modes() -> tuple[bool, torch.dtype, bool]:
    return torch.is_grad_enabled(), torch.get_autocast_dtype(graphs.DEVICE), torch.is_autocast_enabled(graphs.DEVICE)


@dataclasses.dataclass(frozen=True)
class _Attention:
    """``key`` is transposed, as the first product takes it."""

    query: torch.Tensor
    key: torch.Tensor
    scale: float = 1.0
    bias: torch.Tensor | None = None
    hidden: torch.Tensor | None = None
    fill: float = -math.inf
    has_softmax: bool = False
    dropout: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.query.shape[:-1], self.key.shape[-1]

    def _covers(self, mask: Any) -> bool:
        if not isinstance(mask, torch.Tensor) or not 0 < mask.dim() <= len(self.shape):
            return False
        fits = all(size in (1, own) for size, own in zip(mask.shape[::-1], self.shape[::-1], strict=False))
        return fits and mask.shape[-1] == self.shape[-1] and not mask.requires_grad

    def after(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> _Attention | None:
        """With one more call made on the scores, or ``None`` where the kernel has no place for it."""
        first: Any
        second: Any
        first, second = (*arguments, None, None)[:2]
        if name == "dropout" and self.has_softmax and not self.dropout and not options.get("inplace"):
            rate, trains = options.get("p", first), options.get("training", options.get("train", second))
            return dataclasses.replace(self, dropout=rate * trains) if rate < 1 else None
        if self.has_softmax:
            return None
        if name == "softmax" and options.get("dim", first) in (-1, len(self.shape) - 1):
            return dataclasses.replace(self, has_softmax=True)
        if options or self.bias is not None:
            return None
        if name in ("mul", "div", "truediv") and isinstance(first, numbers.Real) and float(first) > 0:
            factor = float(first) if name == "mul" else 1 / float(first)
            after = dataclasses.replace(self, scale=self.scale * factor, fill=self.fill * factor)
            return after if after.fill <= HIDING else None
        if name == "masked_fill" and self._covers(first) and isinstance(second, numbers.Real):
            if self.hidden is not None:
                return dataclasses.replace(self, hidden=self.hidden | first) if second == self.fill else None
            return dataclasses.replace(self, hidden=first, fill=float(second)) if float(second) <= HIDING else None
        if self.hidden is not None:
            return None
        if name in ("mul", "div", "truediv") and isinstance(first, torch.Tensor) and first.shape in ((), (1,)):
            return dataclasses.replace(self, query=self.query * first if name == "mul" else self.query / first)
        if name == "add" and second is None and self._covers(first) and first.is_floating_point():
            return dataclasses.replace(self, bias=first)
        return None

    def takes(self, value: Any) -> bool:
        return (
            self.has_softmax
            and isinstance(value, torch.Tensor)
            and value.shape[:-1] == (*self.shape[:-2], self.shape[-1])
        )

    def fused(self, value: torch.Tensor, origins: Origins) -> torch.Tensor:
        """A row that is all hidden would come out of the kernel as zeros, and so is seen to here."""
        query, mask, lost = self.query, None, None
        is_square = self.shape[-1] == self.shape[-2]
        causal = self.hidden is not None and is_square and origins.is_causal(self.hidden)
        if self.hidden is not None and not causal:
            lost = self.hidden.all(-1, keepdim=True)
            mask = self.hidden == lost  # What is not hidden, and all of such a row.
            query = query if math.isinf(self.fill) else query.masked_fill(lost, 0)
        elif self.bias is not None:
            # In 16 bits, a large offset would take the digits of a row's differences, and of the kernel's sums.
            largest = self.bias.amax(-1, keepdim=True)
            lost = largest == -math.inf
            mask = (self.bias - largest).masked_fill(lost, 0)
            query = query.masked_fill((largest < _ABSORBING) | (largest == _LOWEST_FLOAT16), 0)

        def with_heads(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor[(None,) * (query.dim() - tensor.dim())]
            return tensor.unsqueeze(1) if query.dim() == 3 else tensor

        queries, keys, values = map(with_heads, (query, self.key.transpose(-2, -1), value))
        result = functional.scaled_dot_product_attention(
            queries, keys, values, None if mask is None else with_heads(mask), self.dropout, causal, scale=self.scale
        )
        result = (result.squeeze(1) if query.dim() == 3 else result).contiguous()
        return result.masked_fill(lost, math.nan) if lost is not None and math.isinf(self.fill) else result


class _Deferred:
    """The value of a stand-in for the scores or the weights."""

    def __init__(self, attention: _Attention, compute: Callable[[], torch.Tensor], before: _Deferred | None) -> None:
        self.attention, self._before, self._modes = attention, before, _modes()
        self._value: torch.Tensor | Callable[[], torch.Tensor] = compute
        self._is_fused = False

    @property
    def is_computed(self) -> bool:
        return isinstance(self._value, torch.Tensor)

    @property
    def is_waiting(self) -> bool:
        return not (self._is_fused or self.is_computed)

    @property
    def can_go_on(self) -> bool:
        return self.is_waiting and self._modes == _modes() and (self._before is None or self._before.can_go_on)

    def fuse(self, value: torch.Tensor, origins: Origins) -> torch.Tensor:
        each: _Deferred | None = self
        while each is not None:
            each._is_fused, each = True, each._before
        return self.attention.fused(value, origins)

    def value(self) -> torch.Tensor:
        if self._is_fused:
            raise NotFused("its attention weights are used elsewhere too")
        if not isinstance(self._value, torch.Tensor):
            with torch.set_grad_enabled(self._modes[0]), torch.autocast(graphs.DEVICE, *self._modes[1:], False):
                self._value, self._before = self._value(), None
        return self._value


def _deferred(value: Any) -> _Deferred | None:
    return vars(value).get(_MARK) if type(value) is torch.Tensor else None


def _computed(value: Any) -> Any:
    """With each stand-in's real tensor in its place."""
    if type(value) in (list, tuple):
        return type(value)(map(_computed, value))
    return found.value() if (found := _deferred(value)) else value


def _as_product(equation: Any, *operands: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The factors of an ``einsum`` that is one of attention's two products."""
    found = re.fullmatch(r"(\w{1,2})(\w)(\w),\1(\w)(\w)->\1\2(\w)", str(equation).replace(" ", ""))
    if found is None or len(operands) != 2 or _deferred(operands[1]):
        return None
    batch, row, summed, *second, column = found.groups()
    if len({*batch, row, summed, column}) < len(batch) + 3 or sorted(second) != sorted([summed, column]):
        return None
    return operands[0], operands[1] if second[0] == summed else operands[1].transpose(-2, -1)


def _writes(name: str, options: dict[str, Any]) -> bool:
    by_name = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return by_name or bool(options.get("inplace")) or options.get("out") is not None


class _Fusing(TorchFunctionMode):
    """Stand-ins are meta tensors, so that code which gets past this mode fails on them."""

    def __init__(self, origins: Origins, merging: Merging) -> None:
        super().__init__()
        self._origins, self._merging, self.has_fused = origins, merging, False
        self._waiting: list[weakref.ref[_Deferred]] = []
        self._cast: tuple[torch.Tensor, object, torch.Tensor] | None = None

    def _stand_in(self, deferred: _Deferred, dtype: torch.dtype, own: torch.Tensor | None = None) -> torch.Tensor:
        tensor = torch.empty(deferred.attention.shape, dtype=dtype, device="meta") if own is None else own
        vars(tensor)[_MARK] = deferred
        self._waiting.append(weakref.ref(deferred))
        return tensor

    def _lowered(self, tensor: torch.Tensor) -> torch.Tensor:
        """Autocast would cast the one input of all heads' projections again for each of them."""
        _, dtype, casts = now = _modes()
        if not casts or tensor.dtype is not torch.float32 or tensor.device.type != graphs.DEVICE:
            return tensor
        if self._cast is None or self._cast[0] is not tensor or self._cast[1] != now:
            self._cast = tensor, now, tensor.to(dtype)
        return self._cast[2]

    def _begin(self, func: Any, query: Any, key: Any) -> torch.Tensor | None:
        _, dtype, casts = _modes()
        if not casts or any(
            type(each) is not torch.Tensor or each.device.type != graphs.DEVICE for each in (query, key)
        ):
            return None
        if query.dim() not in (3, 4) or query.shape[:-2] + query.shape[-1:] != key.shape[:-1] or key.stride(-2) != 1:
            return None
        if not {query.dtype, key.dtype} <= {torch.float32, dtype} or modes.packs_saved_tensors():
            return None
        return self._stand_in(_Deferred(_Attention(query, key), lambda: func(query, key), None), dtype)

    def _go_on(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], last: _Deferred) -> torch.Tensor | None:
        scores, rest, attention, dtype = args[0], _computed(args[1:]), last.attention, args[0].dtype
        if not last.can_go_on or kwargs.get("out") is not None:
            return None
        if name in _PRODUCTS and not kwargs and attention.takes(rest[0]):
            self.has_fused = True
            return last.fuse(rest[0], self._origins)
        if name in _CASTS or name == "softmax":  # A tensor without values shows the dtype, and launches nothing.
            tried = func(attention.query.new_empty([0] * scores.dim(), dtype=dtype), *rest, **kwargs)
            if not (isinstance(tried, torch.Tensor) and tried.is_floating_point()) or kwargs.get("copy"):
                return None
            if tried.device != attention.query.device:
                return None
            if name in _CASTS and tried.dtype is dtype:
                return cast(torch.Tensor, scores)
            dtype = tried.dtype
        plain = name[3:-2] if name in _IN_PLACE or name == "__rmul__" else name.strip("_")
        if (after := attention if name in _CASTS else attention.after(plain, rest, kwargs)) is None:
            return None
        if _writes(name, kwargs):
            return self._stand_in(_Deferred(after, lambda: func(last.value().clone(), *rest), last), dtype, scores)
        if plain in ("add", "mul", "div", "truediv"):
            dtype = torch.result_type(scores, rest[0])
        return self._stand_in(_Deferred(after, lambda: func(last.value(), *rest, **kwargs), last), dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "einsum" and (operands := _as_product(*args)):
            func, name, args = torch.matmul, "matmul", operands
        elif name == "type_as" and (like := _deferred(args[1])) is not None:
            func, name, args = torch.Tensor.to, "to", (args[0], like.attention.query.device, args[1].dtype)
        elif name in ("add", "__add__") and len(args) == 2 and not kwargs and _deferred(args[1]):
            args = args[::-1] if isinstance(args[0], torch.Tensor) else args
        if args and (last := _deferred(args[0])) is not None:
            about = getattr(func.__self__, "__name__", "") if name == "__get__" else name
            if about == "device":
                return last.attention.query.device
            if about in _ABOUT and not last.is_computed:
                return func(*args, **kwargs)
            if (found := self._go_on(name, func, args, kwargs, last)) is not None:
                return found
        if writes := _writes(name, kwargs):  # It may change what a stand-in or the cast is made from.
            waiting, self._waiting, self._cast = self._waiting, [], None
            self._merging.forget()
            for each in waiting:
                if (deferred := each()) is not None and deferred.is_waiting:
                    deferred.value()
        args, kwargs = _computed(tuple(args)), {key: _computed(each) for key, each in kwargs.items()}
        if writes:
            self._origins.note_write((args[:1], kwargs.get("out")))
            return func(*args, **kwargs)
        if name in _PRODUCTS and len(args) == 2 and not kwargs and (found := self._begin(func, *args)) is not None:
            return found
        if name == "linear" and args:
            args = self._lowered(args[0]), *args[1:]
            is_lowered = type(args[0]) is torch.Tensor and _modes()[1:] == (args[0].dtype, True)
            if is_lowered and not (kwargs or modes.packs_saved_tensors()):
                return self._merging.linear(*args)
        self._origins.note(name, (args, kwargs), result := func(*args, **kwargs))
        return result


def run_fused(call: Call, masks: CausalMasks, narrow_layers: Groups) -> Any:
    """Make the call, which has to be under autocast. Raises ``NotFused``."""
    with _Fusing(Origins(masks, call.shape()), Merging(narrow_layers)) as mode:
        value = call.run()
    if not mode.has_fused:
        raise NotFused
    result = Result(value)
    return result.on(_computed(result.tensors))
