"""The functions in which torch's optimizers do their arithmetic, and the fused kernels that can take their place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Lists = Sequence[list[torch.Tensor]]
_FUNCTIONS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "adadelta": "Adadelta", "rmsprop": "RMSprop"}
_ANOTHER_WAY = ("fused", "capturable", "differentiable", "has_complex", "has_sparse_grad")
_ADAM_SETTINGS = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
_STEPS_AHEAD = 32
#: The two halves of ``clip_grad_norm_``, however the user imported that.
TOTAL_NORM = (torch.nn.utils.clip_grad, "_get_total_norm")
SCALE_GRADIENTS = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
ENTER_LABEL = (torch.autograd.profiler.record_function, "__enter__")


def functions() -> Iterator[tuple[Any, str]]:
    """Each module with the name of its function. ``step`` looks it up there, and hands it lists of tensors."""
    return ((sys.modules[f"torch.optim.{name}"], name) for name in _FUNCTIONS)


def optimizer_name(function: str, options: dict[str, Any]) -> str:
    return "AdamW" if options.get("decoupled_weight_decay") else _FUNCTIONS[function]


def is_plain(lists: Lists, options: dict[str, Any]) -> bool:
    """Whether a call is for ordinary weights, each listed once, and neither fused nor otherwise special."""
    return bool(
        lists
        and lists[0]
        and not any(isinstance(each, torch.Tensor) for each in options.values())
        and not any(map(options.get, _ANOTHER_WAY))
        and set(map(type, lists[0])) <= {torch.Tensor, torch.nn.Parameter}
        and len(set(map(id, lists[0]))) == len(lists[0])
        and lists[0][0].dtype is torch.float32
        and lists[0][0].device.type in ("cpu", "cuda")
    )


def _fits_kernel(lists: Lists) -> bool:
    """CUDA's kernels check for themselves, and raise before they change anything."""
    tensors = (tensor for each in lists for tensor in each)
    return lists[0][0].is_cuda or all(
        each.is_cpu and each.is_contiguous() and each.dtype is torch.float32 for each in tensors
    )


def count_step(steps: list[torch.Tensor]) -> None:
    torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)


class FusedAdam:
    """For one group. The counters stay on the host, where an unfused optimizer has them."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        #: The counters as NumPy arrays, which are many times as quick to read and write.
        self._counters: list[Any] = []
        #: The numbers of the next steps, as tensors beside the weights.
        self._numbers: dict[float, torch.Tensor] = {}

    def _number(self, counts: list[float], device: torch.device) -> list[torch.Tensor]:
        if not self._numbers.keys() >= (wanted := set(counts)):
            coming = sorted({count + ahead for count in wanted for ahead in range(_STEPS_AHEAD)})
            table = torch.tensor(coming, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
            self._numbers = dict(zip(coming, table, strict=True))
        return [self._numbers[count] for count in counts]

    def __call__(self, name: str, lists: Lists, options: dict[str, Any]) -> bool:
        """Return whether it made the step."""
        *tensors, steps = lists
        if (addresses := list(map(torch.Tensor.data_ptr, (tensors[0][0], *steps)))) != self._addresses:
            if not all(each.is_cpu and each.dtype in (torch.float32, torch.float64) for each in steps):
                return False
            self._addresses, self._counters, self._numbers = addresses, [each.numpy() for each in steps], {}
        if not _fits_kernel(tensors):
            return False
        counts = [each.item() + 1 for each in self._counters]
        kernel: Any = torch._fused_adamw_ if name == "AdamW" else torch._fused_adam_
        kernel(*tensors, self._number(counts, tensors[0][0].device), **{each: options[each] for each in _ADAM_SETTINGS})
        for counter, count in zip(self._counters, counts, strict=True):
            counter.fill(count)
        torch.autograd.graph.increment_version(tensors[0])
        return True


def fused_sgd(name: str, lists: Lists, options: dict[str, Any]) -> bool:
    """Return whether it made the step."""
    weights, gradients, buffers = lists[0], lists[1], lists[2] if options["momentum"] else []
    if any(each is None for each in buffers) or not _fits_kernel([weights, gradients, buffers]):
        return False
    if options["nesterov"] and not options["weight_decay"] and (weights[0].is_cuda or options.get("foreach")):
        return False  # torch's usual kernels then leave the momentum in the gradients, where the loop can see it.
    settings = {each: options[each] for each in ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")}
    torch._fused_sgd_(weights, gradients, buffers, is_first_step=False, **settings)
    torch.autograd.graph.increment_version(weights)
    return True


#: For each optimizer, what makes the function that steps one group.
FUSED: dict[str, Callable[[], Callable[..., bool]]] = {"Adam": FusedAdam, "AdamW": FusedAdam, "SGD": lambda: fused_sgd}


def without_idle_labels(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps ``ENTER_LABEL``. An optimizer's labels for the profiler take as long as a small model's update."""

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        is_profiled = torch.autograd.profiler._is_profiler_enabled or torch.autograd._profiler_enabled()
        if is_profiled or not self.name.startswith(("Optimizer.step#", "Optimizer.zero_grad#")):
            return enter(self)
        self.run_callbacks_on_exit = False
        return self

    return __enter__
