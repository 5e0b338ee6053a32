"""Read images from files, PIL images, arrays and tensors, as uint8 RGB at a model's size.

Shapes: N images.
Needs:  numpy, pillow; dataset_metadata.py, errors.py. Resizing takes torch and preprocess.py.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

from dataset_metadata import Crop
from errors import InputError, convert_to_numpy

MAX_IMAGE_SIDE = 10_000  # pixels
MAX_IMAGE_COUNT = 500_000  # in a data set, which is kept in memory
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
# How far bicubic resampling or added noise may take floats out of range, as a fraction of white.
MAX_OVERSHOOT = 0.25
MAX_MEAN_OVERSHOOT = 0.03

type ImageSource = str | Path | Image.Image | ArrayLike


def is_within_range(pixels: np.ndarray, white: int) -> bool:
    """Whether pixels run from 0 to `white`. Floats may overshoot slightly."""
    overshoot = max(0 - float(pixels.min()), float(pixels.max()) - white)
    if overshoot <= 0:
        return True
    if pixels.dtype.kind != "f" or overshoot > MAX_OVERSHOOT * white:
        return False
    mean_overshoot = np.abs(pixels - pixels.clip(0, white)).mean(dtype=float)
    return bool(mean_overshoot <= MAX_MEAN_OVERSHOOT * white)


def infer_white_level(pixels: np.ndarray) -> int:
    """The value of white: 1, 255 or 65,535. Raises InputError where that is ambiguous."""
    high = pixels.max()
    if pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2:
        if high >= 2**15:  # otherwise it may be 10 or 12 bits, or depth in mm
            return 2**16 - 1
    elif pixels.dtype.kind in "bf" and is_within_range(pixels, 1):  # as in LeRobot
        return 1
    elif is_within_range(pixels, 255) and (high > 32 or not (pixels % 1).any()):
        return 255  # small fractional values may be depth in meters
    raise InputError(
        f"the image is {pixels.dtype.name} from {pixels.min():g} to {high:g}, which may be depth "
        "or another scale; expected 0 to 255, floats from 0 to 1, or the full 16-bit range"
    )


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf" or not np.isfinite(pixels).all():
        raise InputError("the image contains NaN, infinity or a value that is not a number")
    scaled = pixels * np.float32(255 / infer_white_level(pixels))
    return scaled.clip(0, 255).round().astype(np.uint8)


def check_image_size(shape: tuple[int, ...]) -> None:
    if max(shape) > MAX_IMAGE_SIDE:
        raise InputError(f"the image is {shape}, but the limit is {MAX_IMAGE_SIDE} pixels a side")


def decode_image(image: Image.Image) -> np.ndarray:
    """A PIL image's pixels, rotated as its EXIF orientation says."""
    check_image_size(image.size)
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):  # more than 8 bits, which convert() would clip
        return np.array(upright)
    return np.array(upright.convert("RGB"))


def convert_to_rgb(image: ImageSource) -> np.ndarray:
    """Any image as uint8 RGB (height, width, 3)."""
    if isinstance(image, str | Path):
        try:
            with Image.open(image) as opened:
                return convert_to_rgb(opened)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"{image}: cannot be read as an image ({error})") from error

    pixels = decode_image(image) if isinstance(image, Image.Image) else convert_to_numpy(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] > 4:  # channels first
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise InputError(f"expected an image (height, width, 3), got shape {pixels.shape}")
    check_image_size(pixels.shape[:2])
    pixels = convert_to_uint8(pixels[..., :3])
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def crop_image(pixels: np.ndarray, crop: Crop) -> np.ndarray:
    """A region of at least one pixel. As fractions, a crop suits every resolution of a camera."""
    height, width = pixels.shape[:2]
    left, top, right, bottom = np.round(np.multiply(crop, (width, height) * 2)).astype(int)
    left = min(left, width - 1)
    top = min(top, height - 1)
    return pixels[top : max(bottom, top + 1), left : max(right, left + 1)]


def read_image(image: ImageSource, size: int, crop: Crop | None = None) -> np.ndarray:
    """Any image as a model's input: uint8 (size, size, 3), cropped and then resized."""
    pixels = convert_to_rgb(image)
    if crop:
        pixels = crop_image(pixels, crop)
    pixels = np.require(pixels, requirements=["C", "W"])
    if pixels.shape[:2] == (size, size):
        return pixels

    import torch

    import preprocess

    return preprocess.resize_with_pad(torch.from_numpy(pixels)[None], size)[0].numpy()


def read_images(images: Iterable[ImageSource], size: int, crop: Crop | None = None) -> np.ndarray:
    """(N, size, size, 3), in one allocation. A list of results would fragment the heap."""
    resized = (read_image(image, size, crop) for image in images)
    return np.fromiter(resized, (np.uint8, (size, size, 3)))


def read_image_directory(directory: Path, size: int, crop: Crop | None = None) -> np.ndarray:
    """A directory's images in natural sort order: 2.jpg comes before 10.jpg."""
    paths = [path for path in directory.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES]
    if not 0 < len(paths) <= MAX_IMAGE_COUNT:
        raise InputError(f"{directory}: has {len(paths)} images; expected 1 to {MAX_IMAGE_COUNT}")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(24), path.name))
    return read_images(paths, size, crop)
