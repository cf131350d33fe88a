"""Whether a data set's samples can be kept or loaded ahead, and whether those that were are still right."""

from __future__ import annotations

import bisect
import builtins
import contextlib
import functools
import inspect
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from nbperf._compat import autograd
from nbperf.observe import reach
from nbperf.observe.usercode import globals_in, is_user_class, is_user_file, names_in
from nbperf.speedups.guard.call_trace import is_pure, native_name
from nbperf.speedups.guard.guard import Guard, Limits
from nbperf.speedups.guard.saved_array import SavedArray
from nbperf.speedups.guard.saved_values import is_plain

#: Libraries whose code, as a data set uses it, only reads and computes.
_SAFE = re.compile(
    r"(torch|torchvision|numpy|pandas|scipy|sklearn|PIL|cv2|skimage|albumentations|torch_geometric|tokenizers|transformers"
    r"|builtins|typing|abc|types|_?collections|functools|itertools|operator|enum|dataclasses|copy|math|re|json|random"
    r"|_random|weakref|bisect|pathlib|posixpath|ntpath|genericpath|namedtuple_\w+)(\.|$)"
)
_SAFE_FUNCTION = re.compile(r"time\.sleep|_?io\.open|_random\..*|numpy\..*|cv2\..*")
#: What those libraries offer beyond that.
_UNSAFE_WORD = re.compile(
    r"save.*|dump|tofile|imwrite|write.*|to_(csv|pickle|parquet)|unlink|mkdir|touch|rename|.*seed|get_worker_info"
    r"|set_?(rng_)?state(_all)?|fork_rng|is_(grad|inference_mode|autocast)_enabled"
    r"|exists|is_?(file|dir)|r?glob|iterdir|stat|getsize|getmtime"
)
#: These open files in a way that cannot be seen, so a change of the file could not be either.
_READS_UNSEEN = re.compile(
    r"imread|read_(?!text|bytes|csv)\w+|decode_\w+|loadtxt|genfromtxt|from_?file|memmap|load_file"
)
#: An array up to this size is compared whole before every batch.
_SMALL_BYTES = 2**20
#: A larger tensor is compared whole in so many batches, since a write through NumPy leaves its version alone.
_WHOLE_BATCHES = 2


def _is_safe(obj: Any) -> bool:
    if isinstance(obj, types.ModuleType):  # What is taken from it is judged by itself.
        return True
    if isinstance(obj, types.FunctionType):
        return (
            is_user_file(obj.__code__.co_filename) or obj.__name__ == "open" or bool(_SAFE.match(obj.__module__ or ""))
        )
    if isinstance(obj, types.BuiltinFunctionType):
        return is_pure(name := native_name(obj)) or bool(_SAFE_FUNCTION.fullmatch(name))
    kind = obj if isinstance(obj, type) else type(obj)
    if kind.__name__ == "_lru_cache_wrapper":  # Its state cannot be seen.
        return False
    return is_user_class(kind) or bool(_SAFE.match(kind.__module__)) or kind.__module__.startswith("_cython")


def _reads_own_row(name: str, codes: Iterable[types.CodeType]) -> bool:
    """Whether the user's code names an array only for its size, or in ``__getitem__`` for the row that is asked for."""
    word = re.escape(re.findall(r"\w+", name.partition("[")[0])[-1])
    for code in codes:
        try:
            source = "".join(inspect.getsourcelines(code)[0])
        except OSError:
            return False
        source = re.sub(rf"len\([\w.]*\b{word}\)|\b{word}\.shape\b", "", source)
        if code.co_name == "__getitem__" and code.co_argcount > 1:
            index = code.co_varnames[1]
            if not re.search(rf"\b{index}\b[\w, ]*([-+*/%]*=(?!=| *{index}\.tolist)| in )", source.partition(":\n")[2]):
                source = re.sub(rf"\b{word}(\.iloc)?\[{index}[],]", "", source)
        if re.search(rf"\b{word}\b", source):
            return False
    return True


def _memory(array: Any) -> tuple[int, int]:
    """The first address of all that an array or a tensor is a view of, and the one after its last."""
    if isinstance(array, torch.Tensor):
        start = autograd.memory_of(array) if array.layout == torch.strided else 0
        return start, start and start + array.untyped_storage().nbytes()
    if isinstance(array.base, (np.ndarray, torch.Tensor)):
        return _memory(array.base)
    return array.ctypes.data, array.ctypes.data + array.nbytes


