"""The teacher's environment: track a reference clip. Its observations, rewards and terminations.

Robot and reference are compared as poses of 43 numbers: the root state, both feet in the heading
frame, and the joint angles. World position is omitted, since a robot cannot measure it.

Shapes: B environments, A residual actions, N frames of the library.
Needs:  torch; motions.py and what it needs.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import g1
import g1_state
from g1_state import CONTROL_RATE, HEIGHT, JOINT_COUNT, VERTICAL_VELOCITY, YAW_RATE
from motions import MotionLibrary

# ---- Poses ---------------------------------------------------------------------------------------

POSE_DIM = 43
LINEAR_VELOCITY_XY = [g1_state.FORWARD_VELOCITY, g1_state.LATERAL_VELOCITY]
GRAVITY_XY = [5, 6]
GRAVITY_Z = 7
FOOT_POSITIONS = slice(8, 14)
FOOT_HEIGHTS = [10, 13]
JOINT_ANGLES = slice(14, 43)
LEG_ANGLES = slice(14, 26)
KNEE_ANGLES = [17, 23]
WAIST_ANGLES = slice(26, 29)
ROOT_AND_FEET_DIM = 14  # the first entries of a pose
LOWER_BODY_DIM = 26  # those, and the legs


def compute_poses(qpos: np.ndarray, qvel: np.ndarray, body_positions: np.ndarray) -> np.ndarray:
    pelvis_and_feet = body_positions[:, [0, *g1_state.FEET]]
    feet = g1_state.transform_to_heading_frame(qpos, pelvis_and_feet)[:, 1:]
    soles = feet - (0, 0, g1_state.SOLE_OFFSET)
    root_state = g1_state.compute_root_state(qpos, qvel)
    parts = [root_state, soles.reshape(-1, 6), qpos[:, g1_state.JOINT_ANGLES]]
    return np.hstack(parts, dtype=np.float32)


STABLE_MAX_FOOT_HEIGHT = 0.08  # m: above a walk's step, and below a jog's
STABLE_MIN_PELVIS_HEIGHT = 0.65  # m


@lru_cache(1)  # collect.py creates a TrackingEnv for each batch of episodes
def compute_reference_poses(library: MotionLibrary) -> tuple[np.ndarray, np.ndarray]:
    """The poses (N, 43), and whether (N,) the reference only stands or walks in the next second."""
    poses = compute_poses(library.qpos, library.qvel, library.body_positions)
    has_low_feet = poses[:, FOOT_HEIGHTS].max(1) < STABLE_MAX_FOOT_HEIGHT
    is_stable = has_low_feet & (poses[:, HEIGHT] > STABLE_MIN_PELVIS_HEIGHT)
    frames = np.arange(len(poses))
    next_second = library.offset_frames(frames[:, None], np.arange(0, CONTROL_RATE, 5))
    return poses, is_stable[next_second].all(1)


# ---- Observations --------------------------------------------------------------------------------

LOOKAHEAD_FRAMES = (4, 10)
OBSERVATION_DIM = g1_state.OBSERVATION_DIM + POSE_DIM + ROOT_AND_FEET_DIM + 2 * LOWER_BODY_DIM

# These scale each entry to about unit size. A pose has: velocity, yaw rate, height, gravity, feet
# and angles.
POSE_SCALE = np.repeat(np.float32([1.5, 0.7, 12, 4, 6, 2]), [3, 1, 1, 3, 6, JOINT_COUNT])
PROPRIOCEPTION_SCALE = np.repeat(
    np.float32([1.5, 0.15, 2, 0.7, 0.5, 0.5]), g1_state.OBSERVATION_PART_DIMS
)
TARGET_SCALE = 0.7  # a target varies more than a tracking error does
NOMINAL_ROOT_AND_FEET = np.array([0, 0, 0, 0, 0.73, 0, 0, -1, 0, 0.1, 0, 0, -0.1, 0])

# ---- Left-right symmetry, for data augmentation --------------------------------------------------


class Mirror(NamedTuple):
    """Entry i of the mirrored vector is signs[i] * vector[indices[i]]."""

    indices: np.ndarray
    signs: np.ndarray

    def apply(self, values: Tensor) -> Tensor:
        signs = torch.as_tensor(self.signs, dtype=values.dtype, device=values.device)
        return values[..., self.indices] * signs

    def truncate(self, length: int) -> Mirror:
        """The mirror of a vector's first entries, which must map among themselves."""
        return Mirror(self.indices[:length], self.signs[:length])


