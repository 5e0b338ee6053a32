"""All knowledge of older stored formats: each is converted to the current one as it is read.

Format 1 (release 0.1) has other layers, which are rewritten as format 2's with the same outputs.
Format 2 (release 0.2) has other names, which the key maps translate. Checkpoints and the metadata
of ONNX exports take the same steps.

Needs:  no sibling files. Weights take torch and migrations_encoder.py.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

FORMAT = 3  # of checkpoints, and of the metadata of exports


@dataclass
class Checkpoint:
    """A stored model. Its dicts are the fields of the model's dataclasses."""

    source: str  # the path or shipped name, for error messages
    model_name: str
    config: dict[str, Any]
    metadata: dict[str, Any]
    action_transform: dict[str, Any]
    weights: dict[str, Tensor]
    training_state: dict[str, Any] = field(default_factory=dict)
    is_export: bool = False  # then the weights are in the ONNX graph, except the text encoder's


# ---- Format 1 to format 2 ------------------------------------------------------------------------


def convert_format_1_encoder(weights: dict[str, Tensor], prefix: str = "") -> None:
    """Its image encoder has 4 x 4 tokens, each with two keypoints that are found by color."""
    import torch

    projection = weights[f"{prefix}stem.keypoints.weight"]
    bias = weights[f"{prefix}stem.keypoints.bias"]
    colors = weights.pop(f"{prefix}stem.colours")
    weights[f"{prefix}stem.queries"] = torch.nn.functional.pad(colors, (0, 2))
    weights[f"{prefix}stem.steering"] = torch.zeros(len(bias), 32 * 5)
    weights[f"{prefix}stem.keypoints.weight"] = torch.block_diag(*[projection] * 16)
    weights[f"{prefix}stem.keypoints.bias"] = bias.repeat(16)


def set_identity_transform(saved: Checkpoint) -> None:
    """Its `relative` actions: action i is a delta from state column i."""
    action_dim = saved.config["action_size"]
    saved.action_transform = {"state_dim": action_dim, "position_targets": tuple(range(action_dim))}


def convert_format_1_pi0(saved: Checkpoint) -> None:
    config = saved.config
    config.update(grid=4, keypoints=32, features=0, picture_size=64, euler_steps=10)
    if config.pop("relative"):
        set_identity_transform(saved)
        saved.metadata["offsets"] = "state"
    if not saved.is_export:
        convert_format_1_encoder(saved.weights)


def convert_format_1_delta_idm(saved: Checkpoint) -> None:
    saved.config["stem"] = (4, 32, 0)
    if not saved.is_export:
        convert_format_1_encoder(saved.weights, "policy.")


def convert_format_1_actpred(saved: Checkpoint) -> None:
    """Its mixture head is embedded in layers that are `width` columns wide."""
    config = saved.config
    weights = saved.weights
    width = config.pop("width")
    config["voting"] = True
    if saved.is_export:
        return
    for key in [key for key in weights if key.startswith("memory.")]:
        weight = weights.pop(key)
        if key in ("memory.1.weight", "memory.weight_ih_l0"):  # 6 inputs of each row are used
            weight = weight.unflatten(1, (-1, width))[..., :6].flatten(1)
        if key == "memory.1.weight":  # and 4 of those are always zero
            input_count = weight.shape[1]
            zero_indices = (0, 3, input_count - 5, input_count - 2)
            weight = weight[:, [index for index in range(input_count) if index not in zero_indices]]
        renumbered = key.replace(".1.", ".0.").replace(".3.", ".2.")
        weights[renumbered.replace("memory.", "head.memory.layers.")] = weight
    fusion_weight = weights.pop("fuse.weight")
    weights["from_eye.weight"], weights["head.fuse.weight"] = fusion_weight.split(128, dim=1)
    weights["head.fuse.bias"] = weights.pop("fuse.bias")
    for name in ("weight", "bias"):
        weights[f"head.hidden.{name}"] = weights.pop(f"head.1.{name}")
        outputs = weights.pop(f"head.3.{name}")
        weights[f"head.votes.{name}"] = outputs[: config["window"] + 2]
        weights[f"head.corrections.{name}"] = outputs.flip(0)[: len(config["columns"])]


