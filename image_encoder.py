"""A small image encoder: a CNN whose spatial-softmax keypoints and pooled features become tokens.

It stands where π0 has a pretrained SigLIP. Pooled features say what is in the image, but must learn
each object again at each position. Keypoints give positions directly, to a fraction of a pixel.

Paper:  Levine et al., 2016 (spatial softmax); Perez et al., 2017 (FiLM).
Shapes: B batch, K keypoints, T image tokens, W width.
Needs:  torch; no sibling files.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGE_SIZE_MULTIPLE = 32  # four convolutions halve the image, and the result is pooled to 2 x 2
CHANNEL_COUNT = 64  # of the feature map
KEYPOINT_COUNT = 64
MAP_EXTENT = 3  # keypoint coordinates run from -3 to 3, like z-scores


def make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> nn.Module:
    """GroupNorm, unlike BatchNorm, has no running statistics that the weights' EMA would break."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1),
        nn.GroupNorm(4, out_channels),
        nn.ReLU(inplace=True),
    )


def compute_spatial_softmax(heatmaps: Tensor) -> Tensor:
    """Keypoints (B, K, 2): the expected row and column under each heatmap (B, K, size, size)."""
    axis = torch.linspace(-MAP_EXTENT, MAP_EXTENT, heatmaps.shape[-1], device=heatmaps.device)
    coordinates = torch.cartesian_prod(axis, axis)  # (size², 2)
    probabilities = heatmaps.flatten(2).softmax(-1)
    return probabilities @ coordinates


class ImageEncoder(nn.Module):
    """Encodes an image as T = grid_size² tokens."""

    def __init__(self, grid_size: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            make_conv_block(3, 16, kernel_size=4, stride=2),
            make_conv_block(16, 32, kernel_size=4, stride=2),
            make_conv_block(32, CHANNEL_COUNT, kernel_size=3, stride=2),
        )
        self.film = nn.Linear(width, 2 * CHANNEL_COUNT)
        nn.init.zeros_(self.film.weight)  # initially, the prompt has no effect
        self.residual = make_conv_block(CHANNEL_COUNT, CHANNEL_COUNT, kernel_size=3, stride=1)
        self.heatmap_head = nn.Conv2d(CHANNEL_COUNT, KEYPOINT_COUNT, kernel_size=1)
        self.keypoint_projection = nn.Linear(2 * KEYPOINT_COUNT, grid_size**2 * width)
        self.patch_head = nn.Sequential(
            make_conv_block(CHANNEL_COUNT, CHANNEL_COUNT, kernel_size=3, stride=2),
            nn.AdaptiveAvgPool2d(grid_size),
            nn.Conv2d(CHANNEL_COUNT, width, kernel_size=1),
        )

    def get_hidden_matrices(self) -> list[Tensor]:
        """For Muon: the keypoints' projection, and the spatial kernels after the first."""
        kernels = [w for w in self.parameters() if w.ndim == 4 and w.shape[-1] > 1]
        return [self.keypoint_projection.weight, *kernels[1:]]

    def forward(self, images: Tensor, prompt_embedding: Tensor) -> Tensor:
        """Tokens (B, T, W), from normalized images (B, size, size, 3) and a prompt (B, W)."""
        images = images.permute(0, 3, 1, 2)
        # Without its mean color, a brighter image is only a larger one, which GroupNorm undoes.
        features = self.stem(images - images.mean((2, 3), keepdim=True))  # (B, 64, 8, 8) at 64 px

        # FiLM: the prompt scales each channel, so "the red cube" selects what a keypoint tracks.
        condition = F.rms_norm(prompt_embedding, prompt_embedding.shape[-1:], eps=1e-6)
        scale, shift = self.film(condition)[..., None, None].chunk(2, dim=1)
        features = features * (1 + scale) + shift
        features = features + self.residual(features)

        keypoints = compute_spatial_softmax(self.heatmap_head(features))
        patches = self.patch_head(features).flatten(2).mT
        return patches + self.keypoint_projection(keypoints.flatten(1)).view_as(patches)
