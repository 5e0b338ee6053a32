"""Evaluate actpred: split episodes into folds, and compare held-out errors with simple baselines.

Shapes: N windows, A columns.
Needs:  actpred_data.py, episode_hashes.py, plots.py and what they need.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

import episode_hashes
import plots
import servo_data
from actpred_data import FOLD_COUNT
from errors import InputError, warn
from servo_data import Episode

MAX_HASHED_WINDOWS = 2000  # of each episode, which bounds the size of a checkpoint
MIN_HASH_OVERLAP = 0.5  # so an edited or extended copy of a training file still counts as one
EVALUATION_BATCH_SIZE = 512
MAX_PLOTTED_ROWS = 200

type Errors = dict[str, Tensor]  # by metric name, each (N, A)


class Model(Protocol):
    """An ActionPredictor."""

    def sample(self, image: Tensor | None, history: Tensor) -> Tensor: ...


class ModelConfig(Protocol):
    """An actpred.Config."""

    @property
    def columns(self) -> tuple[str, ...]: ...
    @property
    def history_length(self) -> int: ...


class Fold(NamedTuple):
    training: list[Episode]
    held_out: list[Episode]  # may be empty


# ---- Splitting by whole episodes -----------------------------------------------------------------


def hash_episodes(episodes: list[Episode], history_length: int) -> set[str]:
    """The hashes of their windows. Synthetic episodes need none: the seed regenerates them."""
    hashes: set[str] = set()
    for episode in episodes:
        if episode.name != servo_data.SYNTHETIC_NAME:
            windows, _ = servo_data.make_windows([episode._replace(images=None)], history_length)
            hashes |= episode_hashes.hash_servo_windows(windows[:MAX_HASHED_WINDOWS].numpy())
    return hashes


def split_by_hashes(episodes: list[Episode], history_length: int, hashes: set[str]) -> Fold:
    """The episodes that a checkpoint with these training hashes was trained on, and the others."""
    if not hashes:
        return Fold([], episodes)
    fold = Fold([], [])
    for episode in episodes:
        window_hashes = hash_episodes([episode], history_length)
        if episode_hashes.is_training_episode(window_hashes, hashes, MIN_HASH_OVERLAP):
            fold.training.append(episode)
        else:
            fold.held_out.append(episode)
    return fold


def make_folds(
    episodes: list[Episode],
    history_length: int,
    training_hashes: set[str] | None,
    args: argparse.Namespace,
) -> list[Fold]:
    """Folds that never hold out an episode on which --init or --checkpoint was trained.

    `training_hashes` are that checkpoint's, or None if it records none.
    """
    order = np.random.default_rng(args.seed).permutation(len(episodes))
    shuffled = [episodes[index] for index in order]
    trained, new = split_by_hashes(shuffled, history_length, training_hashes or set())
    if args.checkpoint and args.data:
        if training_hashes is None:
            warn(f"{args.checkpoint}: records no training files, so the scored fold may have some")
        elif new:
            return [Fold(trained, new)]
        else:
            raise InputError(
                f"{args.data}: the checkpoint was trained on every file; none to score"
            )
    if len(episodes) == 1 or not new:
        warn(f"{args.data}: has only one usable file, or no new one, so none is held out or scored")
        return [Fold(episodes, [])]

    trains_on_script_files = args.data and episodes[0].images is None and not args.checkpoint
    fold_count = args.folds or (FOLD_COUNT if trains_on_script_files else 1)
    folds = []
    for indices in np.array_split(np.arange(len(new)), min(FOLD_COUNT, len(new)))[:fold_count]:
        others = [episode for index, episode in enumerate(new) if index not in indices]
        folds.append(Fold(trained + others, [new[index] for index in indices]))
    return folds


# ---- Errors --------------------------------------------------------------------------------------


@torch.no_grad()
def predict_in_batches(model: Model, histories: Tensor, images: Tensor | None) -> Tensor:
    predictions = []
    for indices in torch.arange(len(histories)).split(EVALUATION_BATCH_SIZE):
        batch_images = None if images is None else images[indices]
        predictions.append(model.sample(batch_images, histories[indices]))
    return torch.cat(predictions)


def compute_errors(model: Model, episodes: list[Episode], history_length: int) -> Errors:
    """Absolute errors of the model and of the baselines, in the data's units."""
    windows, images = servo_data.make_windows(episodes, history_length)
    histories = windows[:, :-1]
    predictions = {
        "mae": predict_in_batches(model, histories, images),
        "mae_repeat_last": histories[:, -1],
        "mae_linear": 2 * histories[:, -1] - histories[:, -2],
    }
    if images is not None:  # a model that ignores its images scores the same with the wrong ones
        wrong_images = images.roll(len(images) // 2, 0)
        predictions["mae_shuffled_image"] = predict_in_batches(model, histories, wrong_images)
    return {name: (prediction - windows[:, -1]).abs() for name, prediction in predictions.items()}


def average_by_unit(errors: Errors, columns: Sequence[str], prefix: str = "") -> dict[str, object]:
    """The row count, and mean errors for angles, tones and delays separately."""
    metrics: dict[str, object] = {f"{prefix}rows": len(errors["mae"])}
    kinds = servo_data.classify_columns(columns)
    for kind in dict.fromkeys(kinds):
        means = {name: error[:, kinds == kind].nanmean().item() for name, error in errors.items()}
        if np.isfinite(means["mae"]):  # otherwise no held-out file has a column of this kind
            metrics[prefix + kind] = means
    return metrics


def plot_predictions(path: Path, model: Model, config: ModelConfig, episode: Episode) -> None:
    windows, images = servo_data.make_windows([episode], config.history_length)
    windows = windows[:MAX_PLOTTED_ROWS]
    predictions = predict_in_batches(model, windows[:, :-1], images)
    predictions[windows[:, -1].isnan()] = torch.nan
    row_numbers = config.history_length + 1 + np.arange(len(windows))
    series = {
        "true": (row_numbers, windows[:, -1].numpy()),
        "predicted": (row_numbers, predictions.numpy()),
    }
    plots.plot_columns(path, config.columns, series)


def evaluate_models(
    models: Sequence[Model], config: ModelConfig, folds: list[Fold], output_directory: Path
) -> dict[str, object]:
    """The first model's held-out errors and, with several folds, the errors of all together."""
    example = (folds[0].held_out or folds[0].training)[0]
    plot_predictions(output_directory / "rows.png", models[0], config, example)
    if not folds[0].held_out:
        return {}

    fold_errors = [
        compute_errors(model, fold.held_out, config.history_length)
        for model, fold in zip(models, folds, strict=True)
    ]
    errors = fold_errors[0]
    metrics = {name: error.nanmean().item() for name, error in errors.items()}
    by_unit = average_by_unit(errors, config.columns)
    if len(folds) > 1:
        pooled = {name: torch.cat([fold[name] for fold in fold_errors]) for name in errors}
        by_unit |= average_by_unit(pooled, config.columns, "cross_validated_")
    return metrics | by_unit