def convert_format_1_predactor(saved: Checkpoint) -> None:
    """It observes the base velocity, estimates no steps, and is tuned to other gains."""
    saved.config.update(ignored=(), present=0, cfg=1.5, implies_targets=False)
    saved.config.update(trim_rates=(0.04, 0.04, 0.04, 0.04), trims=(1, 1, 1, 0))


def convert_format_1_teacher(saved: Checkpoint) -> None:
    saved.config["joints"] = 29  # it has a residual on every joint


def convert_format_1_motion_clip(saved: Checkpoint) -> None:
    del saved.config["meanings"]


type Migration = Callable[[Checkpoint], None]

FROM_FORMAT_1: dict[str, Migration] = {
    "Pi0": convert_format_1_pi0,
    "DeltaIdm": convert_format_1_delta_idm,
    "ActionPredictor": convert_format_1_actpred,
    "PredActor": convert_format_1_predactor,
    "Teacher": convert_format_1_teacher,
    "MotionClip": convert_format_1_motion_clip,
}

# ---- The key maps: format 2's names to today's ---------------------------------------------------

CONFIG_KEYS: dict[str, dict[str, str]] = {
    "Pi0": {
        "cameras": "camera_count",
        "horizon": "action_horizon",
        "picture_size": "image_size",
        "grid": "image_grid_size",
        "width": "vlm_width",
        "action_width": "action_expert_width",
        "heads": "head_count",
        "head_size": "head_dim",
        "euler_steps": "num_inference_steps",
    },
    "DeltaIdm": {
        "action_size": "action_dim",
        "state_size": "state_dim",
        "lookahead": "action_horizon",
        "cameras": "camera_count",
        "rate": "fps",
        "both_frames": "use_both_frames",
    },
    "ActionPredictor": {"window": "history_length", "voting": "use_mixture_head"},
    "PredActor": {
        "sentence_size": "sentence_dim",
        "observation_size": "observation_dim",
        "state_size": "state_dim",
        "action_size": "action_dim",
        "ignored": "masked_observation_indices",
        "targets": "guided_state_indices",
        "present": "estimated_step_count",
        "history": "n_obs_steps",
        "horizon": "action_horizon",
        "tokens": "token_count",
        "heads": "head_count",
        "ddim_steps": "num_inference_steps",
    },
    "Teacher": {"widths": "hidden_dims", "joints": "action_dim"},
    "MotionClip": {"sentence_size": "sentence_dim"},
}

# A key here matches whole dot-separated components of a weight's name. The longest match wins.
SHARED_WEIGHT_KEYS = {
    "centre": "center",
    "norm": "normalizer",
    "pixel_norm": "pixel_normalizer",
    "state_norm": "state_normalizer",
    "action_norm": "action_normalizer",
    "text": "text_encoder",
    "sentences": "sentence_embeddings",
    "places": "position_embedding",
    "action_in": "action_in_proj",
    "action_out": "action_out_proj",
    "qkv": "qkv_proj",
    "out": "out_proj",
}
PI0_WEIGHT_KEYS = {
    "stem.patches": "image_encoder.patch_convolutions",
    "stem.features": "image_encoder.feature_convolution",
    "stem.queries": "image_encoder.keypoint_queries",
    "stem.steering": "image_encoder.prompt_projection",
    "stem.keypoints": "image_encoder.keypoint_projection",
    "patch_places": "image_position_embedding",
    "state_places": "state_position_embedding",
    "words": "token_embedding",
    "state_in": "state_proj",
    "vlm_layers": "vlm",
    "action_layers": "action_expert",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
    "dense": "modulation",
}
WEIGHT_KEYS: dict[str, dict[str, str]] = {
    "Pi0": PI0_WEIGHT_KEYS,
    "DeltaIdm": PI0_WEIGHT_KEYS,
    "ActionPredictor": {
        "eye": "image_encoder",
        "from_eye": "image_projection",
        "head.memory": "head.action_encoder",
        "head.fuse": "head.history_projection",
        "head.hidden": "head.hidden_layer",
        "head.votes": "head.gate",
        "head.corrections": "head.output_layer",
        "head.out": "head.output_layer",
    },
    "PredActor": {
        "observation_norm": "observation_normalizer",
        "text_in": "text_proj",
        "history_layers": "condition_mlp",
        "level_in": "timestep_proj",
        "state_in": "state_in_proj",
        "layers": "blocks",
        "state_out": "state_out_proj",
    },
    "MotionClip": {"patches": "patch_embedding"},
}

