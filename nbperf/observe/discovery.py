"""Which models a workload may use, which it really calls, and what the user calls them."""

from __future__ import annotations

import re
import sys
import types
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from nbperf._compat import cuda, dynamo
from nbperf.observe.reach import is_user_function, reach
from nbperf.observe.steps import StepKind
from nbperf.observe.usercode import frames, names_in
from nbperf.observe.workload import Workload

_CLOSED = (nn.Module, torch.optim.Optimizer, Dataset, DataLoader, type)
_TRAINERS = {"fit", "partial_fit", "fit_generator", "LightningCLI"}
#: A loss that is built anew in every step must not add up.
_MOST_OWNERS = 4096


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _enclosing_modules() -> Iterator[tuple[str, nn.Module]]:
    """The modules whose methods are on the stack, with the method's name, innermost first."""
    for frame in frames(sys._getframe(1)):
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_argcount:
            candidate = frame.f_locals.get("self")
            if issubclass(type(candidate), nn.Module):
                yield frame.f_code.co_name, candidate  # type: ignore[misc]


class Discovery:
    """Holds models weakly: a cell that trains one model after another must be able to free each."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._owners: dict[int, tuple[weakref.ref[nn.Module], weakref.ref[nn.Module], bool]] = {}
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._layers: dict[int, tuple[weakref.ref[nn.Module], str, str]] = {}
        self._holders: set[str] = set()
        self._variables: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._device: torch.device | None = None
        #: The user's own functions that the workload can reach, by the name that it has for them.
        self.functions: dict[str, types.FunctionType] = {}
        #: Every name that the workload and those functions mention.
        self.words: set[str] = set()
        self.expected = self._scan()

    def _scan(self) -> StepKind:
        """Note the reachable models, and read from the code whether it is going to train."""
        words, has_optimizer, has_trainer = set(self._workload.names), False, False
        for path, obj, _ in reach(self._workload.roots(), words, descend=lambda o: not issubclass(type(o), _CLOSED)):
            kind = type(obj)
            if issubclass(kind, nn.Module):
                self._variables[id(obj)] = weakref.ref(obj), re.sub(r"\._modules\['(\w+)'\]", r".\1", path)
            elif is_user_function(obj):
                self.functions[path] = obj
                words |= names_in(obj.__code__)
            has_optimizer |= issubclass(kind, torch.optim.Optimizer)
            has_trainer |= "Trainer" in kind.__name__ and "train" in words
        self.words = words
        if has_trainer or words & _TRAINERS or ("step" in words and (has_optimizer or "backward" in words)):
            return StepKind.UPDATE
        return StepKind.BACKWARD if "backward" in words else StepKind.CALL

    def model_of(self, module: nn.Module) -> tuple[nn.Module, bool]:
        """The model that an outermost module call belongs to, and whether that model has weights.

        ``model.forward(x)`` goes around ``__call__``, so its layers look outermost. The stack shows their owner.
        """
        known = self._owners.get(id(module))
        if known is not None and known[0]() is module and (model := known[1]()) is not None:
            return model, known[2]
        enclosing = [pair for pair in _enclosing_modules() if any(part is module for part in pair[1].modules())]
        model = next((owner for method, owner in reversed(enclosing) if method == "forward"), module)
        weighted = has_weights(model)
        if len(self._owners) > _MOST_OWNERS:
            self._owners.clear()
        self._owners[id(module)] = weakref.ref(module), weakref.ref(model), weighted
        self._models[id(model)] = model
        if weighted:
            self._name_layers(model, enclosing[-1][1] if enclosing else model)
            if self._device is None or self._device.type == "cpu":
                self._device = next(model.parameters()).device
        return model, weighted

    def _name_layers(self, model: nn.Module, holder: nn.Module) -> None:
        if self._known_layer(model):
            return
        if id(holder) not in self._variables:
            self._scan()  # The cell may have built it since it began.
        named = [(module, path) for ref, path in self._variables.values() if (module := ref()) is not None]
        holders = [pair for pair in named if any(part is holder for part in pair[0].modules())]
        holder, label = max(
            holders, key=lambda pair: sum(1 for _ in pair[0].modules()), default=(holder, type(holder).__name__)
        )
        self._holders.add(label)
        for name, layer in holder.named_modules():
            self._layers[id(layer)] = weakref.ref(layer), label, dynamo.plain_layer_name(name)

    def _known_layer(self, module: nn.Module) -> tuple[str, str] | None:
        known = self._layers.get(id(module))
        return known[1:] if known is not None and known[0]() is module else None

    def place(self, module: nn.Module) -> tuple[str, str]:
        """The name of the model that holds a module, and the module's path inside it."""
        return self._known_layer(module) or (self.variable(module), "")

    def layers(self) -> list[tuple[tuple[str, str], nn.Module]]:
        """Every layer of the models that were called or, without any call to go by, of those in reach."""
        if not self._layers:
            self._scan()
            for model in [
                model for ref, _ in self._variables.values() if (model := ref()) is not None and has_weights(model)
            ]:
                self._name_layers(model, model)
        known = ((entry[1:], entry[0]()) for entry in self._layers.values())
        return [(place, layer) for place, layer in known if layer is not None]

    def is_named(self, module: nn.Module) -> bool:
        """Whether ``variable`` is an expression that the user can run."""
        return self.variable(module).partition(".")[0].partition("[")[0] in self._workload.namespace

    def variable(self, module: nn.Module) -> str:
        """An expression for a module in the user's terms, such as ``model`` or ``lit.net``."""
        ref, path = self._variables.get(id(module), (None, ""))
        if ref is None or ref() is not module:
            path = ".".join(filter(None, self._known_layer(module) or [type(module).__name__]))
        return re.sub(r"\.(\d+)\b", r"[\1]", path)

    def layer_name(self, place: tuple[str, str]) -> str:
        """A layer's name as in ``named_modules``, with its model's in front where there are several."""
        holder, path = place
        return ".".join(filter(None, place)) if len(self._holders) > 1 else path or holder

    def models(self) -> list[nn.Module]:
        """The outermost modules called so far: those with weights, if any has."""
        called = list(self._models.values())
        return [model for model in called if has_weights(model)] or called

    def device(self) -> torch.device:
        """The models' device, or else that of the tensors in reach."""
        if self._device is not None:
            return self._device
        if cuda.devices_in_use():
            for _, obj, _ in reach(self._workload.roots(), self._workload.names):
                if issubclass(type(obj), torch.Tensor) and obj.is_cuda:
                    return torch.device(obj.device)
        return torch.device("cpu")
