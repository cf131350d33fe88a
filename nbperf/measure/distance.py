"""How far two sets of tensors are apart, and how far rounding alone would move them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from nbperf._compat import flags
from nbperf.measure import agreement

_SAMPLE = 16_384
#: A prime, so that the pattern never lines up with a weight's rows.
_PATTERN = 10_007
#: One rounding error, by precision. TF32 has float16's digits. That of float32 is a long sum's in another order.
ROUNDING = {"float64": 1e-15, "float32": 4e-6, "float16": 5e-4, "bfloat16": 4e-3}


def precision_of(tensors: Iterable[torch.Tensor], convolves: bool) -> str:
    """The coarsest precision that work on these tensors has now, with autocast and TF32 as they are set."""
    kinds = {(tensor.device.type, str(tensor.dtype).removeprefix("torch.")) for tensor in tensors}
    found = {dtype for _, dtype in kinds}
    for device in {device for device, _ in kinds} & {"cpu", "cuda"}:
        if torch.is_autocast_enabled(device):
            found.add(str(torch.get_autocast_dtype(device)).removeprefix("torch."))
    if ("cuda", "float32") in kinds and (flags.tf32_allowed("matmul") or (convolves and flags.tf32_allowed("conv"))):
        found.add("float16")
    return agreement.coarsest(found)


def sample(tensor: torch.Tensor | None) -> torch.Tensor:
    """A copy of evenly spread values. A CUDA graph's next replay overwrites the original."""
    if tensor is not None and tensor.is_sparse:
        tensor = tensor.detach().coalesce().values()
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    tensor = tensor.detach()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    return flat[:: max(1, len(flat) // _SAMPLE) | 1].cpu().to(torch.float64, copy=True)


def between(reference: Sequence[torch.Tensor], other: Sequence[torch.Tensor]) -> float:
    """The relative L2 error, infinite where shapes differ or only one side is finite."""
    if len(reference) != len(other):
        return math.inf
    squares = size = 0.0
    for ours, theirs in zip(reference, other, strict=True):
        # Compiled code gives zeros for a weight that eager code leaves without a gradient.
        if not (len(ours) and len(theirs)) and not ours.any() and not theirs.any():
            continue
        if ours.shape != theirs.shape or not torch.equal(finite := ours.isfinite(), theirs.isfinite()):
            return math.inf
        squares += float((ours - theirs)[finite].square().sum())
        size += float(ours[finite].square().sum())
    return math.sqrt(squares / max(size, 1e-20))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (tensor if tensor.dtype is torch.float64 else tensor.float()).reshape(-1)


def between_whole(reference: Sequence[torch.Tensor | None], other: Sequence[torch.Tensor | None]) -> float:
    """As ``between``, for many whole tensors, which stay on their device."""
    kinds = [[None if each is None else (each.shape, each.dtype) for each in side] for side in (reference, other)]
    if kinds[0] != kinds[1]:
        return math.inf
    ours, theirs = ([each for each in side if each is not None] for side in (reference, other))
    squares = size = 0.0
    for device in {each.device for each in ours}:
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.device == device]
        sums = torch.empty(2 * len(pairs), dtype=torch.float32, device=device)
        # On a GPU, the first use of one of torch's reductions takes up to 80 ms. cuBLAS is there already.
        for pair, off, whole in zip(pairs, sums[::2], sums[1::2], strict=True):
            a, b = map(_flat, pair)
            torch.dot(values := (a - b).float(), values, out=off)
            torch.dot(values := a.float(), values, out=whole)
        found = sums.tolist()
        squares, size = squares + sum(found[::2]), size + sum(found[1::2])
    error = (squares / max(size, 1e-30)) ** 0.5
    return error if math.isfinite(error) else between(list(map(sample, ours)), list(map(sample, theirs)))


def disturb(weights: Sequence[torch.Tensor], precision: str, seed: int, undo: bool = False) -> None:
    """Move each weight by about one rounding error, or move it back."""
    # One pattern, repeated: as good as fresh noise, and far cheaper on a large model.
    noise = torch.randn(_PATTERN, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")
    factors = (1 + ROUNDING[precision] * noise) ** (-1 if undo else 1)
    for index, weight in enumerate(weights):
        if weight.is_floating_point() and weight.layout == torch.strided and weight.element_size() > 1:
            own = factors.roll(61 * index).to(weight.device, torch.promote_types(weight.dtype, torch.float32))
            weight.data.mul_(own.repeat(1 + weight.numel() // _PATTERN)[: weight.numel()].view(weight.shape))
    torch.clear_autocast_cache()
