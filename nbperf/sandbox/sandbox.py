"""Everything outside the process's memory that a trial is kept from: files, programs, servers and the screen."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import io
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from nbperf._compat.dynamo import untraced
from nbperf._compat.interrupts import deferred, not_swallowed
from nbperf._compat.patching import Patches
from nbperf.observe import loaders
from nbperf.observe.frameworks import Frameworks, Suspender, no_frameworks
from nbperf.observe.reach import is_user_function, reach
from nbperf.observe.usercode import names_in
from nbperf.observe.workload import Workload
from nbperf.sandbox import audit_hook, open_files
from nbperf.sandbox.blocked import Blocked
from nbperf.sandbox.callers import Callers
from nbperf.sandbox.external_calls import Outside
from nbperf.sandbox.file_calls import FileCalls
from nbperf.sandbox.native_calls import NativeCalls
from nbperf.sandbox.overlay import Overlay
from nbperf.sandbox.wrapping import Wrappers


class Sandbox(Suspender):
    """Entered once for all trials, since their threads go on between them. ``running`` marks each trial."""

    def __init__(self, workload: Workload, frameworks: Frameworks, scratch_in: str | None = None) -> None:
        self._workload, self._frameworks, self._scratch_in = workload, frameworks, scratch_in
        self._wrappers = Wrappers()
        self.patches = self._wrappers.patches
        self.suspended: set[str] = set()
        #: What trials were kept from, by the file, line and function that tried it.
        self.left_out: dict[tuple[str, int, str], str] = {}
        #: Whether the workload has failed on the files, or on the state in memory, that its own runs had left.
        self.resets_every_run = self.restores_every_run = False
        self._covered: set[object] = set()
        self._importing = threading.local()
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Sandbox:
        words, reached = set(self._workload.names), set()
        for _, obj, _ in reach(self._workload.roots(), self._workload.names):
            reached.add(id(obj))
            if is_user_function(obj):
                words |= names_in(obj.__code__)
        with deferred(), contextlib.ExitStack() as exits:
            self._scratch, self._folder = tempfile.mkdtemp(prefix="nbperf-trial-", dir=self._scratch_in), os.getcwd()
            exits.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            self._overlay, self._callers = Overlay(self._scratch), Callers(reached)
            exits.enter_context(open_files.diverted(self._overlay, self._callers.unrelated_state))
            self._overlay.add_layer()
            exits.callback(os.chdir, self._folder)
            exits.callback(self._wrappers.undo)
            self._files = FileCalls(self._overlay, self._callers)
            self._files.install(self._wrappers)
            self._native = NativeCalls(self._overlay, self._callers, self._wrappers, words, reached)
            self._outside = Outside(self._callers, self._wrappers, self.leave_out, self.suspended)
            self.patches.wrap(importlib._bootstrap, "_find_and_load", self._noticing_imports)
            self.patches.wrap(DataLoader, "_get_iterator", self._sandboxing_workers)
            self._cover_imported()
            self._wrappers.rebind_in_tables(io.open)
            exits.enter_context(audit_hook.checking(self._overlay, self._callers))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        with deferred(), self._exits:
            self._callers.stop_threads()
            if self._overlay.was_used:
                with self.running():
                    gc.collect()  # An archive or a temporary folder that a trial has dropped acts once more.

    @property
    def wrappers(self) -> dict[int, Any]:
        """What stands in for each function that could get out, by that function's id."""
        return self._wrappers.by_original

    def leave_out(self, blocked: Blocked) -> None:
        self.left_out[blocked.place] = blocked.what

    def skip(self, what: str, owner: Any, *names: str) -> None:
        self._wrappers.wrap(owner, " ".join(names), lambda *args, **kwargs: self.suspended.add(what))

    @contextlib.contextmanager
    def running(self, *, muted: bool = False) -> Iterator[None]:
        with not_swallowed(), contextlib.ExitStack() as exits:
            exits.callback(setattr, self._callers, "running", self._callers.running)
            self._callers.running = True
            if muted:
                exits.enter_context(self._workload.muted())
                exits.enter_context(contextlib.redirect_stdout(io.StringIO()))
                exits.enter_context(contextlib.redirect_stderr(io.StringIO()))
                exits.enter_context(Patches()).set(logging.StreamHandler, "emit", lambda handler, record: None)
            yield

    def wait_for_threads(self) -> None:
        self._callers.wait_for_threads()

    def keep_files(self) -> None:
        """Let all later trials see what has been written so far, from the folder that is current now."""
        self._overlay.add_layer()
        self._folder = os.getcwd()

    def reset_files(self) -> None:
        """Costs next to nothing where no file was written, since it is called between timed runs."""
        if self._files.changed_folder or self._overlay.has_changes:
            with self._callers.passing():
                os.chdir(self._folder)
                self._overlay.clear_layer()

    def _cover_imported(self) -> None:
        with self._callers.passing():
            self._native.refresh()
            self._outside.refresh()
            for framework in set(self._frameworks()) - self._covered:
                self._covered.add(framework)
                framework.suspend(self)
            self._wrappers.rebind_imported()

    def _noticing_imports(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @untraced
        def loading(*args: Any) -> Any:
            if getattr(self._importing, "now", False):
                return load(*args)
            self._importing.now, known = True, len(sys.modules)
            try:
                module = load(*args)
                if len(sys.modules) != known:
                    self._cover_imported()
                return module
            finally:
                self._importing.now = False

        return loading

    def _sandboxing_workers(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def starting(loader: DataLoader[Any]) -> Any:
            with Patches() as patches:
                if loader.num_workers and loaders.start_method(loader) != "fork":
                    own = functools.partial(_start_worker, self._scratch, loader.worker_init_fn)
                    patches.set(vars(loader), "worker_init_fn", own)
                return start(loader)

        return starting


def _start_worker(scratch: str, then: Callable[[int], None] | None, number: int) -> None:
    """In a loader's worker that was not forked, and so has inherited no sandbox."""
    Sandbox(Workload(), no_frameworks, scratch).__enter__()._callers.running = True
    if then is not None:
        then(number)
