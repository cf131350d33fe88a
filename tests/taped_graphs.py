"""A stand-in for CUDA graphs on a CPU, with their vice: a replay repeats the operators and none of the Python."""

import contextlib
import sys
from unittest import mock

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from nbperf._compat import graph_streams, graphs
from nbperf.observe.usercode import is_ours
from nbperf.speedups.guard import call_trace


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname == "_local_scalar_dense":
            raise RuntimeError("operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        written += [given.get("running_mean"), given.get("running_var")]
        self.originals += [(each, each.clone()) for each in _pytree.tree_leaves(written) if each is not None]
        result = func(*args, **kwargs)
        # Under inference_mode, `to` and `reshape` arrive whole, and count as views also where they copy.
        is_copy = func._opname in ("to", "contiguous", "reshape") and result.data_ptr() != args[0].data_ptr()
        if func.namespace == "aten" and (is_copy or not func.is_view):
            self.calls.append((func, *_pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                new = _pytree.tree_leaves(func(*args, **kwargs))
                for fixed, value in zip(_pytree.tree_leaves(result), new, strict=True):
                    if isinstance(fixed, torch.Tensor):
                        fixed.copy_(value)


_RECORDING = []


def _record(device, run, pool=None):
    tape, state = _Tape(), torch.get_rng_state()
    _RECORDING.append(tape)
    try:
        with tape, mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
            return tape.replay, run()
    finally:
        _RECORDING.pop()
        torch.set_rng_state(state)
        for tensor, values in reversed(tape.originals):
            tensor.data.copy_(values)


@contextlib.contextmanager
def _forked(device):
    """Leaves the operators in the worst order that their events allow: the latest that can run comes first."""
    calls, launches, last = _RECORDING[-1].calls, {}, {}

    def launch(stream, after, work):
        start, result, event = len(calls), work(), len(launches)
        launches[event] = {*after, last.get(stream)}, calls[start:]
        last[stream] = event
        del calls[start:]
        return result, event

    yield launch
    while launches:
        ready = next(each for each in reversed(launches) if launches[each][0].isdisjoint(launches))
        calls += launches.pop(ready)[1]


def install(monkeypatch):
    for name in ("adam", "adamw", "adadelta", "adamax", "nadam", "radam", "rmsprop"):
        module = sys.modules[f"torch.optim.{name}"]
        monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"], raising=False)
    monkeypatch.setattr(call_trace, "is_ours", lambda name: name == __file__ or is_ours(name))
    call_trace._role.cache_clear()
    monkeypatch.setattr(graphs, "DEVICE", "cpu")
    monkeypatch.setattr(graphs, "available", lambda: True)
    monkeypatch.setattr(graphs, "started", lambda: True)
    monkeypatch.setattr(graphs, "side_stream", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(graphs, "new_pool", object)
    monkeypatch.setattr(graphs, "record", _record)
    monkeypatch.setattr(graph_streams, "forked", _forked)
