"""Continue a .mt script, by repeating its cycle or with a network's predictions.

Five rows of history cannot show a cycle of forty, so the default searches the script for a period.

Run:    python actpred.py --extend SCRIPT.mt [--rows 20] [--checkpoint actpred]
Shapes: F rows, A columns.
Needs:  plots.py, runs.py, servo_data.py and what they need.
"""

import argparse
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

import mt_parser
import plots
import runs
import servo_data
from errors import add_error_context, warn
from file_io import write_atomically
from mt_parser import Script

MAX_NEW_ROWS = 100_000
MAX_SEARCHED_ROWS = 4000  # the search for a period is quadratic
MAX_PLOTTED_ROWS = 300  # on each side of the script's end
MAX_ERROR_RATIO = 0.6  # copying a period must have less than this error, against holding still
MIN_MATCHING_ROWS = 3  # fewer could match by chance
MIN_DRIFT_ROWS = 4  # that must show the same change, for it to count as drift
MAX_COMPARED_PERIODS = 5  # the latest ones, among which each new row is chosen
TOLERANCE = 1e-4  # in script units; covers float32 rounding


class Cycle(NamedTuple):
    period: int  # rows
    matching_row_count: int  # final rows of the script that repeat the row one period earlier
    drift: np.ndarray  # (A,): what each period adds to a column that is a ramp


class Predictor(Protocol):
    """actpred.ActionPredictorInference."""

    columns: list[str]
    history_length: int

    def predict(self, image: None, history: np.ndarray) -> np.ndarray: ...


def estimate_drift(changes: np.ndarray, period: int) -> np.ndarray:
    """Each column's change over a period (A,), where it is constant, and otherwise 0."""
    recent_changes = changes[: max(period, MIN_DRIFT_ROWS)]
    is_constant = np.ptp(recent_changes, axis=0) < TOLERANCE
    return np.where(is_constant & (len(recent_changes) >= MIN_DRIFT_ROWS), changes[0], 0)


