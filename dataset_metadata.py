"""What a model records about its training data, so that it can be run and evaluated without it.

Shapes: S state dimensions, A action dimensions.
Needs:  numpy; errors.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from errors import InputError

type ActionReference = Literal["previous", "state", "none"]  # see action_transforms.py
type Crop = tuple[float, float, float, float]  # left, top, right, bottom; fractions of the image


@dataclass(frozen=True)
class DatasetFeatures:
    """What the columns and cameras of a data set mean."""

    cameras: tuple[str, ...]
    state_keys: tuple[str, ...]  # the features that are concatenated into the state
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    rate: float | None  # Hz
    # For each action, the index of the state column that it is a position target for, or None.
    position_targets: tuple[int | None, ...] = ()
    is_trajectory: bool = False  # actions are XY steps in m, and the state is the past positions
    crops: tuple[Crop | None, ...] = ()  # for each camera; empty if none is cropped
    # What --cameras and --episodes left out, so that --init and --checkpoint leave it out too.
    excluded_cameras: tuple[str, ...] = ()
    excluded_episodes: tuple[str, ...] = ()  # content hashes

    def require_compatible(
        self, other: DatasetFeatures, name: str, other_name: str, check_state: bool = True
    ) -> None:
        """Raise InputError, with the differences, unless both describe the same robot."""
        keys = ["cameras", "rate", "action_names"] + (["state_names"] if check_state else [])
        differences = []
        for key in keys:
            value = getattr(self, key)
            other_value = getattr(other, key)
            if key.endswith("names") and any(item.endswith("]") for item in value + other_value):
                value, other_value = len(value), len(other_value)  # one has only indices as names
            if value != other_value and None not in (value, other_value):
                differences.append(f"{key} {value} against {other_value}")
        if differences:
            raise InputError(f"{name} does not match {other_name}: {'; '.join(differences)}")

    def make_hold_matrix(self) -> np.ndarray:
        """(S, A): state @ this is the action that holds a position, or a vehicle's velocity."""
        matrix = np.zeros((len(self.state_names), len(self.action_names)), np.float32)
        for action_index, state_index in enumerate(self.position_targets):
            if state_index is not None:
                matrix[state_index, action_index] = 1
        if self.is_trajectory:  # the latest point minus the one before
            matrix[-4:] = np.vstack([-np.eye(2), np.eye(2)])
        return matrix


@dataclass(frozen=True)
class SafetyLimits:
    """The extremes of the demonstrations, which action_limits.py enforces. None is no limit."""

    state_low: Sequence[float | None] = ()  # (S,) each
    state_high: Sequence[float | None] = ()
    state_periods: Sequence[float] = ()  # of an angle that wraps around, and otherwise 0
    position_targets: Sequence[int | None] = ()  # (A,) each
    max_lead: Sequence[float | None] = ()  # of a target over the measured position
    max_step: Sequence[float | None] = ()  # between consecutive targets


@dataclass(frozen=True)
class DatasetMetadata:
    """A model's `.metadata`. None means unknown, as for a model from your own training loop."""

    features: DatasetFeatures | None = None
    action_low: list[float] | None = None  # (A,) each, over the training data
    action_high: list[float] | None = None
    action_mean: list[float] | None = None
    prompts: list[str] = field(default_factory=list)
    training_hashes: tuple[int, ...] | None = field(default=None, repr=False)  # of its frames
    action_reference: ActionReference = "none"
    temperature: float = 1.0  # scales the noise that sampling starts from
    limits: SafetyLimits | None = None

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> DatasetMetadata:
        """The inverse of dataclasses.asdict(), also after JSON has turned tuples into lists."""
        metadata = DatasetMetadata(**fields)
        if fields.get("limits"):
            metadata = replace(metadata, limits=SafetyLimits(**fields["limits"]))
        if not fields.get("features"):
            return metadata
        features = {key: convert_lists(value) for key, value in fields["features"].items()}
        return replace(metadata, features=DatasetFeatures(**features))

    def get_crop(self, camera_index: int) -> Crop | None:
        return self.features.crops[camera_index] if self.features and self.features.crops else None

    def to_dict(self) -> dict[str, object]:
        """The flat view that Policy.about, an export's `data` and the server share."""
        fields = asdict(replace(self, training_hashes=None))
        features = fields.pop("features") or {}
        features.pop("excluded_episodes", None)
        return features | {key: value for key, value in fields.items() if value is not None}


def convert_lists(value: Any) -> Any:
    """Nested lists as nested tuples."""
    return tuple(map(convert_lists, value)) if isinstance(value, list) else value
