"""The modes that torch can be in, and its private switches for one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

from nbperf._compat import cuda, dynamo

_C: Any = torch._C


def packs_saved_tensors() -> bool:
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):
        return _C._autograd._top_saved_tensors_default_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return False
    except RuntimeError:
        return True


def is_tracing() -> bool:
    """Under ``torch.jit.trace``, even a look at a tensor's size goes into the trace."""
    return _C._get_tracing_state() is not None


def allows_own_work() -> bool:
    """Whether tensors that are made now are ordinary ones, and work on the GPU goes into nobody's graph."""
    return is_ordinary() and not torch.is_inference_mode_enabled() and not cuda.is_capturing()


def is_ordinary() -> bool:
    """False under a compiler, a tracer, ``vmap``, a checkpoint, anomaly detection, or any mode that sees operators."""
    return not (
        _C._len_torch_dispatch_stack()
        or ((count := _C._len_torch_function_stack()) and count > has_default_device())
        or dynamo.in_compiled_call()
        or is_tracing()
        or _C._functorch.peek_interpreter_stack() is not None
        or forward_ad._current_level >= 0
        or _C.is_anomaly_enabled()
        or _C._current_graph_task_id() != -1
        or not (_C._is_fwd_grad_enabled() or _C.is_inference_mode_enabled())  # Inside a custom Function's forward.
        or packs_saved_tensors()
        or parametrize._cache_enabled  # A trial would fill that cache, and use up its tensors.
    )


def has_default_device() -> bool:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) is not None


def backward_keeps_graph() -> bool:
    """Whether the running backward pass was given ``retain_graph``."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def creates_graph(arguments: tuple[Any, ...]) -> bool:
    """Whether a call of ``autograd.RUN_BACKWARD`` with these arguments is for a second derivative."""
    return any(arguments[3:4])


def names_its_inputs(arguments: tuple[Any, ...]) -> bool:
    """Whether such a call asks for the gradients of certain tensors, as ``autograd.grad`` does."""
    return any(map(bool, arguments[4:5]))


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether ``vmap`` has wrapped it."""
    return bool(_C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor))


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def split_like(flat: torch.Tensor, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The parts of one flat tensor, with the shapes of the others. Autograd does not take them for its views."""
    with _C._AutoDispatchBelowADInplaceOrView():
        return list(_C._nn.unflatten_dense_tensors(flat, tensors))


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds its attention kernel anew for each shape, which takes as long as dozens of steps."""
    was = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was)
