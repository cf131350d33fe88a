"""torchvision's common transforms for a whole batch, each image with its own draw.

A batch has the shape (N, C, H, W), in uint8 or in floats from 0 to 1. A transform is a function that draws a row of
numbers for each image, and one that applies those rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from nbperf._compat import autograd

#: An array with a row for each image.
Draws = Any
#: A NumPy generator.
Random = Any
#: torchvision tries so often to fit a random box into an image.
_TRIES = 10
_GRAY = (0.2989, 0.587, 0.114)


def _no_draws(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    return np.zeros((len(heights), 0))


@dataclass(frozen=True)
class Batched:
    #: Takes the transform, a batch and its draws. It may change the batch in place.
    apply: Callable[[Any, Any, Draws], torch.Tensor]
    #: Takes the transform, each image's height and width, and a generator.
    draw: Callable[[Any, Draws, Draws, Random], Draws] = _no_draws
    #: Whether it covers a transform's options.
    fits: Callable[[Any], bool] = lambda transform: True

    @property
    def is_random(self) -> bool:
        return self.draw is not _no_draws


def _on_device(images: torch.Tensor, values: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.as_tensor(np.ascontiguousarray(values)).to(dtype).to(images.device, non_blocking=True)


def _for_each(images: torch.Tensor, values: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return _on_device(images, values, dtype).view(-1, 1, 1, 1)


def _like(images: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result.round_().clamp_(0, 255).byte() if images.dtype is torch.uint8 else result.to(images.dtype)


def _mode(transform: Any) -> str:
    return str(getattr(transform.interpolation, "value", transform.interpolation))


def _has_one_fill(transform: Any) -> bool:
    return isinstance(transform.fill, (int, float))


def _coin(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    return (random.random((len(heights), 1)) < transform.p).astype(float)


def _flip(dimension: int) -> Batched:
    return Batched(lambda _, x, draws: torch.where(_for_each(x, draws, torch.bool), x.flip(dimension), x), _coin)


def _normalize(transform: Any, images: torch.Tensor, draws: Draws) -> torch.Tensor:
    values = _on_device(images, np.broadcast_arrays(transform.mean, transform.std), images.dtype).view(2, -1, 1, 1)
    return images.sub_(values[0]).div_(values[1])


def _padding(transform: Any) -> list[int]:
    """Left, right, top and bottom."""
    given: Any = transform.padding or 0
    if ".v2." in type(transform).__module__ and given:
        return list(given)
    left, top, right, bottom = (([given] if isinstance(given, int) else list(given)) * 4)[:4]
    return [left, right, top, bottom]


def _draw_crop(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    left, right, top, bottom = _padding(transform)
    spare = np.stack([heights + top + bottom, widths + left + right], axis=1) - transform.size
    return random.integers(0, spare.astype(int) + 1).astype(float)


def _crop(transform: Any, images: torch.Tensor, draws: Draws) -> torch.Tensor:
    mode = transform.padding_mode.replace("edge", "replicate")
    if any(padding := _padding(transform)) and mode == "constant":
        images = F.pad(images, padding, value=transform.fill)
    elif any(padding):
        images = F.pad(images.float(), padding, mode).to(images.dtype)
    rows, tops, lefts = _on_device(images, [np.arange(len(draws)), *draws.T], torch.int64)
    return images.unfold(2, transform.size[0], 1).unfold(3, transform.size[1], 1)[rows, :, tops, lefts]


def _random_sizes(transform: Any, areas: Draws, random: Random) -> tuple[Draws, Draws]:
    """For each try, the longer and the shorter side of a box whose ratio is above 1."""
    area = areas[:, None] * random.uniform(*transform.scale, (len(areas), _TRIES))
    ratio = np.exp(random.uniform(*np.log(transform.ratio), area.shape))
    return np.round(np.sqrt(area * ratio)), np.round(np.sqrt(area / ratio))


def _place_first(fits: Any, sizes: Sequence[Draws], room: Sequence[Draws], random: Random) -> Draws:
    """Top, left, height and width of each image's first box that fits, or zeros."""
    size = np.stack([each[np.arange(len(fits)), fits.argmax(1)] for each in sizes], 1) * fits.any(1)[:, None]
    return np.hstack([random.integers(0, (np.stack(room, 1) - size).astype(int) + 1), size])


