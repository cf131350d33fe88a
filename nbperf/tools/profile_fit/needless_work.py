"""Noticing work that need not be done: gradients that nothing uses, dense ones of a huge table, and generation
without a cache."""

from __future__ import annotations

import re
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nbperf._compat import autograd
from nbperf.observe.discovery import Discovery
from nbperf.profiles.facts import DenseTable, Generation, UnusedGradients
from nbperf.tools.profile_fit.inspector import Inspector

#: A table counts from so many weights on, and from this share of an optimizer's, if a step uses under this share of it.
_LARGE_TABLE, _TABLE_SHARE, _USED_SHARE = 10**6, 0.5, 0.1
#: Gradients that nothing uses count from this share of all on.
_UNUSED_SHARE = 0.1
_FEWEST_TOKENS = 4
#: The steps after which weights and gradients are looked at. By default, no profiler runs in them.
LOOKS = (2, 3, 12, 40)


def _weights(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def _expression(model: str, path: str) -> str:
    return re.sub(r"\.(\d+)\b", r"[\1]", ".".join(filter(None, [model, path])))


def dense_table(optimizer: Any, discovery: Discovery) -> DenseTable | None:
    """A large embedding whose dense gradient is mostly zero. Call it just after ``optimizer.step()``."""
    weights = {id(each): each.numel() for each in _weights(optimizer)}
    for model in discovery.models():
        for path, layer in model.named_modules():
            if (
                not isinstance(layer, (nn.Embedding, nn.EmbeddingBag))
                or (grad := layer.weight.grad) is None
                or grad.is_sparse
            ):
                continue
            if weights.get(id(layer.weight), 0) >= max(_LARGE_TABLE, _TABLE_SHARE * sum(weights.values())):
                used = int(grad.any(1).sum())
                if 0 < used < _USED_SHARE * len(grad):
                    name, settings = discovery.variable(model), optimizer.defaults
                    takes_sparse = type(optimizer).__name__ in ("SGD", "Adagrad") and not any(
                        map(settings.get, ("momentum", "weight_decay", "fused"))
                    )
                    return DenseTable(
                        _expression(name, path),
                        name,
                        len(grad),
                        used,
                        type(optimizer).__name__,
                        takes_sparse,
                        len(weights) == 1,
                    )
    return None


def _fingerprint(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().reshape(-1)[:: weight.numel() // 16 + 1].clone()


class GradientUse:
    """Weights that get gradients, belong to no optimizer and do not change."""

    def __init__(self) -> None:
        self._held: set[int] = set()
        self._before: dict[int, torch.Tensor] = {}

    def updating(self, optimizer: Any) -> None:
        self._held.update(map(id, _weights(optimizer)))

    def _covering(self, module: nn.Module, unused: set[int], path: str) -> Iterator[str]:
        own = [id(each) for each in module.parameters() if each.requires_grad]
        if own and unused.issuperset(own):
            yield path
        elif not unused.isdisjoint(own):
            yield from (f"{path}.{name}" for name, each in module.named_parameters(recurse=False) if id(each) in unused)
            for name, child in module.named_children():
                yield from self._covering(child, unused, f"{path}.{name}")

    def look(self, discovery: Discovery) -> UnusedGradients | None:
        """The first look only notes their values."""
        models = discovery.models()
        weights = {id(each): each for model in models for each in model.parameters() if each.requires_grad}
        loose = {key: each for key, each in weights.items() if key not in self._held and each.grad is not None}
        before, self._before = self._before, {key: _fingerprint(each) for key, each in loose.items()}
        unused = {key for key, each in self._before.items() if key in before and torch.equal(each, before[key])}
        share = sum(weights[key].numel() for key in unused) / max(1, sum(each.numel() for each in weights.values()))
        if not self._held or share < _UNUSED_SHARE:
            return None
        names = [
            _expression(name, "") for each in models for name in self._covering(each, unused, discovery.variable(each))
        ]
        return UnusedGradients(tuple(dict.fromkeys(names)), share)


class GenerationWatch:
    """A model that is called on token ids again and again, each time with one more, or with only the new one."""

    def __init__(self) -> None:
        self.facts = Generation()
        self._last: tuple[weakref.ref[nn.Module], int, int, float, bool] | None = None
        self._prefill: tuple[int, float] | None = None

    @property
    def is_generating(self) -> bool:
        return self.facts.decoded_steps >= _FEWEST_TOKENS

    def called(self, model: nn.Module, arguments: Any, recorded: bool) -> None:
        args, kwargs = arguments
        tokens = kwargs.get("input_ids", args[0] if args else None)
        now, last, facts = time.perf_counter(), self._last, self.facts
        if not (type(tokens) is torch.Tensor and tokens.dim() == 2 and not tokens.is_floating_point()):
            return
        rows, length = tokens.shape
        self._last = weakref.ref(model), rows, length, now, recorded
        if last is None or last[0]() is not model or last[1] != rows:
            self._prefill = rows * length, 0.0
            return
        before, seconds = last[2], now - last[3]
        cached = length == 1 and len(autograd.flatten((args, kwargs))[0]) > 1
        window_is_full = length == before == facts.longest and self._prefill is None and not facts.cached
        if not (cached or length == before + 1 or window_is_full):
            self._prefill = rows * length, 0.0
            return
        facts.cached, facts.longest = cached, max(facts.longest, length)
        if self._prefill is not None:
            facts.prompts.append((self._prefill[0], seconds, last[4]))
            del facts.prompts[:-64]
            self._prefill = None
        else:
            facts.decoded_steps += 1
            facts.decoded[last[4]][0] += rows
            facts.decoded[last[4]][1] += seconds

    def trained(self) -> None:
        self._last = None


class NeedlessWork:
    """Adds unused gradients, dense embeddings and generation without a cache to the inspector's facts."""

    def __init__(self, inspector: Inspector, discovery: Discovery) -> None:
        self._inspector, self._discovery = inspector, discovery
        self.generation, self.gradient_use = GenerationWatch(), GradientUse()

    def called(self, model: nn.Module, arguments: Any, recorded: bool) -> None:
        self.generation.called(model, arguments, recorded)
        if (facts := self.generation.facts).decoded_steps == 1:
            facts.where, facts.model = self._inspector.here(), self._discovery.variable(model)
            facts.takes_cache = hasattr(model, "generation_config")

    def look(self, optimizer: Any, step: int) -> None:
        """Call it just after ``optimizer.step()``, in each of the steps that ``LOOKS`` lists."""
        facts = self._inspector.facts
        if step == LOOKS[0]:
            facts.dense_table = facts.dense_table or dense_table(optimizer, self._discovery)
        facts.unused_gradients = self.gradient_use.look(self._discovery)
