"""The first half of the motion generator: from captions to velocity commands and footsteps.

Shapes: F frames at 50 Hz. Foot 0 and hand 0 are the left.
Needs:  captions.py; g1_state.py and what it needs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import rotations
from captions import GAITS, split_caption
from g1_state import CONTROL_RATE

# ---- Commands ------------------------------------------------------------------------------------

ZERO = (0, 0)
WALK_HEIGHT = (0.783, 0.783)  # m: the knees are almost straight
JUMP_HEIGHT = (0.755, 0.755)  # m: the knees are bent enough to push off or kick
# Ranges of forward velocity and lateral velocity (m/s), yaw rate (rad/s) and pelvis height (m).
COMMAND_RANGES = {
    "stand": (ZERO, ZERO, ZERO, (0.73, 0.785)),
    "walk": ((0.45, 0.88), (-0.28, 0.28), (-0.9, 0.9), WALK_HEIGHT),
    "walk slowly": ((0.22, 0.42), (-0.12, 0.12), (-0.4, 0.4), WALK_HEIGHT),
    "walk fast": ((0.95, 1.15), (-0.2, 0.2), (-0.8, 0.8), WALK_HEIGHT),
    "walk backward": ((-0.55, -0.15), (-0.25, 0.25), (-0.8, 0.8), WALK_HEIGHT),
    "walk left": ((-0.15, 0.15), (0.22, 0.42), (-0.5, 0.5), WALK_HEIGHT),
    "walk right": ((-0.15, 0.15), (-0.42, -0.22), (-0.5, 0.5), WALK_HEIGHT),
    "turn left": ((-0.15, 0.3), (-0.15, 0.15), (0.45, 1.2), WALK_HEIGHT),
    "turn right": ((-0.15, 0.3), (-0.15, 0.15), (-1.2, -0.45), WALK_HEIGHT),
    "march in place": ((-0.12, 0.12), (-0.12, 0.12), (-0.3, 0.3), WALK_HEIGHT),
    "crouch walk": ((0.1, 0.6), (-0.15, 0.15), (-0.6, 0.6), (0.54, 0.71)),
    "jog": ((1.35, 1.7), (-0.15, 0.15), (-0.7, 0.7), (0.745, 0.765)),
    "run": ((2.35, 2.7), ZERO, (-0.4, 0.4), (0.735, 0.75)),
    "squat down": (ZERO, ZERO, ZERO, (0.53, 0.62)),
    "get down": (ZERO, ZERO, ZERO, (0.43, 0.46)),
    "jump up": (ZERO, ZERO, ZERO, JUMP_HEIGHT),
    "kick": (ZERO, ZERO, ZERO, JUMP_HEIGHT),
    "kick left foot": (ZERO, ZERO, ZERO, JUMP_HEIGHT),
}
# Blend weights: raise the left hand, raise the right, wave the left, wave the right.
ARM_COMMANDS = {
    "": (0, 0, 0, 0),
    "raise hand": (0, 1, 0, 0),
    "raise left hand": (1, 0, 0, 0),
    "raise both hands": (1, 1, 0, 0),
    "wave": (0, 0, 0, 1),
    "wave left hand": (0, 0, 1, 0),
    "wave both hands": (0, 0, 1, 1),
}
# Commands are resampled within a caption, so that a policy learns to follow changing targets.
GAIT_RESAMPLING_FRAMES = (20, 70)
POSE_RESAMPLING_FRAMES = (40, 150)
RANDOM_COMMAND_PROBABILITY = 0.7  # otherwise it is the midpoint of the caption's ranges


def sample_commands(leg_captions: tuple[str, ...], rng: np.random.Generator) -> np.ndarray:
    """Piecewise constant commands (F, 4), each within its caption's COMMAND_RANGES."""
    commands = np.empty((len(leg_captions), 4))
    resampling_frame = 0
    for frame, caption in enumerate(leg_captions):
        if frame == resampling_frame or caption != leg_captions[frame - 1]:
            low, high = np.transpose(COMMAND_RANGES[caption])
            is_random = rng.random() < RANDOM_COMMAND_PROBABILITY
            commands[frame:] = rng.uniform(low, high) if is_random else (low + high) / 2
            interval = GAIT_RESAMPLING_FRAMES if caption in GAITS else POSE_RESAMPLING_FRAMES
            resampling_frame = frame + int(rng.integers(*interval))
    return commands


