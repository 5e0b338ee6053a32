"""The image encoder in π0 and Delta-IDM checkpoints of formats 1 and 2. No new model has it.

It is the part of migrations.py that needs torch at import, which an exported policy runs without.

Shapes: B batch, K keypoints, T image tokens, W width.
Needs:  torch; no sibling files.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAP_SIZE = 32  # cells a side of the feature map in which keypoints are located
MAP_EXTENT = 3  # cell coordinates run from -3 to 3
PROMPT_GAIN = 0.06


class RetiredImageEncoder(nn.Module):
    """Convolved patches, plus keypoints whose queries match a cell's color, features and position.

    It is built for a checkpoint's weights, and so does not initialize its own.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        width = len(weights["prompt_projection"])
        keypoint_count, query_dim = weights["keypoint_queries"].shape
        feature_count = query_dim - 5  # besides 3 colors and 2 coordinates
        grid_size = round((len(weights["keypoint_projection.weight"]) / width) ** 0.5)
        first_kernel_size = weights["patch_convolutions.0.weight"].shape[-1]
        self.cell_size = cell = first_kernel_size // (4 if feature_count else 2)  # pixels a side
        if feature_count:
            self.patch_convolutions = nn.Sequential(
                nn.Conv2d(3, 16, 4 * cell, stride=2 * cell, padding=cell),
                nn.ReLU(),
                nn.Conv2d(16, 32, 4, stride=2, padding=1),
                nn.ReLU(),
                nn.Conv2d(32, 32, 4, stride=2, padding=1),
                nn.ReLU(),
                nn.Conv2d(32, width, 4 // grid_size, stride=4 // grid_size),
            )
            self.feature_convolution = nn.Sequential(
                nn.Conv2d(3, feature_count, 3 * cell, stride=cell, padding=cell), nn.ReLU()
            )
        else:
            self.patch_convolutions = nn.Sequential(
                nn.Conv2d(3, 8 * grid_size, 2 * cell, stride=2 * cell),
                nn.GELU(),
                nn.Conv2d(8 * grid_size, width, 16 // grid_size, stride=16 // grid_size),
            )
            self.feature_convolution = nn.Sequential()
        self.keypoint_queries = nn.Parameter(torch.empty(keypoint_count, query_dim))
        self.prompt_projection = nn.Parameter(torch.empty(width, keypoint_count * query_dim))
        self.keypoint_projection = nn.Linear(2 * keypoint_count, grid_size**2 * width)

    def get_hidden_matrices(self) -> list[Tensor]:
        return [self.keypoint_projection.weight]

    def forward(self, images: Tensor, prompt_embedding: Tensor) -> Tensor:
        """Tokens (B, T, W), from normalized images (B, size, size, 3) and a prompt (B, W)."""
        images = images.permute(0, 3, 1, 2)
        patches = self.patch_convolutions(images).flatten(2).mT

        feature_map = F.avg_pool2d(images, self.cell_size)
        if self.feature_convolution:
            feature_map = torch.cat([feature_map, self.feature_convolution(images)], dim=1)
        axis = torch.linspace(-MAP_EXTENT, MAP_EXTENT, MAP_SIZE, device=images.device)
        coordinates = torch.cartesian_prod(axis, axis).expand(images.shape[0], -1, -1)
        cells = torch.cat([feature_map.flatten(2).mT, coordinates], dim=2)[:, None]

        query_offset = PROMPT_GAIN * prompt_embedding @ self.prompt_projection
        queries = self.keypoint_queries + query_offset.unflatten(1, self.keypoint_queries.shape)
        mean_cells = F.scaled_dot_product_attention(queries[:, None], cells, cells, scale=1.0)
        keypoints = mean_cells[:, 0, :, -2:]  # (B, K, 2)
        return patches + self.keypoint_projection(keypoints.flatten(1)).view_as(patches)
