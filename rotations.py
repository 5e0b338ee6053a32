"""Quaternion and yaw math on numpy arrays.

Frames: x forward, y left, z up. Quaternions are wxyz, and rotate a body's frame into the world's.
        Yaw is in radians, counterclockwise about z.
Shapes: B rotations.
Needs:  numpy.
"""

import numpy as np


def convert_to_matrices(quaternions: np.ndarray) -> np.ndarray:
    """Rotation matrices (B, 3, 3) of unit quaternions (B, 4). Columns are the body's axes."""
    w, x, y, z = quaternions.T
    rows = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return 2 * np.array(rows).transpose(2, 0, 1)


def compute_projected_gravity(quaternions: np.ndarray) -> np.ndarray:
    """The direction of gravity (B, 3) in the body's frame: (0, 0, -1) when upright."""
    return -convert_to_matrices(quaternions)[:, 2]


def compute_tilt(quaternions: np.ndarray) -> np.ndarray:
    """The angle (B,) from the world's z axis to the body's, 0 to pi."""
    return np.arccos(convert_to_matrices(quaternions)[:, 2, 2].clip(-1, 1))


def compute_yaw(quaternions: np.ndarray) -> np.ndarray:
    """The heading (B,) of the body's x axis, -pi to pi."""
    w, x, y, z = quaternions.T
    return np.arctan2(x * y + w * z, 0.5 - y * y - z * z)


def make_quaternions(yaw: np.ndarray, pitch: np.ndarray | float = 0.0) -> np.ndarray:
    """Quaternions (B, 4) of a body that turns by `yaw` (B,), then leans forward by `pitch`."""
    cos_yaw, sin_yaw = np.cos(yaw / 2), np.sin(yaw / 2)
    cos_pitch, sin_pitch = np.cos(pitch / 2), np.sin(pitch / 2)
    return np.column_stack(
        [cos_yaw * cos_pitch, -sin_yaw * sin_pitch, cos_yaw * sin_pitch, sin_yaw * cos_pitch]
    )


def normalize_quaternions(quaternions: np.ndarray) -> np.ndarray:
    return quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)


def align_quaternion_signs(quaternions: np.ndarray) -> np.ndarray:
    """Flip signs along a sequence (B, 4) so that interpolation takes the shorter arc.

    q and -q are the same rotation. The first quaternion keeps its sign.
    """
    dot_products = (quaternions[1:] * quaternions[:-1]).sum(1)
    signs = np.cumprod(np.where(dot_products < 0, -1, 1))
    return quaternions * np.r_[1, signs][:, None]


def rotate_by_yaw(vectors: np.ndarray, yaw: np.ndarray) -> np.ndarray:
    """Rotate vectors (B, ..., 2 or 3) about z by `yaw` (B,)."""
    yaw = yaw.reshape(-1, *[1] * (vectors.ndim - 2))
    cos, sin = np.cos(yaw), np.sin(yaw)
    rotated = vectors.copy()
    rotated[..., 0] = cos * vectors[..., 0] - sin * vectors[..., 1]
    rotated[..., 1] = sin * vectors[..., 0] + cos * vectors[..., 1]
    return rotated


def rotate_to_heading_frame(vectors: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """World vectors (B, ..., 2 or 3) along the forward, left and up of each body's heading."""
    return rotate_by_yaw(vectors, -compute_yaw(quaternions))
