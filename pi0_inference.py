"""Open-loop inference with a π0, and the interface through which the layers below it use one.

pi0_mini.py imports these layers, so they name its classes by the protocols here.

Shapes: H steps in a chunk, F points in a history.
Needs:  torch, numpy; flow.py, ego_frame.py, image_io.py, preprocess.py, action_transforms.py,
        dataset_metadata.py, image_encoder.py and what they need.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

import ego_frame
import flow
import image_io
from action_transforms import DeltaActions
from dataset_metadata import DatasetMetadata
from errors import InputError, require_finite
from image_encoder import ImageEncoder
from preprocess import Normalizer, tokenise
from rotations import rotate_by_yaw


@dataclass(frozen=True, match_args=False)
class Pi0Config(Protocol):
    variant: str
    vocabulary: tuple[str, ...]
    camera_count: int
    state_size: int
    action_size: int
    action_horizon: int
    image_size: int
    image_grid_size: int
    max_prompt_length: int | None
    vlm_width: int
    action_expert_width: int
    mlp_widths: tuple[int, int]
    depth: int
    num_inference_steps: int


class Pi0Model(Protocol):
    metadata: DatasetMetadata | None
    action_transform: DeltaActions | None
    image_encoder: ImageEncoder
    state_normalizer: Normalizer
    action_normalizer: Normalizer
    has_state_bins: bool

    @property
    def config(self) -> Pi0Config: ...

    def state_dict(self) -> Mapping[str, Tensor]: ...

    def make_mask_and_rope(self, prefix_mask: Tensor) -> tuple[Tensor, Tensor]: ...

    def unnormalize_actions(self, actions: Tensor, state: Tensor) -> Tensor: ...

    def calibrate(
        self, images: Tensor, state: Tensor, actions: Tensor, action_mask: Tensor
    ) -> None: ...

    def sample(
        self,
        images: Tensor,
        tokens: Tensor,
        state: Tensor,
        noise: Tensor,
        integrate: flow.Integrator = ...,
    ) -> Tensor: ...


def get_metadata(model: Pi0Model) -> DatasetMetadata:
    return model.metadata or DatasetMetadata()


def get_state_dim(model: Pi0Model) -> int:
    """How many state columns the model reads, in its network or its action transform."""
    return model.action_transform.state_dim if model.action_transform else model.config.state_size


def sample_noise(model: Pi0Model, count: int, seed: int) -> Tensor:
    """Seeded noise for `count` chunks, scaled by the model's temperature."""
    shape = count, model.config.action_horizon, model.config.action_size
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return noise * get_metadata(model).temperature


@torch.no_grad()
def predict_trajectory(
    model: Pi0Model, image: image_io.ImageSource, prompt: str, history: ArrayLike, seed: int
) -> np.ndarray:
    """A driving model's future positions (H, 2), in the frame of `history` (F, 2 or 3)."""
    features = get_metadata(model).features
    if not (features.is_trajectory if features else model.config.action_size == 2):
        raise InputError("this model does not predict a path; use pi0_policy.Policy")
    require_finite("history", history)
    positions = np.asarray(history, float)  # float32 would round UTM coordinates to decimeters
    point_count = get_state_dim(model) // 2
    if positions.shape[1:] not in [(2,), (3,)] or point_count not in (0, len(positions)):
        raise InputError(f"history has shape {positions.shape}; expected ({point_count}, 2)")

    ego_history, yaw = ego_frame.transform_to_ego_frame(positions[None], len(positions))
    images = torch.from_numpy(image_io.read_image(image, model.config.image_size))[None, None]
    tokens = tokenise([prompt], model.config.vocabulary)
    state = torch.from_numpy(ego_history).float().flatten(1)
    steps = model.sample(images, tokens, state, sample_noise(model, 1, seed)).numpy()
    return positions[-1, :2] + rotate_by_yaw(steps.cumsum(1), yaw)[0]
