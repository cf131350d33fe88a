"""Splitting a torchvision pipeline into the transforms that run on each image and those that run on a batch."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from nbperf._compat import loading
from nbperf._compat.patching import Patches
from nbperf.speedups.data.augmentations import batched

#: These are better done once for each image, before it is kept.
_SHRINKING = ("Resize", "CenterCrop")
_TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")


class _Unfinished:
    """What a stopped pipeline gives the data set. Anything but passing it on raises."""

    __slots__ = ("_image", "_rest")

    def __init__(self, image: torch.Tensor, rest: Sequence[Any]) -> None:
        self._image, self._rest = image, rest

    def __bool__(self) -> NoReturn:
        raise TypeError("The data set uses the image after its transforms.")


@dataclass
class Images:
    """A batch, or a list of images of different sizes, with the transforms that are still to be done."""

    images: Any
    rest: Sequence[Any]


def _split(transforms: Sequence[Any], exact: bool) -> int:
    """The position from which all are done by the batch."""
    start = len(transforms)
    while start and (step := batched(transforms[start - 1])):
        if exact and (step.is_random or type(transforms[start - 1]).__name__ == "Resize"):
            break
        start -= 1
    while start < len(transforms) and type(transforms[start]).__name__ in _SHRINKING:
        start += 1
    return start


def _as_tensor(image: Any, rest: Sequence[Any]) -> torch.Tensor | None:
    """With channels first, if it is an image that the batched transforms treat as torchvision's would."""
    names = [type(each).__name__ for each in rest]
    if isinstance(image, torch.Tensor):
        is_image = type(image).__name__ in ("Tensor", "Image") and image.dim() == 3 and len(image) in (1, 3)
        fits = is_image and image.is_cpu and image.dtype in (torch.uint8, torch.float32) and "ToTensor" not in names
        return image.as_subclass(torch.Tensor) if fits else None
    if isinstance(image, np.ndarray):
        fits = image.dtype == np.uint8 and image.shape[2:] in ((), (1,), (3,)) and names[0] in _TO_TENSOR
    else:
        fits = getattr(image, "mode", "") in ("L", "RGB") and not set(_TO_TENSOR).isdisjoint(names)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1) if fits else None


@contextlib.contextmanager
def stopping_early(exact: bool) -> Iterator[None]:
    """While this is active, pipelines on this thread give what ``collate`` turns into ``Images``."""
    thread, splits, inside = threading.get_ident(), dict[int, tuple[Any, Sequence[Any], Sequence[Any]]](), False

    def stopping(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(pipeline: Any, *inputs: Any) -> Any:
            nonlocal inside
            own = type(pipeline).__module__.startswith("torchvision.")
            if inside or not own or len(inputs) != 1 or threading.get_ident() != thread:
                return original(pipeline, *inputs)
            if id(pipeline) not in splits:
                transforms = list(getattr(pipeline, "transforms", [pipeline]))
                start = _split(transforms, exact)
                splits[id(pipeline)] = pipeline, transforms[:start], transforms[start:]
            (_, first, rest), image, inside = splits[id(pipeline)], inputs[0], True
            try:
                for transform in first:
                    image = transform(image)
                if rest and (tensor := _as_tensor(image, rest)) is not None:
                    return _Unfinished(tensor, rest)
                for transform in rest:
                    image = transform(image)
                return image
            finally:
                inside = False

        return call

    with Patches() as patches:
        if first := sys.modules.get("torchvision.transforms"):
            patches.wrap(first.Compose, "__call__", stopping)
            patches.wrap(first.ToTensor, "__call__", stopping)
        if second := sys.modules.get("torchvision.transforms.v2"):
            patches.wrap(second.Compose, "forward", stopping)
        yield


def _join(column: Sequence[_Unfinished], **_: object) -> Images:
    if any(each._rest is not column[0]._rest for each in column):
        raise TypeError("The samples of a batch have different transforms.")
    images = [each._image for each in column]
    alike = all(each.shape == images[0].shape for each in images)
    return Images(torch.stack(images) if alike else [each.clone() for each in images], column[0]._rest)


def collate(samples: list[Any]) -> Any:
    """As torch's default does."""
    return loading.collate_with(samples, {_Unfinished: _join})
