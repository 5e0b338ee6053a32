"""Infer the quaternion order and the joint order of a G1 motion file that does not name them.

Each convention is tried. If the file has body positions, forward kinematics must reproduce them.
Otherwise the motion must be physically plausible: a level foot that stays in place on the floor.

Shapes: F frames, K bodies. A table (F, 36) is qpos in the file's own convention.
Needs:  g1_model.py and what it needs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import g1_model
import rotations
from g1_state import FEET, JOINT_ANGLES, JOINT_COUNT, ROOT_POSITION, ROOT_QUATERNION, SOLE_OFFSET

# Isaac's joint i is MuJoCo's joint ISAAC_TO_MUJOCO[i]. It lists the tree breadth first.
ISAAC_TO_MUJOCO = np.concatenate(
    [
        [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10],
        [16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28],
    ]
)
# For each entry in our order, its index in the file.
JOINT_ORDERS = {"MuJoCo": np.arange(JOINT_COUNT), "Isaac": np.argsort(ISAAC_TO_MUJOCO)}
QUATERNION_ORDERS = {"wxyz": [0, 1, 2, 3], "xyzw": [3, 0, 1, 2]}

MAX_SCORED_FRAMES = 3000
MAX_PELVIS_HEIGHT = 5  # m: a clip that is never lower has other units


class Convention(NamedTuple):
    quaternion_order: str
    joint_order: str

    def __str__(self) -> str:
        return f"{self.quaternion_order} quaternions and {self.joint_order}'s joint order"

    def convert_to_qpos(self, table: np.ndarray) -> np.ndarray:
        quaternions = table[:, ROOT_QUATERNION][:, QUATERNION_ORDERS[self.quaternion_order]]
        joint_angles = table[:, JOINT_ANGLES][:, JOINT_ORDERS[self.joint_order]]
        return np.c_[table[:, ROOT_POSITION], quaternions, joint_angles]


def check_units(table: np.ndarray) -> None:
    if not np.allclose(np.linalg.norm(table[:, ROOT_QUATERNION], axis=1), 1, atol=0.05):
        raise ValueError("the root's quaternion does not have length 1")
    has_large_angles = np.abs(table[:, JOINT_ANGLES]).max() > 2 * np.pi
    if has_large_angles or np.abs(table[:, 2]).min() > MAX_PELVIS_HEIGHT:
        raise ValueError("values are too large; expected radians and meters")


# ---- From body positions -------------------------------------------------------------------------

# Mean errors in m. Where the joints are named, it only has to tell a G1 with z up from the rest.
MAX_UNNAMED_KINEMATICS_ERROR = 0.05
MAX_NAMED_KINEMATICS_ERROR = 0.12

type BodyLookup = Callable[[str], tuple[list[int], np.ndarray]]


def match_kinematics(
    table: np.ndarray, candidates: list[Convention], get_bodies: BodyLookup
) -> Convention:
    """The candidate that reproduces get_bodies(joint_order): our indices, positions (F, K, 3)."""

    def compute_error(convention: Convention) -> float:
        body_indices, expected = get_bodies(convention.joint_order)
        qpos = convention.convert_to_qpos(table[:MAX_SCORED_FRAMES])
        positions, _ = g1_model.compute_forward_kinematics(qpos)
        return np.linalg.norm(positions[:, body_indices] - expected[: len(qpos)], axis=-1).mean()

    best = min(candidates, key=compute_error)
    is_named = len({convention.joint_order for convention in candidates}) == 1
    max_error = MAX_NAMED_KINEMATICS_ERROR if is_named else MAX_UNNAMED_KINEMATICS_ERROR
    if (error := compute_error(best)) > max_error:
        raise ValueError(
            "the joint order cannot be decided, or z is not up: forward kinematics differs from "
            f"its body positions by {error:.2f} m at best"
        )
    return best


# ---- From physical plausibility ------------------------------------------------------------------

RANGE_VIOLATION_WEIGHT = 3  # 1/rad, relative to a sole's tilt in rad and a foot's slip in m/s
HOVER_WEIGHT = 2  # 1/m
STANCE_QUANTILE = 0.2  # even in a run, a foot is on the floor this often
MAX_SLIP = 1.0  # m/s, so that flight phases do not dominate
DECISIVE_COST_RATIO = 0.6
COST_TOLERANCE = 0.02  # about a degree of tilt: a smaller difference is no evidence
EQUIVALENCE_TOLERANCE = np.radians(5)


def compute_implausibility(qpos: np.ndarray, fps: float) -> float:
    """Near 0 for a real motion. The pelvis's tilt is no evidence: a robot may bow."""
    joint_angles = qpos[:, JOINT_ANGLES]
    range_violation = np.abs(joint_angles - g1_model.clip_joint_angles(joint_angles)).sum(1).mean()
    sole_tilts = g1_model.compute_sole_tilt(qpos)  # (F, 2)
    # One foot is level in every frame, and each foot is level in some frames.
    sole_tilt = sole_tilts.min(1).mean() + np.quantile(sole_tilts, STANCE_QUANTILE, axis=0).max()
    feet = g1_model.compute_forward_kinematics(qpos)[0][:, FEET]
    slip = np.linalg.norm(np.diff(feet, axis=0), axis=2).min(1) * fps
    sole_height = feet[..., 2].min(1) - SOLE_OFFSET
    hover = np.median(np.abs(sole_height - np.median(sole_height)))  # the floor may be offset
    contact_cost = sole_tilt + slip.clip(max=MAX_SLIP).mean() + HOVER_WEIGHT * hover
    return RANGE_VIOLATION_WEIGHT * range_violation + contact_cost


def are_equivalent(first_qpos: np.ndarray, second_qpos: np.ndarray) -> bool:
    """Whether two motions have almost the same tilt and joint angles. No policy observes yaw."""
    first, second = (
        np.c_[rotations.compute_projected_gravity(qpos[:, ROOT_QUATERNION]), qpos[:, JOINT_ANGLES]]
        for qpos in (first_qpos, second_qpos)
    )
    return np.linalg.norm(first - second, axis=1).mean() < EQUIVALENCE_TOLERANCE


def select_plausible(table: np.ndarray, candidates: list[Convention], fps: float) -> Convention:
    """The first candidate, unless a later one is decisively more plausible.

    An upright wxyz quaternion with a yaw near 180 degrees is also an almost upright xyzw one, so
    the evidence may be weak. Weak evidence against the first candidate is a ValueError.
    """
    qpos = {each: each.convert_to_qpos(table[:MAX_SCORED_FRAMES]) for each in candidates}
    costs = {each: compute_implausibility(qpos[each], fps) for each in candidates}
    best = min(candidates, key=costs.__getitem__)
    threshold = costs[best] + COST_TOLERANCE
    preferred = next(each for each in candidates if DECISIVE_COST_RATIO * costs[each] <= threshold)
    if costs[preferred] > threshold and not are_equivalent(qpos[preferred], qpos[best]):
        raise ValueError(
            f"is ambiguous: it fits {best} only slightly better than {preferred}; name the "
            "columns in a CSV header (qx, qy, qz, qw, and the joints), or add body positions"
        )
    return preferred
