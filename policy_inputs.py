"""Parse an observation dict into a policy's input arrays, or say what is wrong with it.

The keys are the data set's (`observation.images.top`, `observation.state`), openpi's
(`observation/state`, nested dicts), or a LeRobot robot's own (`top`, `shoulder_pan.pos`).

Shapes: B robots, C cameras, S state dimensions, A action dimensions, L prompt length.
Needs:  numpy, pillow; dataset_metadata.py, image_io.py, tokenizer.py and what they need.
"""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

import image_io
import tokenizer
from dataset_metadata import DatasetMetadata
from errors import InputError, add_error_context, require_finite

type Observation = Mapping[str, Any]

PROMPT_KEYS = ("task", "prompt")  # LeRobot's and openpi's


@dataclass(frozen=True)
class InputSpec:
    """What a model expects of an observation."""

    camera_count: int
    image_size: int
    state_dim: int
    is_state_required: bool  # by the model. Otherwise the state is NaN where it is not given.
    action_dim: int
    vocabulary: Sequence[str]
    metadata: DatasetMetadata


def normalize_key(key: str) -> str:
    """`observation.images.top` and `observation/images/top` both become `images.top`."""
    return key.replace("/", ".").removeprefix("observation.")


def get_camera_name(key: str) -> str:
    """A robot's own name for a data set's camera: `top` for `observation.images.top`."""
    return normalize_key(key).removeprefix("images.")


def flatten_dict(observation: Observation, prefix: str = "") -> dict[str, object]:
    """Nested dicts as one dict, with normalized keys."""
    if not isinstance(observation, Mapping):
        raise InputError(f"expected a dict as the observation, got {type(observation).__name__}")
    flat = {}
    for key, value in observation.items():
        if isinstance(value, Mapping):
            flat.update(flatten_dict(value, f"{prefix}{key}."))
        else:
            flat[normalize_key(f"{prefix}{key}")] = value
    return flat


def get_batch_shape(image: object) -> tuple[int, ...]:
    """(B,) for an array or a tensor of B images, and () for one image of any type."""
    shape = tuple(getattr(image, "shape", ()))
    return shape[:1] if len(shape) == 4 else ()


