"""What a tool asks of a training framework. The answers are in ``nbperf.integrations``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

from nbperf._compat.patching import Patches

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class BatchSource:
    """The subject of a fetch, for a framework that has no DataLoader."""

    #: Equal for all fetches from one data set.
    key: object
    #: What findings may say of it: ``advice``, ``batch_size``, ``uncached_bytes``, ``reread_s`` and ``cache_fix``.
    facts: dict[str, object]


@dataclass(frozen=True)
class Passes:
    """A running loop. Every value that ``position`` gives is another object in each of its ``count`` passes."""

    count: int
    position: Callable[[], list[object]]


class Marker(Protocol):
    """What a framework marks its own activities with. A ``Watcher`` is one."""

    patches: Patches

    def enter(self, activity: str, subject: Any = None, detail: Any = None) -> int: ...

    def leave(self, depth: int, result: Any = None, completed: bool = True) -> None: ...

    def marking(self, activity: str, subject: int = 0) -> Decorator: ...

    def fitting(self, framework: Framework) -> Decorator: ...


class Suspender:
    """What a framework switches its loggers off with, for the length of the trials."""

    patches: Patches
    #: What was switched off and then called, as the user would name it.
    suspended: set[str]

    def skip(self, what: str, owner: Any, *names: str) -> None:
        """Make functions of a class or module do nothing."""
        raise NotImplementedError


class Framework:
    """Each method's default suits a framework that needs nothing special."""

    name = ""
    #: How to give the framework's loader ``{workers}`` worker processes.
    workers_fix = ""
    #: How to pin its batches.
    pin_fix = ""
    #: How to fuse its optimizer.
    fused_fix = ""
    quiet_fix = ""
    #: How to keep its workers alive.
    lasting_fix = ""
    #: Whether it tells everyone to lower the matmul precision, needed or not.
    warns_of_tf32 = False
    #: Whether its own mixed precision gives float32 outputs.
    keeps_float32_outputs = False
    #: The class that takes its trainer's switches.
    settings = ""

    def __init__(self, module: ModuleType) -> None:
        #: The framework's module that holds its training loop.
        self.module: Any = module

    def watch(self, watcher: Marker) -> None:
        """Mark the activities that torch's own calls do not show, and wrap the training loop in ``watcher.fitting``."""

    def suspend(self, sandbox: Suspender) -> None:
        """Switch off loggers and uploads."""

    def passes(self, trainer: Any) -> Passes | None:
        """The length of a running fit's loop and its position in it, or None if it may stop early."""
        return None

    def planned_steps(self, trainer: Any) -> int:
        """The training batches that a whole fit is to make, or 0 for any other object than its trainer."""
        return 0

    def takes_fused(self, trainer: Any) -> bool:
        """Whether a trainer works with a fused optimizer."""
        return True

    def networks(self, model: object) -> list[Any] | None:
        """The modules to compile in one of the framework's own model classes, or ``None`` for any other object."""
        return None

    def compile_fix(self, model: str, module: Any, arguments: dict[str, object]) -> str:
        """The code that compiles ``module``, which the user calls ``model``, where the framework has its own way."""
        return ""

    def precision_fix(self, dtype: str) -> str:
        """The code that switches mixed precision on, where the framework has its own way."""
        switch = ", ".join(f"{name}={value}" for name, value in self.switch("precision", dtype).items())
        return f"{self.settings}(..., {switch})" if switch else ""

    def switch(self, setting: str, value: object) -> dict[str, str]:
        """The arguments of ``settings``, as source code, for "precision", "fused", "workers" or "compile", if any."""
        return {}


#: The frameworks that the user has imported so far. A cell may import more as it runs.
Frameworks = Callable[[], Sequence[Framework]]


def no_frameworks() -> Sequence[Framework]:
    return ()


def subclasses(kind: type) -> set[type]:
    """A class and all that derive from it, any of which may override a method without calling it."""
    return {kind}.union(*map(subclasses, kind.__subclasses__()))