def concatenate_mirrors(*mirrors: Mirror) -> Mirror:
    """The mirror of concatenated vectors."""
    indices: list[int] = []
    for mirror in mirrors:
        indices += list(mirror.indices + len(indices))
    return Mirror(np.array(indices), np.concatenate([mirror.signs for mirror in mirrors]))


def make_sign_mirror(*signs: int) -> Mirror:
    """The mirror of a vector whose entries keep their order."""
    return Mirror(np.arange(len(signs)), np.array(signs))


def make_pair_mirror(*signs: int) -> Mirror:
    """The mirror of a left vector followed by a right one, which swap."""
    return Mirror(np.roll(np.arange(2 * len(signs)), len(signs)), np.tile(signs, 2))


# Mirroring negates y, and rotations about x (roll) and z (yaw).
VECTOR_MIRROR = make_sign_mirror(1, -1, 1)
ANGULAR_VELOCITY_MIRROR = make_sign_mirror(-1, 1, -1)
JOINT_MIRROR = concatenate_mirrors(
    make_pair_mirror(1, -1, -1, 1, 1, -1),  # legs
    make_sign_mirror(-1, -1, 1),  # waist
    make_pair_mirror(1, -1, -1, 1, -1, 1, -1),  # arms
)
ROOT_STATE_MIRROR = concatenate_mirrors(  # of g1_state.compute_root_state()
    VECTOR_MIRROR,  # linear velocity
    make_sign_mirror(-1, 1),  # yaw rate, height
    VECTOR_MIRROR,  # projected gravity
)
PROPRIOCEPTION_MIRROR = concatenate_mirrors(  # of g1.Robots.observe()
    JOINT_MIRROR,  # angles
    JOINT_MIRROR,  # velocities
    VECTOR_MIRROR,  # projected gravity
    VECTOR_MIRROR,  # linear velocity
    ANGULAR_VELOCITY_MIRROR,
    JOINT_MIRROR,  # last action
)
POSE_MIRROR = concatenate_mirrors(ROOT_STATE_MIRROR, make_pair_mirror(1, -1, 1), JOINT_MIRROR)
OBSERVATION_MIRROR = concatenate_mirrors(
    PROPRIOCEPTION_MIRROR,
    POSE_MIRROR,
    POSE_MIRROR.truncate(ROOT_AND_FEET_DIM),
    *[POSE_MIRROR.truncate(LOWER_BODY_DIM) for _ in LOOKAHEAD_FRAMES],
)

# ---- Rewards -------------------------------------------------------------------------------------


class GaussianTerm(NamedTuple):
    """A reward of weight * exp(-|error|^2 / sigma^2) on some entries of the pose."""

    entries: list[int] | slice
    sigma: float
    weight: float


