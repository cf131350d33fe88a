"""Whether one kind of call gets its batches padded to a few lengths, and the check that comes first."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from nbperf.errors import describe
from nbperf.speedups.calls import Call, Unfit
from nbperf.speedups.graphs.module_audit import Audited
from nbperf.speedups.loss_scaling import LossScale
from nbperf.speedups.padding import Padding, takes_padding
from nbperf.tools.fast.call_rate import CallRate
from nbperf.tools.fast.graph_store import Changed
from nbperf.tools.fast.ledger import Entries
from nbperf.tools.fast.run_state import RunState
from nbperf.tools.fast.sample import Sample
from nbperf.tools.fast.trials import Run, Trials

PADDING = "padding to a few lengths"
#: If so many calls in a row need no padding, the batches have few lengths as they are.
_MOST_UNPADDED = 16


class Padder:
    def __init__(self, entries: Entries, shared: RunState, rate: CallRate) -> None:
        self._entries, self._shared, self._rate = entries, shared, rate
        self._may_pad, self._is_checked = not shared.exact, False  # Dropout would draw other numbers.
        self._padding: Padding | None = None
        self._sample: Sample | None = None
        self._unpadded = 0

    def release(self) -> None:
        self._padding, self._sample, self._is_checked = None, None, False

    def check_again(self) -> None:
        self._is_checked, self._unpadded = False, 0

    def _stop(self, reason: str = "") -> None:
        self._may_pad = False
        self.release()
        if reason:
            self._entries.decline(PADDING, reason)

    def new_sample(self, call: Call) -> Sample | None:
        """Of a call that would be padded, if the check needs one."""
        if self._padding is None or self._is_checked or self._sample is not None:
            return None
        length = self._padding.length(call)
        is_padded = length and self._padding.padded_length(length) > length
        self._unpadded = 0 if is_padded else self._unpadded + 1
        self._sample = Sample(call, self._rate.calls, self._shared, may_round=False) if is_padded else None
        return self._sample

    def is_unchecked(self, call: Call, audited: Audited) -> bool:
        """Whether graphs are to wait for the check, which is made here once it is due."""
        if self._is_checked or not (self._may_pad and self._rate.shapes_vary):
            return False
        if self._padding is None:
            self._padding = Padding(call.module) if takes_padding(call.module) else None
            if self._padding is None or not self._padding.length(call):
                self._stop()
        elif (sample := self._sample) is not None and sample.is_complete(self._rate.calls):
            self._sample = None
            if sample.is_finite:
                with self._rate.spending():
                    self._check(self._padding, Trials(sample, audited, LossScale()))
        return self._may_pad and not self._is_checked and self._unpadded < _MOST_UNPADDED

    def _check(self, padding: Padding, trials: Trials) -> None:
        try:
            why = trials.padding_disagreement(padding)
        except Exception as error:
            why = str(error) if isinstance(error, Unfit) else f"it failed ({describe(error, 120)})"
        self._is_checked = not why
        if why:
            self._stop(why)

    def graph(self, call: Call, shape: Hashable, find: Callable[[Call, Hashable], Run | None]) -> Run | None:
        """What replays the call, from the graph that ``find`` gives for it or for its padded form."""
        padding = self._padding
        if padding is None or not self._is_checked or not (length := padding.length(call)):
            return find(call, shape)
        padded = padding.pad(call, padding.padded_length(length))
        try:
            graph = find(padded, (PADDING, padded.shape()))
        except Changed as changed:
            changed.value = padding.cut(changed.value, length)
            raise
        if graph is None:
            return None
        self._entries.apply(PADDING)
        return lambda _: padding.cut(graph(padded), length)