# ---- Swings --------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Swing:
    """One foot's swing phase."""

    foot: int
    start_frame: int
    frame_count: int
    height: float  # m, at the apex
    stance_frames: float = 0.0  # of the stance phase that follows
    kick_reach: float = 0.0  # m, forward and back again


# A step's parameters, interpolated by speed. A swing longer than the step gives a flight phase.
GAIT_SPEEDS = (1.15, 1.32, 2.2)  # m/s: the fastest walk, the slowest jog, a run
STEP_FRAMES = (18, 16, 14)
SWING_FRAMES = (14, 20, 19)
SWING_HEIGHTS = (0.065, 0.11, 0.14)  # m
BOUNCE_AMPLITUDES = (0, 0.048, 0.04)  # m, of the pelvis

KICKING_FOOT = {"kick left foot": 0, "kick": 1}
KICK_WEIGHT_SHIFT_FRAMES = 14
KICK_SWING_FRAMES = 34
KICK_HEIGHT = 0.38  # m
KICK_REACH = 0.62  # m
DOUBLE_SUPPORT_FRAMES = 4

# The pelvis's vertical velocity (m/s) in each frame of a jump: crouch, push off, fly, land, rise.
JUMP_VELOCITY = np.interp(
    np.arange(75), [0, 9, 18, 28, 46, 56, 65, 74], [0, -0.9, 0, 1.77, -1.77, 0, 0.9, 0]
)
JUMP_TAKEOFF_FRAME = 28
JUMP_FLIGHT_FRAMES = 18
JUMP_SWING_HEIGHT = 0.19  # m


def plan_step(foot: int, start_frame: int, speed: float) -> tuple[Swing, np.ndarray]:
    """A step's swing, and the pelvis's height offset in each frame until the next step."""
    step_frames, swing_frames, height, amplitude = (
        float(np.interp(speed, GAIT_SPEEDS, values))
        for values in (STEP_FRAMES, SWING_FRAMES, SWING_HEIGHTS, BOUNCE_AMPLITUDES)
    )
    stance_frames = 2 * step_frames - swing_frames
    swing = Swing(foot, start_frame, round(swing_frames), height, stance_frames)
    frame_count = round(step_frames)
    frames_from_apex = np.arange(frame_count) - (swing_frames - step_frames) / 2
    return swing, amplitude * np.cos(2 * np.pi * frames_from_apex / frame_count)


def plan_kick(foot: int, start_frame: int) -> tuple[list[Swing], int]:
    """A kick's swings and its end frame. The other foot then steps in place to regain balance."""
    kick = Swing(foot, start_frame, KICK_SWING_FRAMES, KICK_HEIGHT, kick_reach=KICK_REACH)
    step_frame = start_frame + KICK_SWING_FRAMES + DOUBLE_SUPPORT_FRAMES
    step = Swing(1 - foot, step_frame, SWING_FRAMES[0], SWING_HEIGHTS[0])
    return [kick, step], step_frame + step.frame_count + DOUBLE_SUPPORT_FRAMES


def plan_jump(start_frame: int) -> tuple[list[Swing], np.ndarray]:
    """A jump's swings, and the pelvis's height offset in each of its frames."""
    takeoff_frame = start_frame + JUMP_TAKEOFF_FRAME
    swings = [Swing(foot, takeoff_frame, JUMP_FLIGHT_FRAMES, JUMP_SWING_HEIGHT) for foot in (0, 1)]
    return swings, JUMP_VELOCITY.cumsum() / CONTROL_RATE


# ---- The planner ---------------------------------------------------------------------------------