TRACKING_TERMS = [
    GaussianTerm(LINEAR_VELOCITY_XY, sigma=0.6, weight=1.2),  # wide, for a gradient from far away
    GaussianTerm(LINEAR_VELOCITY_XY, sigma=0.15, weight=0.9),  # narrow, for precision
    GaussianTerm([YAW_RATE], sigma=0.55, weight=0.7),
    GaussianTerm([VERTICAL_VELOCITY], sigma=0.5, weight=0.6),
    GaussianTerm([HEIGHT], sigma=0.045, weight=0.6),
    GaussianTerm(GRAVITY_XY, sigma=0.17, weight=0.5),
    GaussianTerm(LEG_ANGLES, sigma=0.6, weight=0.6),
    GaussianTerm(KNEE_ANGLES, sigma=0.3, weight=0.4),  # the height barely constrains straight knees
    GaussianTerm(WAIST_ANGLES, sigma=0.25, weight=0.5),
    GaussianTerm(FOOT_POSITIONS, sigma=0.12, weight=0.5),
    GaussianTerm(FOOT_HEIGHTS, sigma=0.14, weight=0.8),
    GaussianTerm(FOOT_HEIGHTS, sigma=0.045, weight=0.8),
]
ALIVE_REWARD = 2.0  # so that recovering from a stumble is better than terminating
CONTACT_MATCH_REWARD = 0.6  # if the same feet are on the floor as in the reference
CONTACT_HEIGHT = 0.02  # m
# Penalties on |error|. A Gaussian is flat far from its target, where a policy would give up a run.
LINEAR_VELOCITY_PENALTY = 1.2
YAW_RATE_PENALTY = 0.3
ORIENTATION_PENALTY = 2
KNEE_PENALTY = 0.8
SMOOTHNESS_PENALTY = 0.03  # on legged_gym's action_rate and ang_vel_xy
REWARD_SCALE = 0.5

FLIGHT_BONUS = 3
FLIGHT_MIN_FOOT_HEIGHT = 0.005  # m, of both feet of the reference
KICK_BONUS = 7
KICK_MIN_FOOT_HEIGHT = 0.25  # m, in the reference
KICK_KNEE_SIGMA = 0.4  # rad


def compute_tracking_reward(pose: np.ndarray, target: np.ndarray) -> np.ndarray:
    """(B,): a sum of Gaussian kernels of the tracking errors, as in DeepMimic."""
    squared_error = np.square(pose - target)

    def compute_error_norm(entries: list[int]) -> np.ndarray:
        return np.sqrt(squared_error[:, entries].sum(1))

    is_lifted = pose[:, FOOT_HEIGHTS] > CONTACT_HEIGHT
    contacts_match = (is_lifted == (target[:, FOOT_HEIGHTS] > CONTACT_HEIGHT)).all(1)
    reward = ALIVE_REWARD + np.where(contacts_match, CONTACT_MATCH_REWARD, 0)

    velocity_penalty = LINEAR_VELOCITY_PENALTY * compute_error_norm(LINEAR_VELOCITY_XY)
    velocity_penalty += YAW_RATE_PENALTY * compute_error_norm([YAW_RATE])
    posture_penalty = ORIENTATION_PENALTY * compute_error_norm(GRAVITY_XY)
    posture_penalty += KNEE_PENALTY * compute_error_norm(KNEE_ANGLES)
    reward = reward - velocity_penalty - posture_penalty

    for entries, sigma, weight in TRACKING_TERMS:
        reward += weight * np.exp(-squared_error[:, entries].sum(1) / sigma**2)
    return reward


def compute_bonus_reward(
    pose: np.ndarray, target: np.ndarray, foot_clearance: np.ndarray
) -> np.ndarray:
    """(B,): large rewards for two events so brief that a policy would otherwise skip them.

    They are a flight phase, in which even the toes must be off the floor, and a kick's knee angle.
    """
    should_fly = target[:, FOOT_HEIGHTS].min(1) > FLIGHT_MIN_FOOT_HEIGHT
    flight_score = (foot_clearance.min(1) / CONTACT_HEIGHT).clip(0, 1)
    should_kick = target[:, FOOT_HEIGHTS] > KICK_MIN_FOOT_HEIGHT  # (B, 2)
    knee_scores = np.exp(-np.abs(pose - target)[:, KNEE_ANGLES] / KICK_KNEE_SIGMA)
    flight_bonus = np.where(should_fly, FLIGHT_BONUS * flight_score, 0)
    return flight_bonus + KICK_BONUS * np.where(should_kick, knee_scores, 0).sum(1)