DATASET_KEYS = {
    "positions": "position_targets",
    "path": "is_trajectory",
    "tasks": "prompts",
    "trained_on": "training_hashes",
    "offsets": "action_reference",
}
CONTROL_KEYS = {
    "cfg": "guidance_scale",
    "implies_targets": "use_default_targets",
    "paces": "default_speeds",
    "trim_rates": "integral_gains",
    "trims": "integral_limits",
}

# What --resume reads: the training state's components, and the settings that it compares.
COMPONENT_KEYS = {"learner": "online_model", "tracker": "env"}
TRAIN_CONFIG_KEYS = {
    "batch": "batch_size",
    "warmup": "warmup_steps",
    "cosine": "cosine_decay",
    "max_gradient": "max_grad_norm",
    "muon": "use_muon",
    "bf16": "use_bf16",
    "ema": "ema_decay",
}
PPO_CONFIG_KEYS = {
    "steps": "max_iterations",
    "robots": "num_envs",
    "horizon": "num_steps_per_env",
    "epochs": "num_learning_epochs",
    "minibatches": "num_mini_batches",
    "discount": "gamma",
    "clip": "clip_param",
    "noise": "noise_std",
    "push": "max_push_velocity",
    "calm": "unpushed_fraction",
    "strictness": "joint_error_weight",
    "coarse": "coarse_physics_fraction",
}
TRACKING_ENV_KEYS = {
    "frame": "frames",
    "pose": "poses",
    "correction": "last_residual_actions",
    "sent": "action_buffer",
}


def rename_keys[Value](values: Mapping[str, Value], key_map: Mapping[str, str]) -> dict[str, Value]:
    return {key_map.get(key, key): value for key, value in values.items()}


def rename_weights[Value](weights: Mapping[str, Value], model_name: str) -> dict[str, Value]:
    key_map = SHARED_WEIGHT_KEYS | WEIGHT_KEYS.get(model_name, {})
    alternatives = "|".join(map(re.escape, sorted(key_map, key=len, reverse=True)))
    pattern = re.compile(rf"\b({alternatives})\b")
    return {pattern.sub(lambda old: key_map[old[0]], key): weights[key] for key in weights}


def rename_training_state(saved: Checkpoint) -> None:
    """Let --resume continue a training of format 2."""
    state = rename_keys(saved.training_state, COMPONENT_KEYS)
    setting_keys = PPO_CONFIG_KEYS if saved.model_name == "Teacher" else TRAIN_CONFIG_KEYS
    config_keys = CONFIG_KEYS.get(saved.model_name, {})
    state["settings"] = rename_keys(state["settings"], setting_keys | config_keys)
    if "online_model" in state:
        weights = rename_weights(state["online_model"], saved.model_name)
        state["online_model"] = {key: weights[key] for key in weights if "anchor" not in key}
    if "env" in state:
        state["env"] = rename_keys(state["env"], TRACKING_ENV_KEYS)
    if muon := state.get("Muon") or state.get("muon"):
        for buffers in muon["state"].values():
            buffers["momentum_buffer"] = buffers.pop("average")
    saved.training_state = state


# ---- Format 2's structure to today's -------------------------------------------------------------


