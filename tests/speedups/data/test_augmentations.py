"""Each batched transform against torchvision's own: its values for given draws, and the spread of its draws."""

import numpy as np
import pytest
import torch

from nbperf.speedups.data.augmentations import BATCHED, batched, resize_boxes, transform_batch

pytestmark = pytest.mark.full
first = pytest.importorskip("torchvision.transforms")
second = pytest.importorskip("torchvision.transforms.v2")
stats = pytest.importorskip("scipy.stats")
F, BILINEAR, BICUBIC = first.functional, first.InterpolationMode.BILINEAR, first.InterpolationMode.BICUBIC
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def jitter(image, draws):
    for index in draws[:4].astype(int):
        image = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)[index](
            image, draws[4 + index]
        )
    return image


def crop(padding, **options):
    return lambda x, d: F.crop(F.pad(x, padding, **options), *d.astype(int), 16, 18)


def affine(**options):
    return lambda x, d: F.affine(x, d[0], list(d[1:3]), d[3], list(d[4:]), **options)


#: A transform's name, its arguments, and torchvision's function for one image and its draws.
CASES = [
    ("RandomHorizontalFlip", dict(p=0.3), lambda x, d: F.hflip(x) if d[0] else x),
    ("RandomVerticalFlip", dict(p=0.7), lambda x, d: F.vflip(x) if d[0] else x),
    ("RandomCrop", dict(size=(16, 18)), crop([0])),
    ("RandomCrop", dict(size=(16, 18), padding=(1, 2, 3, 4), fill=1), crop([1, 2, 3, 4], fill=1)),
    ("RandomCrop", dict(size=(16, 18), padding=(1, 3), padding_mode="edge"), crop([1, 3], padding_mode="edge")),
    ("RandomCrop", dict(size=(16, 18), padding=4, padding_mode="reflect"), crop([4], padding_mode="reflect")),
    ("RandomResizedCrop", dict(size=(9, 12)), lambda x, d: F.resized_crop(x, *d.astype(int), [9, 12])),
    ("RandomResizedCrop", dict(size=30, scale=(0.9, 1), ratio=(1.6, 2), interpolation=BICUBIC), lambda x, d: F.resized_crop(x, *d.astype(int), [30, 30], BICUBIC)),
    ("ColorJitter", dict(brightness=0.5, contrast=0.5, saturation=0.5, hue=0.2), jitter),
    ("RandomGrayscale", dict(p=0.4), lambda x, d: F.rgb_to_grayscale(x, 3) if d[0] else x),
    ("RandomRotation", dict(degrees=(10, 50), interpolation=BILINEAR), lambda x, d: F.rotate(x, -d[0], BILINEAR)),
    ("RandomRotation", dict(degrees=30, fill=1), lambda x, d: F.rotate(x, -d[0], fill=1)),
    ("RandomAffine", dict(degrees=(0, 30), translate=(0.1, 0.3), scale=(0.8, 1.3), shear=(0, 20, -15, 0), interpolation=BILINEAR), affine(interpolation=BILINEAR)),
    ("RandomAffine", dict(degrees=0, translate=(0.2, 0.1), shear=9), affine()),
    ("RandomErasing", dict(p=0.8, value=1), lambda x, d: F.erase(x, *d[:4].astype(int), torch.tensor(1))),
]  # fmt: skip
each_case = pytest.mark.parametrize(("name", "arguments", "own"), CASES, ids=[each[0] for each in CASES])
each_version = pytest.mark.parametrize("package", [first, second], ids=["v1", "v2"])