# ---- The environment -----------------------------------------------------------------------------

PD_LEAD_FRAMES = 3  # PD targets are taken this far ahead, since a joint lags its target
PUSH_INTERVAL = 110  # control steps, on average
PUSH_SPEED_EXPONENT = 0.7  # under 1, so that strong pushes are more frequent than weak ones
UNSTABLE_PUSH_SCALE = 0.45  # in a run, squat or jump, full pushes would only teach caution

# Standing through a jump or a kick earns almost the full reward, so these errors terminate.
MAX_FOOT_HEIGHT_ERROR = 0.14  # m below the reference
MAX_PELVIS_HEIGHT_ERROR = 0.28  # m
MAX_UPRIGHT_TILT = np.radians(35)  # the deepest generated crouch has 29 degrees
RETRY_PROBABILITY = 0.85  # after a termination that no push caused
RETRY_REWIND_FRAMES = (50, 150)


class TrackingEnv:
    """B robots, each at its own frame of a motion library."""

    def __init__(self, library: MotionLibrary, num_envs: int, feet_only: bool = False) -> None:
        self.library = library
        self.num_envs = num_envs
        self.reference_poses, self.is_stable = compute_reference_poses(library)
        self.robots = g1.Robots(num_envs, feet_only)
        self.frames = np.zeros(num_envs, int)
        self.poses = np.zeros((num_envs, POSE_DIM), np.float32)
        self.last_residual_actions = np.zeros((num_envs, JOINT_COUNT), np.float32)

        # Training sets these, and may change them between rollouts.
        self.max_push_velocity = np.zeros(num_envs)  # m/s
        self.joint_error_weight = 0.0  # 1/rad
        self.bonus_enabled = True

    def reset_envs(self, env_ids: np.ndarray, frames: np.ndarray) -> None:
        """Reference state initialization: put these robots in the state of these frames."""
        self.robots.reset(env_ids, self.library.qpos[frames], self.library.qvel[frames])
        self.frames[env_ids] = frames
        self.poses[env_ids] = self.reference_poses[frames]
        self.last_residual_actions[env_ids] = 0

    def reset_to_random_frames(self, env_ids: np.ndarray, rng: np.random.Generator) -> None:
        self.reset_envs(env_ids, rng.integers(len(self.reference_poses), size=len(env_ids)))

    def get_reference(self, frame_offset: int = 0) -> np.ndarray:
        """The reference poses (B, 43), frame_offset frames from now."""
        return self.reference_poses[self.library.offset_frames(self.frames, frame_offset)]

    def compute_observations(self, sensor_noise: np.ndarray | float = 0.0) -> np.ndarray:
        """(B, 205): proprioception, the tracking error, the target, and its future changes."""
        target = self.get_reference(1)
        centered_target = target[:, :ROOT_AND_FEET_DIM] - NOMINAL_ROOT_AND_FEET
        parts = [
            (self.robots.observe() + sensor_noise) * PROPRIOCEPTION_SCALE,
            (target - self.poses) * POSE_SCALE,
            centered_target * POSE_SCALE[:ROOT_AND_FEET_DIM] * TARGET_SCALE,
        ]
        for frame_offset in LOOKAHEAD_FRAMES:
            change = (self.get_reference(frame_offset) - target) * POSE_SCALE
            parts.append(change[:, :LOWER_BODY_DIM])
        return np.hstack(parts, dtype=np.float32)

    def compute_action(self, residual_action: np.ndarray) -> np.ndarray:
        """(B, 29): the reference's angles, plus a residual (B, A) on the first A joints."""
        action = g1.convert_to_action(self.get_reference(PD_LEAD_FRAMES)[:, JOINT_ANGLES])
        action[:, : residual_action.shape[1]] += residual_action
        return action

    def apply_action(self, action: np.ndarray) -> np.ndarray:
        """Simulate one control step. Returns which robots (B,) are at the end of their clip."""
        self.robots.step(action)
        self.frames = self.library.offset_frames(self.frames, 1)
        self.poses = compute_poses(self.robots.qpos, self.robots.qvel, self.robots.body_positions)
        return self.frames == self.library.last_frames[self.frames]

    def push_robots(self, max_push_velocity: np.ndarray | float, rng: np.random.Generator) -> None:
        """Push each robot with probability 1 / PUSH_INTERVAL, by up to max_push_velocity m/s."""
        is_pushed = rng.random(self.num_envs) < 1 / PUSH_INTERVAL
        speeds = max_push_velocity * rng.random(self.num_envs) ** PUSH_SPEED_EXPONENT
        speeds = np.where(self.is_stable[self.frames], speeds, UNSTABLE_PUSH_SCALE * speeds)
        self.robots.push(np.where(is_pushed, speeds, 0), rng)

    def compute_reward(self, residual_action: np.ndarray) -> np.ndarray:
        target = self.get_reference()
        last_action = self.last_residual_actions[:, : residual_action.shape[1]]
        action_rate = np.square(residual_action - last_action).sum(1)
        ang_vel_xy = np.square(self.robots.qvel[:, 3:5]).sum(1)
        joint_error = np.abs(target - self.poses)[:, JOINT_ANGLES].mean(1)

        reward = compute_tracking_reward(self.poses, target)
        reward -= SMOOTHNESS_PENALTY * (action_rate + ang_vel_xy)
        reward -= self.joint_error_weight * joint_error
        if self.bonus_enabled:
            reward += compute_bonus_reward(self.poses, target, self.robots.get_foot_clearance())
        return REWARD_SCALE * reward.clip(min=0)  # a negative reward would make falling attractive

    def check_termination(self) -> np.ndarray:
        """(B,): whether each robot has fallen, or is too far from the reference."""
        target = self.get_reference()
        error = target - self.poses
        foot_height_violation = error[:, FOOT_HEIGHTS].max(1) > MAX_FOOT_HEIGHT_ERROR
        pelvis_height_violation = np.abs(error[:, HEIGHT]) > MAX_PELVIS_HEIGHT_ERROR
        # has_fallen() permits a forward bend, which is a violation unless the reference bends too.
        is_tilted = self.poses[:, GRAVITY_Z] > -np.cos(g1_state.FALL_TILT)
        should_be_upright = target[:, GRAVITY_Z] < -np.cos(MAX_UPRIGHT_TILT)
        violation = foot_height_violation | pelvis_height_violation
        return self.robots.has_fallen() | violation | (is_tilted & should_be_upright)

    def step(
        self, residual_action: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A training step with pushes and automatic resets: reward, terminated, truncated (B,)."""
        self.push_robots(self.max_push_velocity, rng)
        truncated = self.apply_action(self.compute_action(residual_action))
        reward = self.compute_reward(residual_action)
        terminated = self.check_termination()
        self.last_residual_actions[:, : residual_action.shape[1]] = residual_action

        # A robot that terminates without a push has found a difficult segment, so it repeats it.
        retry = terminated & (self.max_push_velocity == 0)
        retry &= rng.random(self.num_envs) < RETRY_PROBABILITY
        rewind = rng.integers(*RETRY_REWIND_FRAMES, self.num_envs)
        retry_frames = self.library.offset_frames(self.frames, -rewind)
        self.reset_envs(np.flatnonzero(retry), retry_frames[retry])
        self.reset_to_random_frames(np.flatnonzero((terminated | truncated) & ~retry), rng)
        return reward, terminated, truncated

    def state_dict(self) -> dict[str, Tensor]:
        """What --resume needs. The tensors share memory with the environment's arrays."""
        arrays = {
            "frames": self.frames,
            "poses": self.poses,
            "last_residual_actions": self.last_residual_actions,
            "physics": self.robots.batch.state,
            "action_buffer": self.robots.action_buffer,
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state_dict[name])