def convert_dataset_metadata(saved: Checkpoint) -> None:
    """`about` is flat, and marks an action that is not a position target with -1."""
    metadata = rename_keys(saved.metadata, DATASET_KEYS)
    if "cameras" in metadata:
        keys = "cameras state_keys state_names action_names rate position_targets is_trajectory"
        features = {key: metadata.pop(key) for key in keys.split()}
        indices = features["position_targets"]
        features["position_targets"] = tuple(None if index < 0 else index for index in indices)
        metadata["features"] = features
    if "training_hashes" in metadata:
        metadata["training_hashes"] = tuple(metadata["training_hashes"].tolist())
    saved.metadata = metadata


def convert_anchor(saved: Checkpoint) -> None:
    """Its delta actions are a matrix `anchor` in the model, from state columns to references."""
    unseen_size = saved.config.pop("unseen_size", 0)
    saved.config.pop("origin_steps", None)
    anchor = saved.weights.pop("anchor", None)
    features = saved.metadata.get("features")
    reference = saved.metadata.get("action_reference", "none")
    if unseen_size and not features:  # an export of a checkpoint of format 1
        set_identity_transform(saved)
    if not features or reference == "none":
        return
    transform = {
        "state_dim": len(features["state_names"]),
        "position_targets": features["position_targets"],
        "from_previous_action": reference == "previous",
    }
    if features["is_trajectory"]:
        transform["extrapolation"] = [] if anchor is None else anchor.tolist()
    elif all(index is None for index in features["position_targets"]):
        return
    saved.action_transform = transform


# Formats 1 and 2 have no safety limits. These estimate them from the normalizers and the action
# range. An export has only the latter, since its normalizers are folded into the graph.
MIN_NORMALIZER_SCALE = 1.001e-3  # the scale of a constant column is 1e-3
STATE_RANGE_SCALES = 8  # a state is then rejected beyond 24 scales; training had none beyond 20
LEAD_DEVIATIONS = 2  # of a chunk's deltas, of which the lead is the first and the smallest
DEVIATIONS_PER_QUANTILE = 2.33  # π0.5's scale is the distance to the 99th percentile


def read_statistics(saved: Checkpoint, name: str) -> list[tuple[float, float]]:
    """The center and the scale of each column of a normalizer."""
    if saved.is_export:
        return []
    centers = saved.weights[f"{name}.center"].tolist()
    return list(zip(centers, saved.weights[f"{name}.scale"].tolist(), strict=True))


def estimate_safety_limits(saved: Checkpoint) -> None:
    metadata = saved.metadata
    features = metadata.get("features", {})
    transform = saved.action_transform
    if transform.get("extrapolation") is not None:
        return  # it is meant for turns and speeds that its data lacks
    targets = (transform or features).get("position_targets", ())
    state_dim = transform.get("state_dim", saved.config["state_size"])
    state_dim = len(features["state_names"]) if features else state_dim
    deviation = 1 / DEVIATIONS_PER_QUANTILE if saved.config["variant"] == "pi05" else 1

    state_statistics = read_statistics(saved, "state_normalizer")[:state_dim]
    ranges: list[list[float]] = [[] for _ in range(state_dim)]
    for index, (center, scale) in enumerate(state_statistics):
        reach = STATE_RANGE_SCALES * scale if scale > MIN_NORMALIZER_SCALE else 0
        ranges[index] = [center - reach, center + reach]

    max_lead: list[float | None] = [None] * len(targets)
    delta_statistics = read_statistics(saved, "action_normalizer") if transform else []
    for action, index in enumerate(targets):
        if index is None:
            continue
        if delta_statistics:
            center, scale = delta_statistics[action]
            max_lead[action] = abs(center) + LEAD_DEVIATIONS * deviation * scale
        if "action_low" not in metadata:
            continue
        low, high = metadata["action_low"][action], metadata["action_high"][action]
        if any(math.isclose(high - low, turn, rel_tol=0.03) for turn in (2 * math.pi, 360)):
            max_lead[action] = None  # it may wrap around, and then a lead cannot be measured
        if index >= len(state_statistics):
            ranges[index] += [low, high]
        elif state_statistics[index][1] > MIN_NORMALIZER_SCALE:  # a joint goes where its targets do
            center, scale = state_statistics[index]
            ranges[index] = [low, high, center - scale, center + scale]

    metadata["limits"] = {
        "state_low": [min(values, default=None) for values in ranges],
        "state_high": [max(values, default=None) for values in ranges],
        "position_targets": list(targets),
        "max_lead": max_lead,
    }


