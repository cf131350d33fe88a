"""Establishing, from calls that run for real, that a module's call is tensor work and nothing else."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import nn

from nbperf._compat import autograd, graphs, modes
from nbperf._compat.interrupts import deferred
from nbperf.observe.usercode import Place, is_user_file
from nbperf.speedups import domain_errors
from nbperf.speedups.calls import Call, Result, Unfit
from nbperf.speedups.graphs.audit import Audit, limits
from nbperf.speedups.graphs.graph import is_input
from nbperf.speedups.guard.call_trace import CallTrace
from nbperf.speedups.guard.guard import Guard
from nbperf.speedups.narrow_layers import Groups, Products, is_own_node
from nbperf.speedups.recipes import Recipe, fresh_casts
from nbperf.speedups.saturation import Saturation

#: Lazy set-up may change state in this many calls.
_MOST_FLAWS = 1
#: Batch norm changes its statistics without saying so, so every buffer up to this size is taken to change.
_SMALL_BYTES = 2**20
GRADIENT_HOOKS = {"register_hook", "retain_grad", "register_prehook", "register_multi_grad_hook"}
#: Their result keeps only the last digits of a large argument.
PERIODIC = {name + end for name in ("sin", "cos", "tan", "polar", "remainder", "fmod", "frac") for end in ("", "_")}
_RECOMPUTING = {
    "checkpoint",
    "checkpoint_sequential",
    "_gradient_checkpointing_func",
    "saved_tensors_hooks",
    "save_on_cpu",
}
_ATTENTION = re.compile(r"\b(bmm|matmul)( \w+){0,16} _?softmax( \w+){0,24} (bmm|matmul)\b")


def by_dtype(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """A ``_foreach`` operator launches one kernel for each of these lists."""
    groups: dict[object, list[torch.Tensor]] = {}
    for each in tensors:
        groups.setdefault((each.dtype, each.device), []).append(each)
    return list(groups.values())


def nodes_behind(tensor: torch.Tensor, inputs: Sequence[torch.Tensor]) -> set[Any]:
    """The autograd nodes that a tensor's gradient flows through, as far as those of ``inputs``."""
    found: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn]
    ends = {each.grad_fn for each in inputs}
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += () if node in ends else (before for before, _ in node.next_functions)
    return found


def weights_behind(
    nodes: Iterable[set[Any]], inputs: Sequence[torch.Tensor], *, is_compiled: bool = False
) -> list[torch.Tensor]:
    """The leaves among those nodes, other than ``inputs``."""
    inner, given = set().union(*nodes) - {each.grad_fn for each in inputs}, set(map(id, inputs))
    python = next((each for each in inner if modes.is_python_node(each) and not is_own_node(each)), None)
    if python and not is_compiled:
        raise Unfit(f"its backward pass runs Python ({python.name()})")
    return [node.variable for node in inner if hasattr(node, "variable") and id(node.variable) not in given]


def _check_outputs(outputs: Sequence[torch.Tensor], known: Sequence[torch.Tensor], device: torch.device) -> None:
    if any(each.device != device for each in known):
        raise Unfit("it uses several GPUs")
    if not all(type(each) is torch.Tensor and is_input(each) and each.device == device for each in outputs):
        raise Unfit("it returns a tensor that is not a dense one on the GPU")
    memory = [autograd.memory_of(each) for each in outputs if each.numel()]
    if len(set(memory)) < len(memory) or not {autograd.memory_of(each) for each in known}.isdisjoint(memory):
        raise Unfit("an output shares its memory with another one, an argument or a weight")


def _used_weights(outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], guard: Guard) -> list[torch.Tensor]:
    nodes = [nodes_behind(each, inputs) for each in outputs if each.requires_grad]
    used = set(map(id, weights_behind(nodes, inputs)))
    if not used <= set(map(id, guard.weights)) or any(each.grad_fn for each in guard.tensors):
        raise Unfit("it uses a tensor that another part of the step has computed")
    # Those could each have a backward pass of their own, which one node for all of them would not survive.
    inner = [
        {node for node in each if not hasattr(node, "variable")} - {one.grad_fn for one in inputs} for each in nodes
    ]
    if any(first.isdisjoint(second) for first, second in itertools.combinations(inner, 2)):
        raise Unfit("its outputs are computed apart from each other")
    if any(getattr(each, "sparse", False) is True for each in guard.modules):
        raise Unfit("its gradients are sparse")
    return [each for each in guard.weights if id(each) in used]


def has_hidden_dropout(module: nn.Module) -> bool:
    """cuDNN keeps the random state of its recurrent layers to itself, and starts it anew when torch's is set."""
    return any(isinstance(each, nn.RNNBase) and each.dropout and each.num_layers > 1 for each in module.modules())


