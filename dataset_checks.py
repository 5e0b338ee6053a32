"""Check episodes' values for mixed units, for duplicates, and for position targets.

Shapes: N steps, S state dimensions, A action dimensions, K = S + A columns.
Needs:  numpy; robot_data.py and what it needs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from dataset_metadata import DatasetFeatures
from errors import InputError, warn
from file_io import hash_arrays
from robot_data import Episode

# Each factor, and the magnitude that a moving joint at least reaches before that conversion.
UNIT_CONVERSIONS = (
    (180 / np.pi, 0.3),  # radians to degrees
    (100, 0.3),  # a fraction to percent
    (1000, 0.02),  # m to mm
)
MIN_RANGE_OVERLAP = 0.7  # intersection over union of two ranges, after such a conversion
MIN_UNIT_RATIO = 10  # of magnitudes, in most columns; two tasks for one robot differ by less
MIN_SUSPECT_RATIO = 20  # of magnitudes, in one column; an idle joint can cause this too
MAX_COMPRESSION_ERROR = 4  # mean pixel difference, of 255, between two encodings of a frame


# ---- Units ---------------------------------------------------------------------------------------


def compute_ranges(episodes: Sequence[Episode]) -> np.ndarray:
    """(K, 2): each column's minimum and maximum."""
    values = np.concatenate([np.hstack([episode.states, episode.actions]) for episode in episodes])
    return np.stack([values.min(0), values.max(0)], axis=1).astype(float)


def is_unit_conversion(small_range: np.ndarray, large_range: np.ndarray) -> bool:
    """Whether a common factor maps one range (2,) onto the other."""
    for factor, min_magnitude in UNIT_CONVERSIONS:
        if np.abs(small_range).max() < min_magnitude:
            continue
        lows, highs = np.stack([factor * small_range, large_range], axis=1)
        if highs.min() - lows.max() > MIN_RANGE_OVERLAP * (highs.max() - lows.min()):
            return True
    return False


def require_same_units(groups: Mapping[str, Sequence[Episode]], features: DatasetFeatures) -> None:
    """Raise InputError if a named group of episodes has other units than the first group."""
    names = [f"the state column {name}" for name in features.state_names]
    names += [f"the action {name}" for name in features.action_names]
    (first_name, first_episodes), *other_groups = groups.items()
    for name, episodes in other_groups:
        ranges = np.stack([compute_ranges(first_episodes), compute_ranges(episodes)])  # (2, K, 2)
        columns = np.flatnonzero(np.ptp(ranges, axis=2).all(0))  # a constant shows no unit
        magnitudes = np.abs(ranges[:, columns]).max(2)
        log_ratios = np.log(magnitudes[0] / magnitudes[1])
        # An idle arm changes at most half of the columns, and other units change more.
        is_large = np.abs(log_ratios) > np.log(MIN_UNIT_RATIO)
        is_widespread = abs(np.sign(log_ratios[is_large]).sum()) > len(columns) / 2
        for column, log_ratio in zip(columns[is_large], log_ratios[is_large], strict=True):
            first, second = ranges[:, column]
            message = (
                f"{names[column]} runs from {first[0]:.3g} to {first[1]:.3g} in {first_name}, "
                f"but from {second[0]:.3g} to {second[1]:.3g} in {name}"
            )
            is_converted = is_unit_conversion(first, second) or is_unit_conversion(second, first)
            if is_widespread or is_converted:
                raise InputError(f"{message}; convert them to the same units")
            if abs(log_ratio) > np.log(MIN_SUSPECT_RATIO):
                warn(f"{message}; check that the units are the same")


def group_by_magnitude(episodes: Mapping[int, Episode]) -> list[list[int]]:
    """The episode indices as one group, or as two if their magnitudes differ as two units do."""
    magnitudes = {
        index: float(np.median(np.abs(compute_ranges([episode])).max(1)))
        for index, episode in episodes.items()
    }
    indices = sorted(filter(magnitudes.get, episodes), key=magnitudes.__getitem__)
    for count in range(2, len(indices) - 1):  # a single episode may just be idle
        if magnitudes[indices[count]] > MIN_UNIT_RATIO * magnitudes[indices[count - 1]]:
            return [sorted(indices[:count]), sorted(indices[count:])]
    return [list(episodes)]


# ---- Duplicates ----------------------------------------------------------------------------------


def have_same_images(first: Episode, second: Episode) -> bool:
    """Whether two episodes' frames differ only as two lossy encodings of one video do."""
    if first.frames.shape != second.frames.shape:
        return False
    return not first.frames.size or all(
        np.abs(frame.astype(np.int16) - other_frame).mean() <= MAX_COMPRESSION_ERROR
        for frame, other_frame in zip(first.frames, second.frames, strict=True)
    )


