"""The inputs and outputs of each model's ONNX graph: names, meanings, dynamic axes and examples.

Shapes: B batch.
Needs:  actpred.py, delta_idm.py, predactor_mini.py, onnx_runner.py and what they need.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from actpred import ActionPredictor
from delta_idm import DeltaIdm
from onnx_runner import TensorSpec
from pi0_mini import Pi0
from predactor_mini import PredActor
from preprocess import Normalizer

type Model = Pi0 | DeltaIdm | PredActor | ActionPredictor

MEANINGS = {  # by tensor name
    "image": "uint8 RGB from the camera",
    "images": "uint8 RGB from each camera",
    "frames": "uint8 RGB from each camera: the earlier frame, then the later",
    "tokens": "int64: 1 + each word's index in config.vocabulary; 0 is padding",
    "state": (
        "in the data's units; for driving, the past XY in m in the ego frame, flattened. If "
        "action_transform.max_state_change is not empty, it is followed by its change since the "
        "previous step and 1 or, if that is unknown, by zeros and 0. If "
        "action_transform.from_previous_action, there follow 1 and the previous action or, "
        "where there is none, by 0 and state[data.position_targets] (any value for a null)"
    ),
    "history": "oldest first: rows in the order of config.columns, or of robot.observation",
    "text": "a latent from the metadata's phrases",
    "noise": "standard normal, times data.temperature if there is one",
    "cfg": "the scale of classifier-free guidance; metadata.guidance_scale is the default",
    "targets": "forward m/s, lateral m/s, yaw rate rad/s, pelvis height m",
    "gains": "0 to 4 for each target; 0 disables it",
    "action": (
        "a row in the script's units, or for a G1 the PD target "
        "robot.default_joint_angles + robot.action_scale * action, in rad"
    ),
    "actions": "in the data's units; for driving, XY steps in m",
    "states": "the predicted whole-body states, one for each control step, in SI units",
}
IMAGE_AXES = {-3: "height", -2: "width"}
DYNAMIC_AXES = {  # besides the batch
    "image": IMAGE_AXES,
    "images": IMAGE_AXES,
    "frames": IMAGE_AXES,
    "tokens": {-1: "words"},
}


class ExampleSize(NamedTuple):
    batch_size: int
    image_height: int
    image_width: int


def describe_tensor(name: str, example: Tensor, fixed_batch: bool) -> TensorSpec:
    """The example's shape, with the name of each dynamic axis in place of its length."""
    shape: list[int | str] = list(example.shape)
    for axis, axis_name in DYNAMIC_AXES.get(name, {}).items():
        shape[axis] = axis_name
    if not fixed_batch:
        shape[0] = "batch"
    return TensorSpec(shape, MEANINGS[name])


def sample_images(size: ExampleSize, *inner_shape: int) -> Tensor:
    """Random uint8 pixels (B, *inner_shape, height, width, 3)."""
    shape = size.batch_size, *inner_shape, size.image_height, size.image_width, 3
    return torch.randint(256, shape, dtype=torch.uint8)


def sample_features(normalizer: Normalizer, *shape: int) -> Tensor:
    """Random values (*shape, features) with the center and scale of the training data."""
    return normalizer.unnormalize(torch.randn(*shape, len(normalizer.scale)))


def make_pi0_inputs(model: Pi0, size: ExampleSize) -> dict[str, Tensor]:
    config = model.config
    batch_size = size.batch_size
    tokens = 1 + torch.randint(len(config.vocabulary), (batch_size, 4 + batch_size))
    # Delta actions may take columns that follow the network's own.
    state_width = model.action_transform.input_dim if model.action_transform else config.state_size
    reference = torch.randn(batch_size, state_width - config.state_size)
    return {
        "images": sample_images(size, config.camera_count),
        "tokens": tokens.tril(2),  # each prompt has a different amount of padding
        "state": torch.cat([sample_features(model.state_normalizer, batch_size), reference], dim=1),
        "noise": torch.randn(batch_size, config.action_horizon, config.action_size),
    }


def make_delta_idm_inputs(model: DeltaIdm, size: ExampleSize) -> dict[str, Tensor]:
    policy_config = model.policy.config
    chunk_shape = policy_config.action_horizon, policy_config.action_size
    return {
        "frames": sample_images(size, model.config.camera_count, 2),
        "noise": torch.randn(size.batch_size, *chunk_shape),
    }


def make_predactor_inputs(model: PredActor, batch_size: int) -> dict[str, Tensor]:
    config = model.config
    target_count = len(config.guided_state_indices)
    sample_shape = config.action_horizon, config.state_dim + config.action_dim
    return {
        "history": sample_features(model.observation_normalizer, batch_size, config.n_obs_steps),
        "text": model.text_encoder()[torch.randint(len(config.phrases), (batch_size,))],
        "noise": torch.randn(batch_size, *sample_shape),
        "cfg": 2 * torch.rand(batch_size),
        "targets": torch.rand(batch_size, target_count),
        "gains": 2 * torch.rand(batch_size, target_count),
    }


def make_actpred_inputs(model: ActionPredictor, size: ExampleSize) -> dict[str, Tensor]:
    history = sample_features(model.normalizer, size.batch_size, model.config.history_length)
    return {"image": sample_images(size), "history": history}


@torch.no_grad()
def make_example_inputs(
    model: Model, batch_size: int, image_height: int, image_width: int
) -> dict[str, Tensor]:
    """Random arguments of model.sample(), in order, by ONNX tensor name."""
    size = ExampleSize(batch_size, image_height, image_width)
    match model:
        case Pi0():
            return make_pi0_inputs(model, size)
        case DeltaIdm():
            return make_delta_idm_inputs(model, size)
        case PredActor():
            return make_predactor_inputs(model, batch_size)
        case ActionPredictor():
            return make_actpred_inputs(model, size)
    raise TypeError(f"no ONNX signature is defined for {type(model).__name__}")


def get_output_normalizers(model: Model) -> dict[str, Normalizer]:
    """For each result of model.sample(), in order, its ONNX tensor name and its normalizer."""
    match model:
        case Pi0():
            return {"actions": model.action_normalizer}
        case DeltaIdm():
            return {"actions": model.policy.action_normalizer}
        case PredActor():
            return {"action": model.action_normalizer, "states": model.state_normalizer}
        case ActionPredictor():
            return {"action": model.normalizer}