def pictures(count, dtype=torch.float32):
    coarse = torch.rand(count, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    smooth = torch.nn.functional.interpolate(coarse, (20, 24), mode="bilinear")
    return (smooth * 255).byte() if dtype is torch.uint8 else smooth


def test_every_random_transform_has_a_case():
    assert {name for name, step in BATCHED.items() if step.is_random} == {each[0] for each in CASES}


@each_case
@each_version
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_values_for_given_draws(package, name, arguments, own, dtype):
    transform, images = getattr(package, name)(**arguments), pictures(24, dtype)
    draws = batched(transform).draw(transform, np.full(24, 20.0), np.full(24, 24.0), np.random.default_rng(0))
    found = batched(transform).apply(transform, images.to(DEVICE, copy=True), draws).cpu()
    expected = torch.stack([own(image, row) for image, row in zip(images, draws, strict=True)])
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    # Four changes of colour each round down, and a nearest pixel may be either of two.
    slack = (4 if name == "ColorJitter" else 1) if dtype is torch.uint8 else 1e-4
    assert ((found.float() - expected.float()).abs() > slack).float().mean() < 0.002


@each_case
@each_version
def test_the_spread_of_the_draws(package, name, arguments, own):
    """One image is transformed many times, and both sides' results are compared along random directions."""
    torch.manual_seed(0)
    transform, image = getattr(package, name)(**arguments), pictures(1)
    if arguments.get("interpolation") == BILINEAR:  # torchvision blends a tensor's border with the fill twice.
        image = torch.nn.functional.pad(image[..., 1:-1, 1:-1], [1] * 4)
    expected = torch.stack([transform(image[0]) for _ in range(500)]).flatten(1)
    found = (
        transform_batch([transform], image.repeat(2000, 1, 1, 1).to(DEVICE), np.random.default_rng(0)).cpu().flatten(1)
    )
    directions = (
        torch.cat([torch.randn(5, found.shape[1]), torch.ones(1, found.shape[1])]).double() / found.shape[1] ** 0.5
    )
    for direction in directions:
        values = (np.round((each.double() @ direction).numpy(), 2) for each in (expected, found))
        assert stats.ks_2samp(*values).statistic < 0.1


@each_version
def test_erasing_with_noise(package):
    images = torch.full((64, 3, 20, 24), 9.0)
    found = transform_batch([package.RandomErasing(1.0, value="random")], images.to(DEVICE), np.random.default_rng(0))
    noise = found[found != 9]
    assert len(noise.unique()) > 0.99 * len(noise) and (noise.mean().item(), noise.std().item()) == pytest.approx(
        (0, 1), abs=0.05
    )


@each_version
def test_the_hue_of_normalized_images(package):
    transform, images = package.ColorJitter(hue=(0.2, 0.2)), pictures(4) * 4 - 2
    found = transform_batch([transform], images.to(DEVICE, copy=True), np.random.default_rng(0))
    torch.testing.assert_close(found.cpu(), F.adjust_hue(images, 0.2), atol=1e-4, rtol=0)


def test_a_transform_with_a_hook_or_a_replaced_method_is_left_to_torchvision():
    hooked, patched = first.RandomCrop(8), first.RandomCrop(8)
    assert batched(hooked)
    hooked.register_forward_hook(lambda *args: None)
    patched.get_params = lambda image, size: (0, 0, *size)
    assert batched(hooked) is None and batched(patched) is None


def test_the_gpus_way_to_resize_is_torchvisions():
    images, boxes = pictures(3), np.array([[0, 0, 20, 24], [3, 5, 4, 19], [9, 1, 11, 6]], dtype=float)
    expected = [F.resized_crop(image, *box.astype(int), [9, 12]) for image, box in zip(images, boxes, strict=True)]
    torch.testing.assert_close(resize_boxes(images, boxes, (9, 12)), torch.stack(expected))


@pytest.mark.parametrize(
    "transform",
    [
        first.RandomCrop(8, pad_if_needed=True),
        first.RandomRotation(9, expand=True),
        second.RandomAffine(9, fill=(1, 2, 3)),
        first.RandomResizedCrop(8, antialias=False),
        type("RandomHorizontalFlip", (first.RandomHorizontalFlip,), {})(),
        first.RandAugment(),
    ],
)
def test_other_options_and_classes_are_left_to_torchvision(transform):
    assert batched(transform) is None
