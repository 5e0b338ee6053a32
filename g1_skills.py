"""Classify a G1's motion as one caption, by thresholds on its kinematics.

A run passes a skill only if it is classified as that skill. A motion gets exactly one caption, so
no threshold can accept another skill by mistake.

Shapes: F frames, S state dimensions. Lengths are in m, speeds in m/s and yaw rates in rad/s.
Needs:  numpy; captions.py, g1_state.py and what it needs.
"""

import numpy as np

import g1_state
from captions import join_caption

UNCLASSIFIED = "something else"
# The state entries that a velocity or height target controls.
GUIDED_STATE_INDICES = [
    g1_state.FORWARD_VELOCITY,
    g1_state.LATERAL_VELOCITY,
    g1_state.YAW_RATE,
    g1_state.HEIGHT,
]

MIN_SWING_COUNT = 4  # two full cycles of a foot or a hand
MIN_STEP_HEIGHT = 0.02  # a foot below this counts as planted
MIN_JUMP_HEIGHT = 0.08  # of both feet at once
MIN_KICK_HEIGHT = 0.25
MIN_KICK_REACH = 0.3  # ahead of the pelvis, which excludes a knee lift
MIN_WAVE_AMPLITUDE = 0.15  # sideways
MIN_WAVE_HEIGHT = -0.05  # of the hand's lowest point, above its shoulder
MIN_RAISE_HEIGHT = 0.2  # likewise


def count_swings(values: np.ndarray, amplitude: float) -> int:
    """How often `values` (F,) move by at least `amplitude`, in alternating directions."""
    swing_count = 0
    direction = 0  # of the latest swing: 1 is up and -1 is down
    low = high = values[0]
    for value in values:
        low = min(low, value)
        high = max(high, value)
        if direction <= 0 and value - low >= amplitude:
            swing_count += 1
            direction = 1
            high = value
        elif direction >= 0 and high - value >= amplitude:
            swing_count += 1
            direction = -1
            low = value
    return swing_count


def get_body_positions(states: np.ndarray) -> np.ndarray:
    """(F, 30, 3), in the heading frame."""
    return states[:, g1_state.BODY_POSITIONS].reshape(-1, g1_state.BODY_COUNT, 3)


def classify_legs(states: np.ndarray, foot_clearance: np.ndarray) -> str:
    """The first leg caption whose criterion holds."""
    forward, lateral, yaw_rate, height = states[:, GUIDED_STATE_INDICES].mean(0)
    speed = np.hypot(forward, lateral)
    foot_reach = get_body_positions(states)[:, g1_state.FEET, 0]
    is_kicking = (foot_clearance >= MIN_KICK_HEIGHT) & (foot_reach > MIN_KICK_REACH)  # (F, 2)
    kicks_left, kicks_right = is_kicking.any(0)
    step_count = min(count_swings(foot, MIN_STEP_HEIGHT) for foot in foot_clearance.T)

    is_in_place = speed < 0.3
    is_steady = speed < 0.05 and np.ptp(states[:, g1_state.HEIGHT]) < 0.12
    is_planted = is_steady and foot_clearance.max() < MIN_STEP_HEIGHT
    is_stepping = step_count >= MIN_SWING_COUNT
    is_straight = is_stepping and abs(yaw_rate) < 0.3
    is_upright = is_straight and height > 0.72
    is_lengthwise = is_upright and abs(lateral) < max(0.12, 0.25 * abs(forward))
    is_sideways = is_upright and abs(forward) < 0.5 * abs(lateral)
    # Each band of speed or height surrounds that of the caption's generated clips.
    criteria = {
        "jump up": is_in_place and foot_clearance.min(1).max() >= MIN_JUMP_HEIGHT,
        "kick": is_in_place and kicks_right and not kicks_left,
        "kick left foot": is_in_place and kicks_left and not kicks_right,
        "stand": is_planted and height > 0.70,
        "squat down": is_planted and 0.50 <= height < 0.62,
        "get down": is_planted and height < 0.50,
        "run": is_straight and forward > 1.9,
        "jog": is_straight and 1.15 <= forward <= 1.8,
        "walk fast": is_lengthwise and 0.8 < forward < 1.15,
        "walk": is_lengthwise and 0.45 <= forward <= 0.8,
        "walk slowly": is_lengthwise and 0.15 < forward < 0.45,
        "walk backward": is_lengthwise and forward < -0.15,
        "walk left": is_sideways and lateral > 0.15,
        "walk right": is_sideways and lateral < -0.15,
        "turn left": is_stepping and is_in_place and yaw_rate > 0.4,
        "turn right": is_stepping and is_in_place and yaw_rate < -0.4,
        "march in place": is_upright and speed < 0.12,
        "crouch walk": is_straight and height < 0.70 and forward > 0.15,
    }
    return next((caption for caption, is_met in criteria.items() if is_met), UNCLASSIFIED)


def classify_hand(offsets: np.ndarray) -> str:
    """Returns "wave", "raise" or "", from a hand's offsets (F, 3) from its shoulder."""
    min_height = offsets[:, 2].min()
    swing_count = count_swings(offsets[:, 1], MIN_WAVE_AMPLITUDE)
    if min_height > MIN_WAVE_HEIGHT and swing_count >= MIN_SWING_COUNT:
        return "wave"
    return "raise" if min_height > MIN_RAISE_HEIGHT else ""


def classify_arms(states: np.ndarray) -> str:
    """The arm caption, which is "" if both arms are at rest."""
    positions = get_body_positions(states)
    offsets = positions[:, g1_state.HANDS] - positions[:, g1_state.SHOULDERS]  # (F, 2, 3)
    left = classify_hand(offsets[:, 0])
    right = classify_hand(offsets[:, 1])
    if left and right:
        return f"{left} both hands" if left == right else UNCLASSIFIED
    if left:
        return f"{left} left hand"
    return "raise hand" if right == "raise" else right


def classify_motion(states: np.ndarray, foot_clearance: np.ndarray) -> str:
    """The caption of one robot's states (F, S) and foot clearances (F, 2)."""
    return join_caption(classify_legs(states, foot_clearance), classify_arms(states))