def convert_format_2_pi0(saved: Checkpoint) -> None:
    """It has Gemma's GELU, and a retired image encoder, whose sizes follow from its weights."""
    saved.config["gelu_approximation"] = "tanh"
    del saved.config["keypoints"], saved.config["features"]
    convert_dataset_metadata(saved)
    convert_anchor(saved)
    estimate_safety_limits(saved)


def convert_format_2_delta_idm(saved: Checkpoint) -> None:
    """Its policy has the sizes and the GELU that were π0's defaults."""
    saved.config["image_grid_size"] = saved.config.pop("stem")[0]
    saved.config.update(mlp_widths=(256, 256), gelu_approximation="tanh")
    convert_dataset_metadata(saved)
    saved.weights.pop("policy.anchor", None)


def convert_format_2_actpred(saved: Checkpoint) -> None:
    if "trained_on" in saved.metadata:
        saved.metadata = {"training_hashes": tuple(saved.metadata["trained_on"])}


def convert_format_2_predactor(saved: Checkpoint) -> None:
    """Its config also holds the controller's gains."""
    config = saved.config
    saved.metadata = {new: config.pop(old) for old, new in CONTROL_KEYS.items() if old in config}


FROM_FORMAT_2: dict[str, Migration] = {
    "Pi0": convert_format_2_pi0,
    "DeltaIdm": convert_format_2_delta_idm,
    "ActionPredictor": convert_format_2_actpred,
    "PredActor": convert_format_2_predactor,
}

# ---- Applying them -------------------------------------------------------------------------------


def apply_migrations(saved: Checkpoint, stored_format: int) -> None:
    """Convert a model of format 1 or 2 in place."""
    name = saved.model_name
    if stored_format == 1:
        saved.training_state = {}  # its optimizer state is that of other layers
        FROM_FORMAT_1[name](saved)
    saved.config = rename_keys(saved.config, CONFIG_KEYS.get(name, {}))
    saved.weights = rename_weights(saved.weights, name)
    if saved.training_state:
        rename_training_state(saved)
    if name in FROM_FORMAT_2:
        FROM_FORMAT_2[name](saved)


def migrate_checkpoint(saved: Checkpoint, content: Mapping[str, Any]) -> None:
    """Convert `saved`, which was read from the file's `content`, to the current format."""
    if content["format"] < FORMAT:
        saved.metadata = content.get("about", {})
        apply_migrations(saved, content["format"])


def restore_retired_layers(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a new `model` the image encoder of formats 1 and 2, if `weights` are for that one."""
    for path in ("image_encoder", "policy.image_encoder"):  # in a π0, and in a Delta-IDM
        if f"{path}.keypoint_queries" in weights:
            from migrations_encoder import RetiredImageEncoder

            encoder_weights = {key.removeprefix(f"{path}."): weights[key] for key in weights}
            model.set_submodule(path, RetiredImageEncoder(encoder_weights))


def migrate_export(content: dict[str, Any]) -> dict[str, Any]:
    """An export's "robot_minis" metadata in the current format. The first has no `format`."""
    stored_format = content.get("format", 1)
    if stored_format >= FORMAT:
        return content
    text_weights = {f"text.{key}": value for key, value in content.get("text_weights", {}).items()}
    metadata = content.get("data", {})
    saved = Checkpoint("", content["model"], content["config"], metadata, {}, text_weights)
    saved.is_export = True
    apply_migrations(saved, stored_format)
    return content | {
        "config": saved.config,
        "metadata": saved.metadata,
        "action_transform": saved.action_transform,
        "text_weights": {key.partition(".")[2]: value for key, value in saved.weights.items()},
    }
