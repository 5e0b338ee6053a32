"""Feedback control of the G1 around a guided policy: targets, an integral term and waypoints.

Shapes: B robots. Targets are (B, 4): forward and lateral velocity, yaw rate and pelvis height.
        NaN leaves that quantity unguided.
Needs:  numpy; errors.py, g1_state.py, rotations.py.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np

import g1_state
import rotations
from errors import InputError

# ---- Targets -------------------------------------------------------------------------------------


class TargetRange(NamedTuple):
    low: float
    high: float
    unit: str


FORWARD, LATERAL, YAW, HEIGHT = range(4)  # the columns of targets
VELOCITY = slice(FORWARD, YAW + 1)
TARGET_RANGES = {  # what the training data covers
    "forward": TargetRange(-0.55, 2.5, "m/s"),
    "lateral": TargetRange(-0.4, 0.4, "m/s"),
    "yaw": TargetRange(-1.2, 1.2, "rad/s"),
    "height": TargetRange(0.43, 0.79, "m"),
}
DEFAULT_GUIDANCE_GAIN = 1.0  # each denoising step then removes exactly the predicted error
MAX_GUIDANCE_SCALE = 5.0


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} must be {low:g} to {high:g}, got {value:g}")


def check_targets(targets: np.ndarray) -> None:
    """Raise InputError if any of targets (B, 4) is outside its range."""
    for row in targets.tolist():
        for value, (name, (low, high, unit)) in zip(row, TARGET_RANGES.items(), strict=True):
            if not math.isnan(value):
                check_range(f"the {name} target ({unit})", value, low, high)


@dataclass(frozen=True)
class ControlConfig:
    """The controller's gains. They are tuned to a policy, so it stores them as its `.metadata`."""

    guidance_scale: float = 1.2  # of classifier-free guidance
    # Unguided gaits drift off their heading and lag behind their nominal speed.
    use_default_targets: bool = True
    default_speeds: tuple[float, ...] = (0.3, 0.6, 0.95, 1.35, 2.2)  # m/s, for GAITS_BY_SPEED
    integral_gains: tuple[float, ...] = (0.04, 0.04, 0.1, 0.04)  # per control step, by target
    integral_limits: tuple[float, ...] = (1, 0.4, 2, 0.1)  # in each target's unit

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """From a checkpoint's fields or an export's, where JSON has made the tuples lists."""
        tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return cls(**{**fields, **tuples})


# ---- The integral term ---------------------------------------------------------------------------


def compute_base_velocity(observation: np.ndarray) -> np.ndarray:
    """Forward velocity, lateral velocity and yaw rate (B, 3), from pelvis-frame measurements."""
    up = -observation[:, g1_state.PROJECTED_GRAVITY].T
    velocity = observation[:, g1_state.BASE_LINEAR_VELOCITY].T
    angular_velocity = observation[:, g1_state.BASE_ANGULAR_VELOCITY].T
    # Forward is the pelvis's x axis without its vertical component, and left is up × x.
    # Both have the length cos(pitch).
    length = np.hypot(up[1], up[2]) + 1e-9
    vertical_velocity = (up * velocity).sum(0)
    forward = (velocity[0] - up[0] * vertical_velocity) / length
    lateral = (up[2] * velocity[1] - up[1] * velocity[2]) / length
    yaw_rate = (up * angular_velocity).sum(0)
    return np.array([forward, lateral, yaw_rate]).T


def update_integral(
    integral: np.ndarray, targets: np.ndarray, measured: np.ndarray, config: ControlConfig
) -> np.ndarray:
    """The integral term (B, 4) that removes the steady-state error of classifier guidance.

    Guidance acts like a proportional controller against the policy's prior, so an error remains.
    The integral is added to the targets, and is reset where there is none.
    """
    integral = integral + (targets - measured) * config.integral_gains
    limits = np.array(config.integral_limits)
    return np.where(np.isnan(targets), 0, integral.clip(-limits, limits))  # anti-windup


# ---- Waypoint following --------------------------------------------------------------------------

# Forward motion is scaled by cos(bearing) to this power, so a robot turns before it walks.
# Otherwise it would orbit a destination that lies inside its turning circle.
ALIGNMENT_EXPONENT = 4


@dataclass(frozen=True)
class WaypointConfig:
    """A proportional controller on the position error. The velocity limits are those of a walk."""

    forward_gain: float = 2.0  # 1/s
    lateral_gain: float = 0.8
    heading_gain: float = 6.0
    forward_min: float = 0.0  # m/s
    forward_max: float = 0.9
    lateral_min: float = -0.25
    lateral_max: float = 0.25
    yaw_min: float = -1.2  # rad/s
    yaw_max: float = 1.2
    dead_zone: float = 0.01  # rad of bearing, within which the robot does not turn
    arrival_radius: float = 0.3  # m
    rearm_radius: float = 0.6  # m: once it has arrived, it walks again only from beyond this

    def __post_init__(self) -> None:
        values = asdict(self)
        for name, value in values.items():
            if not math.isfinite(value):
                raise InputError(f"{name} must be finite, got {value}")
        if not 0 < self.arrival_radius <= self.rearm_radius:
            raise InputError(
                f"arrival_radius must be above 0 and at most rearm_radius={self.rearm_radius}, "
                f"got {self.arrival_radius}"
            )
        for name in ("forward", "lateral", "yaw"):
            low, high = values[f"{name}_min"], values[f"{name}_max"]
            if low > high:
                raise InputError(f"{name}_min={low} is above {name}_max={high}")


def compute_relative_position(points: np.ndarray, qpos: np.ndarray) -> np.ndarray:
    """How far world points (B, 2) are ahead of each robot and to its left, in m."""
    quaternions = qpos[:, g1_state.ROOT_QUATERNION]
    return rotations.rotate_to_heading_frame(points - qpos[:, :2], quaternions)


def update_arrival(
    relative_position: np.ndarray, arrived: np.ndarray, config: WaypointConfig
) -> np.ndarray:
    """Which robots (B,) are at their destination. Two radii give hysteresis."""
    radius = np.where(arrived, config.rearm_radius, config.arrival_radius)
    return np.linalg.norm(relative_position, axis=1) <= radius


def compute_velocity_command(relative_position: np.ndarray, config: WaypointConfig) -> np.ndarray:
    """Forward, lateral and yaw targets (B, 3) toward destinations at `relative_position` (B, 2)."""
    ahead, left = relative_position.T
    bearing = np.arctan2(left, ahead)
    alignment = np.cos(bearing).clip(min=0) ** ALIGNMENT_EXPONENT

    forward = (config.forward_gain * ahead).clip(max=config.forward_max) * alignment
    forward = forward.clip(min=config.forward_min)
    lateral = (config.lateral_gain * left * alignment).clip(config.lateral_min, config.lateral_max)
    yaw_rate = np.where(np.abs(bearing) > config.dead_zone, config.heading_gain * bearing, 0)
    yaw_rate = yaw_rate.clip(config.yaw_min, config.yaw_max)
    return np.array([forward, lateral, yaw_rate]).T