def find_cycle(rows: np.ndarray) -> Cycle | None:
    """The period that best predicts the end of `rows` (F, A). It must occur 1.5 times or more."""
    rows = rows[-MAX_SEARCHED_ROWS:].astype(float)
    scale = np.abs(rows - np.median(rows, axis=0)).mean(0).clip(min=1)  # columns differ in unit
    rows = rows[::-1]  # from here on, the latest row is first
    hold_errors = (np.abs(rows[:-1] - rows[1:]) / scale).sum(1)

    best_cycle = None
    best_score = 0.0
    for period in range(1, 2 * len(rows) // 3 + 1):
        changes = rows[:-period] - rows[period:]
        drift = estimate_drift(changes, period)
        copy_errors = (np.abs(changes - drift) / scale).sum(1)
        # scores[i] is the error that copying saves over the last i + 1 rows.
        scores = np.cumsum(MAX_ERROR_RATIO * hold_errors[: len(changes)] - copy_errors)
        scores[: max(period // 2, MIN_MATCHING_ROWS) - 1] = 0
        if scores.max() > best_score + 1e-9:  # on a tie, keep the shorter period
            best_cycle = Cycle(period, int(scores.argmax()) + 1, drift)
            best_score = scores.max()
    return best_cycle


def repeat_cycle(rows: np.ndarray, cycle: Cycle, row_count: int) -> np.ndarray:
    """The next rows. Each is the medoid of its phase, so a one-off final step is not copied."""
    period = cycle.period
    next_period = []
    for phase in range(period):
        distances_from_end = np.arange(
            period - phase, cycle.matching_row_count + period + 1, period
        )
        candidates = rows[-distances_from_end[:MAX_COMPARED_PERIODS]]
        periods_ago = np.arange(1, len(candidates) + 1)
        candidates = candidates + periods_ago[:, None] * cycle.drift
        deviations = np.abs(candidates - np.median(candidates, axis=0)).sum(1)
        next_period.append(candidates[deviations.argmin()])  # on a tie, the latest
    period_indices, phases = np.divmod(np.arange(row_count), period)
    return np.array(next_period)[phases] + period_indices[:, None] * cycle.drift


def predict_rows(predictor: Predictor, script: Script, row_count: int) -> np.ndarray:
    """An autoregressive rollout. The history gets each row clipped, and the result unclipped."""
    if unknown := [column for column in script.columns if column not in predictor.columns]:
        raise ValueError(f"the model has no column {', '.join(unknown)}")
    column_indices = [predictor.columns.index(column) for column in script.columns]
    history = mt_parser.arrange(script, predictor.columns)
    history = np.pad(history, [(predictor.history_length, 0), (0, 0)], "edge")  # if it is short
    history = history[-predictor.history_length :]
    low, high = mt_parser.limits(script)
    rows = []
    for _ in range(row_count):
        prediction = predictor.predict(None, history)
        row = prediction[column_indices]
        rows.append(row)
        prediction[column_indices] = row.clip(low, high)
        history = np.vstack([history[1:], prediction])
    return np.array(rows)


def compute_cycle_limits(script: Script, cycle: Cycle) -> np.ndarray:
    """The script's limits (2, A), widened to its cycle, which clipping would change."""
    limits = mt_parser.limits(script)
    cycle_rows = script.rows[-cycle.matching_row_count - cycle.period :]
    with_cycle = np.vstack([limits, cycle_rows])
    return np.stack([with_cycle.min(0), with_cycle.max(0)])


def clip_rows(rows: np.ndarray, limits: np.ndarray, script: Script, path: Path) -> np.ndarray:
    """Clip new rows to `limits`. Warns of each column that is clipped or exceeds @Servo."""
    clipped = rows.clip(*limits)
    clipped_counts = (np.abs(rows - clipped) > TOLERANCE).sum(0)
    servo_ranges = mt_parser.parse_servo_ranges(script)
    for index, column in enumerate(script.columns):
        low, high = limits[:, index]
        if clipped_counts[index]:
            reason = "it has no @Servo range, so the script's own values limit it"
            if column in servo_ranges:
                reason = "they would go beyond its @Servo range"
            warn(
                f"{path}: {column} is clipped to [{low:g}, {high:g}] in {clipped_counts[index]} "
                f"of {len(rows)} new rows, because {reason}"
            )
        servo_low, servo_high = servo_ranges.get(column, (low, high))
        values = clipped[:, index]
        if values.min() < servo_low - TOLERANCE or values.max() > servo_high + TOLERANCE:
            warn(
                f"{path}: the script's own cycle takes {column} outside its @Servo range "
                f"[{servo_low:g}, {servo_high:g}], and so do the new rows, which span "
                f"[{values.min():g}, {values.max():g}]"
            )
    return clipped + 0.0  # turns -0 into 0


def plot_extension(path: Path, script: Script, new_rows: np.ndarray) -> None:
    old_numbers = np.arange(1, len(script.rows) + 1)
    new_numbers = len(script.rows) + np.arange(1, len(new_rows) + 1)
    series = {
        "the script": (old_numbers[-MAX_PLOTTED_ROWS:], script.rows[-MAX_PLOTTED_ROWS:]),
        "added": (new_numbers[:MAX_PLOTTED_ROWS], new_rows[:MAX_PLOTTED_ROWS]),
    }
    plots.plot_columns(path, script.columns, series)


def extend_file(args: argparse.Namespace, predictor: Predictor | None) -> None:
    """--extend: write the script with --rows more rows, and a plot of the old and the new."""
    path = args.extend
    script = servo_data.read_script(path)
    metrics = {"rows": len(script.rows) + args.rows}
    with add_error_context(path):
        if args.rows > MAX_NEW_ROWS:
            raise ValueError(f"--rows is {args.rows}, but the limit is {MAX_NEW_ROWS}")
        if len(script.rows) < 2:
            raise ValueError(f"expected 2 or more rows to continue, got {len(script.rows)}")
        if predictor:
            new_rows = predict_rows(predictor, script, args.rows)
            limits = mt_parser.limits(script)
        elif cycle := find_cycle(script.rows):
            new_rows = repeat_cycle(script.rows, cycle, args.rows)
            limits = compute_cycle_limits(script, cycle)
            metrics["period"] = cycle.period
        else:
            raise ValueError(
                "has no pattern to continue, which takes 1.5 periods of a cycle. For a network's "
                "prediction, add --checkpoint actpred"
            )
    is_integer_column = (script.rows % 1 == 0).all(0)
    new_rows = np.where(is_integer_column, new_rows.round(), new_rows)
    new_rows = clip_rows(new_rows, limits, script, path)

    output_directory = runs.create_output_directory(args, "actpred")
    content = mt_parser.append_rows(path.read_bytes(), script, new_rows)
    write_atomically(output_directory / f"{path.stem}-extended.mt", content)
    plot_extension(output_directory / "rows.png", script, new_rows)
    runs.report_metrics(output_directory, metrics)
