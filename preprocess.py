"""From raw tensors to a network's input: shape checks, normalization, resizing and token ids.

Shapes: B batch, N prompts, L tokens in the longest prompt, K features.
Needs:  torch; errors.py. tokenise() also takes tokenizer.py.
"""

from collections.abc import Collection, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from errors import InputError

IMAGE_SIZE = 64  # pixels a side, unless a model's config says otherwise
MAX_NORMALIZED_VALUE = 20  # no training value is normalized to a larger magnitude


def check_shape(
    name: str, tensor: Tensor, axes: str, config: object = None, **lengths: int
) -> None:
    """Raise InputError unless `tensor` has the shape that `axes` describes.

    An axis is a number, a keyword argument, a field of `config`, or any other name, which is free:
    check_shape("images", images, "B camera_count height width 3", config, B=8).
    """
    labels = []
    is_valid = tensor.ndim == len(axes.split())
    for index, axis in enumerate(axes.split()):
        if axis.isdigit():
            label, length = axis, int(axis)
        elif axis in lengths:
            label, length = f"{axis}={lengths[axis]}", lengths[axis]
        elif hasattr(config, axis):
            label, length = f"config.{axis}={getattr(config, axis)}", getattr(config, axis)
        else:
            label, length = axis, None
        labels.append(label)
        is_valid = is_valid and (length is None or tensor.shape[index] == length)
    if not is_valid:
        raise InputError(f"{name} has shape {tuple(tensor.shape)}; expected ({', '.join(labels)})")


def check_pixel_range(name: str, images: Tensor) -> None:
    """Reject float images from 0 to 1 or from -1 to 1, which a model would take for black."""
    if images.is_floating_point() and images.numel():
        low, high = images.aminmax()
        if low < high <= 1.5:  # resampling may overshoot 1
            raise InputError(f"{name} has values from {low:.3g} to {high:.3g}; expected 0 to 255")


class Normalizer(nn.Module):
    """Maps each of K features to about unit scale. Its statistics are saved with the weights."""

    center: Tensor
    scale: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def fit(self, values: Tensor, quantiles: bool = False, min_scale: float = 1e-3) -> None:
        """Z-score `values` (..., K), or map their 1st and 99th percentiles to -1 and 1."""
        if not values.numel():
            return
        rows = values.flatten(0, -2).float()
        if quantiles:
            last_index = len(rows) - 1
            low = rows.kthvalue(round(0.01 * last_index) + 1, dim=0).values
            high = rows.kthvalue(round(0.99 * last_index) + 1, dim=0).values
            center = (high + low) / 2
            scale = (high - low) / 2
        else:
            center = rows.mean(0)
            scale = rows.std(0, correction=0)
        # A nearly constant feature has a tiny scale, which would make its outliers huge.
        max_deviation = torch.maximum(rows.amax(0) - center, center - rows.amin(0))
        scale = torch.maximum(scale, max_deviation / MAX_NORMALIZED_VALUE)
        self.center.copy_(center)
        self.scale.copy_(scale.clamp(min=min_scale))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.center) / self.scale

    def unnormalize(self, values: Tensor) -> Tensor:
        return values * self.scale + self.center


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    """Channels-last images as (B, height, width, 3). Antialiasing preserves thin lines."""
    channels_first = images.permute(0, 3, 1, 2)
    resized = F.interpolate(channels_first, (height, width), mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1)


def resize_with_pad(images: Tensor, size: int = IMAGE_SIZE) -> Tensor:
    """(..., height, width, 3) to (..., size, size, 3). Black padding keeps the aspect ratio."""
    height, width = images.shape[-3:-1]
    if isinstance(height, int) and height == width == size:  # in an export, they are symbolic
        return images
    side = cast(int, torch.sym_max(height, width))  # max(), in a form that exports to ONNX
    top = (side - height) // 2
    left = (side - width) // 2
    # One axis at a time, so that the rows of padding are already `size` pixels wide.
    padded = F.pad(images.flatten(0, -4), (0, 0, left, side - width - left))
    resized = resize_images(padded, height, size)
    padded = F.pad(resized, (0, 0, 0, 0, top, side - height - top))
    return resize_images(padded, size, size).unflatten(0, images.shape[:-3])


def tokenise(sentences: Collection[str], vocabulary: Sequence[str]) -> Tensor:
    """Token ids (N, L) as a tensor: 1 + each word's index in the vocabulary, and 0 as padding."""
    import tokenizer

    return torch.from_numpy(tokenizer.encode_prompts(sentences, vocabulary))
