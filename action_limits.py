"""Keep a robot within what its demonstrations did, whatever the network outputs.

A position target stays near the measured position (its lead), near the previous target (its step)
and within the demonstrated range. A state far outside the demonstrated range is an error.

Shapes: B robots, K steps of a chunk, N samples, S state dimensions, A action dimensions.
        A state or a previous action is NaN where it is unknown.
Needs:  numpy; action_transforms.py, dataset_metadata.py, errors.py.
"""

from collections.abc import Sequence

import numpy as np

from action_transforms import (
    DeltaActions,
    compute_circular_means,
    find_interval_centers,
    select_positions,
    wrap_angles,
)
from dataset_metadata import DatasetMetadata, SafetyLimits
from errors import InputError

LEAD_MARGIN = 1.25  # times the demonstrated lead, so that a slightly heavier load still moves
DISPLACEMENT_FACTOR = 2  # times the permitted lead; only an external force causes that much
MIN_EPISODES_FOR_OUTLIER = 10  # among fewer, an extreme episode may be the only one of its task
MIN_STATE_TOLERANCE = 0.1  # of the median column's range, for a column that hardly moved
# As fractions of a joint's range. The minima let a joint that hardly moved hold its position.
RETURN_STEP = 0.01  # a target outside the range moves this far toward it in each step
MIN_STEP = 0.002
MIN_LEAD = 0.01
DEFAULT_LAG = 0.1  # where the lead is unknown, a joint this far from its target is lagging

# ---- Measuring the demonstrations ----------------------------------------------------------------


def find_extremes(values: np.ndarray, episode_indices: np.ndarray) -> np.ndarray:
    """(A,): the largest magnitudes in (N, A) that two episodes reach. One may have a glitch."""
    episodes, rows = np.unique(episode_indices, return_inverse=True)
    maxima = np.zeros((len(episodes), values.shape[1]))
    np.maximum.at(maxima, rows, np.abs(values))
    maxima.sort(axis=0)
    return maxima[-2] if len(episodes) >= MIN_EPISODES_FOR_OUTLIER else maxima[-1]


def compute_limits(
    states: np.ndarray,  # (N, S)
    actions: np.ndarray,  # (N, A)
    previous_actions: np.ndarray,  # (N, A)
    episode_indices: np.ndarray,  # (N,)
    position_targets: Sequence[int | None],
    state_periods: np.ndarray,  # (S,), 0 unless a column wraps around
) -> SafetyLimits:
    periods = select_positions(state_periods, position_targets)
    leads = wrap_angles(actions - select_positions(states, position_targets), periods)
    steps = np.nan_to_num(wrap_angles(actions - previous_actions, periods))
    max_step = find_extremes(steps, episode_indices)
    # Where the recorded action equals the state, a robot still needs one step of lead to move.
    max_lead = np.maximum(find_extremes(leads, episode_indices), max_step)
    states = wrap_angles(states, state_periods, compute_circular_means(states, state_periods))

    def list_for_targets(values: np.ndarray) -> list[float | None]:
        pairs = zip(values.tolist(), position_targets, strict=True)
        return [None if index is None else value for value, index in pairs]

    return SafetyLimits(
        state_low=states.min(0).tolist(),
        state_high=states.max(0).tolist(),
        state_periods=state_periods.tolist(),
        position_targets=list(position_targets),
        max_lead=list_for_targets(max_lead),
        max_step=list_for_targets(max_step),
    )


# ---- Enforcing the limits ------------------------------------------------------------------------


def fill_missing(values: Sequence[float | None] | None, size: int, default: float) -> np.ndarray:
    """(size,) float32, with `default` for each None, or for all if there are no values."""
    values = values or [None] * size
    return np.array([default if value is None else value for value in values], np.float32)


