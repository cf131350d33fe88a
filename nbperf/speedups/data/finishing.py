"""Doing the rest of a batch's transforms, on the GPU where that is quicker, and handing out ordinary host tensors."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from nbperf._compat import autograd, cuda
from nbperf.hardware import machine
from nbperf.speedups.data import pinning
from nbperf.speedups.data.augmentations import is_random, transform_batch
from nbperf.speedups.data.fetch import Loaded, images_in, is_column
from nbperf.speedups.data.pipelines import Images

#: From so many values on, torch wakes the host's threads for a batch, which takes longer than the way to the GPU.
_FEWEST_VALUES = 2**15
#: Up to this size, copying a finished batch on the host is quicker than finishing it again.
_MOST_FINISHED_BYTES = 2**21
#: Finished samples are larger, and may take this share of the free memory.
_HOST_SHARE = 0.1
_HOST = torch.device("cpu")


def _draw_nothing(found: list[Images]) -> bool:
    return not any(is_random(leaf.rest) for leaf in found)


def _finished_bytes(leaf: Images) -> int:
    """Of one image."""
    return transform_batch(leaf.rest, leaf.images[0][None].clone(), None).nbytes


class Finisher:
    """Its GPU work has a stream of its own, and so does not wait for the training."""

    def __init__(self) -> None:
        self.device = _HOST
        self._stream: torch.cuda.Stream | None = None
        #: Whether a batch has had images.
        self.has_images = False
        #: Whether batches are finished before they are kept. Nothing is left to do for a kept one then.
        self.finishes_first = False

    def choose(self, batch: Any, samples: int, count: int) -> None:
        """By the first batch that has images. ``samples`` is a full batch's size, and ``count`` the data set's."""
        found = [] if self.has_images else images_in(batch)
        if not found:
            return
        if samples > 1 and _draw_nothing(found):  # Images that come singly may differ in size.
            with contextlib.suppress(Exception):  # It is met again where the batch is finished.
                size, room = sum(map(_finished_bytes, found)), _HOST_SHARE * machine.free_host_memory() / count
                self.finishes_first = size <= min(room, _MOST_FINISHED_BYTES / samples)
        self.has_images, in_use = True, cuda.devices_in_use()
        if in_use and samples * sum(each.images[0].numel() for each in found) >= _FEWEST_VALUES:
            index = torch.cuda.current_device()
            self.device = torch.device("cuda", index if index in in_use else in_use[0])
            self._stream = torch.cuda.Stream(self.device, priority=-1)

    def on_stream(self) -> contextlib.AbstractContextManager[object]:
        """For keeping samples, and for taking and finishing them."""
        return contextlib.nullcontext() if self.finishes_first else self._own_stream()

    def _own_stream(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _finish(self, leaf: Images, random: np.random.Generator) -> torch.Tensor:
        images = leaf.images
        images = [each.to(self.device) for each in images] if isinstance(images, list) else images.to(self.device)
        with (
            torch.autocast(self.device.type, enabled=False)
            if torch.is_autocast_enabled(self.device.type)
            else contextlib.nullcontext()
        ):
            done = transform_batch(leaf.rest, images, random)
        return done if done.is_cpu else pinning.on_host(done)

    def _finish_all(self, batch: Any, random: np.random.Generator) -> Any:
        leaves, structure = autograd.flatten(batch, is_column)
        done = [self._finish(leaf, random) if isinstance(leaf, Images) else leaf for leaf in leaves]
        return autograd.unflatten(done, structure)

    def prepare(self, loaded: Loaded, random: np.random.Generator) -> None:
        """Give a batch that has just been loaded the form in which it is kept."""
        if self.finishes_first:
            loaded.drew |= not _draw_nothing(images_in(loaded.batch))
            with self._own_stream():
                loaded.batch = self._finish_all(loaded.batch, random)

    def finish(self, batch: Any, random: np.random.Generator) -> Any:
        """One that has been prepared. Call it ``on_stream``."""
        return self._finish_all(batch, random) if self.has_images and not self.finishes_first else batch
