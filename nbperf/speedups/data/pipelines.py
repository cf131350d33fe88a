"""Splitting a torchvision pipeline into the transforms that run on each image and those that run on a batch."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from nbperf._compat import loading
from nbperf._compat.patching import Patches
from nbperf.speedups.data.augmentations import batched, is_random

#: These are better done once for each image, before it is kept.
_SHRINKING = ("Resize", "CenterCrop")
_TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")
#: A sample may stop so many pipelines. A data set that tries again after each error then gets a real image.
_MOST_VIEWS = 32
_USED = "The data set uses the image after its transforms."


class _Unfinished:
    """What a stopped pipeline gives the data set. Anything but passing it on raises.

    A look at an attribute, ``isinstance`` included, is also reported, since the data set may catch the error.
    """

    __slots__ = ("__weakref__", "_on_touch")

    def __init__(self, on_touch: Callable[[], None]) -> None:
        self._on_touch = on_touch

    def __getattribute__(self, name: str) -> NoReturn:
        object.__getattribute__(self, "_on_touch")()
        raise TypeError(_USED)

    def __bool__(self) -> NoReturn:
        self.__getattribute__("__bool__")


@dataclass
class Images:
    """A batch, or a list of images of different sizes, with the transforms that are still to be done."""

    images: Any
    rest: Sequence[Any]


def steps_of(pipeline: Any) -> list[Any]:
    """Those of a ``Compose`` of torchvision's. Anything else is one step."""
    is_own = type(pipeline).__module__.startswith("torchvision.") and type(pipeline).__name__ == "Compose"
    return list(pipeline.transforms) if is_own else [pipeline]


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


class Stopper:
    """Stops the pipelines of one batch early, and collates its samples with ``Images`` where their results would be."""

    def __init__(self, exact: bool, samples: int) -> None:
        self._exact, self._most = exact, _MOST_VIEWS * samples
        self._splits: dict[int, tuple[Any, Sequence[Any], Sequence[Any]]] = {}
        #: By the identity of each stand-in: itself, its image, and the transforms that are left.
        self._stopped: dict[int, tuple[_Unfinished, torch.Tensor, Sequence[Any]]] = {}
        self._collated: set[int] = set()
        self._inside = self._touched = False

    def _touch(self) -> None:
        self._touched = True

    def _run(self, pipeline: Any, image: Any) -> Any:
        if id(pipeline) not in self._splits:
            transforms = steps_of(pipeline)
            start = _split(transforms, self._exact)
            self._splits[id(pipeline)] = pipeline, transforms[:start], transforms[start:]
        _, first, rest = self._splits[id(pipeline)]
        for transform in first:
            image = transform(image)
        if rest and len(self._stopped) < self._most and (tensor := _as_tensor(image, rest)) is not None:
            stand_in = _Unfinished(self._touch)
            self._stopped[id(stand_in)] = stand_in, tensor, rest
            return stand_in
        for transform in rest:
            image = transform(image)
        return image

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """For the pipelines on this thread."""
        thread = threading.get_ident()

        def stopping(original: Callable[..., Any]) -> Callable[..., Any]:
            def call(pipeline: Any, *inputs: Any) -> Any:
                own = type(pipeline).__module__.startswith("torchvision.")
                if self._inside or not own or len(inputs) != 1 or threading.get_ident() != thread:
                    return original(pipeline, *inputs)
                self._inside = True
                try:
                    return self._run(pipeline, inputs[0])
                finally:
                    self._inside = False

            return call

        with Patches() as patches:
            if first := sys.modules.get("torchvision.transforms"):
                patches.wrap(first.Compose, "__call__", stopping)
                patches.wrap(first.ToTensor, "__call__", stopping)
            if second := sys.modules.get("torchvision.transforms.v2"):
                patches.wrap(second.Compose, "forward", stopping)
            yield

    def _join(self, column: Sequence[_Unfinished], **options: object) -> Images:
        keys = list(map(id, column))
        _, images, rests = zip(*(self._stopped[key] for key in keys), strict=True)
        if any(each is not rests[0] for each in rests):
            raise TypeError("The samples of a batch have different transforms.")
        if is_random(rests[0]) and not self._collated.isdisjoint(keys):
            raise TypeError("A sample has one image twice, and each would get a draw of its own.")
        self._collated.update(keys)
        alike = all(each.shape == images[0].shape for each in images)
        return Images(torch.stack(images) if alike else [each.clone() for each in images], rests[0])

    def collate(self, samples: list[Any]) -> Any:
        """As torch's default does."""
        return loading.collate_with(samples, {_Unfinished: self._join})

    def check(self) -> None:
        """Once the samples are gone: raise if the data set has looked at a stand-in, dropped one or kept one."""
        stand_ins = [weakref.ref(each[0]) for each in self._stopped.values()]
        self._stopped.clear()
        if self._touched or len(self._collated) < len(stand_ins) or any(each() is not None for each in stand_ins):
            raise TypeError(_USED)
