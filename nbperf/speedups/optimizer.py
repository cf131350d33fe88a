"""The fused optimizer: which optimizers have one, and switching to it in place."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from nbperf._compat import optim
from nbperf.errors import NbperfError

Group = dict[str, Any]


def _group_fuses(group: Group) -> bool:
    if group.get("differentiable") or len(set(map(id, group["params"]))) < len(group["params"]):
        return False
    return all(
        type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.is_floating_point()
        and weight.device.type in ("cpu", "cuda")
        and not (weight.grad is not None and weight.grad.is_sparse)
        for weight in group["params"]
    )


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The one inside a wrapper that shares its groups, as Accelerate's does."""
    inner = getattr(optimizer, "__dict__", {}).get("optimizer")
    return (
        unwrapped(inner) if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups else optimizer
    )


def can_fuse(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW, SGD) and all(map(_group_fuses, optimizer.param_groups))


def move_counters(optimizer: Optimizer, group: Group, home: str = "") -> None:
    for weight in group["params"]:
        state = optimizer.state.get(weight, {})
        for name in ("step", "mu_product"):
            if isinstance(state.get(name), torch.Tensor):
                state[name] = state[name].to(home or weight.device)


def lay_out_like_weights(optimizer: Optimizer, group: Group) -> None:
    """A fused kernel walks a weight and its state through memory together."""
    for weight in group["params"]:
        state = optimizer.state.get(weight, {})
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).detach().copy_(value)


def fuse(optimizer: Optimizer) -> None:
    """Switch an Adam, AdamW or SGD optimizer to its fused kernel, in place. Its state and its scheduler stay.

    Call it after any change to the model's memory format.
    """
    if not isinstance(optimizer, Optimizer) or not can_fuse(optimizer := unwrapped(optimizer)):
        raise NbperfError(
            f"Cannot fuse this {type(optimizer).__name__}: that takes torch's own Adam, AdamW or SGD, with real "
            "weights on a CPU or a CUDA GPU, each listed once, and dense gradients."
        )
    for group in (optimizer.defaults, *optimizer.param_groups):
        group.update(fused=True, foreach=None)
    for group in optimizer.param_groups:
        move_counters(optimizer, group)
        lay_out_like_weights(optimizer, group)
        # Fused SGD leaves a new buffer unset where its first step is skipped, or where other weights have one.
        if group.get("momentum") and not group["dampening"]:
            for weight in group["params"]:
                if weight.requires_grad and optimizer.state[weight].get("momentum_buffer") is None:
                    optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    optim.takes_scaled_gradients(optimizer)
