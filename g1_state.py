"""The vectors that describe a Unitree G1: its qpos, its observation and its whole-body state.

Frames: x forward, y left, z up; quaternions are wxyz. The heading frame is on the floor under the
        pelvis and has the pelvis's yaw. Joints and bodies are in the order of data/g1_links.json.
Shapes: B robots, H steps, K bodies. qvel is the root's linear velocity in the world, its angular
        velocity in the pelvis frame, and 29 joint velocities.
Needs:  numpy; rotations.py.
"""

import numpy as np

import rotations

CONTROL_RATE = 50  # Hz
JOINT_COUNT = 29
BODY_COUNT = 30  # the pelvis, then the body that each joint moves

HIP_PITCHES = [0, 6]  # joint indices, left first
KNEES = [3, 9]
ANKLE_PITCHES = [4, 10]
FEET = [6, 12]  # body indices, left first
TORSO = 15
SHOULDERS = [16, 23]
HANDS = [22, 29]
SOLE_OFFSET = 0.035  # m, from a foot's origin down to its sole

# qpos: MuJoCo's generalized position.
QPOS_DIM = 36
ROOT_POSITION = slice(0, 3)
ROOT_QUATERNION = slice(3, 7)
JOINT_ANGLES = slice(7, 36)

# The observation: joint angles, joint velocities, then these, in the pelvis frame.
OBSERVATION_DIM = 96
PROJECTED_GRAVITY = slice(58, 61)
BASE_LINEAR_VELOCITY = slice(61, 64)  # a real G1 does not measure this
BASE_ANGULAR_VELOCITY = slice(64, 67)
LAST_ACTION = slice(67, 96)
OBSERVATION_PART_DIMS = [JOINT_COUNT, JOINT_COUNT, 3, 3, 3, JOINT_COUNT]
# The half-width of the uniform noise on each part, as in legged_gym.
SENSOR_NOISE = np.repeat([0.01, 1.5, 0.05, 0, 0.2, 0], OBSERVATION_PART_DIMS).astype(np.float32)

# The state: these five and the projected gravity, then every body in the heading frame.
STATE_DIM = 188
FORWARD_VELOCITY, LATERAL_VELOCITY, VERTICAL_VELOCITY, YAW_RATE, HEIGHT = range(5)
BODY_POSITIONS = slice(8, 98)
BODY_VELOCITIES = slice(98, 188)

# A robot has fallen if its pelvis is lower or more tilted than this.
FALL_HEIGHT = 0.30  # m; the deepest squat is at 0.43
FALL_TILT = np.radians(60)
# A forward bend is no fall. Its hips move back to balance the torso, and a heel may lift.
MAX_BEND_LEG_PITCH = np.radians(25)
MAX_BEND_SOLE_PITCH = np.radians(30)


def transform_to_heading_frame(qpos: np.ndarray, body_positions: np.ndarray) -> np.ndarray:
    """World positions (B, K, 3), of which the pelvis's is the first, in the heading frame."""
    origin = body_positions[:, :1] * (1, 1, 0)
    return rotations.rotate_to_heading_frame(body_positions - origin, qpos[:, ROOT_QUATERNION])


def compute_root_state(qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    """(B, 8): linear velocity in the heading frame, yaw rate, height and projected gravity."""
    quaternions = qpos[:, ROOT_QUATERNION]
    linear_velocity = rotations.rotate_to_heading_frame(qvel[:, :3], quaternions)
    gravity = rotations.compute_projected_gravity(quaternions)
    yaw_rate = (-gravity * qvel[:, 3:6]).sum(1)  # the angular velocity about the vertical
    return np.column_stack([linear_velocity, yaw_rate, qpos[:, 2], gravity])


def compute_state(
    qpos: np.ndarray, qvel: np.ndarray, body_positions: np.ndarray, body_velocities: np.ndarray
) -> np.ndarray:
    """The state (B, 188), from the bodies' positions and velocities (B, 30, 3) in the world."""
    positions = transform_to_heading_frame(qpos, body_positions)
    velocities = rotations.rotate_to_heading_frame(body_velocities, qpos[:, ROOT_QUATERNION])
    parts = [
        compute_root_state(qpos, qvel),
        positions.reshape(-1, 3 * BODY_COUNT),
        velocities.reshape(-1, 3 * BODY_COUNT),
    ]
    return np.hstack(parts, dtype=np.float32)


def is_bending_forward(qpos: np.ndarray) -> np.ndarray:
    """(B,): whether the pelvis pitches forward above two level feet, as in a bow or a lift."""
    gravity = rotations.compute_projected_gravity(qpos[:, ROOT_QUATERNION])
    pelvis_pitch = np.arctan2(gravity[:, [0]], -gravity[:, [2]])  # (B, 1)
    is_forward = gravity[:, 0] > np.abs(gravity[:, 1])

    # Pitches add up along a leg. Thigh and shin are about equally long.
    joint_angles = qpos[:, JOINT_ANGLES]
    thigh_pitch = pelvis_pitch + joint_angles[:, HIP_PITCHES]  # (B, 2)
    leg_pitch = thigh_pitch + joint_angles[:, KNEES] / 2  # of the line from hip to ankle
    sole_pitch = thigh_pitch + joint_angles[:, KNEES] + joint_angles[:, ANKLE_PITCHES]
    is_above_feet = np.abs(leg_pitch.mean(1)) < MAX_BEND_LEG_PITCH
    return is_forward & is_above_feet & (np.abs(sole_pitch) < MAX_BEND_SOLE_PITCH).all(1)


def has_fallen(qpos: np.ndarray) -> np.ndarray:
    """(B,): whether the pelvis is below FALL_HEIGHT, or past FALL_TILT and not bending forward."""
    is_tilted = rotations.compute_tilt(qpos[:, ROOT_QUATERNION]) > FALL_TILT
    return (qpos[:, 2] < FALL_HEIGHT) | (is_tilted & ~is_bending_forward(qpos))


def compute_world_trajectories(qpos: np.ndarray, future_states: np.ndarray) -> np.ndarray:
    """World positions (5, H, 3) of the pelvis, feet and hands in the states after qpos (36,)."""
    initial_yaw = rotations.compute_yaw(qpos[None, ROOT_QUATERNION])
    yaw = initial_yaw + future_states[:, YAW_RATE].cumsum() / CONTROL_RATE
    root_velocity = rotations.rotate_by_yaw(future_states[:, :3], yaw)
    origin = (qpos[ROOT_POSITION] + root_velocity.cumsum(0) / CONTROL_RATE) * (1, 1, 0)
    bodies = future_states[:, BODY_POSITIONS].reshape(-1, BODY_COUNT, 3)[:, [0, *FEET, *HANDS]]
    return (rotations.rotate_by_yaw(bodies, yaw) + origin[:, None]).swapaxes(0, 1)
