"""A matrix operator reduced to what decides its use of Tensor Cores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: Fast Tensor Core kernels load 16 bytes at a time.
ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Work:
    family: Literal["matmul", "convolution", "attention", "rnn"]
    op: str
    shapes: str
    dtype: str
    #: Whether torch's switch for this family lets float32 use TF32.
    tf32: bool
    flops: float
    #: The bytes in an element.
    itemsize: int = 4
    #: A product's rows, inner size and columns. Rows are 0 where they are not known.
    sizes: tuple[int, int, int] = (0, 0, 0)
    batched: bool = False
    #: The row lengths, in elements, of the operands and the result: a convolution's channels.
    widths: tuple[int, ...] = ()
    #: Whether an operand is a view that starts in the middle of a 16-byte unit.
    offset: bool = False
    channels_per_group: int = 0
    head_size: int = 0

    @property
    def precision(self) -> str:
        return "tf32" if self.dtype == "float32" and self.tf32 else self.dtype

    @property
    def multiple(self) -> int:
        return max(1, ALIGNMENT_BYTES // self.itemsize)

    @property
    def odd_widths(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(width for width in self.widths if width > 1 and width % self.multiple))
