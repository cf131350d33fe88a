"""Keeping a trial from the outside world: checkpoints, loggers, uploads and the screen."""

from __future__ import annotations

import builtins
import contextlib
import copy
import functools
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from nbperf._compat.patching import Patches
from nbperf.core.frameworks import Frameworks
from nbperf.core.interrupts import deferred
from nbperf.core.usercode import frames
from nbperf.core.workload import Workload

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|pkl|pickle|joblib|tar|npz|h5|onnx)$|checkpoint|ckpt", re.I)
_CACHES = re.compile(r"torchinductor|\.triton|__pycache__|[/\\]\.cache[/\\]|^/(dev|proc|sys)/")
#: (what the user would call it, module, class or "", functions). A module counts only if the user has imported it.
_SUSPENDED = (
    ("safetensors files", "safetensors.torch", "", "save_file save_model serialize_file"),
    ("save_pretrained", "transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("save_pretrained", "transformers.tokenization_utils_base", "PreTrainedTokenizerBase", "save_pretrained"),
    ("save_pretrained", "transformers.configuration_utils", "PretrainedConfig", "save_pretrained"),
    ("save_pretrained", "peft.peft_model", "PeftModel", "save_pretrained"),
    ("save_pretrained", "huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained"),
    ("Accelerate's checkpoints", "accelerate.accelerator", "Accelerator", "save_state save_model"),
    ("skorch's checkpoints", "skorch.net", "NeuralNet", "save_params"),
    ("TorchScript files", "torch.jit", "", "save"),
    ("uploads to the Hub", "transformers.utils.hub", "PushToHubMixin", "push_to_hub"),
    ("uploads to the Hub", "transformers.modeling_utils", "PreTrainedModel", "push_to_hub"),
    ("uploads to the Hub", "huggingface_hub.hub_mixin", "ModelHubMixin", "push_to_hub"),
    ("uploads to the Hub", "huggingface_hub.hf_api", "HfApi", "create_commit create_repo upload_file upload_folder"),
    ("uploads to the Hub", "huggingface_hub", "", "create_commit create_repo upload_file upload_folder"),
    ("TensorBoard", "torch.utils.tensorboard.writer", "FileWriter", "add_event"),
    ("TensorBoard", "tensorboardX.writer", "FileWriter", "add_event"),
    ("Weights & Biases", "wandb", "", "log save log_artifact log_model watch finish alert"),
    ("Weights & Biases", "wandb.sdk.wandb_run", "Run", "log _log save log_artifact log_model watch finish alert"),
    ("MLflow", "mlflow.tracking.client", "MlflowClient", "log_metric log_param log_batch log_artifact log_artifacts"),
)


def _path(file: object) -> str | None:
    return os.path.realpath(os.fsdecode(file)) if isinstance(file, (str, bytes, os.PathLike)) else None


def _called_by_compiler() -> bool:
    """Kernels are tuned at their first launch, after the compile, and the choice goes into a cache of any name."""
    modules = (str(frame.f_globals.get("__name__")) for frame in frames(sys._getframe()))
    passing_on = {"nbperf", *sys.stdlib_module_names}
    caller = next((name for name in modules if name.partition(".")[0] not in passing_on), "")
    return caller.startswith(("torch._inductor.", "triton."))


def _files_in(path: str) -> Iterator[str]:
    return (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


class Quarantine:
    """Entered anew for each run, so that no snapshot holds its patches."""

    def __init__(self, workload: Workload, frameworks: Frameworks) -> None:
        self._workload, self._frameworks = workload, frameworks
        self.patches = Patches()
        #: What the workload tried and was kept from, and the other files that it opened for writing.
        self.skipped: set[str] = set()
        self.written: set[str] = set()
        #: Set while the compiler works, whose files are its own affair.
        self.compiling = False
        self._saved: dict[str, object] = {}
        self._thread = threading.get_ident()
        self._replacements: dict[int, Callable[..., Any]] = {}
        self._done: set[object] = set()

    @contextlib.contextmanager
    def active(self, *, muted: bool) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            exits.callback(self._undo)
            self._guard_files()
            self.refresh()
            if muted:
                exits.enter_context(self._workload.muted())
                exits.enter_context(contextlib.redirect_stdout(io.StringIO()))
                exits.enter_context(contextlib.redirect_stderr(io.StringIO()))
                self.patches.set(logging.StreamHandler, "emit", lambda handler, record: None)
                for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
                    # A writer that a repeat opens would leave an empty log. One from the set-up has to stay real.
                    if name in sys.modules:
                        self.patches.set(sys.modules[name], "EventFileWriter", mock.Mock())
            yield

    def forget_saves(self) -> None:
        """A new run begins, in which nothing has been saved yet."""
        self._saved.clear()

    def _undo(self) -> None:
        with deferred():
            self.patches.undo()
            # `from torch import save`, run meanwhile, has bound the stand-in.
            originals = {id(new): new.__wrapped__ for new in self._replacements.values()}  # type: ignore[attr-defined]
            namespace = self._workload.namespace
            for name in self._workload.names:
                if id(namespace.get(name)) in originals:
                    namespace[name] = originals[id(namespace[name])]
            self._replacements.clear()
            self._done.clear()

    def refresh(self) -> None:
        """Suspend what has been imported so far, also under the names that the user has imported it by."""
        for entry in _SUSPENDED:
            what, module, owner, names = entry
            if module in sys.modules and entry not in self._done:
                self._done.add(entry)
                self.skip(what, vars(sys.modules[module]).get(owner) if owner else sys.modules[module], *names.split())
        if "wandb" in sys.modules and "wandb" not in self._done:
            self._done.add("wandb")
            self._replace(sys.modules["wandb"], "init", self._without_new_run)
        for framework in set(self._frameworks()) - self._done:
            self._done.add(framework)
            framework.suspend(self)
        namespace = self._workload.namespace
        for name, value in list(namespace.items()):
            if id(value) in self._replacements:
                self.patches.set(namespace, name, self._replacements[id(value)])

    def _replace(self, owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
        original = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
        if callable(original):
            if id(original) not in self._replacements:
                self._replacements[id(original)] = functools.wraps(original)(make(original))
            self.patches.set(owner, name, self._replacements[id(original)])

    def skip(self, what: str, owner: Any, *names: str) -> None:
        """Make functions of a class or module do nothing, and note it if the workload calls one."""
        for name in names if owner is not None else ():
            if not isinstance(owner, type) or name in vars(owner):
                self._replace(owner, name, lambda _: lambda *args, **kwargs: self.skipped.add(what))

    def _without_new_run(self, init: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            self.skipped.add("Weights & Biases")
            return sys.modules["wandb"].run or init(*args, **{**kwargs, "mode": "disabled"})

        return stand_in

    # Files.

    def _is_watched(self, path: str | None) -> bool:
        return (
            path is not None
            and not self.compiling
            and not _CACHES.search(path)
            and threading.get_ident() == self._thread
            and not _called_by_compiler()
        )

    def _is_protected(self, file: object) -> bool:
        """A checkpoint that was there before the trials, or one that a suspended save would have written."""
        path = _path(file)
        if path is None or not self._is_watched(path):
            return False
        if path in self._saved:
            return True
        if os.path.isdir(path):
            return any(map(self._is_protected, _files_in(path))) or any(
                p.startswith(path + os.sep) for p in self._saved
            )
        return path not in self.written and bool(_CHECKPOINT.search(os.path.basename(path))) and os.path.exists(path)

    def _guard_files(self) -> None:
        for owner in (torch, torch.serialization):
            self._replace(owner, "save", self._saving)
            self._replace(owner, "load", self._loading)
        for place in (builtins, io, self._workload.namespace):
            self._replace(place, "open", self._opening)
        for owner, names in ((os, "remove unlink rename replace"), (shutil, "rmtree move")):
            for name in names.split():
                self._replace(owner, name, functools.partial(self._changing, slice(0, 2)))
        for name in ("copy", "copy2", "copyfile"):
            self._replace(shutil, name, functools.partial(self._changing, slice(1, 2)))

    def _saving(self, save: Callable[..., None]) -> Callable[..., None]:
        def stand_in(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            path = _path(f)
            if path is None or self.compiling:  # A buffer, or a file whose opening was checked.
                save(obj, f, *args, **kwargs)
            else:
                self.skipped.add("torch.save")
                self._saved[path] = obj

        return stand_in

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(f: Any, *args: Any, **kwargs: Any) -> Any:
            path = _path(f)
            return copy.deepcopy(self._saved[path]) if path in self._saved else load(f, *args, **kwargs)

        return stand_in

    def _opening(self, real_open: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if isinstance(mode, str) and set(mode) & set("wax+") and self._is_watched(path := _path(file)):
                if self._is_protected(path) and not os.path.isdir(str(path)) and "r" not in mode:
                    self.skipped.add(f"writing to {os.path.basename(str(path))}")
                    return real_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)
                if kwargs.get("opener") is None and not str(path).startswith(
                    os.path.join(tempfile.gettempdir(), "pymp-")
                ):
                    self.written.add(str(path))
            return real_open(file, mode, *args, **kwargs)

        return stand_in

    def _changing(self, at_risk: slice, change: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            named = [kwargs[name] for name in ("path", "src", "dst") if name in kwargs]
            paths = [_path(each) for each in (*args, *named)][:2]
            relative = any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())
            # A temporary folder may go, though a suspended save was meant for it: it holds nothing from before.
            if change.__name__ == "rmtree" and paths and self.written.issuperset(_files_in(paths[0] or "")):
                return change(*args, **kwargs)
            if relative or not (any(map(self._is_protected, paths[at_risk])) or (paths and paths[0] in self._saved)):
                if len(paths) == 2 and paths[1] is not None and self._is_watched(paths[1]):
                    self.written.add(paths[1])
                return change(*args, **kwargs)
            self.skipped.add("moving or deleting checkpoints")
            if len(paths) == 2 and paths[0] in self._saved and paths[1] is not None:
                self._saved[paths[1]] = self._saved[paths[0]]
            return None

        return stand_in