def changing(tensors: Iterable[torch.Tensor], written: set[int]) -> list[list[torch.Tensor]]:
    """Those that code may change in place, by dtype. ``written`` has the storages that it was seen to."""
    return by_dtype(
        each.data
        for each in tensors
        if autograd.memory_of(each) in written
        or not (
            isinstance(each, nn.Parameter) or each.requires_grad or each.nbytes > _SMALL_BYTES or 0 in each.stride()
        )
    )


@contextlib.contextmanager
def restoring(state: list[list[torch.Tensor]], device: torch.device, *, only_on_error: bool = False) -> Iterator[None]:
    """Put those tensors and the device's random stream back after the block."""
    generator = graphs.generator(device)
    position, copies = generator.get_state(), [list(map(torch.empty_like, each)) for each in state]
    autograd.copy_all(copies, state)
    failed = True
    try:
        yield
        failed = False
    except KeyboardInterrupt:
        failed = False
        raise
    finally:
        if failed or not only_on_error:
            with deferred():
                autograd.copy_all(state, copies)
                if not torch.equal(position, generator.get_state()):
                    generator.set_state(position)


@dataclass
class Audited:
    """What is known of a call for as long as ``guard`` holds."""

    guard: Guard
    trace: CallTrace
    device: torch.device
    weights: list[torch.Tensor]
    #: What it may change in place, such as batch norm's statistics, by dtype.
    state: list[list[torch.Tensor]]
    draws: bool
    #: Why it cannot be recorded, and where.
    no_graph: tuple[str, Place | None] | None
    #: How many of its outputs need gradients.
    live_outputs: int
    takes_16_bits: bool
    convolves: bool
    multiplies: bool
    #: Whether it may have attention that is written out: a softmax between two batched products.
    attends: bool
    #: Whether it may take a sine, or another periodic function.
    has_angles: bool
    #: Whether it may call a function that fails past the edge of its domain.
    has_edges: bool
    #: Whether the user's functions that it runs have lines that it has not.
    has_other_lines: bool
    #: The narrow layers that can run as one, where it ``attends``.
    narrow_layers: Groups

    def adapt(self, recipe: Recipe) -> Recipe:
        """With what fused attention needs to know of this call. No mask is fixed where a size can come from a value."""
        return recipe.anew(None if self.no_graph else self.guard.tensors, self.narrow_layers)

    def restoring(self, *, only_on_error: bool = False) -> contextlib.AbstractContextManager[None]:
        return restoring(self.state, self.device, only_on_error=only_on_error)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """For a call that is to leave no trace. It raises ``Strayed`` before a line that the audit has not seen."""
        with self.restoring(), fresh_casts(), CallTrace(within=self.trace).active():
            yield

    def position(self) -> torch.Tensor | None:
        """That of the random stream, if the call draws from it."""
        return graphs.generator(self.device).get_state() if self.draws else None

    @contextlib.contextmanager
    def again(self, position: torch.Tensor | None) -> Iterator[None]:
        """For making an earlier call once more: with its Python values and its draws, and leaving no trace."""
        with self.guard.as_it_was(), self.restoring():
            if position is not None:
                graphs.generator(self.device).set_state(position)
            yield


