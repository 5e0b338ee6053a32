"""What actpred trains on: its options, the episodes they select, and augmented batches.

Shapes: B batch, N windows, F rows of history, A columns.
Needs:  cli.py, servo_data.py, synthetic.py and what they need.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import cli
import mt_parser
import servo_data
import synthetic
from errors import InputError, warn
from file_io import hash_arrays
from preprocess import Normalizer
from servo_data import Episode

FOLD_COUNT = 5  # so a fifth of the files is held out
SYNTHETIC_SCRIPT_COUNT = 300
SYNTHETIC_RECORDING_COUNT = 40

type BatchSampler = Callable[[int], tuple[Tensor, ...]]


def parse_options(doc: str | None) -> argparse.Namespace:
    """The command line of actpred.py."""
    parser = cli.make_parser(doc, trains=True)
    add = parser.add_argument
    add("--data", type=Path, help="a directory of .mt scripts or recordings (default: synthetic)")
    add("--plain", action="store_true", help="the report's model: FusionHead, not MixtureHead")
    add("--encoder", choices=["mlp", "gru"], help="the action encoder (default: mlp)")
    add("--backbone", choices=["simple", "mobilenet_v2"], help="the image encoder")
    add(
        "--folds",
        type=int,
        choices=range(1, FOLD_COUNT + 1),
        help="cross-validation folds to train (default: all on your scripts, otherwise 1)",
    )
    add("--init", help="fine-tune these weights; without --data, on synthetic recordings")
    add("--checkpoint", help="evaluate these weights, or use them for --extend")
    add("--extend", type=Path, metavar="SCRIPT", help="a .mt script to continue")
    add("--rows", type=cli.parse_positive_int, default=20, help="rows that --extend adds")
    args = parser.parse_args()

    if args.checkpoint or args.extend:
        training_options = "--steps --resume --device --init --plain --encoder --backbone --folds"
        cli.reject_unused_options(args, training_options, "with --checkpoint or --extend")
    if args.init:
        cli.reject_unused_options(args, "--plain --encoder", "with --init, which sets the network")
    if args.extend:
        cli.reject_unused_options(args, "--data --seed", "with --extend")
    else:
        cli.reject_unused_options(args, "--rows", "without --extend")
    return args


# ---- Episodes ------------------------------------------------------------------------------------


def generate_scripts(seed: int) -> list[Episode]:
    rng = np.random.default_rng([seed, 0])
    scripts = [synthetic.generate_servo_script(rng) for _ in range(SYNTHETIC_SCRIPT_COUNT)]
    return [Episode(servo_data.SYNTHETIC_NAME, torch.from_numpy(rows)) for rows in scripts]


def generate_recordings(seed: int) -> list[Episode]:
    """Recordings in which only the image determines where the head turns next."""
    rng = np.random.default_rng([seed, 1])
    episodes = []
    for _ in range(SYNTHETIC_RECORDING_COUNT):
        images, rows = map(torch.from_numpy, synthetic.generate_ball_tracking(rng))
        episodes.append(Episode(servo_data.SYNTHETIC_NAME, rows, images))
    return episodes


def select_usable_episodes(episodes: list[Episode], window_length: int) -> list[Episode]:
    """Drop episodes shorter than a window, and duplicates, which could be in two folds at once."""
    by_content: dict[str, Episode] = {}
    for episode in episodes:
        if len(episode.rows) < window_length:
            warn(
                f"{episode.name}: dropped, since it has {len(episode.rows)} of the "
                f"{window_length} rows of one window"
            )
            continue
        content = [episode.rows] if episode.images is None else [episode.rows, episode.images]
        original = by_content.setdefault(hash_arrays(content), episode)
        if original is not episode:
            warn(f"{episode.name}: dropped, since it duplicates {original.name}")
    return list(by_content.values())


def load_episodes(
    args: argparse.Namespace, model_columns: tuple[str, ...], history_length: int
) -> tuple[tuple[str, ...], list[Episode]]:
    """The columns and episodes of --data. If `model_columns` has them all, it gives their order."""
    if args.data:
        columns, episodes = servo_data.read_episodes(args.data)
        episodes = select_usable_episodes(episodes, history_length + 1)
        if not episodes:
            raise InputError(f"{args.data}: no file has the {history_length + 1} rows of a window")
    else:
        columns = synthetic.SERVO_COLUMNS
        generate_episodes = generate_recordings if args.init or args.backbone else generate_scripts
        episodes = generate_episodes(args.seed)
    if episodes[0].images is None:
        cli.reject_unused_options(args, "--backbone", "on scripts, which have no images")

    if unknown := [column for column in columns if column not in model_columns]:
        if args.checkpoint:
            raise InputError(f"{args.checkpoint}: has no column {', '.join(unknown)}")
        return tuple(columns), episodes
    reordered = []
    for episode in episodes:
        script = mt_parser.Script(columns, episode.rows.numpy(), hardware={})
        rows = mt_parser.arrange(script, model_columns)
        reordered.append(episode._replace(rows=torch.from_numpy(rows)))
    return model_columns, reordered


# ---- Batches -------------------------------------------------------------------------------------

MIN_COLUMN_SCALE = 1.0  # in script units, which are mostly integers
MAX_NOISE_STD = 0.02  # normalized; a fraction of a degree, so that a small gait stays visible
LOG_AMPLITUDE_STD = 0.3  # most moves are scaled by 0.7 to 1.4
# Synthetic windows have the weight of this many real ones, so their share falls as data grows.
SYNTHETIC_WINDOW_COUNT = 200
MIN_WINDOWS_PER_SCRIPT = 7


def fit_normalizer(normalizer: Normalizer, episodes: list[Episode], columns: Sequence[str]) -> None:
    """Scale each column by its standard deviation, and center it on the rest pose."""
    rows = torch.cat([episode.rows for episode in episodes])
    imputed = torch.where(rows.isnan(), rows.nanmean(0).nan_to_num(), rows)
    normalizer.fit(imputed, min_scale=MIN_COLUMN_SCALE)
    # Scripts tend to end in the rest pose. With that at 0, returning to it is alike in all columns.
    final_rows = torch.stack([episode.rows[-1] for episode in episodes])
    normalizer.center[:] = final_rows.mode(0).values.nan_to_num()
    if episodes[0].images is None:  # one scale for all angles, which share a unit
        is_angle = torch.from_numpy(servo_data.classify_columns(columns) == "angles")
        normalizer.scale[is_angle] = normalizer.scale[is_angle].mean()


def make_training_windows(
    episodes: list[Episode], history_length: int
) -> tuple[Tensor, Tensor | None]:
    """Windows (N, F + 1, A) and their images. Scripts are also played at double speed."""
    double_speed = [
        episode._replace(rows=episode.rows[start::2])
        for episode in episodes
        if episode.images is None
        for start in (0, 1)
    ]
    return servo_data.make_windows(episodes + double_speed, history_length)


def generate_windows(history_length: int, column_count: int, seed: int) -> Tensor:
    """Normalized windows (N, F + 1, A) of synthetic gaits, ramps and keyframe cycles."""
    rng = np.random.default_rng([seed, 2])
    min_row_count = history_length + MIN_WINDOWS_PER_SCRIPT
    episodes = []
    for _ in range(SYNTHETIC_SCRIPT_COUNT):
        rows = synthetic.generate_normalized_script(rng, column_count, min_row_count)
        episodes.append(Episode(servo_data.SYNTHETIC_NAME, torch.from_numpy(rows)))
    windows, _ = servo_data.make_windows(episodes, history_length)
    return windows


def sample_history_noise(windows: Tensor) -> Tensor:
    """Gaussian noise (B, F, A). Squaring its random level leaves most histories nearly exact."""
    batch_size, window_length, column_count = windows.shape
    noise_std = MAX_NOISE_STD * torch.rand(batch_size, 1, 1).square()
    return noise_std * torch.randn(batch_size, window_length - 1, column_count)


def make_recording_sampler(windows: Tensor, images: Tensor) -> BatchSampler:
    """Batches of (windows, noise, images). Changing the rows would contradict their images."""

    def sample_batch(batch_size: int) -> tuple[Tensor, ...]:
        indices = torch.randint(len(windows), (batch_size,))
        batch = windows[indices]
        return batch, sample_history_noise(batch), images[indices]

    return sample_batch


def make_script_sampler(windows: Tensor, use_synthetic: bool, seed: int) -> BatchSampler:
    """Batches of (windows, noise), randomly reversed in time and scaled in amplitude.

    A few scripts have few kinds of motion, so `use_synthetic` mixes in generated windows.
    """
    window_count, window_length, column_count = windows.shape
    extra_windows = windows
    if use_synthetic:
        extra_windows = generate_windows(window_length - 1, column_count, seed)
    extra_fraction = SYNTHETIC_WINDOW_COUNT / (SYNTHETIC_WINDOW_COUNT + window_count)

    def sample_batch(batch_size: int) -> tuple[Tensor, ...]:
        batch = windows[torch.randint(window_count, (batch_size,))]
        noise = sample_history_noise(batch)
        extra_batch = extra_windows[torch.randint(len(extra_windows), (batch_size,))]
        is_replaced = torch.rand(batch_size, 1, 1) < extra_fraction
        batch = torch.where(is_replaced, extra_batch, batch)
        is_reversed = torch.rand(batch_size, 1, 1) < 0.5
        batch = torch.where(is_reversed, batch.flip(1), batch)
        amplitude = (LOG_AMPLITUDE_STD * torch.randn(batch_size, 1, 1)).exp()
        return batch * amplitude, noise

    return sample_batch
