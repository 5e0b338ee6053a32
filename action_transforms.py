"""Delta actions: a network learns each action as its difference from a reference.

An absolute joint target is mostly the current pose, which leaves little of the loss for the motion.
So, as in openpi, the reference is subtracted before training and added back after sampling.

Shapes: B batch, H steps in a chunk, A action dimensions, S state dimensions, N samples,
        K columns.
Needs:  numpy; no sibling files. It takes tensors, but does not import torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

ANGLE_PERIODS = (2 * np.pi, 360.0)  # radians and degrees
MIN_ANGLE_SPAN = 0.97  # of a period; a column that wraps has values near both ends of its interval


def select_positions(state: np.ndarray, position_targets: Sequence[int | None]) -> np.ndarray:
    """(..., A): the state column that each action is a target for, or 0 if it has none."""
    is_position = [index is not None for index in position_targets]
    positions = np.zeros((*state.shape[:-1], len(position_targets)), state.dtype)
    positions[..., is_position] = state[..., [i for i in position_targets if i is not None]]
    return positions


@dataclass(frozen=True)
class DeltaActions:
    """The reference is the measured state, the previous action, or an extrapolated trajectory."""

    state_dim: int  # S
    # For each action, the state column that it is a target for. With None, it stays absolute.
    position_targets: tuple[int | None, ...]
    from_previous_action: bool = False
    extrapolation: list[list[float]] | None = None  # (S, H A): a trajectory's reference is state @
    # (A,) each, if an action is an angle that wraps around. Its deltas take the short way,
    # and its actions are returned in the data's interval.
    periods: Sequence[float] = ()
    delta_centers: Sequence[float] = ()
    action_centers: Sequence[float] = ()
    # (S,) each, if the network also gets the state's change since the previous step.
    max_state_change: Sequence[float] = ()  # a larger one counts as unknown
    state_periods: Sequence[float] = ()

    @property
    def network_state_dim(self) -> int:
        """How many columns of what build_input() returns are for the network."""
        change_dim = self.state_dim + 1 if self.max_state_change else 0
        return self.state_dim + change_dim + self.from_previous_action

    @property
    def input_dim(self) -> int:
        """The width of what build_input() returns."""
        reference_dim = len(self.position_targets) if self.from_previous_action else 0
        return self.network_state_dim + reference_dim

    @property
    def has_position_targets(self) -> bool:
        return any(index is not None for index in self.position_targets)

    @property
    def state_indices(self) -> list[int]:
        """`position_targets` as an index. The column of an absolute action is arbitrary."""
        return [index or 0 for index in self.position_targets]

    def build_input(
        self, state: np.ndarray, previous_state: np.ndarray, previous_action: np.ndarray
    ) -> np.ndarray:
        """A model's `state` argument. A previous state (B, S) or action (B, A) is NaN if unknown.

        columns                   present with          if unknown
        state                     always
        its change, and 1         max_state_change      zeros, and 0
        1, and previous action    from_previous_action  0, and the measured positions

        The network never gets the previous action, so it cannot learn to copy it.
        """
        columns = [state]
        if self.max_state_change:
            change = wrap_angles(state - previous_state, np.array(self.state_periods))
            is_known = (np.abs(change) <= self.max_state_change).all(1, keepdims=True)
            columns += [np.where(is_known, change, 0), is_known]
        if self.from_previous_action:
            is_known = ~np.isnan(previous_action).any(1, keepdims=True)
            columns += [is_known, np.where(is_known, previous_action, state[:, self.state_indices])]
        return np.concatenate(columns, axis=1)

    def compute_reference(self, state: Tensor) -> Tensor:
        """(B, 1 or H, A), from what build_input() returned."""
        if self.extrapolation is not None:
            # Not a matrix product, which mixed precision would round to bfloat16.
            steps = (state[:, :, None] * state.new_tensor(self.extrapolation)).sum(1)
            return steps.unflatten(1, (-1, 2))
        if not self.has_position_targets:  # there may be no state
            return state.new_zeros(())
        if self.from_previous_action:
            positions = state[:, self.network_state_dim :]
        else:
            positions = state[:, self.state_indices]
        is_position = state.new_tensor([index is not None for index in self.position_targets])
        return (positions * is_position)[:, None]

    def wrap_angles(self, values: Tensor, centers: Sequence[float]) -> Tensor:
        """The function wrap_angles() below, for a tensor (B, H, A)."""
        if not self.periods:
            return values
        frequencies = values.new_tensor([1 / period if period else 0 for period in self.periods])
        turns = ((values - values.new_tensor(centers)) * frequencies).round()
        return values - turns * values.new_tensor(self.periods)

    def to_delta(self, actions: Tensor, state: Tensor) -> Tensor:
        return self.wrap_angles(actions - self.compute_reference(state), self.delta_centers)

    def to_absolute(self, deltas: Tensor, state: Tensor) -> Tensor:
        return self.wrap_angles(deltas + self.compute_reference(state), self.action_centers)


# ---- Angles that wrap around ---------------------------------------------------------------------
# A roll may go from 3.14 to -3.14 in one small step. A column's period is 0 unless it does so.


def wrap_angles(
    values: np.ndarray, periods: np.ndarray, centers: np.ndarray | float = 0.0
) -> np.ndarray:
    """Add whole turns to the angles in `values` (..., K) to bring them nearest to `centers`."""
    if not periods.any():
        return values
    turns = np.round((values - centers) / np.where(periods, periods, np.inf))
    return (values - periods * np.nan_to_num(turns)).astype(values.dtype)


def find_periods(values: np.ndarray, episode_indices: np.ndarray) -> np.ndarray:
    """(K,): the period of each column of `values` (N, K) that wraps around within an episode."""
    steps = np.abs(np.diff(values, axis=0))[np.diff(episode_indices) == 0]
    spans = np.ptp(values, axis=0)
    periods = np.zeros(values.shape[1])
    for period in ANGLE_PERIODS:
        is_small = steps < period / 4
        is_wrap = steps > period * 3 / 4
        has_span = (MIN_ANGLE_SPAN * period < spans) & (spans < period / MIN_ANGLE_SPAN)
        # A command may also switch between extremes. It then takes no small steps, or any steps.
        has_small_steps = (is_small & (steps > 0)).any(0)
        has_mostly_wraps = is_wrap.sum(0) > (~is_small & ~is_wrap).sum(0)
        periods[has_span & has_small_steps & has_mostly_wraps] = period
    return periods


def compute_circular_means(values: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """(K,): the mean direction of each angle in `values` (N, K), and 0 for other columns."""
    phases = 2 * np.pi * values / np.where(periods, periods, np.inf)
    return np.arctan2(np.sin(phases).mean(0), np.cos(phases).mean(0)) * periods / (2 * np.pi)


def find_interval_centers(low: np.ndarray, high: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """(K,): 0 for angles that are given from -π to π, π for those from 0 to 2π, and so on."""
    return np.round((low + high) / np.where(periods, periods, np.inf)) * periods / 2
