"""Recording operators so that those which need nothing of each other run side by side.

A small kernel leaves most of a GPU idle, and a graph of one stream runs one kernel at a time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from nbperf._compat import dispatch, graph_streams
from nbperf.speedups.calls import Unfit

#: The most memory that is kept from reuse because another branch may still need it.
MOST_HELD_BYTES = 2**28
#: Like torch's pointwise and core operators, these touch nothing but what their schemas declare.
_DECLARED = {
    *("sum", "mean", "max", "min", "linalg_vector_norm", "mv", "dot", "stack", "copy_", "fill_", "zero_"),
    *("zeros", "ones", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty_strided"),
    *("slice_backward", "select_backward", "_softmax_backward_data", "_log_softmax_backward_data"),
}
_TAGS = {torch.Tag.pointwise, torch.Tag.core}
_BARRING_TAGS = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


@functools.cache
def _only_views(operator: Any) -> bool:
    return operator._opname == "_unsafe_view" or (operator.is_view and not dispatch.is_composite(operator))


@functools.cache
def _written_arguments(operator: Any) -> int | None:
    """How many, from the first. ``None`` where it may touch more than it declares, as batch norm does."""
    tags, arguments = set(operator.tags), operator._schema.arguments
    is_known = operator.namespace == "aten" and (operator._opname in _DECLARED or tags & _TAGS)
    is_known = is_known and "fft" not in operator._opname  # Its plans are shared.
    written = [index for index, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]
    return len(written) if is_known and not tags & _BARRING_TAGS and written in ([], [0]) else None


def _storages(values: Iterable[Any]) -> dict[int, torch.UntypedStorage]:
    found = {}
    for each in values:
        if isinstance(each, (list, tuple)):
            found.update(_storages(each))
        elif isinstance(each, (torch.UntypedStorage, torch.TypedStorage)):
            raise Unfit("a tensor is given the memory of another")
        elif isinstance(each, torch.Tensor) and not each._is_zerotensor():
            if type(each) not in (torch.Tensor, torch.nn.Parameter) or each.layout != torch.strided:
                raise Unfit("the memory of a tensor cannot be followed")
            storage = each.untyped_storage()
            found[storage.data_ptr()] = storage
    found.pop(0, None)
    return found


class _Launched(NamedTuple):
    number: int
    branch: int
    event: Any
    #: For each branch, the number of its last operator that ends before this one does.
    follows: tuple[int, ...]


@dataclass
class _Block:
    """Memory that an operator of this recording has taken. Only that operator's branch can get it again."""

    branch: int
    writer: _Launched
    readers: list[_Launched] = field(default_factory=list)


class _Scheduler:
    """An operator follows those that it shares memory with. Where that is in doubt, it runs alone."""

    def __init__(self, launch: graph_streams.Launch) -> None:
        self._launch, self._count = launch, 0
        self._last = [_Launched(0, branch, None, (0,) * graph_streams.COUNT) for branch in range(graph_streams.COUNT)]
        self._last_alone = self._last[0]
        self._blocks: dict[int, _Block] = {}
        self._held: dict[int, torch.UntypedStorage] = {}
        self._held_bytes = 0
        #: It is raised at the end, out of reach of the user's ``except``.
        self.problem = ""

    def _memory(self, values: Iterable[Any]) -> dict[int, torch.UntypedStorage]:
        try:
            return _storages(values)
        except Unfit as error:
            self.problem = str(error)
            return {}

    def _branch_after(self, earlier: list[_Launched]) -> int:
        """One that has nothing else to finish first, or else the one that has rested longest."""
        free = [last for last in self._last if any(each.follows[last.branch] == last.number for each in earlier)]
        return (max(free) if free else min(self._last)).branch

    def _run(self, branch: int, earlier: list[_Launched], work: Any) -> tuple[Any, _Launched]:
        follows, events = list(self._last[branch].follows), []
        for each in sorted(earlier, key=lambda each: -each.number):
            if follows[each.branch] < each.number:
                events.append(each.event)
                follows = list(map(max, follows, each.follows))
        result, event = self._launch(branch, events, work)
        follows[branch] = self._count = self._count + 1
        self._last[branch] = _Launched(self._count, branch, event, tuple(follows))
        return result, self._last[branch]

    def __call__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        work, given = functools.partial(operator, *args, **kwargs), self._memory((*args, *kwargs.values()))
        if _only_views(operator):
            return work()
        blocks, count = self._blocks, _written_arguments(operator)
        written = self._memory(args[: count or 0]).keys()
        # Older memory may also be reachable under another address.
        if count is None or not written <= blocks.keys() or self._held_bytes > MOST_HELD_BYTES:
            result, launched = self._run(0, self._last, work)
            self._last_alone, self._held, self._held_bytes = launched, {}, 0
        else:
            earlier = [self._last_alone, *(blocks[each].writer for each in given if each in blocks)]
            earlier += (reader for each in written for reader in blocks[each].readers)
            result, launched = self._run(self._branch_after(earlier), earlier, work)
            self._note_use(given, written, launched)
        for address in self._memory([result]).keys() - given.keys():
            blocks[address] = _Block(launched.branch, launched)
        return result

    def _note_use(self, given: dict[int, torch.UntypedStorage], written: Iterable[int], launched: _Launched) -> None:
        for address, storage in given.items():
            block = self._blocks.get(address)
            if block is not None and address in written:
                block.writer, block.readers = launched, []
            elif block is not None:
                block.readers.append(launched)
            if address not in self._held and (block is None or block.branch != launched.branch):
                self._held[address] = storage
                self._held_bytes += storage.nbytes() if block else 0


@contextlib.contextmanager
def branching(device: torch.device) -> Iterator[None]:
    """Inside the recording of a graph, which is of no use if this raises."""
    with graph_streams.forked(device) as launch, dispatch.EveryOperator(scheduler := _Scheduler(launch)):
        yield
    if scheduler.problem:
        raise Unfit(scheduler.problem)
