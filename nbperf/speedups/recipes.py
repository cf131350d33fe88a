"""The precision, the memory format and the kernels of one module call. Outside the call, none of them shows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nbperf._compat import cuda, flags, graphs, inductor, modes
from nbperf.speedups.attention import run_fused
from nbperf.speedups.calls import Call, Result
from nbperf.speedups.causal_masks import CausalMasks
from nbperf.speedups.compiled.job import CompiledCall
from nbperf.speedups.narrow_layers import Groups

COMPILED = "compiled kernels"
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_HALF = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def fresh_casts() -> Iterator[None]:
    """Autocast's cached copies of the weights would be built into a graph."""
    caches = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(caches)


@dataclass(frozen=True)
class Recipe:
    """The weights stay as they are: a convolution follows its input's memory format."""

    tf32: bool = False
    dtype: torch.dtype | None = None
    channels_last: bool = False
    #: Whether attention that is written out runs as one kernel.
    attention: bool = False
    #: The rest of the recipe, compiled for one size of call.
    compiled: CompiledCall | None = None
    masks: CausalMasks = field(default_factory=CausalMasks, compare=False)
    narrow_layers: Groups = field(default_factory=dict, compare=False)

    def __bool__(self) -> bool:
        return bool(self.tf32 or self.dtype or self.channels_last or self.attention or self.compiled)

    @property
    def precision(self) -> str:
        """Its name in ``agreement.FLOORS``."""
        return str(self.dtype).removeprefix("torch.") if self.dtype else "float16" if self.tf32 else "float32"

    @property
    def rounds(self) -> bool:
        return bool(self.dtype or self.tf32)

    @property
    def scales(self) -> bool:
        """Whether it has to run under a ``LossScale``."""
        return self.dtype is torch.float16

    @property
    def names(self) -> list[str]:
        lower = [f"{self.precision} autocast"] if self.dtype else ["TF32"] * self.tf32
        kernels = ["fused attention"] * self.attention + [COMPILED] * bool(self.compiled)
        return lower + ["channels_last"] * self.channels_last + kernels

    @property
    def riskiest(self) -> tuple[str, str]:
        """The name of the part that a failure is put down to, and its field if the rest can be tried without it."""
        fields = ["channels_last"] * self.channels_last + ["attention"] * self.attention + [""] * bool(self.compiled)
        return self.names[-1], fields[-1] if fields else ""

    def anew(self, state: Sequence[torch.Tensor] | None = None, narrow_layers: Groups | None = None) -> Recipe:
        """Without what holds only for as long as one guard does. The arguments are for the next one."""
        return replace(self, compiled=None, masks=CausalMasks(state), narrow_layers=narrow_layers or {})

    def covers(self, other: Recipe) -> bool:
        return self.dtype is other.dtype and set(other.names) <= set(self.names)

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """Those that the backward pass needs too."""
        with contextlib.ExitStack() as exits:
            if self.tf32:
                exits.enter_context(flags.tf32_products())
            if self.compiled:
                exits.enter_context(inductor.keeping_activations())
            yield

    def _as_usual(self, tensor: torch.Tensor) -> torch.Tensor:
        layout = _FORMATS.get(tensor.dim()) if self.channels_last else None
        dtype = torch.float32 if self.dtype and tensor.dtype in _HALF else tensor.dtype
        if layout and tensor.is_contiguous(memory_format=layout):
            return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()
        return tensor.to(dtype)

    def run(self, call: Call) -> Any:
        if not self:
            return call.run()
        if self.compiled and self.compiled.takes(call):
            with self.settings():
                return self.compiled(call)
        if self.channels_last:
            call = call.on(
                [each.to(memory_format=_FORMATS.get(each.dim(), torch.preserve_format)) for each in call.tensors]
            )
        with contextlib.ExitStack() as exits:
            exits.enter_context(self.settings())
            if self.dtype:
                exits.enter_context(torch.autocast(graphs.DEVICE, self.dtype, cache_enabled=False))
            if self.dtype or self.attention:
                exits.enter_context(modes.without_cudnn_attention())
            result = Result(run_fused(call, self.masks, self.narrow_layers) if self.attention else call.run())
        return result.on(list(map(self._as_usual, result.tensors)))

    def run_again(self, call: Call, given: Sequence[torch.Tensor | None]) -> Any:
        """Inside a backward pass that has been ``given`` these gradients, and needs more than was prepared for.

        It draws the same dropout masks, but for those inside an attention kernel, which has no second derivative.
        """
        is_usual = not (torch.is_grad_enabled() or any(modes.is_batched(each) for each in given if each is not None))
        kernels = contextlib.nullcontext() if is_usual else sdpa_kernel(SDPBackend.MATH)
        with torch.enable_grad(), kernels, cuda.as_if_capturing():
            return replace(self, compiled=None, narrow_layers={}).run(call)
