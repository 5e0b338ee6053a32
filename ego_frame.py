"""Trajectories in the ego frame: the origin at the vehicle, x forward and y left, in meters.

Shapes: N trajectories, F points in each.
Needs:  numpy; errors.py, rotations.py.
"""

import numpy as np

from errors import InputError
from rotations import rotate_by_yaw

MIN_DISPLACEMENT = 0.05  # m; a smaller one is localization noise
MAX_SIDESLIP = np.radians(30)  # between x and the direction of travel, in an ego frame


def transform_to_ego_frame(
    trajectories: np.ndarray, history_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Trajectories (N, F, 2 or 3) as XY from the vehicle, which is at point history_length - 1.

    Also returns the vehicle's yaw (N,), which is 0 if they are in the ego frame already.
    """
    travel = np.abs(np.diff(trajectories, axis=1)).sum((0, 1))  # along each axis
    if travel[2:].sum() > 0.5 * travel[:2].sum() + 0.01 * len(trajectories):
        raise InputError(
            "the trajectories run along z, as in a camera's frame; expected x forward and z up"
        )
    origin = trajectories[:, history_length - 1 : history_length, :2]
    points = trajectories[..., :2] - origin

    # The yaw is the direction from the latest point that is MIN_DISPLACEMENT behind the vehicle.
    reversed_history = points[:, history_length - 1 :: -1]
    is_displaced = np.linalg.norm(reversed_history, axis=2) > MIN_DISPLACEMENT
    x, y = -reversed_history[np.arange(len(points)), is_displaced.argmax(1)].T
    yaw = np.arctan2(y, x)
    is_moving = is_displaced.any(1)

    is_sideways = np.abs(np.sin(yaw[is_moving])) > np.sin(MAX_SIDESLIP)
    if np.abs(origin).max() < MIN_DISPLACEMENT and is_sideways.sum() <= 0.2 * len(is_sideways):
        return points, np.zeros(len(points))
    if not is_moving.any():
        return points, np.zeros(len(points))

    # A stationary vehicle keeps the yaw of the last row in which it moved.
    last_moving_row = np.maximum.accumulate(np.where(is_moving, np.arange(len(points)), 0))
    yaw = yaw[last_moving_row]
    return rotate_by_yaw(points, -yaw), yaw
