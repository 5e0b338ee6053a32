"""The second half of the motion generator: from footsteps to G1 poses.

The center of mass sways over the footsteps as a linear inverted pendulum must, and two-link inverse
kinematics joins the pelvis to the feet. The result is close enough to physics that a tracking
policy learns it quickly.

Shapes: F frames at 50 Hz, K columns. Foot 0 and hand 0 are the left.
Needs:  footsteps.py, g1.py and what they need.
"""

import numpy as np

import footsteps
import g1
import g1_model
import rotations
from footsteps import MotionPlan
from g1_state import CONTROL_RATE, JOINT_ANGLES, ROOT_POSITION, ROOT_QUATERNION


def smooth_columns(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """The moving average of each column of values (F, K), weighted by an odd-length kernel."""
    half_length = len(kernel) // 2
    padded = np.pad(values, [(half_length, half_length), (0, 0)], "edge")
    weights = kernel / kernel.sum()
    return np.transpose([np.convolve(column, weights, "valid") for column in padded.T])


# ---- The center of mass --------------------------------------------------------------------------

PENDULUM_FREQUENCY = np.sqrt(9.81 / 0.68)  # rad/s: sqrt(gravity / height of the center of mass)
PENDULUM_KERNEL_RADIUS = 75  # frames; beyond it the kernel is under 0.4% of its peak
SOLE_CENTER_OFFSET = 0.03  # m ahead of the ankle


def solve_inverted_pendulum(feet: np.ndarray) -> np.ndarray:
    """The center of mass x (F, 2) whose center of pressure p is between the feet in contact.

    x - x'' / w^2 = p has one bounded solution: p convolved with exp(-w |t|).
    """
    in_contact = (feet[..., 3] < 1e-6).astype(float)
    load = in_contact / np.maximum(in_contact.sum(1, keepdims=True), 1)
    center_of_pressure = (load[..., None] * feet[..., :2]).sum(1)
    lags = np.arange(-PENDULUM_KERNEL_RADIUS, PENDULUM_KERNEL_RADIUS + 1)
    kernel = np.exp(-PENDULUM_FREQUENCY * np.abs(lags) / CONTROL_RATE)
    smoothed = smooth_columns(np.c_[center_of_pressure, load.sum(1)], kernel)
    return smoothed[:, :2] / smoothed[:, 2:]  # frames in flight have no load, and so no weight


# ---- The upper body ------------------------------------------------------------------------------

WAIST_PITCH = 14  # joint indices
LEFT_ARM = slice(15, 22)
BOTH_ARMS = slice(15, 29)
SHOULDER_PITCH, SHOULDER_ROLL, SHOULDER_YAW, ELBOW = range(4)  # within an arm
RIGHT_ARM_SIGNS = (1, -1, -1, 1, -1, 1, -1)  # mirroring negates roll and yaw

RAISED_ARM = np.array([-2.85, 0.62, 0, 1.3])  # rad: the left shoulder and elbow
WAVING_ARM = np.array([-1.55, 0.6, 0.4, -0.1])
WAVE_FREQUENCY = 1.3  # Hz
WAVE_AMPLITUDE = 0.7  # rad
ARM_SWING_PER_STRIDE = 0.7  # rad/m
WAIST_COMPENSATION = 0.06  # rad for each arm that is held level


def compute_arm_angles(
    plan: MotionPlan, stride: np.ndarray, crouch_pitch: np.ndarray
) -> np.ndarray:
    """Both arms' angles (F, 14). `stride` (F,) is how far the left foot is ahead of the right."""
    wave_phase = 2 * np.pi * WAVE_FREQUENCY * plan.wave_weights.max(1).cumsum() / CONTROL_RATE
    running_elbow_bend = np.interp(plan.velocity[:, 0], (1.0, 1.4, 2.2), (0, 0.6, 0.9))
    arms = []
    for hand, swing_sign in enumerate((1, -1)):
        # Each is posed as a left arm. It swings against its leg, and reaches forward in a crouch.
        arm = np.tile(g1.REST[LEFT_ARM], (len(stride), 1))
        arm[:, SHOULDER_PITCH] += ARM_SWING_PER_STRIDE * swing_sign * stride - 2.4 * crouch_pitch
        arm[:, SHOULDER_ROLL] += 0.1 + 0.25 * crouch_pitch  # to clear the hip and the thigh
        arm[:, ELBOW] -= 0.35 * plan.walking_weight + running_elbow_bend

        # Blend in the gestures, and keep them pointing up while the torso pitches in a crouch.
        raise_weight = plan.raise_weights[:, hand]
        wave_weight = plan.wave_weights[:, hand]
        arm[:, :4] += raise_weight[:, None] * (RAISED_ARM - arm[:, :4])
        arm[:, :4] += wave_weight[:, None] * (WAVING_ARM - arm[:, :4])
        arm[:, SHOULDER_PITCH] -= crouch_pitch * (0.6 * raise_weight + 1.5 * wave_weight)
        arm[:, SHOULDER_YAW] += wave_weight * (WAVE_AMPLITUDE * np.sin(wave_phase))
        arms.append(arm)
    left_arm, right_arm = arms
    return np.hstack([left_arm, right_arm * RIGHT_ARM_SIGNS])


def compute_waist_pitch(plan: MotionPlan, height: np.ndarray) -> np.ndarray:
    """(F,). The waist bends in a deep crouch, and leans back against arms that reach forward.

    Its PD control is soft, so without the lean it would sag under the arms' weight.
    """
    crouch_bend = np.interp(height, (0.44, 0.54), (0.35, 0))
    arm_moments = np.sin(-RAISED_ARM[SHOULDER_PITCH] * plan.raise_weights) + plan.wave_weights
    fade_out = 1 - plan.velocity[:, 0] / 1.5  # at jogging speed, leaning back slows the robot
    return crouch_bend - WAIST_COMPENSATION * arm_moments.sum(1) * fade_out


# ---- The legs ------------------------------------------------------------------------------------

THIGH_LENGTH = 0.3366  # m
SHIN_LENGTH = 0.3  # m
MIN_LEG_LENGTH = 0.2  # m, from hip to ankle
MAX_LEG_LENGTH = 0.631  # m, which leaves the knee 15 degrees from straight
HIP_DEPTH = 0.1027  # m below the pelvis
HIP_HALF_WIDTH = 0.1185  # m
HIP_AXIS_PITCH = 0.175  # rad: the hip's roll and yaw axes are inclined by 10 degrees
ANKLE_HEIGHT = 0.0526  # m above the floor


def solve_leg_ik(ankle: np.ndarray, foot_yaw: np.ndarray, pelvis_pitch: np.ndarray) -> np.ndarray:
    """One leg's angles (F, 6) that put a level foot at `ankle` (F, 3), relative to the hip."""
    x, y, z = ankle.T
    roll = np.arctan2(y, -z)
    depth = np.hypot(y, z)
    length = np.clip(np.hypot(x, depth), MIN_LEG_LENGTH, MAX_LEG_LENGTH)
    cos_knee = (length**2 - THIGH_LENGTH**2 - SHIN_LENGTH**2) / (2 * THIGH_LENGTH * SHIN_LENGTH)
    knee = np.arccos(cos_knee)  # the law of cosines
    thigh_pitch = -np.arctan2(x, depth) - np.arcsin(SHIN_LENGTH * np.sin(knee) / length)

    # The hip's roll and yaw axes pitch with the thigh, which mixes the two rotations.
    cos, sin = np.cos(thigh_pitch - HIP_AXIS_PITCH), np.sin(thigh_pitch - HIP_AXIS_PITCH)
    hip = [thigh_pitch - pelvis_pitch, cos * roll - sin * foot_yaw, sin * roll + cos * foot_yaw]
    return np.column_stack([*hip, knee, -thigh_pitch - knee, -roll])


def solve_legs(
    pelvis: np.ndarray, yaw: np.ndarray, pitch: np.ndarray, feet: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Both legs' angles (F, 12), and the height (F,) from which `pelvis` (F, 3) reaches the feet.

    Legs that are apart reach less far down, so the pelvis drops between steps.
    """
    hips = np.zeros((len(pelvis), 2, 3))  # relative to the pelvis, in the heading frame
    hips[..., 0] = -HIP_DEPTH * np.sin(pitch)[:, None]
    hips[..., 1] = HIP_HALF_WIDTH, -HIP_HALF_WIDTH
    hips[..., 2] = -HIP_DEPTH * np.cos(pitch)[:, None]
    ankles = feet[..., [0, 1, 3]] + (0, 0, ANKLE_HEIGHT) - pelvis[:, None]
    ankles = rotations.rotate_by_yaw(ankles, -yaw) - hips  # (F, 2, 3)

    max_depth = np.sqrt((MAX_LEG_LENGTH**2 - np.square(ankles[..., :2]).sum(-1)).clip(min=0.1))
    overreach = (-ankles[..., 2] - max_depth).max(1, keepdims=True).clip(min=0)
    drop = smooth_columns(overreach, np.hanning(9))
    ankles[..., 2] += drop
    legs = [solve_leg_ik(ankles[:, foot], feet[:, foot, 2] - yaw, pitch) for foot in (0, 1)]
    return np.hstack(legs), pelvis[:, 2] - drop[:, 0]


# ---- The whole body ------------------------------------------------------------------------------

STANCE_HALF_WIDTH = 0.105  # m
# A robot that sidesteps or turns sets its feet wider, or they would collide: m per m/s and rad/s.
STANCE_WIDENING = (0.16, 0.015)
PITCH_PER_SPEED = 0.05  # rad per m/s
COM_ITERATIONS = 3
COM_CORRECTION_GAIN = 1.2  # over 1, since the feet do not move with the pelvis


def synthesize_motion(captions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The qpos (F, 36) of a motion with one caption for each frame."""
    padded_captions = np.pad(captions, (0, CONTROL_RATE), "edge")  # so that the last steps finish
    plan = footsteps.plan_motion(padded_captions, rng)
    yaw = plan.yaw_rate.cumsum() / CONTROL_RATE
    base_position = rotations.rotate_by_yaw(plan.velocity, yaw).cumsum(0) / CONTROL_RATE

    sideways_rates = np.abs(np.c_[plan.velocity[:, 1], plan.yaw_rate])
    widening = smooth_columns(sideways_rates, np.hanning(41)) @ STANCE_WIDENING
    base_path = np.c_[base_position, yaw]
    feet = footsteps.compute_foot_trajectories(base_path, STANCE_HALF_WIDTH + widening, plan.swings)

    # The pendulum's solution is not causal: without sway_weight it would lean before the command.
    sway = solve_inverted_pendulum(feet) - base_position
    target_com = base_position + plan.sway_weight[:, None] * sway
    target_com += SOLE_CENTER_OFFSET * np.c_[np.cos(yaw), np.sin(yaw)]

    height = plan.height + smooth_columns(plan.height_offset[:, None], np.hanning(5))[:, 0]
    crouch_pitch = np.asarray(np.interp(height, (0.44, 0.56, 0.74), (0.5, 0.35, 0)))
    pitch = crouch_pitch + PITCH_PER_SPEED * plan.velocity[:, 0]
    stride = rotations.rotate_by_yaw(feet[:, 0, :2] - feet[:, 1, :2], -yaw)[:, 0]

    qpos = np.tile(g1.STANDING_QPOS, (len(height), 1))
    qpos[:, ROOT_POSITION] = np.c_[target_com, height]
    qpos[:, ROOT_QUATERNION] = rotations.make_quaternions(yaw, pitch)
    joint_angles = qpos[:, JOINT_ANGLES]  # a view
    joint_angles[:, WAIST_PITCH] = compute_waist_pitch(plan, height)
    joint_angles[:, BOTH_ARMS] = compute_arm_angles(plan, stride, crouch_pitch)

    # Move the pelvis until the whole body's center of mass is on target.
    for iteration in range(COM_ITERATIONS):
        if iteration > 0:
            _, center_of_mass = g1_model.compute_forward_kinematics(qpos)
            # Smoothed, or the pelvis would recoil from every swing of a leg.
            com_error = smooth_columns(target_com - center_of_mass[:, :2], np.hanning(31))
            qpos[:, :2] += COM_CORRECTION_GAIN * com_error
        joint_angles[:, :12], qpos[:, 2] = solve_legs(np.c_[qpos[:, :2], height], yaw, pitch, feet)
        joint_angles[:] = g1_model.clip_joint_angles(joint_angles)
    return qpos[: len(captions)]