def read_image(image: image_io.ImageSource, size: int, crop: image_io.Crop | None) -> np.ndarray:
    """image_io.read_image(), also for an export that runs without torch."""
    if sys.modules.get("torch"):
        return image_io.read_image(image, size, crop)
    # Pillow has the same filter, to within 1 in 255, but takes six times as long on a VGA frame.
    pixels = image_io.convert_to_rgb(image)
    if crop:
        pixels = image_io.crop_image(pixels, crop)
    height, width = pixels.shape[:2]
    side = max(height, width)
    padded = Image.new("RGB", (side, side))
    padded.paste(Image.fromarray(pixels), ((side - width) // 2, (side - height) // 2))
    return np.asarray(padded.resize((size, size), Image.Resampling.BILINEAR))


class PolicyInputs:
    """One observation as arrays with a batch axis. Images are only read by read_images()."""

    def __init__(self, observation: Observation, spec: InputSpec) -> None:
        self.values: Observation = flatten_dict(observation)
        self.spec = spec
        self.features = spec.metadata.features
        has_state = self.has_state_features() or self.has_joint_keys()
        if spec.state_dim and (has_state or spec.is_state_required):
            state = self.read_state()
        else:
            first_image = next(iter(self.camera_images.values()), None)
            state = np.full((*get_batch_shape(first_image), spec.state_dim), np.nan, np.float32)
        self.batch_shape = state.shape[:-1]  # (B,), or () for one robot
        self.batch_size = math.prod(self.batch_shape)
        if not self.batch_size:
            raise InputError("the observation is an empty batch; expected at least one robot")
        self.state = state.reshape(self.batch_size, spec.state_dim).copy()  # (B, S)
        self.tokens = self.read_tokens()  # (B, L)
        self.previous_state = self.read_optional("previous_state", spec.state_dim)  # (B, S)
        self.previous_action = self.read_optional("previous_action", spec.action_dim)  # (B, A)

    def get_value(self, key: str) -> object:
        if normalize_key(key) not in self.values:
            raise InputError(f"the observation has no {key}; it has {', '.join(self.values)[:300]}")
        return self.values[normalize_key(key)]

    def has_state_features(self) -> bool:
        """Whether the state comes as in the data set, such as under `observation.state`."""
        keys = self.features.state_keys if self.features else ()
        return bool(keys) and all(normalize_key(key) in self.values for key in keys)

    def has_joint_keys(self) -> bool:
        """Whether the state comes as in a robot's own dict, with one key for each column."""
        names = self.features.state_names if self.features else ()
        are_unique = len(set(names)) == len(names)
        return are_unique and any(normalize_key(name) in self.values for name in names)

    def read_state(self) -> np.ndarray:
        """(S,) or (B, S)."""
        if self.features and self.has_joint_keys() and not self.has_state_features():
            keys = self.features.state_names
            parts = [require_finite(key, self.get_value(key))[..., None] for key in keys]
        else:
            keys = self.features.state_keys if self.features else ("observation.state",)
            parts = [np.atleast_1d(require_finite(key, self.get_value(key))) for key in keys]
        with add_error_context(", ".join(keys)):
            state = np.concatenate(parts, axis=-1)
            if state.ndim > 2 or state.shape[-1] != self.spec.state_dim:
                raise ValueError(f"expected {self.spec.state_dim} numbers, got shape {state.shape}")
        return state

    def read_tokens(self) -> np.ndarray:
        training_prompts = self.spec.metadata.prompts
        prompts = self.values.get("task", self.values.get("prompt"))
        if isinstance(prompts, np.ndarray | np.generic):
            prompts = prompts.tolist()
        if not prompts:
            if len(training_prompts) != 1:
                raise InputError("this model has several tasks, so pass `task` or `prompt`")
            prompts = training_prompts[0]
        if not isinstance(prompts, list | tuple):
            prompts = [prompts] * self.batch_size
        if len(prompts) != self.batch_size:
            raise InputError(f"expected {self.batch_size} prompts, got {len(prompts)}")
        texts = [
            prompt.decode(errors="replace") if isinstance(prompt, bytes) else str(prompt)
            for prompt in prompts
        ]
        return tokenizer.encode_prompts(texts, self.spec.vocabulary, training_prompts)

    def read_optional(self, key: str, width: int) -> np.ndarray:
        """(B, width), and NaN if the observation has no such key."""
        shape = self.batch_size, width
        if self.values.get(key) is None:
            return np.full(shape, np.nan, np.float32)
        values = require_finite(key, self.values[key])
        if values.size != math.prod(shape):
            raise InputError(f"{key}: expected shape {shape}, got {values.shape}")
        return values.reshape(shape).copy()

    @cached_property
    def camera_images(self) -> Observation:
        """Each camera's unprocessed image, in the model's order. A function is called for it."""
        if self.features:
            cameras = list(self.features.cameras)
        else:  # the model does not name its cameras
            cameras = sorted(key for key in self.values if re.search("image|pixels|rgb", key))
        if len(cameras) != self.spec.camera_count:
            raise InputError(f"expected {self.spec.camera_count} images, got {cameras}")
        images = {}
        for camera in cameras:
            name = get_camera_name(camera)
            image = self.values[name] if name in self.values else self.get_value(camera)
            images[camera] = image() if callable(image) else image
        return images

    def read_images(self) -> np.ndarray:
        """uint8 (B, C, size, size, 3), cropped and resized as in training."""
        size = self.spec.image_size
        images = np.empty((self.batch_size, self.spec.camera_count, size, size, 3), np.uint8)
        for index, (camera, image) in enumerate(self.camera_images.items()):
            crop = self.spec.metadata.get_crop(index)
            batch_shape = get_batch_shape(image)
            with add_error_context(camera):
                if batch_shape != self.batch_shape:
                    raise ValueError(f"has batch shape {batch_shape}; expected {self.batch_shape}")
                frames = image if batch_shape else [image]
                images[:, index] = [read_image(frame, size, crop) for frame in frames]
        return images
