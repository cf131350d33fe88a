"""A run under fast: opening the doors, and closing them however the run ends."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator
from time import perf_counter as clock
from types import CodeType, FrameType
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbperf._compat import autograd, cuda, dynamo, flags, graphs, modes
from nbperf._compat.dynamo import transparent, untraced
from nbperf._compat.interrupts import deferred
from nbperf._compat.patching import Patches
from nbperf.allocations.out_of_memory import MemoryWatch, is_out_of_memory
from nbperf.errors import NbperfError, is_interrupt, reporting
from nbperf.hardware import machine
from nbperf.hardware.gpus import Gpu
from nbperf.observe import watch
from nbperf.observe.frameworks import Frameworks
from nbperf.observe.workload import Workload
from nbperf.report import units
from nbperf.report.progress import Progress
from nbperf.tools.fast import clipping
from nbperf.tools.fast.data import FastData
from nbperf.tools.fast.ledger import Ledger
from nbperf.tools.fast.loaders import LoaderDoor
from nbperf.tools.fast.modules import ModuleDoor
from nbperf.tools.fast.optimizers import OptimizerDoor
from nbperf.tools.fast.report import FastReport
from nbperf.tools.fast.run_state import HISTORY, RunState
from nbperf.tools.fast.step_door import StepDoor

#: With a GPU, this much may be spent on any cell. It is too short to notice, and lets a loop of unknown length start.
_ALLOWANCE_S = 0.15
_POLL_S = 0.5
#: Kept samples go when less of the host's memory than this is free.
_SHORT_BYTES = 2**29
#: Our own objects fill fewer than this many collections of the younger generations.
_OWN_COLLECTIONS = 40
_RUNNING: list[Session] = []


@contextlib.contextmanager
def _room_for_our_objects() -> Iterator[None]:
    """They must not bring on a full garbage collection, which takes a third of a second with frameworks imported."""
    *young, old = gc.get_threshold()
    gc.set_threshold(young[0], young[1], raised := max(old, gc.get_count()[2]) + _OWN_COLLECTIONS)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[2] == raised:
            gc.set_threshold(now[0], now[1], old)


class Session:
    def __init__(
        self,
        workload: Workload,
        frameworks: Frameworks,
        base: FrameType | None,
        *,
        exact: bool,
        gpu: Gpu | None,
        progress: Progress,
    ) -> None:
        self._exact, self._gpu, self._progress = exact, gpu, progress
        #: For a run that nobody has asked for by name: ends it, so that such a one can begin.
        self.give_way: Callable[[], None] | None = None
        self._ledger = Ledger(workload, frameworks, _ALLOWANCE_S, base)
        self._memory = MemoryWatch(workload)
        self._shared = RunState(self._ledger, exact, self._precisions, workload.source, HISTORY)
        self._modules = ModuleDoor(self._shared, self._is_open, self._on_model_call, late=base is None)
        self._optimizers = OptimizerDoor(self._ledger, self._is_open)
        self._loaders = LoaderDoor(self._ledger, exact, self._is_open)
        self._steps = StepDoor(self._shared, self._modules, self._is_open, self._on_call)
        self._patches, self._exits = Patches(), contextlib.ExitStack()
        self._thread: int | None = None
        self._next_poll = clock() + _POLL_S
        self._wall_s = 0.0
        self._updated: set[int] = set()
        self._holds_modules = False

    def _is_open(self) -> bool:
        """Not for other threads and forked workers, nor while another tool measures the code as written."""
        return threading.get_ident() == self._thread and not watch.is_measuring()

    def close_in_child(self) -> None:
        self._thread = None

    def _precisions(self, device: torch.device) -> tuple[torch.dtype | None, bool]:
        present = machine.gpu_in_use(device.index) if device.type == "cuda" else None
        cards = list(filter(None, [present, self._gpu]))
        takes = {name: bool(cards) and all(card.takes(name) for card in cards) for name in ("bfloat16", "tf32")}
        half = torch.float16 if cards and all(card.has_tensor_cores for card in cards) else None
        return torch.bfloat16 if takes["bfloat16"] else half, takes["tf32"]

    def adopt(self, code: CodeType, names: dict[str, Any]) -> CodeType:
        """The code to run for a top-level statement."""
        return self._steps.adopt(code, names)

    def _on_model_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._memory.calls.called(module, args, kwargs)
        self._on_call()

    def _on_call(self, count: int = 1) -> None:
        self._ledger.calls += count
        self._holds_modules = True
        self._updated.clear()
        if clock() > self._next_poll:
            self._poll()

    def _poll(self) -> None:
        ledger, models = self._ledger, self._modules.device
        device = models if models and models.type == graphs.DEVICE else None
        with ledger.spending():
            holds = self._modules.has_graphs or self._steps.has_graphs or self._loaders.holds_gpu_memory
            if holds and self._shared.memory.is_short(device or torch.device("cuda", torch.cuda.current_device())):
                self._steps.yield_memory()
                self._modules.yield_memory()
                self._loaders.yield_memory(only_on_gpu=True)
                torch.cuda.empty_cache()
            elif self._loaders.holds_memory and machine.free_host_memory() < _SHORT_BYTES:
                self._loaders.yield_memory(only_on_gpu=False)
        names = list(dict.fromkeys(name for name, _ in ledger.applied))
        gain = (ledger.plain_clock() - ledger.began) / ledger.elapsed_s
        doing = f"about {units.digits(gain, 2)}× as fast so far, with {units.listing(names)}" if names else "watching"
        self._progress(f"Step {ledger.steps:,}, {doing}")
        self._next_poll = clock() + _POLL_S

    @untraced
    def _after_update(self, optimizer: Any, args: object, kwargs: object) -> None:
        """Optimizers that update one after the other, or one inside another, make one step."""
        if self._is_open():
            if not self._updated or id(optimizer) in self._updated:
                self._ledger.updates += 1
                self._updated.clear()
            self._updated.add(id(optimizer))
            self._memory.calls.optimizers.add(optimizer)
            self._loaders.after_update()

    def _on_new_weight(self, module: nn.Module, name: str, weight: object) -> None:
        """A new model may be about to take an old one's place in memory, which a guard must not keep alive."""
        if self._holds_modules and not self._modules.closed and self._is_open():
            self._holds_modules = False
            self._steps.release()
            self._modules.release()

    def _backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @transparent
        def backward(*args: Any, **kwargs: Any) -> Any:
            if not self._is_open():
                return original(*args, **kwargs)
            shared, modules, lowered = self._shared, self._modules, False
            if not modules.closed:
                self._ledger.backwards += 1
                self._memory.calls.went_backward()
                shared.second_derivatives |= modes.creates_graph(args)
                shared.picks_gradients |= modes.names_its_inputs(args)
                lowered, shared.backward_in_tf32 = shared.backward_in_tf32 and not shared.second_derivatives, False
            closed, modules.closed = modules.closed, True
            roots, shared.backward_roots[:] = shared.backward_roots[:], args[0]
            try:
                thread = contextlib.nullcontext() if shared.hands_over else self._on_this_thread()
                with flags.tf32_products() if lowered else contextlib.nullcontext(), thread:
                    return original(*args, **kwargs)
            finally:
                modules.closed, shared.backward_roots[:] = closed, roots

        return backward

    @functools.cached_property
    def _on_this_thread(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """With one GPU, handing the backward pass to that GPU's thread and back only costs time."""
        alone = len(cuda.devices_in_use()) == 1
        return functools.partial(torch.autograd.set_multithreading_enabled, False) if alone else contextlib.nullcontext

    def _unpatched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def unpatched(*args: Any, **kwargs: Any) -> Any:
            self._patches.lift()
            try:
                return original(*args, **kwargs)
            finally:
                self._patches.reapply()

        return unpatched

    def __enter__(self) -> Session:
        if _RUNNING and _RUNNING[0].give_way and _RUNNING[0]._is_open():
            _RUNNING[0].give_way()
        if _RUNNING or watch.active() is not None:
            raise NbperfError("nbperf is already watching this code, and its tools cannot be nested.")
        with contextlib.ExitStack() as exits:
            _RUNNING.append(self)
            exits.callback(_RUNNING.remove, self)
            exits.enter_context(_room_for_our_objects())
            for door in (self._loaders, self._optimizers, self._modules):
                exits.callback(door.release)
            exits.callback(self._steps.close)
            patches = exits.enter_context(self._patches)
            for each in (self._loaders, self._optimizers, self._modules, self._steps):
                each.install(patches)
            clipping.install(patches, self._ledger, self._steps.admits)
            patches.wrap(*autograd.RUN_BACKWARD, self._backward)
            patches.wrap(*dynamo.CAPTURE_CALL, self._unpatched)
            exits.enter_context(dynamo.compile_callbacks(lambda *why: patches.lift(), lambda *why: patches.reapply()))
            exits.enter_context(register_optimizer_step_post_hook(self._after_update))
            exits.enter_context(register_module_parameter_registration_hook(self._on_new_weight))
            self._exits = exits.pop_all()
        self._thread = threading.get_ident()
        return self

    def __exit__(self, *error: object) -> None:
        with deferred():
            self._thread = None
            self._exits.close()
            if self._shared.source and error[0] is None:
                self._modules.remember()
            self._shared.history.trim()
        if self._ledger.steps:
            with contextlib.suppress(RuntimeError):  # An error on the GPU is the user's to meet.
                machine.synchronize()
        self._wall_s = self._ledger.elapsed_s

    @property
    def has_applied(self) -> bool:
        return bool(self._ledger.applied)

    def report(
        self, ending: Literal["finished", "interrupted", "failed"], error: BaseException | None = None
    ) -> FastReport:
        failure, found = self._memory.explain(error)
        ledger, in_use = self._ledger, cuda.devices_in_use()
        applied, declined = tuple(ledger.applied.values()), ledger.declined
        device = self._modules.device or (torch.device("cuda", in_use[0]) if in_use else torch.device("cpu"))
        data = FastData(
            self._wall_s,
            ledger.steps,
            dict(ledger.saved_s),
            ledger.spent_s,
            applied,
            declined,
            self._exact,
            ending,
            failure,
            saved_more=ledger.spared_workers and device.type == "cpu",
        )
        notes = [f"The precision is that of a {self._gpu.name}, but the times are this GPU's."] if self._gpu else []
        return FastReport(data, found, machine.environment(device, ask_driver=False), tuple(notes))


def _after_fork() -> None:
    for session in _RUNNING:
        session.close_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def running(session: Session, deliver: Callable[[FastReport], None], *, only_if_applied: bool) -> Iterator[Session]:
    """The user's exception is raised again unchanged, after the report on what ran."""

    def conclude(error: BaseException | None) -> None:
        if only_if_applied and not (session.has_applied or is_out_of_memory(error)):
            return
        finished = error is None or (isinstance(error, SystemExit) and not error.code)
        deliver(session.report("finished" if finished else "interrupted" if is_interrupt(error) else "failed", error))

    session.__enter__()
    with reporting(conclude), contextlib.ExitStack() as exits:
        exits.push(session)
        yield session