def find_duplicates(episodes: Sequence[Episode]) -> dict[int, int]:
    """The index of each episode that repeats an earlier one entirely, and of that one."""
    duplicates = {}
    originals: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, episode in enumerate(episodes):
        candidates = originals[hash_arrays([episode.states, episode.actions]), *episode.prompts]
        matches = (other for other in candidates if have_same_images(episodes[other], episode))
        original = next(matches, None)
        if original is None:
            candidates.append(index)
        else:
            duplicates[index] = original
    return duplicates


# ---- Position targets ----------------------------------------------------------------------------
# Any other action is a command: an increment, a velocity, or a gripper's open or close.

STEP_STRIDE = 3  # neighboring steps say the same
MAX_TRACKING_ERROR = 0.75  # of the action's own spread
MAX_IDLE_OFFSET = 0.1  # of an idle joint's position, or of a moving joint's spread
MAX_SPREAD_RATIO = 3  # between a target and its joint, if they have the same unit
MIN_CORRELATION = 0.5
FULL_TURNS = (2 * np.pi, 360)

type PositionTargets = tuple[int | None, ...]  # for each action, a state index or None


def compute_spread(values: np.ndarray) -> float:
    """The mean absolute deviation from the median."""
    return float(np.abs(values - np.median(values)).mean())


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    if not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def compute_tracking_error(action: np.ndarray, state: np.ndarray) -> float:
    """The mean of |action - state|, modulo a turn if both span one, as an angle that wraps does."""
    difference = action - state
    for turn in FULL_TURNS:
        if np.allclose([np.ptp(action), np.ptp(state)], turn, rtol=0.05):
            difference = (difference + turn / 2) % turn - turn / 2
    return float(np.abs(difference).mean())


def is_offset_target(
    action: np.ndarray, state: np.ndarray, next_state: np.ndarray, typical_spread: float
) -> bool:
    """Whether an action (N,) is a target for a joint that moves less than it sags or is blocked.

    `typical_spread` is that of the actions which clearly are targets, and 0 if there are none.
    """
    error = compute_tracking_error(action, state)
    if error <= MAX_IDLE_OFFSET * np.abs(action).mean():
        return True
    if not np.ptp(action):
        return error <= MAX_IDLE_OFFSET * typical_spread
    low_spread, high_spread = sorted([compute_spread(action), compute_spread(state)])
    if error > typical_spread or high_spread > MAX_SPREAD_RATIO * low_spread:
        return False
    position_correlation = compute_correlation(action, next_state)
    increment_correlation = compute_correlation(action, next_state - state)
    is_inverted = position_correlation < -MIN_CORRELATION
    is_increment = increment_correlation > max(position_correlation, MIN_CORRELATION)
    return not is_inverted and not is_increment


def detect_position_targets(
    episodes: Sequence[Episode], features: DatasetFeatures, robot_columns: Sequence[int]
) -> PositionTargets:
    """An action is a target if it stays clearly nearer to a state column than to its own median.

    Only `robot_columns` of the state are tried and, if any has the action's name, only those.
    """
    actions = np.concatenate([episode.actions[::STEP_STRIDE] for episode in episodes]).T  # (A, N)
    states = np.concatenate([episode.states[::STEP_STRIDE] for episode in episodes]).T  # (S, N)
    shifted = (np.vstack([episode.states[1:], episode.states[-1:]]) for episode in episodes)
    next_states = np.concatenate([values[::STEP_STRIDE] for values in shifted]).T

    targets = {}
    unconfirmed = {}  # named like a state column, but not clearly nearer to it
    for index, (name, action) in enumerate(zip(features.action_names, actions, strict=True)):
        namesakes = [column for column in robot_columns if features.state_names[column] == name]
        errors = {
            column: compute_tracking_error(action, states[column])
            for column in namesakes or robot_columns
        }
        if not errors:
            continue
        column = min(errors, key=errors.__getitem__)
        if errors[column] < MAX_TRACKING_ERROR * compute_spread(action):
            targets[index] = column
        elif namesakes:
            unconfirmed[index] = column

    typical_spread = float(np.mean([compute_spread(actions[index]) for index in targets] or 0))
    for index, column in unconfirmed.items():
        if is_offset_target(actions[index], states[column], next_states[column], typical_spread):
            targets[index] = column
    return tuple(targets.get(index) for index in range(len(actions)))


def parse_position_targets(text: str, features: DatasetFeatures) -> PositionTargets:
    """--positions: `none`, `all`, or a state index or "-" for each action, such as 0,1,2,-."""
    action_dim = len(features.action_names)
    state_dim = len(features.state_names)
    presets = {"none": ["-"] * action_dim, "all": [str(index) for index in range(action_dim)]}
    items = presets.get(text) or text.split(",")
    choices = {"-": None} | {str(index): index for index in range(state_dim)}
    if len(items) != action_dim or any(item not in choices for item in items):
        raise InputError(
            f"--positions {text}: expected auto, none, all, or for each of the {action_dim} "
            f"actions either - or the index of one of the {state_dim} state columns, from 0"
        )
    return tuple(choices[item] for item in items)
