"""The module's door: every outermost call of a module passes here, and the calls inside one that cannot be sped up."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import torch
from torch import nn

from nbperf._compat import cuda, dynamo, first_call, graphs, modes
from nbperf._compat.dynamo import transparent, untraced
from nbperf._compat.patching import Patches
from nbperf.observe.usercode import name_in_scope
from nbperf.speedups.calls import Call, Unfit
from nbperf.speedups.graphs.graph import modes_now
from nbperf.speedups.graphs.module_audit import has_hidden_dropout
from nbperf.speedups.graphs.module_graph import Slot
from nbperf.tools.fast.chooser import GRAPHS
from nbperf.tools.fast.differences import NearCalls
from nbperf.tools.fast.module_calls import ModuleCalls
from nbperf.tools.fast.run_state import RunState

#: A single layer is looked at only from this many weights on. A smaller one launches a kernel or two.
_LARGE_LAYER = 2**20
_MOST_KINDS = 8


class _Known:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.name = name
        self.kinds: dict[Hashable, ModuleCalls] = {}
        self.slots: list[Slot] = []
        self.near = NearCalls()
        size = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
        self.description = type(module).__qualname__, size
        is_layer = next(module.children(), None) is None and type(module).__module__.startswith("torch.")
        first = next(module.parameters(), None)
        self.has_weights, self.device = first is not None, None if first is None else first.device
        self.is_small = not self.has_weights or (
            is_layer and size < _LARGE_LAYER and not isinstance(module, nn.RNNBase)
        )


class _ModuleCall:
    """Stands in for ``Module.__call__``. The class, and a layer of a module that is being handled, give torch's own."""

    def __init__(self, door: ModuleDoor, original: Callable[..., Any], entered: Callable[..., Any]) -> None:
        self._door, self._original, self._entered = door, original, entered

    @untraced
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self._original
        return MethodType(self._original if self._door.closed else self._entered, module)


class ModuleDoor:
    """``on_call`` is given each outermost call, before it is made. A ``late`` door is put in by the first one."""

    def __init__(self, shared: RunState, is_open: Callable[[], bool], on_call: Callable[..., None], late: bool) -> None:
        self._shared, self._is_open, self._on_call, self._is_late = shared, is_open, on_call, late
        self._by_id: dict[int, tuple[weakref.ref[nn.Module], _Known]] = {}
        self._parents: list[tuple[nn.Module, str]] = []
        self.closed = False
        #: Where the models run. A GPU counts before the host.
        self.device: torch.device | None = None

    def install(self, patches: Patches) -> None:
        def standing_in(original: Callable[..., Any]) -> _ModuleCall:
            @functools.wraps(original)
            @transparent
            def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                if self.closed or dynamo.in_compiled_call() or modes.is_tracing() or not self._is_open():
                    return original(module, *args, **kwargs)
                return self._enter(original, module, args, kwargs)

            return _ModuleCall(self, original, call)

        put_in = functools.partial(patches.wrap, nn.Module, "__call__", standing_in)
        first_call.before_first_call(patches, self._is_open, put_in) if self._is_late else put_in()

    @property
    def in_call(self) -> bool:
        return bool(self._parents)

    def _all(self) -> list[ModuleCalls]:
        return [calls for _, known in list(self._by_id.values()) for calls in known.kinds.values()]

    @property
    def has_graphs(self) -> bool:
        return any(calls.chooser.has_graphs for calls in self._all())

    def release(self) -> None:
        """Hold no module and no GPU memory."""
        for calls in self._all():
            calls.release()
        for _, known in list(self._by_id.values()):
            known.slots.clear()
        self._shared.memory.bytes = 0

    def remember(self) -> None:
        for calls in self._all():
            calls.remember()

    def yield_memory(self) -> None:
        for calls in self._all():
            if calls.chooser.has_graphs:
                calls.chooser.stop_graphs("the GPU's memory ran short")
        self.release()

    def _name(self, module: nn.Module) -> str:
        for parent, name in reversed(self._parents):
            if path := next((path for path, each in parent.named_modules() if each is module), ""):
                return re.sub(r"\.\d+\b", "[*]", f"{name}.{path}")
        return name_in_scope(module) or type(module).__name__

    def _know(self, module: nn.Module) -> _Known:
        found = self._by_id.get(key := id(module))
        if found is None or found[0]() is not module:
            known = _Known(module, "")
            self._shared.hidden_dropout |= known.has_weights and has_hidden_dropout(module)
            if known.device and known.device.type != "meta" and self.device is None:
                self.device = known.device
            known.name = "" if known.is_small else self._name(module)
            found = self._by_id[key] = weakref.ref(module, lambda _: self._by_id.pop(key, None)), known
        return found[1]

    def _calls(self, known: _Known, call: Call) -> ModuleCalls | None:
        key = call.module.training, modes_now(), call.kind()
        calls = known.kinds.get(key)
        if calls is None and len(known.kinds) < _MOST_KINDS:
            model = known.name, known.description, repr(key)
            calls = known.kinds[key] = ModuleCalls(known.name, model, self._shared, known.slots, known.near)
            calls.descends = dynamo.is_compiled(call.module)
            self.device = call.tensors[0].device if call.tensors else self.device
        return calls

    def _choose(self, known: _Known, *arguments: Any) -> tuple[ModuleCalls, Call] | None:
        if known.is_small or not graphs.started() or not modes.is_ordinary() or cuda.is_capturing():
            return None
        try:
            call = Call.of(*arguments)
        except Unfit as why:
            if next(arguments[1].parameters()).device.type == graphs.DEVICE:
                self._shared.ledger.decline(GRAPHS, known.name, str(why))
            return None
        calls = self._calls(known, call)
        return None if calls is None or calls.descends else (calls, call)

    @transparent
    def _enter(
        self, original: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        known = self._know(module)
        if not known.has_weights:
            return original(module, *args, **kwargs)
        if not self._parents:
            self._on_call(module, args, kwargs)
        chosen = self._choose(known, original, module, args, kwargs)
        # Without a GPU there is nothing to do inside, and a torch.compile wrapper has been seen to.
        self.closed = (
            chosen is not None or known.is_small or not graphs.started() or dynamo.uncompiled(module) is not module
        )
        self._parents.append((module, known.name))
        try:
            return chosen[0](chosen[1], args, kwargs) if chosen else original(module, *args, **kwargs)
        finally:
            self.closed = False
            self._parents.pop()
