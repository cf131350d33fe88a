"""One kind of call of one module, such as its training calls: audit it, and make each with what has been chosen."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from time import perf_counter as clock
from typing import Any

import torch

from nbperf.errors import describe
from nbperf.observe.usercode import Place, place_of
from nbperf.speedups import second_derivatives
from nbperf.speedups.calls import Call, Unfit
from nbperf.speedups.graphs.module_audit import Audited, ModuleAudit
from nbperf.speedups.graphs.module_graph import ModuleGraph, Slot
from nbperf.speedups.guard.call_trace import CallTrace, Strayed
from nbperf.speedups.padding import takes_padding
from nbperf.speedups.recipes import Recipe
from nbperf.tools.fast.call_rate import CallRate
from nbperf.tools.fast.candidates import Candidates
from nbperf.tools.fast.chooser import GRAPHS, Chooser
from nbperf.tools.fast.differences import NearCalls
from nbperf.tools.fast.graph_store import Changed, GraphStore
from nbperf.tools.fast.ledger import MODELS, Entries
from nbperf.tools.fast.padder import Padder
from nbperf.tools.fast.run_state import RunState
from nbperf.tools.fast.trials import Run

#: The first calls are cold, and run as they are.
_WATCHED_CALLS = 2
#: Nothing is tried with fewer calls to come, and a guard that holds for fewer has cost more than it saved.
_FEWEST_CALLS = 24
_MOST_CHURN, _MOST_SHAPES = 3, 4096
#: About what an audit takes, in forward passes on the host.
_AUDIT_COST = 5
_PICKING_GRADIENTS = {"register_hook", "retain_grad", "autograd", "register_multi_grad_hook"}


class ModuleCalls:
    """``model`` describes these calls in a way that holds for a model that is built again."""

    def __init__(self, name: str, model: Hashable, shared: RunState, slots: list[Slot], near: NearCalls) -> None:
        self._shared, self._ledger, self._near = shared, shared.ledger, near
        self._entries = Entries(shared.ledger, name, "training" if torch.is_grad_enabled() else "evaluation")
        #: Whether it runs as it is from now on, and its children are looked at in its place.
        self.descends = False
        #: Whether it runs as it is from now on, with its children.
        self._rests = False
        self._in_cell = shared.source, model
        self._audit, self._rate = ModuleAudit(), CallRate(shared.ledger, shared.history.calls.get(self._in_cell, 0))
        candidates, store = Candidates(shared, self._rate, model), GraphStore(slots, shared.memory)
        self.chooser = Chooser(self._entries, shared, self._rate, self._audit, candidates, store)
        self._padder = Padder(self._entries, shared, self._rate)
        self._guarded_calls = self._churn = 0
        self._forward_s = float("inf")
        self._shapes_run: set[Hashable] = set()

    def release(self) -> None:
        """Hold nothing of the module's. What has been learned stays."""
        self._audit.forget()
        self.chooser.release()
        self._padder.release()
        self._near.release()
        self._shapes_run.clear()

    def remember(self) -> None:
        """At the end of a cell that has finished."""
        self._shared.history.calls[self._in_cell] = self._rate.calls

    def _descend(self, reason: str = "", place: Place | None = None) -> None:
        self.descends = True
        self._ledger.wasted_s += self._rate.spent_s
        self.release()
        if reason:
            self._entries.decline(GRAPHS, reason, place)

    def __call__(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call exactly once."""
        if self._rests:
            return call.function(call.module, *args, **kwargs)
        self._rate.count(shape := call.shape())
        try:
            self.chooser.note_loop(call, self._near)
            graph = self._prepare(call, shape)
            is_in_doubt = self._audit.result is None or self.chooser.note_call(call, self._audit.result)
        except Changed as changed:
            self._descend(f"it changes {changed}, which a replay would not")
            return changed.value
        except (Exception, Strayed) as error:
            self._fail(error)
            graph, is_in_doubt = None, True
        if self._audit.result is None:
            return self._watch(call, args, kwargs)
        sample = self.chooser.new_sample(call) or (self._padder.new_sample(call) if self.chooser.has_graphs else None)
        if is_in_doubt:
            value = call.function(call.module, *args, **kwargs)
        elif graph is not None and not self.chooser.recipe.scales:
            self._ledger.saved_s[MODELS] += self.chooser.without_s - (self.chooser.replayed_s or 0.0)
            value = graph(call)
        else:
            value = self._run_with_fallback(graph, call, args, kwargs)
        self.chooser.note_result(value)
        return value if sample is None else sample.watch(value)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Strayed):
            self._invalidate("it runs other lines from time to time")
            return
        place = place_of(error)
        self._descend(str(error) if isinstance(error, Unfit) else f"trying them failed ({describe(error, 160)})", place)

    def _invalidate(self, reason: str) -> None:
        self._churn, self._guarded_calls = 0 if self._guarded_calls >= _FEWEST_CALLS else self._churn + 1, 0
        self.release()
        if self._churn >= _MOST_CHURN:
            self._descend(reason)

    def _watch(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.descends and self._rate.calls > _WATCHED_CALLS and self._may_audit(call):
            return self._run_audited(call, args, kwargs)
        began = clock()
        value = call.function(call.module, *args, **kwargs)
        self._forward_s = min(self._forward_s, clock() - began)
        return value

    def _may_audit(self, call: Call) -> bool:
        self._rate.plan()
        if self._rate.shapes_vary and not (self._shared.exact or takes_padding(call.module)):  # noqa: SIM102
            if any(map(takes_padding, call.module.children())):  # That child's batches can be padded.
                self._descend()
                return False
        if self._shared.second_derivatives and any(each.requires_grad for each in call.tensors):
            self._descend("the loop takes second derivatives")
            return False
        # Without a backward pass, a call saves less, and its audit costs the same.
        enough = self._rate.calls_left >= _FEWEST_CALLS * (1 if torch.is_grad_enabled() else 2)
        cost_s = _AUDIT_COST * self._forward_s
        return enough and self._audit.is_possible and self._rate.affords(cost_s, unsure=not self.chooser.plain.total_s)

    def _run_audited(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._rate.spending():
            value = self._audit.run(call, args, kwargs)
        self._ledger.spent_s -= self._forward_s
        if self._audit.obstacle:
            self._descend(*self._audit.obstacle)
        elif self._audit.result is not None and (why := self._obstacle_outside(self._audit.result)):
            self._descend(why)
        elif self._audit.result is not None:
            if self._audit.result.no_graph:
                self.chooser.stop_graphs(*self._audit.result.no_graph)
            self.chooser.needs_trials |= self._audit.has_new_lines
            self.chooser.recipe = self._audit.result.adapt(self.chooser.recipe)
            if (sample := self.chooser.new_sample(call)) is not None:
                return sample.watch(value)
        return value

    def _obstacle_outside(self, audited: Audited) -> str:
        """What the code around the call rules out."""
        shared = self._shared
        # A replay's outputs are siblings, also where one was computed from another.
        if audited.live_outputs > 1 and (shared.picks_gradients or self._ledger.mentions(_PICKING_GRADIENTS)):
            return "it has several outputs, and the loop may ask for the gradient at one of them"
        return "a recurrent layer's dropout would change" * (shared.exact and shared.hidden_dropout and audited.draws)

    def _run_eagerly(self, audited: Audited, call: Call) -> Any:
        """Some recipes pass gradients only to the weights that the audit has seen, and so must stay on its lines."""
        recipe, shape = self.chooser.recipe, call.shape()
        may_stray = audited.no_graph or shape not in self._shapes_run
        is_bound = not recipe.compiled.takes(call) if recipe.compiled else recipe.scales or recipe.attention
        # 16 bits have been checked on the audit's lines alone, and another shape may lead to others.
        is_bound_once = bool(recipe.dtype) and (audited.has_other_lines or self.chooser.has_other_angles)
        is_watched = may_stray if is_bound else is_bound_once and shape not in self._shapes_run
        with CallTrace(within=audited.trace).active() if is_watched else contextlib.nullcontext():
            value = second_derivatives.run(recipe, audited, self.chooser.wanted, call)
        if is_bound and shape not in self._shapes_run and not audited.guard.holds():  # By a branch within one line.
            audited.guard.restore()
            raise Strayed
        if is_watched and len(self._shapes_run) < _MOST_SHAPES:
            self._shapes_run.add(shape)
        return value

    def _run_with_fallback(self, graph: Run | None, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        audited, chooser, recipe = self._audit.result, self.chooser, self.chooser.recipe
        # With cudnn.benchmark, a shape can be recorded only once it has run.
        gains = chooser.eager.total_s < chooser.plain.total_s or torch.backends.cudnn.benchmark
        if audited and recipe and (graph or (gains and CallTrace.is_possible())):
            try:
                with audited.restoring(only_on_error=True):
                    run = graph or functools.partial(self._run_eagerly, audited)
                    value = chooser.scale.run(run, call, audited) if recipe.scales else run(call)
            except Strayed as error:
                self._fail(error)
            except Exception as error:
                chooser.drop_recipe(f"a call failed with it ({describe(error, 120)})")
            else:
                self._shared.backward_in_tf32 |= recipe.tf32 and torch.is_grad_enabled()
                self._ledger.saved_s[MODELS] += chooser.without_s - (chooser.now_s if graph else chooser.eager.total_s)
                return value
        return call.function(call.module, *args, **kwargs)

    def _prepare(self, call: Call, shape: Hashable) -> Run | None:
        """Do what is due before a call, which leaves no trace. Returns the graph that can make it."""
        audited = self._audit.result
        if audited is None:
            return None
        if not audited.guard.holds():
            self._invalidate(f"{audited.guard.change()} keeps changing")
            return None
        if not self.chooser.recipe.masks.hold():
            self._invalidate("an attention mask keeps changing")
            return None
        self._guarded_calls += 1
        if self._shared.second_derivatives and self.chooser.recipe not in (Recipe(), Recipe(channels_last=True)):
            self.chooser.drop_recipe("the loop takes second derivatives")
        if self.chooser.needs_trials:
            self._padder.check_again()
        self.chooser.run_trials(audited, self._forward_s)
        if self.chooser.is_too_brief and audited.no_graph is None:
            self._rests = True
            self.release()
        elif self.chooser.has_nothing:
            self._descend()
        if self.chooser.replayed_s is None or self._audit.result is None:
            return None
        self._shared.shapes_vary |= self._rate.shapes_vary
        if self._padder.is_unchecked(call, audited):
            return None
        return self._padder.graph(call, shape, functools.partial(self._graph, audited))

    def _graph(self, audited: Audited, call: Call, shape: Hashable) -> ModuleGraph | None:
        chooser = self.chooser
        graph = chooser.store.find(shape)
        if graph is not None and graph.missed:
            if graph.second_derivative:
                raise Unfit("the loop takes second derivatives")
            chooser.needs_trials = True
            chooser.want(graph.missed_outputs)
            self._invalidate("its outputs get gradients in changing ways")
            return None
        if graph is None and chooser.worth_recording(shape, audited):
            with self._rate.spending(), chooser.recording(chooser.recipe):
                chooser.store.add(
                    shape, graph := chooser.store.record(call, self._audit, chooser.recipe, chooser.wanted)
                )
        return graph