class _LargeArray:
    """Compared with a copy: whole before each pass, and before a batch too, unless the batch's own rows will do."""

    def __init__(self, name: str, array: Any, by_rows: bool) -> None:
        self.name, self._array, self._tensor = name, array, array if isinstance(array, torch.Tensor) else None
        self._version = self._version_now()
        self._by_rows, self._batches = by_rows, 0
        self._saved = SavedArray(array) if self._tensor is None or array.is_cpu else None
        self._copy_on_gpu: Any = None if self._saved else array.clone()

    def _version_now(self) -> object:
        return self._tensor is not None and (autograd.version(self._tensor), self._tensor.data_ptr())

    def holds(self, rows: Any) -> bool:
        if self._version_now() != self._version:
            return False
        self._batches += rows is not None
        if rows is not None and not self._by_rows and self._tensor is not None and self._batches > _WHOLE_BATCHES:
            return True
        rows = rows if self._by_rows else None
        if self._saved is not None:
            return self._saved.holds(rows)
        now, then = (each if rows is None else each[rows] for each in (self._array, self._copy_on_gpu))
        return torch.equal(now, then)


class SampleGuard:
    """``obstacle`` says why a sample must be loaded exactly when and where the loader would."""

    def __init__(self, dataset: Any, collate: Any, most_items: int, most_bytes: int) -> None:
        limits = Limits(most_items, most_bytes, large_bytes=_SMALL_BYTES)
        self._guard = guard = Guard([("dataset", dataset), ("collate_fn", collate)], limits)
        self._rows: Any = None
        while type(dataset) is Subset:
            self._rows = np.asarray(dataset.indices)[slice(None) if self._rows is None else self._rows]
            dataset = dataset.dataset
        words = {word for code in guard.codes for word in names_in(code)}
        words |= {getattr(obj, "__name__", "") for _, obj in guard.read() if isinstance(obj, types.FunctionType)}
        self.obstacle = self._obstacle(words)
        #: Whether more time would have been enough to follow all that it reads.
        self.was_cut_short = bool(re.search("too (many items|large)", self.obstacle))
        self.reads_unseen_files = any(map(_READS_UNSEEN.fullmatch, words))
        self._large = [
            _LargeArray(name, array, len(array) == len(dataset) and _reads_own_row(name, guard.codes))
            for name, array in ([] if self.obstacle else guard.large)
        ]

    def _obstacle(self, words: set[str]) -> str:
        guard = self._guard
        if generator := next(iter(guard.own_generators), ""):
            return f"it draws from {generator}, in an order that has to stay"
        if guard.blind_spot:
            return f"it reads {guard.blind_spot}"
        own = (name for code, names in guard.codes.items() for name in globals_in(code) - names.keys())
        unsafe = [name for name in own if not _is_safe(getattr(builtins, name, None))]
        unsafe += [path for path, obj in guard.read() if not _is_safe(obj)]
        unsafe += [name for name in guard.imports() if not _SAFE.match(name)]
        unsafe += sorted(filter(_UNSAFE_WORD.fullmatch, words))
        return f"it uses `{unsafe[0]}`, which may do more than compute" if unsafe else ""

    @functools.cached_property
    def _own_memory(self) -> list[tuple[int, int]]:
        return sorted(_memory(obj) for _, obj in self._guard.read() if isinstance(obj, (torch.Tensor, np.ndarray)))

    def owns(self, value: object) -> bool:
        """Whether this very object is a part of the data set."""
        return self._guard.knows(value)

    def owns_memory(self, array: Any) -> bool:
        """Whether an array or a tensor is a view of one of the data set's."""
        start = _memory(array)[0]
        after = bisect.bisect(self._own_memory, (start + 1,))
        return after > 0 and start < self._own_memory[after - 1][1]

    def is_shared_with(self, batch: object) -> bool:
        """Whether a change to something in a batch would reach the data set."""
        pending, seen = [batch], set[int]()
        while pending:
            if id(each := pending.pop()) in seen or is_plain(each) or callable(each) or isinstance(each, reach.VALUES):
                continue
            seen.add(id(each))
            if self.owns_memory(each) if isinstance(each, (torch.Tensor, np.ndarray)) else self.owns(each):
                return True
            pending += each.values() if isinstance(each, dict) else each if isinstance(each, (list, tuple)) else ()
            pending += (reach.attributes(each) or {}).values()
        return False

    @property
    def copied_bytes(self) -> int:
        return self._guard.copied_bytes

    def holds(self) -> bool:
        """Apart from large arrays."""
        return self._guard.holds()

    def as_it_was(self) -> contextlib.AbstractContextManager[None]:
        return self._guard.as_it_was()

    def restore(self) -> None:
        """Undo what loading has done to attributes and containers, such as filling a cache of the data set's own."""
        if not self._guard.holds():
            self._guard.restore()

    def change(self, indices: Sequence[int] | None = None) -> str:
        """The name of something that has changed for these samples or, without any, for all. Otherwise nothing."""
        if not self._guard.holds():
            return self._guard.change()
        rows = indices if indices is None or self._rows is None or not self._large else self._rows[list(indices)]
        return next((f"`{each.name}`" for each in self._large if not each.holds(rows)), "")