def _draw_box(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    wide, high = _random_sizes(transform, heights * widths, random)
    fits = (wide > 0) & (wide <= widths[:, None]) & (high > 0) & (high <= heights[:, None])
    height = np.minimum(heights, np.round(widths / min(transform.ratio)))
    width = np.minimum(widths, np.round(heights * max(transform.ratio)))
    central = np.stack([(heights - height) // 2, (widths - width) // 2, height, width], 1)
    return np.where(fits.any(1)[:, None], _place_first(fits, (high, wide), (heights, widths), random), central)


def _resampling(start: torch.Tensor, length: torch.Tensor, source: int, target: int) -> torch.Tensor:
    """For each image, the matrix that takes ``length`` pixels from ``start`` to ``target``, with antialiasing."""
    scale, pixels = length / target, torch.arange(0.5, source, device=start.device) - start
    centres = torch.arange(0.5, target, device=start.device)[:, None] * scale
    weights = (1 - (pixels - centres).abs_() / scale.clamp(min=1)).clamp_(min=0) * ((pixels > 0) & (pixels < length))
    return weights / weights.sum(-1, keepdim=True)


def _resized_crop(transform: Any, images: Any, draws: Draws) -> torch.Tensor:
    """Also takes a list of images of different sizes."""
    mode = _mode(transform)
    if isinstance(images, torch.Tensor) and images.is_cuda and mode == "bilinear":
        return resize_boxes(images, draws, transform.size)
    boxes = (each[None, :, t : t + h, u : u + w] for each, (t, u, h, w) in zip(images, draws.astype(int), strict=True))
    if images[0].is_cpu:  # Only there does interpolate take uint8.
        return torch.cat([F.interpolate(each, transform.size, mode=mode, antialias=True) for each in boxes])
    resized = [F.interpolate(each.float(), transform.size, mode=mode, antialias=True) for each in boxes]
    return _like(images[0], torch.cat(resized))


def resize_boxes(images: torch.Tensor, boxes: Draws, size: Sequence[int]) -> torch.Tensor:
    """Bilinear, in two matrix products for the whole batch."""
    top, left, height, width = _on_device(images, boxes.T).view(4, -1, 1, 1, 1)
    rows, columns = (
        _resampling(top, height, images.shape[2], size[0]),
        _resampling(left, width, images.shape[3], size[1]),
    )
    return _like(images, rows @ images.float() @ columns.mT)


def _gray(images: torch.Tensor) -> torch.Tensor:
    if images.shape[1] == 1:
        return images
    return _GRAY[0] * images[:, :1] + _GRAY[1] * images[:, 1:2] + _GRAY[2] * images[:, 2:]


def _turn_hue(images: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    if images.shape[1] == 1:
        return images
    (red, green, blue), value = images.split(1, 1), images.amax(1, keepdim=True)
    spread = value - images.amin(1, keepdim=True)
    part = torch.where(value == red, green - blue, torch.where(value == green, blue - red, red - green))
    sixths = part / spread.clamp(min=1e-12) + torch.where(value == red, 0, torch.where(value == green, 2, 4))
    position = (sixths + 6 * turns + torch.arange(5, 0, -2, device=images.device).view(1, 3, 1, 1)) % 6
    return value - spread * torch.minimum(position, 4 - position).clamp_(0, 1)


_JITTERS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "brightness": torch.mul,
    "contrast": lambda images, factor: torch.lerp(_gray(images).mean((1, 2, 3), keepdim=True), images, factor),
    "saturation": lambda images, factor: torch.lerp(_gray(images), images, factor),
    "hue": _turn_hue,
}


def _draw_jitter(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    """The order of the four changes, and then their factors."""
    factors = [random.uniform(*(getattr(transform, name) or (0, 0)), len(heights)) for name in _JITTERS]
    return np.hstack([random.random((len(heights), len(_JITTERS))).argsort(1), np.stack(factors, 1)])


def _jitter(transform: Any, images: torch.Tensor, draws: Draws) -> torch.Tensor:
    result, (orders, factors) = images.float(), np.hsplit(draws, 2)
    for order in orders.T:
        for index, (name, change) in enumerate(_JITTERS.items()):
            if getattr(transform, name) is not None and len(chosen := np.flatnonzero(order == index)):
                rows = _on_device(images, chosen, torch.int64)
                changed = change(result[rows], _for_each(images, factors[chosen, index]))
                bounded = changed.clamp(0, 255).floor_() if images.dtype is torch.uint8 else changed.clamp(0, 1)
                if name == "hue" and images.is_floating_point():  # After Normalize, the brightest channel may exceed 1.
                    bounded = torch.where(changed == changed.amax(1, keepdim=True), changed, bounded)
                result[rows] = bounded
    return result.to(images.dtype)


def _grayscale(transform: Any, images: torch.Tensor, draws: Draws) -> torch.Tensor:
    return torch.where(_for_each(images, draws, torch.bool), _like(images, _gray(images.float())), images)


def _draw_affine(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    """The angle, the shifts in x and y, the scale and the shears. A rotation turns the other way."""
    count, is_rotation = len(heights), not hasattr(transform, "shear")
    reach = np.stack([widths, heights], 1) * (getattr(transform, "translate", None) or 0)
    shears = [*(getattr(transform, "shear", None) or ()), 0, 0, 0, 0]
    angle = random.uniform(*transform.degrees, count) * (-1 if is_rotation else 1)
    rest = [
        random.uniform(*each, count) for each in (getattr(transform, "scale", None) or (1, 1), shears[:2], shears[2:4])
    ]
    return np.column_stack([angle, np.round(random.uniform(-reach, reach)), *rest])


def _affine(transform: Any, images: torch.Tensor, draws: Draws) -> torch.Tensor:
    angle, (shear_x, shear_y) = np.radians(draws[:, 0]), np.tan(np.radians(draws[:, 4:].T))
    zero, (height, width) = np.zeros(len(draws)), images.shape[2:]
    factors = [
        [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]],
        [[zero + 1, zero], [-shear_y, zero + 1]],
        [[zero + 1, -shear_x], [zero, zero + 1]],
    ]
    turn, slant_y, slant_x = np.moveaxis(np.array(factors), -1, 1)
    back = np.linalg.inv(turn @ slant_y @ slant_x * draws[:, 3, None, None])
    in_pixels = np.concatenate([back, -back @ draws[:, 1:3, None]], axis=2)
    theta = _on_device(images, in_pixels * [width / 2, height / 2, 1] / [[width / 2], [height / 2]])
    grid, fill = F.affine_grid(theta, list(images.shape), align_corners=False), transform.fill
    return _like(images, F.grid_sample(images.float() - fill, grid, _mode(transform), align_corners=False) + fill)


def _affine_fits(transform: Any) -> bool:
    plain = transform.center is None and not getattr(transform, "expand", False)
    return plain and _has_one_fill(transform) and _mode(transform) in ("nearest", "bilinear")


def _draw_erasing(transform: Any, heights: Draws, widths: Draws, random: Random) -> Draws:
    """A box, and a seed for its noise."""
    high, wide = _random_sizes(transform, heights * widths, random)
    fits = (high < heights[:, None]) & (wide < widths[:, None]) & (_coin(transform, heights, widths, random) > 0)
    boxes = _place_first(fits, (high, wide), (heights, widths), random)
    return np.column_stack([boxes, random.integers(2**48, size=len(boxes))])


def _erase(transform: Any, images: torch.Tensor, draws: Draws) -> torch.Tensor:
    top, left, height, width = _on_device(images, draws[:, :4].T).view(4, -1, 1, 1, 1)
    down = torch.arange(images.shape[2], device=images.device)[:, None] - top
    across = torch.arange(images.shape[3], device=images.device) - left
    if transform.value in (None, "random"):
        noise = torch.Generator(images.device).manual_seed(int(draws[0, 4]))
        value = torch.randn(images.shape, generator=noise, device=images.device).to(images.dtype)
    else:
        value = _on_device(images, transform.value, images.dtype).view(-1, 1, 1)
    return torch.where((down >= 0) & (down < height) & (across >= 0) & (across < width), value, images)


def _resizes_smoothly(transform: Any) -> bool:
    return _mode(transform) in ("bilinear", "bicubic") and transform.antialias is True


def _crop_fits(transform: Any) -> bool:
    return not transform.pad_if_needed and transform.padding_mode != "symmetric" and _has_one_fill(transform)


#: These treat every image alike, so torchvision's own code takes a batch.
_AS_IT_IS = Batched(lambda transform, images, draws: transform(images))
_NOTHING = Batched(lambda transform, images, draws: images)
#: By the name that a class has in ``torchvision.transforms`` and in its ``v2``.
BATCHED = {
    "ToTensor": Batched(lambda transform, images, draws: images / 255),
    "PILToTensor": _NOTHING,
    "ToImage": _NOTHING,
    "ToPureTensor": _NOTHING,
    "ConvertImageDtype": _AS_IT_IS,
    "ToDtype": Batched(_AS_IT_IS.apply, fits=lambda transform: isinstance(transform.dtype, torch.dtype)),
    "CenterCrop": _AS_IT_IS,
    "Resize": Batched(_AS_IT_IS.apply, fits=_resizes_smoothly),
    "Normalize": Batched(_normalize, fits=lambda transform: math.prod(np.ravel(transform.std).tolist()) != 0),
    "RandomHorizontalFlip": _flip(3),
    "RandomVerticalFlip": _flip(2),
    "RandomCrop": Batched(_crop, _draw_crop, _crop_fits),
    "RandomResizedCrop": Batched(_resized_crop, _draw_box, _resizes_smoothly),
    "ColorJitter": Batched(_jitter, _draw_jitter),
    "RandomGrayscale": Batched(_grayscale, _coin),
    "RandomRotation": Batched(_affine, _draw_affine, _affine_fits),
    "RandomAffine": Batched(_affine, _draw_affine, _affine_fits),
    "RandomErasing": Batched(_erase, _draw_erasing),
}


def batched(transform: Any) -> Batched | None:
    """A transform's form for batches, if it is torchvision's own, unchanged, and has one."""
    kind = type(transform)
    found = BATCHED.get(kind.__name__) if kind.__module__.startswith("torchvision.transforms.") else None
    if found is None or autograd.has_forward_hooks(transform):
        return None
    is_patched = any(callable(getattr(kind, name, None)) for name in vars(transform))
    return found if found.fits(transform) and not is_patched else None


def is_random(transforms: Sequence[Any]) -> bool:
    return any(BATCHED[type(each).__name__].is_random for each in transforms)


def transform_batch(transforms: Sequence[Any], images: Any, random: Random) -> torch.Tensor:
    """``images`` is a batch, which may be changed in place, or a list of images of different sizes."""
    for transform in transforms:
        step = BATCHED[type(transform).__name__]
        if isinstance(images, list):
            heights, widths = np.array([each.shape[1:] for each in images], dtype=float).T
        else:
            heights, widths = np.full((len(images), 2), images.shape[2:], dtype=float).T
        draws = step.draw(transform, heights, widths, random)
        if isinstance(images, list) and step.apply is not _resized_crop:
            done = [step.apply(transform, each[None].clone(), draws[i : i + 1])[0] for i, each in enumerate(images)]
            images = torch.stack(done) if len({each.shape for each in done}) == 1 else done
        else:
            images = step.apply(transform, images, draws)
    return (torch.stack(images) if isinstance(images, list) else images).contiguous()