class ModuleAudit:
    """One call shows the lines to build a guard from, and the next one that the guard holds all through a call."""

    def __init__(self) -> None:
        self.result: Audited | None = None
        #: Why the call has to run as it is, and where.
        self.obstacle: tuple[str, Place | None] | None = None
        self._trace: CallTrace | None = None
        self._guard: Guard | None = None
        self._flaws, self._saturation, self._products = 0, Saturation(), Products()
        #: Of all the calls so far, since the lines of each stay allowed.
        self._has_angles = self._has_edges = self._saturates = False
        #: The user's lines that only the first call has run, whose operators are not watched.
        self._unwatched: set[tuple[CodeType, int]] = set()
        #: Whether ``result`` covers lines that the one before it did not.
        self.has_new_lines = False

    @property
    def is_possible(self) -> bool:
        return CallTrace.is_possible()

    def forget(self) -> None:
        """Keep only the lines. One more call then vouches for the state as it is."""
        self.result = self._guard = None
        self.has_new_lines = False

    def _new_guard(self, call: Call) -> Guard:
        guard = Guard([(type(call.module).__name__, call.module)], limits(), self._trace)
        if guard.blind_spot:
            raise Unfit(f"it reads {guard.blind_spot}, and a change to that would go unseen")
        return guard

    def widen(self, call: Call, trace: CallTrace) -> None:
        """Also guard what a library has read on lines that it runs only while a graph is recorded."""
        if self.result is not None and not self.result.trace.covers(trace):
            self.result.trace.include(trace)
            self.result.guard = self._guard = self._new_guard(call)

    def run(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call, with the caller's own arguments. A fault in the audit becomes its ``obstacle``."""
        self._saturation, self._products = Saturation(), Products()
        audit = Audit(whole_step=False, listeners=[self._saturation.note, self._products.note])
        guard, before = None, None
        with self._concluding(audit):
            if self._trace is not None:
                guard = self._guard if self._guard and self._guard.holds() else self._new_guard(call)
                device = call.tensors[0].device if call.tensors else guard.device or torch.device(graphs.DEVICE)
                before = device, guard.streams(), graphs.generator(device).get_state()
            versions = list(map(autograd.version, call.tensors))
        if self.obstacle:
            return call.function(call.module, *args, **kwargs)
        # The first call is only to show the lines, and watching its operators too would double the cost.
        with audit.python.active() if guard is None else contextlib.nullcontext():
            run = functools.partial(call.function, call.module, *args, **kwargs)
            value = run() if guard is None else audit.run(run)
        with self._concluding(audit):
            after = Call.of(call.function, call.module, args, kwargs)
            same = after.structure == call.structure and all(map(operator.is_, after.leaves, call.leaves))
            if not same or versions != list(map(autograd.version, call.tensors)):
                raise Unfit("it changes its arguments")
            self._conclude(call, audit, Result(value), guard, before)
        return value

    @contextlib.contextmanager
    def _concluding(self, audit: Audit) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.obstacle = (
                str(error) if isinstance(error, Unfit) else f"checking it failed ({error!r})",
                audit.python.place,
            )
            self.result = self._guard = self._trace = None

    def _conclude(self, call: Call, audit: Audit, result: Result, guard: Guard | None, before: Any) -> None:
        trace = audit.python
        if trace.effect:
            raise Unfit(f"it calls `{trace.effect}`, which a replay would not")
        if trace.compiled or audit.events:
            raise Unfit("it is compiled" if trace.compiled else "it takes a gradient itself")
        self._has_angles |= not PERIODIC.isdisjoint(audit.operators)
        self._has_edges |= domain_errors.may_be_among(audit.operators)
        self._saturates |= self._saturation.harms(result.tensors)
        self._unwatched = trace.users_lines() if guard is None else self._unwatched - trace.users_lines()
        if guard is not None:
            if drawn := next((name for name, at in guard.streams().items() if at != before[1][name]), ""):
                raise Unfit(f"it draws from {drawn}, and a replay would not")
            changed = guard.change()
            if self._trace is not None and self._trace.covers(trace) and not changed:
                self._trace.forget(self._unwatched)
                self._guard, self.result = guard, self._describe(call, audit, result, guard, before)
                return
            self._flaws += 1
            if self._flaws > _MOST_FLAWS:
                raise Unfit(
                    f"it changes {changed}, which a replay would not" if changed else "it runs other lines in each call"
                )
        if self._trace is not None:
            trace.include(self._trace)
        self._trace, self._guard, self.has_new_lines = trace, None, True

    def _describe(self, call: Call, audit: Audit, result: Result, guard: Guard, before: Any) -> Audited:
        assert self._trace is not None
        trace, (device, _, position), self._flaws = self._trace, before, 0
        _check_outputs(result.tensors, [*guard.tensors, *call.tensors], device)
        weights = _used_weights(result.tensors, call.tensors, guard)
        if generator := next(iter(guard.own_generators), ""):
            raise Unfit(f"it draws from {generator}, and a trial would too")
        if call.module.training and has_hidden_dropout(call.module):
            raise Unfit("a recurrent layer has dropout, which cannot be checked")
        words = {word for code in trace.lines for word in trace.names(code)}
        users = {word for code in trace.lines if is_user_file(code.co_filename) for word in trace.names(code)}
        has_hooks = any(autograd.HOOKS(each)[0] for each in weights)
        has_hooks |= any(each.requires_grad for each in result.tensors) and autograd.has_backward_hooks(guard.modules)
        if has_hooks or words & GRADIENT_HOOKS or "grad" in users:
            raise Unfit("it has a hook on a gradient, or reads one")
        no_graph = audit.wait
        if words & _RECOMPUTING:
            no_graph = "it recomputes activations in the backward pass", None
        names = audit.operators
        attends = bool(_ATTENTION.search(" ".join(names)))
        return Audited(
            guard,
            trace,
            device,
            weights,
            changing(guard.tensors, audit.written),
            not torch.equal(position, graphs.generator(device).get_state()),
            no_graph,
            sum(each.requires_grad for each in result.tensors),
            # cuDNN's recurrent layers take float16 under any autocast.
            not self._saturates and not any(isinstance(each, nn.RNNBase) for each in guard.modules),
            any("conv" in name for name in names),
            any(
                "mm" in name or name in ("linear", "matmul", "einsum") or "attention" in name or "transformer" in name
                for name in names
            ),
            attends,
            self._has_angles,
            self._has_edges,
            trace.has_passed_over_lines,
            self._products.groups(guard.tensors, weights) if attends else {},
        )
