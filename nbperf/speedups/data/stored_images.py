"""Taking a batch straight from a torchvision data set that has all its images in one array, as MNIST and CIFAR have.

Their ``__getitem__`` only turns a row into a PIL image, which the transforms then turn back.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from nbperf.speedups.data.pipelines import Images, steps_of
from nbperf.speedups.data.subsets import innermost, innermost_indices


class _Layout(NamedTuple):
    owner: str
    #: The attribute with the labels, and what is done to each.
    labels: str
    convert: Callable[[Any], Any]
    channels_last: bool


#: The classes whose ``__getitem__`` is known, by their modules. Those that inherit it, such as CIFAR100, count too.
_LAYOUTS = {
    "torchvision.datasets.mnist": _Layout("MNIST", "targets", int, True),
    "torchvision.datasets.cifar": _Layout("CIFAR10", "targets", lambda label: label, True),
    "torchvision.datasets.svhn": _Layout("SVHN", "labels", int, False),
}


def _layout(dataset: Any) -> _Layout | None:
    function = type(dataset).__getitem__
    names = getattr(function, "__globals__", {})
    layout = _LAYOUTS.get(names.get("__name__", ""))
    return layout if layout and function is names[layout.owner].__getitem__ else None


class StoredImages:
    """Good for as long as the data set's guard holds."""

    def __init__(self, dataset: Any, layout: _Layout, transforms: Sequence[Any]) -> None:
        self._dataset, self._layout, self._transforms = dataset, layout, transforms
        self._attributes = vars(innermost(dataset))

    @classmethod
    def like(cls, dataset: Any, indices: Sequence[int], batch: Any) -> StoredImages | None:
        """If it gives the batch that loading these samples has given, with all transforms still to be done."""
        inner = innermost(dataset)
        if (layout := _layout(inner)) is None or inner.target_transform is not None:
            return None
        images, labels = batch
        if not isinstance(images, Images) or list(images.rest) != steps_of(inner.transform):
            return None
        stored = cls(dataset, layout, images.rest)
        found = stored.batch(indices)
        is_same = found and all(map(_is_same, (found[0].images, found[1]), (images.images, labels)))
        return stored if is_same else None

    def batch(self, indices: Sequence[int]) -> list[Any] | None:
        """Nothing where only the data set itself can answer, or raise its own error."""
        layout = self._layout
        try:
            rows = list(map(operator.index, innermost_indices(self._dataset, indices)))
            array, labels = self._attributes["data"], self._attributes[layout.labels]
            # After .numpy(), a tensor could never be resized. `take` would copy all of CIFAR's transposed array.
            images = (np.from_dlpack(array) if type(array) is torch.Tensor else array)[rows]
            images = images[:, None] if images.ndim == 3 else np.moveaxis(images, 3 if layout.channels_last else 1, 1)
            are_numbers = type(labels) is torch.Tensor and layout.convert is int
            chosen = labels[torch.tensor(rows, device="cpu")].tolist() if are_numbers else [labels[row] for row in rows]
            collated = default_collate(list(map(layout.convert, chosen)))
            return [Images(torch.from_numpy(np.ascontiguousarray(images)), self._transforms), collated]
        except Exception:
            return None


def _is_same(one: Any, other: Any) -> bool:
    return type(one) is type(other) is torch.Tensor and one.dtype == other.dtype and torch.equal(one, other)
