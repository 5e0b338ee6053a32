"""Image augmentation: random shifts and lighting, which leave the demonstrated action correct.

A few hundred episodes are few enough to memorize pixel by pixel. A shifted copy never has the same
pixels, so the network must find the objects. Random gains do the same for a room's light.

Paper:  DrQ (arXiv:2004.13649), for the shift.
Shapes: N images.
Needs:  torch; no sibling files.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_SHIFT_FRACTION = 0.05  # of the image's side: 3 of 64 pixels
MAX_BRIGHTNESS_CHANGE = 0.35  # exposure multiplies all channels
MAX_COLOR_CHANGE = 0.15  # white balance multiplies each channel


def shift_images(images: Tensor) -> Tensor:
    """Translate each image (N, size, size, 3) by whole pixels. The border is repeated."""
    size = images.shape[1]
    margin = round(MAX_SHIFT_FRACTION * size)
    planes = images.permute(0, 3, 1, 2).contiguous()  # arithmetic by channel is then vectorized
    padded = F.pad(planes, [margin] * 4, mode="replicate")
    corners = torch.randint(2 * margin + 1, (len(images), 2)).tolist()
    crops = [
        image[:, top : top + size, left : left + size]
        for image, (top, left) in zip(padded, corners, strict=True)
    ]
    return torch.stack(crops).permute(0, 2, 3, 1)


def vary_lighting(images: Tensor) -> Tensor:
    """Multiply each image (N, size, size, 3) by random gains. Like a sensor, it clips at 255."""
    brightness = torch.empty(len(images), 1, 1, 1).uniform_(-1, 1) * MAX_BRIGHTNESS_CHANGE
    color = torch.empty(len(images), 1, 1, 3).uniform_(-1, 1) * MAX_COLOR_CHANGE
    gains = (1 + brightness) * (1 + color)
    return (images * gains).clamp_(max=255)