def clip_known(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """np.clip(), except that a bound of NaN does not apply."""
    return np.fmin(np.fmax(values, low), high)


class StateRange:
    """The demonstrated range of each state column."""

    def __init__(self, limits: SafetyLimits, names: Sequence[str]) -> None:
        self.names = names
        self.low = fill_missing(limits.state_low, len(names), -np.inf)
        self.high = fill_missing(limits.state_high, len(names), np.inf)
        self.periods = fill_missing(limits.state_periods, len(names), 0)
        self.widths = self.high - self.low

        is_constant = np.isclose(self.low, self.high)
        varying_widths = self.widths[~is_constant & np.isfinite(self.widths)]
        median_width = np.median(varying_widths) if varying_widths.size else 0
        tolerances = np.maximum(self.widths, MIN_STATE_TOLERANCE * median_width)
        self.tolerances = np.where(is_constant, np.inf, tolerances)  # clip() hides its value

    def unwrap(self, state: np.ndarray) -> np.ndarray:
        """Shift angles toward their range, by one turn at most: more suggests another unit."""
        if not self.periods.any():
            return state
        shift = wrap_angles(state, self.periods, (self.low + self.high) / 2) - state
        return state + shift.clip(-self.periods, self.periods)

    def compute_excess(self, state: np.ndarray) -> np.ndarray:
        """(B, S): how far each value is outside its range."""
        unwrapped = self.unwrap(state)
        return np.abs(unwrapped - unwrapped.clip(self.low, self.high))

    def check(self, state: np.ndarray) -> None:
        """Raise InputError for a value that is outside its range by more than the range's width."""
        is_far = self.compute_excess(state) > self.tolerances
        if not is_far.any():
            return
        row, column = np.argwhere(is_far)[0].tolist()
        robot = f" of robot {row}" if len(state) > 1 else ""
        raise InputError(
            f"{self.names[column]}{robot} is {state[row, column]:g}, far outside its training "
            f"range, {self.low[column]:.4g} to {self.high[column]:.4g}; check the state's units "
            "and calibration"
        )

    def clip(self, state: np.ndarray) -> np.ndarray:
        """Bound the columns that hardly moved, whose noise the normalizer would amplify."""
        unwrapped = self.unwrap(state)
        clipped = unwrapped.clip(self.low - self.widths, self.high + self.widths)
        return np.where(clipped == unwrapped, state, clipped)


class Limiter:
    """A model's limits as arrays (A,). One that is unknown or does not apply is infinite."""

    def __init__(self, metadata: DatasetMetadata, model_state_dim: int, action_dim: int) -> None:
        limits = metadata.limits or SafetyLimits()
        self.position_targets = limits.position_targets or [None] * action_dim
        self.is_position = np.array([index is not None for index in self.position_targets])
        if not model_state_dim and not self.is_position.any():
            limits = SafetyLimits()  # nothing uses the state
        self.model_state_dim = model_state_dim  # 0 if only the limits use the state
        self.state_dim = len(limits.state_low) or model_state_dim
        names = metadata.features.state_names if metadata.features else ()
        names = names or tuple(f"state[{index}]" for index in range(self.state_dim))
        self.state_range = StateRange(limits, names[: self.state_dim])

        # An angle that wraps around has no ends.
        low = fill_missing(metadata.action_low, action_dim, -np.inf)
        high = fill_missing(metadata.action_high, action_dim, np.inf)
        self.periods = select_positions(self.state_range.periods, self.position_targets)
        self.action_low = np.where(self.periods, -np.inf, low)
        self.action_high = np.where(self.periods, np.inf, high)
        low = np.nan_to_num(low, neginf=0)
        high = np.nan_to_num(high, posinf=0)
        self.interval_centers = find_interval_centers(low, high, self.periods)

        # A joint that was constant takes the smallest range of a joint that moved.
        moving_ranges = (high - low)[self.is_position & ~np.isclose(low, high)]
        ranges = np.maximum(high - low, moving_ranges.min() if moving_ranges.size else 0)
        ranges = np.where(self.is_position, ranges, np.inf)
        lead = np.maximum(fill_missing(limits.max_lead, action_dim, np.inf), MIN_LEAD * ranges)
        step = np.maximum(fill_missing(limits.max_step, action_dim, np.inf), MIN_STEP * ranges)
        self.max_lead = LEAD_MARGIN * lead
        self.max_lag = np.where(np.isfinite(lead), lead, DEFAULT_LAG * ranges)
        self.max_step = step
        self.return_step = RETURN_STEP * ranges

    def compute_lags(self, state: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """(B, A): how far each joint is from its previous target."""
        positions = select_positions(state, self.position_targets)
        return np.abs(wrap_angles(previous_action - positions, self.periods))

    def find_displaced(self, state: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """(B,): which robots were moved far from their previous targets, such as by hand."""
        lags = self.compute_lags(state, previous_action)
        return (lags > DISPLACEMENT_FACTOR * self.max_lead).any(1)

    def forget_if_displaced(self, state: np.ndarray, previous_action: np.ndarray) -> np.ndarray:
        """The previous action, made unknown for a displaced robot."""
        is_displaced = self.find_displaced(state, previous_action)
        return np.where(is_displaced[:, None], np.nan, previous_action)

    def build_state_input(
        self,
        transform: DeltaActions | None,
        state: np.ndarray,
        previous_state: np.ndarray,
        previous_action: np.ndarray,
    ) -> np.ndarray:
        """A model's `state` argument. A robot that lags has its state as the reference."""
        is_lagging = (self.compute_lags(state, previous_action) > self.max_lag).any(1)
        previous_action = np.where(is_lagging[:, None], np.nan, previous_action)
        state = self.state_range.clip(state)[:, : self.model_state_dim]
        previous_state = self.state_range.clip(previous_state)[:, : self.model_state_dim]
        return transform.build_input(state, previous_state, previous_action) if transform else state

    def limit_actions(
        self, actions: np.ndarray, state: np.ndarray, previous_action: np.ndarray
    ) -> np.ndarray:
        """The nearest actions (B, K, A) that are safe from this state (B, S) on."""
        if not self.is_position.any():
            return actions.clip(self.action_low, self.action_high)
        positions = select_positions(state, self.position_targets)
        centers = np.where(np.isnan(positions), actions[:, 0], positions)
        actions = wrap_angles(actions, self.periods, centers[:, None])
        target = wrap_angles(previous_action, self.periods, centers)

        # From outside the range, clipping would be a jump. So the bounds close in step by step.
        excess = select_positions(self.state_range.compute_excess(state), self.position_targets)
        start = np.where(excess > 0, positions, positions.clip(self.action_low, self.action_high))
        start = np.where(np.isnan(target), start, target)[:, None]
        travel = np.arange(1, actions.shape[1] + 1)[:, None] * self.return_step
        low = np.fmin(self.action_low, start + travel)
        high = np.fmax(self.action_high, start - travel)
        actions = actions.clip(low, high).astype(np.float32)

        for step in range(actions.shape[1]):
            target = clip_known(actions[:, step], target - self.max_step, target + self.max_step)
            if step == 0:  # later positions are not measured yet
                target = clip_known(target, positions - self.max_lead, positions + self.max_lead)
            actions[:, step] = target
        return wrap_angles(actions, self.periods, self.interval_centers)
