"""The private switches of optimizers and of GradScaler."""

from __future__ import annotations

from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

#: What a GradScaler builds anew in every step.
SCALER_SCRATCH = "_per_optimizer_states"
_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks


def global_hooks() -> list[object]:
    """Those that run around every optimizer's step, without nbperf's own."""
    hooks = (hook for table in _HOOKS for hook in table.values()) if any(_HOOKS) else ()
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("nbperf.")]


def only_updates(optimizer: Any) -> bool:
    """Whether its ``step`` runs nothing but torch's own code, and so changes only weights, gradients and its state."""
    if not (isinstance(optimizer, Optimizer) and type(optimizer).__module__.startswith("torch.optim.")):
        return False
    step = vars(optimizer).get("step", type(optimizer).step)  # A scheduler wraps it there.
    while getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        step = getattr(step, "__wrapped__", None)
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or global_hooks()
    return step is None and not hooks


def takes_scaled_gradients(optimizer: Optimizer) -> None:
    """Let GradScaler leave the check for an overflow to the optimizer's kernel, as it does for one built fused."""
    optimizer._step_supports_amp_scaling = True


def expect_uncaptured_steps(optimizer: Optimizer) -> None:
    optimizer._warned_capturable_if_run_uncaptured = True


def scale_of(scaler: GradScaler) -> torch.Tensor | None:
    return scaler._scale if scaler.is_enabled() else None


def scaler_stages(scaler: GradScaler) -> list[object]:
    """How far a ``GradScaler`` has got with each optimizer since its last ``update``."""
    return [each["stage"] for each in vars(scaler).get(SCALER_SCRATCH, {}).values()]
