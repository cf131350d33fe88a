"""The recipes that are still to be tried on one kind of call, and whether the next is worth its trial."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

from nbperf._compat import cuda, flags, graphs, inductor
from nbperf.hardware import machine
from nbperf.speedups.calls import Call, Unfit
from nbperf.speedups.compiled.job import CompiledCall
from nbperf.speedups.graphs.module_audit import Audited, ModuleAudit
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.recipes import Recipe, fresh_casts
from nbperf.tools.fast.call_rate import CallRate
from nbperf.tools.fast.run_state import RunState

#: About what a recipe's trials take, in whole passes.
_TRIAL_COST = 7
#: The first use of 16-bit or channels-last kernels loads them, and takes about this long.
_LOADING_S = 0.35
#: A recipe is tried in the hope of saving this share of the call, if the call takes this share of the loop's time.
_HOPED_SAVING, _LEAST_SHARE = 0.3, 0.35
#: In a shorter call, no kernel is long enough to gain from one.
_SHORTEST_S = 7e-4
#: In a call that keeps the GPU busy for longer, TF32 is unlikely to be all that there is to gain.
_HEAVY_S = 0.008
#: About how long another process compiles, and how long loading and checking its result hold up the training.
_COMPILING_S, _CHANGE_OVER_S = 45.0, 5.0
#: What that process needs on the host, and on the GPU beside the weights.
_HOST_BYTES, _GPU_BYTES = 3 * 2**30, 2**30
#: Compiling is given up after so many beginnings that a change to the model has cut short.
_MOST_COMPILES = 2


class Candidates:
    """``model`` describes the call in a way that holds for a model that is built again."""

    def __init__(self, shared: RunState, rate: CallRate, model: Hashable) -> None:
        self._shared, self._rate, self._model = shared, rate, model
        self._recipes: list[Recipe] = []
        self._compiling: Recipe | None = None
        self._compiles = 0
        self._put_off: list[Recipe] = []

    def __bool__(self) -> bool:
        return bool(self._recipes)

    def take(self, audited: Audited) -> Recipe:
        recipe = self._recipes.pop(0)
        return recipe if recipe.compiled else audited.adapt(recipe)

    def takes(self, call: Call) -> bool:
        """Whether the next can be tried on this call."""
        return bool(self._recipes) and (self._recipes[0].compiled is None or self._recipes[0].compiled.takes(call))

    @property
    def is_promising(self) -> bool:
        """Whether the first is likely to gain, whatever the call's timing says."""
        return bool(self) and (self._recipes[0].attention or self._recipes[0] == self._earlier)

    @property
    def _earlier(self) -> Recipe | None:
        return self._shared.history.recipes.get(self._model)

    def propose(self, call: Call, audited: Audited) -> None:
        """An earlier run's choice comes first. Else TF32, which may be all that a model needs, may precede 16 bits."""
        floats = {each.dtype for each in (*call.tensors, *audited.guard.tensors) if each.is_floating_point()}
        if self._shared.exact or self._shared.second_derivatives or not (audited.convolves or audited.multiplies):
            return
        dtype, tf32 = self._shared.precisions(audited.device)
        lowers = floats <= {torch.float32} and not torch.is_autocast_enabled(graphs.DEVICE)
        tf32 = tf32 and lowers and audited.multiplies and not flags.tf32_allowed("matmul")
        images = [each for each in call.tensors if each.dim() in (4, 5) and each.is_floating_point()]
        layout = (
            audited.convolves and bool(images) and all(each.is_contiguous() for each in (*images, *audited.weights))
        )
        if dtype is torch.float16 and any(each.requires_grad for each in call.tensors):
            dtype = None  # Loss scaling ends at the weights.
        dtype = dtype if lowers and audited.takes_16_bits else None
        attends = audited.attends and bool(dtype or torch.is_autocast_enabled(graphs.DEVICE))
        digits, half = Recipe(tf32, None, layout), Recipe(tf32, dtype, layout, attends)
        recipes = [half, digits] if audited.convolves or attends else [digits, half]
        self._recipes = list(dict.fromkeys(filter(None, recipes)))
        if (earlier := self._earlier) and any(each.covers(earlier) for each in self._recipes):
            self._put_off = [each for each in self._recipes if each.dtype and not earlier.dtype]
            self._recipes = [earlier]

    def expect(self, seconds: float) -> None:
        """Tell them how long the call keeps the GPU busy."""
        if seconds > _HEAVY_S:
            self._recipes.sort(key=lambda each: each.dtype is None)

    def retry_without(self, recipe: Recipe, part: str) -> None:
        others = (dataclasses.replace(each, **{part: False}) for each in (recipe, *self._recipes))  # type: ignore[arg-type]
        self._recipes = list(dict.fromkeys(filter(None, others)))

    def fall_back(self, recipe: Recipe) -> None:
        """Where nothing else is left to try, what remains of a recipe that may not round."""
        self._recipes = self._recipes or [Recipe(channels_last=True)] * recipe.channels_last

    def put_off(self, recipe: Recipe) -> None:
        """A fresh network with batch norm amplifies rounding, and does so less once it has trained for a while."""
        self._put_off.append(recipe if recipe.compiled else recipe.anew())

    def try_again(self, in_use: Recipe) -> None:
        again = (each for each in self._put_off if not each.compiled or each.anew() == in_use)
        self._recipes, self._put_off = [*again, *self._recipes], []

    def accept(self, recipe: Recipe) -> None:
        self._shared.history.recipes[self._model] = recipe.anew()
        self._cancel()  # That was for the recipe before.
        self._compiles = 0
        if recipe.dtype or recipe.attention:
            self._recipes, self._put_off = [], []

    def clear(self) -> None:
        self._recipes = []

    # What a trial costs and may save. ``plain_s`` is the call's time as written, and ``now_s`` its time now.

    def loads(self, recipe: Recipe) -> bool:
        """Whether trying it would load kernels."""
        return bool(recipe.dtype or recipe.channels_last) and not self._shared.history.kernels_loaded

    def _cost_s(self, plain_s: float) -> float:
        return _TRIAL_COST * plain_s + _LOADING_S * self.loads(self._recipes[0])

    def _matters(self, now_s: float) -> bool:
        return now_s >= max(_SHORTEST_S, _LEAST_SHARE * self._rate.period_s)

    def may_pay(self, plain_s: float, now_s: float) -> bool:
        saving_s = _HOPED_SAVING * now_s * self._rate.calls_left
        return bool(self) and self._matters(now_s) and saving_s > self._cost_s(plain_s)

    def is_due(self, plain_s: float, now_s: float) -> bool:
        return self.may_pay(plain_s, now_s) and self._rate.affords(self._cost_s(plain_s))

    # Compiling.

    def is_worth_compiling(self, now_s: float) -> bool:
        rate, shared = self._rate, self._shared
        if self._compiling or self._compiles >= _MOST_COMPILES or shared.exact or shared.second_derivatives:
            return False
        calls_then = rate.calls_left - _COMPILING_S / max(rate.period_s, _SHORTEST_S)
        pays = _HOPED_SAVING * now_s * calls_then > 2 * _CHANGE_OVER_S and self._matters(now_s)
        return pays and not rate.shapes_vary and rate.affords(_CHANGE_OVER_S)

    def compile(self, recipe: Recipe, call: Call, audit: ModuleAudit, wanted: list[bool]) -> None:
        """Begin to, in another process. With several outputs' gradients, it could give zeros in place of none."""
        audited, self._compiles = audit.result, self._compiles + 1
        assert audited is not None
        fits = self._shared.memory.has_room(audited.device, _GPU_BYTES + sum(each.nbytes for each in audited.weights))
        fits = fits and machine.cores() > 1 and machine.free_host_memory() > _HOST_BYTES
        is_open = not (audited.no_graph or sum(wanted) > 1 or torch.are_deterministic_algorithms_enabled())
        if fits and is_open and inductor.can_compile_apart():
            trace = CallTrace(within=audited.trace)

            def run(call: Call) -> Any:
                with cuda.as_if_capturing(), trace.active():
                    # The compiler could not see the backward pass of merged layers.
                    return dataclasses.replace(recipe, narrow_layers={}).run(call)

            with audited.restoring(), fresh_casts():
                compiled = CompiledCall(run, call, audited.guard.tensors)
            if changed := audited.guard.change():
                raise Unfit(f"it changes {changed}, which compiled code would not")
            audit.widen(call, trace)
            self._compiling = dataclasses.replace(recipe, compiled=compiled)

    @property
    def has_compiled(self) -> bool:
        return bool(self._compiling and self._compiling.compiled and not self._compiling.compiled.is_compiling)

    def load_compiled(self) -> None:
        recipe, self._compiling, self._compiles = self._compiling, None, _MOST_COMPILES
        assert recipe is not None and recipe.compiled is not None
        recipe.compiled.load()
        self._recipes = [recipe]

    def _cancel(self) -> None:
        if self._compiling and self._compiling.compiled:
            self._compiling.compiled.cancel()
        self._compiling = None

    def release(self) -> None:
        self._cancel()
        for recipes in (self._recipes, self._put_off):
            recipes[:] = [each.anew() for each in recipes if each.compiled is None]