# The planner filters one vector: the command (4), is_walking, is_shifting_weight and the arms (4).
INITIAL_SETPOINT = np.r_[0, 0, 0, JUMP_HEIGHT[0], np.zeros(6)]
MAX_CHANGE_PER_FRAME = np.array([2.2, 1.5, 5, 0.5, 9, 9, 1.1, 1.1, 2.5, 2.5]) / CONTROL_RATE
FILTER_GAINS = (0.2, 0.35)  # of two low-pass filters in series; the second smooths the velocities

# Pelvis heights in m. A skill is a jump or a kick, which is never interrupted.
MIN_HEIGHT_TO_START_WALKING = 0.52
MIN_HEIGHT_TO_START_SKILL = 0.72
MIN_HEIGHT_IN_SKILL = 0.745
MIN_HEIGHT_AT_SPEED = 0.66  # above MAX_CROUCH_SPEED
MIN_HEIGHT_WHILE_STEPPING = 0.54

MAX_CROUCH_SPEED = 0.7  # m/s
MAX_STOPPING_SPEED = 0.3  # m/s: any faster, and the robot takes further steps
FIRST_STEP_DELAY_FRAMES = 9  # to shift the weight
SETTLING_FRAMES = 15  # the weight may still shift for this long after a step


class MotionPlan(NamedTuple):
    """Smooth trajectories (F, ...), and the swings. A weight runs from 0 to 1."""

    velocity: np.ndarray  # (F, 2) m/s: forward and lateral
    yaw_rate: np.ndarray  # rad/s
    height: np.ndarray  # m, of the pelvis
    height_offset: np.ndarray  # m: the bounce of a jog, or a jump
    walking_weight: np.ndarray
    sway_weight: np.ndarray  # how far the center of mass may follow the footsteps
    raise_weights: np.ndarray  # (F, 2), for each hand
    wave_weights: np.ndarray  # (F, 2)
    swings: list[Swing]


def get_min_height(is_in_skill: bool, speed: float, is_stepping: bool) -> float:
    if is_in_skill:
        return MIN_HEIGHT_IN_SKILL
    if speed > MAX_CROUCH_SPEED:
        return MIN_HEIGHT_AT_SPEED
    return MIN_HEIGHT_WHILE_STEPPING if is_stepping else 0


def plan_motion(captions: np.ndarray, rng: np.random.Generator) -> MotionPlan:
    """Follow captions (F,) as a body can: finish the current step or skill, and change smoothly."""
    leg_captions, arm_captions = zip(*map(split_caption, captions), strict=True)
    commands = sample_commands(leg_captions, rng)
    setpoints = np.empty((len(captions), len(INITIAL_SETPOINT)))
    height_offset = np.zeros(len(captions) + len(JUMP_VELOCITY))  # a last jump may overrun
    swings: list[Swing] = []

    setpoint = rate_limited = INITIAL_SETPOINT
    next_swing_frame = 0
    next_foot = 0
    remaining_steps = 0
    last_skill = ""
    skill_end_frame = 0
    for frame, caption in enumerate(leg_captions):
        speed = abs(setpoint[0])
        height = setpoint[3]
        is_in_skill = frame < skill_end_frame
        is_stepping = remaining_steps > 0
        is_walking = caption in GAITS and not is_in_skill and height > MIN_HEIGHT_TO_START_WALKING
        is_settling = SETTLING_FRAMES < frame < next_swing_frame + SETTLING_FRAMES
        is_shifting_weight = is_walking or is_stepping or is_settling or caption in KICKING_FOOT

        # Move the setpoint toward what the caption asks for.
        arm_command = ARM_COMMANDS[arm_captions[frame]]
        target = np.array([*commands[frame], is_walking, is_shifting_weight, *arm_command])
        if not is_walking:
            target[:3] = 0
        target[3] = max(target[3], get_min_height(is_in_skill, speed, is_stepping))
        change = FILTER_GAINS[0] * (target - rate_limited)
        rate_limited = rate_limited + change.clip(-MAX_CHANGE_PER_FRAME, MAX_CHANGE_PER_FRAME)
        setpoint = setpoint + FILTER_GAINS[1] * (rate_limited - setpoint)
        setpoints[frame] = setpoint

        # Start the next step or skill, once the previous one has ended.
        if is_walking and not is_stepping:
            next_swing_frame = max(next_swing_frame, frame + FIRST_STEP_DELAY_FRAMES)
            next_foot = 0
        if is_walking or speed > MAX_STOPPING_SPEED:
            remaining_steps = 2  # one more for each foot brings them side by side
        if frame < next_swing_frame:
            continue
        if remaining_steps:
            swing, offsets = plan_step(next_foot, frame, speed)
            swings.append(swing)
            next_swing_frame = frame + len(offsets)
            height_offset[frame:next_swing_frame] = offsets
            next_foot = 1 - next_foot
            remaining_steps -= 1
        elif caption in KICKING_FOOT and height > MIN_HEIGHT_TO_START_SKILL:
            # In a repeated kick, the weight is already on the other foot.
            is_repeat = frame == skill_end_frame and caption == last_skill
            start_frame = frame if is_repeat else frame + KICK_WEIGHT_SHIFT_FRAMES
            kick_swings, skill_end_frame = plan_kick(KICKING_FOOT[caption], start_frame)
            swings += kick_swings
            next_swing_frame = skill_end_frame
            last_skill = caption
        elif caption == "jump up" and height > MIN_HEIGHT_TO_START_SKILL:
            jump_swings, offsets = plan_jump(frame)
            swings += jump_swings
            next_swing_frame = skill_end_frame = frame + len(offsets)
            height_offset[frame:skill_end_frame] = offsets
            last_skill = caption

    return MotionPlan(
        velocity=setpoints[:, :2],
        yaw_rate=setpoints[:, 2],
        height=setpoints[:, 3],
        height_offset=height_offset[: len(captions)],
        walking_weight=setpoints[:, 4],
        sway_weight=setpoints[:, 5],
        raise_weights=setpoints[:, 6:8],
        wave_weights=setpoints[:, 8:10],
        swings=swings,
    )


# ---- Foot trajectories ---------------------------------------------------------------------------

STEP_ARC_EXPONENT = 0.85  # under 1, so that the foot leaves the floor steeply
KICK_ARC_EXPONENT = 2  # over 1, so that the knee rises before the shin extends


def compute_foot_trajectories(
    base_path: np.ndarray, half_width: np.ndarray, swings: list[Swing]
) -> np.ndarray:
    """Both feet (F, 2, 4) as x, y, yaw and height, along a base_path (F, 3) of x, y and yaw.

    A foot lands half_width (F,) to the side of where the base will be at mid-stance.
    """
    frame_count = len(base_path)
    offsets = np.zeros((frame_count, 2, 4))
    offsets[..., 1] = half_width[:, None] * (1, -1)
    on_floor = np.c_[base_path, np.zeros(frame_count)]
    footholds = rotations.rotate_by_yaw(offsets, base_path[:, 2]) + on_floor[:, None]

    feet = np.repeat(footholds[:1], frame_count, axis=0)
    for swing in swings:
        trajectory = feet[swing.start_frame :, swing.foot]  # a view, to the end of the clip
        if not len(trajectory):
            continue
        mid_stance = swing.start_frame + swing.frame_count + round(swing.stance_frames / 2)
        foothold = footholds[min(mid_stance, frame_count - 1), swing.foot]
        phase = np.minimum(np.arange(len(trajectory)) / swing.frame_count, 1)
        trajectory += (foothold - trajectory[0]) * (1 - np.cos(np.pi * phase))[:, None] / 2

        arc = np.sin(np.pi * phase).clip(min=0)
        arc = arc ** (KICK_ARC_EXPONENT if swing.kick_reach else STEP_ARC_EXPONENT)
        forward = (np.cos(foothold[2]), np.sin(foothold[2]))
        trajectory[:, :2] += swing.kick_reach * arc[:, None] * forward
        trajectory[:, 3] = swing.height * arc
    return feet
