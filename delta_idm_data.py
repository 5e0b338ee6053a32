"""The data of delta_idm.py's command: its options, training targets, and video files to label.

Shapes: N samples, F frames, C cameras, H steps in a chunk, A action dimensions, S state dimensions.
Needs:  cli.py, dataset_loader.py, training.py, video_io.py and what they need.
"""

import argparse
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

import cli
import dataset_loader
import image_io
import runs
import video_io
from dataset_metadata import DatasetMetadata
from errors import InputError
from file_io import open_atomically
from preprocess import IMAGE_SIZE
from robot_data import ChunkDataset, DatasetSplit
from training import TrainConfig

TABLETOP_STEPS = 22_000
DEFAULT_STEPS = 1000  # on a user's data, which is usually far smaller
MAX_CALIBRATION_PAIRS = 256


class IdmConfig(Protocol):
    """A delta_idm.Config."""

    @property
    def action_dim(self) -> int: ...
    @property
    def camera_count(self) -> int: ...
    @property
    def fps(self) -> float: ...
    @property
    def action_horizon(self) -> int: ...
    @property
    def state_dim(self) -> int: ...
    @property
    def use_both_frames(self) -> bool: ...


class IdmModel(Protocol):
    """A delta_idm.DeltaIdm."""

    metadata: DatasetMetadata | None

    @property
    def config(self) -> IdmConfig: ...

    def predict_actions(self, frames: Tensor) -> Tensor: ...

    def predict_chunks(
        self, frames: Tensor, start_indices: Tensor, end_indices: Tensor
    ) -> Tensor: ...


def parse_options(doc: str | None, defaults: IdmConfig) -> argparse.Namespace:
    parser = cli.make_parser(doc, trains=True)
    dataset_loader.add_dataset_options(parser, default="tabletop")
    add = parser.add_argument
    add("--init", help="start from this π0.5 policy, such as pi05")
    add("--checkpoint", help="evaluate these weights, or label with them, instead of training")
    add("--label", type=Path, nargs="+", help="a video or a directory of frames, for each camera")
    add(
        "--lookahead",
        dest="action_horizon",
        type=cli.parse_positive_int,
        default=defaults.action_horizon,
        metavar="N",
        help="steps between the two frames, and actions in a chunk",
    )
    add(
        "--predict-state",
        action="store_true",
        default=defaults.state_dim > 0,
        help="also predict the state at each step",
    )
    add(
        "--both-frames",
        dest="use_both_frames",
        action="store_true",
        default=defaults.use_both_frames,
        help="give the network both frames instead of their difference",
    )
    args = parser.parse_args()
    if args.checkpoint or args.label:
        options = "--steps --resume --device --init --lookahead --predict-state --both-frames"
        cli.reject_unused_options(args, options, "with --checkpoint or --label")
    if args.label:
        cli.reject_unused_options(args, f"{dataset_loader.DATASET_OPTIONS} --seed", "with --label")
    return args


# ---- Training and evaluation data ----------------------------------------------------------------


def load_split(
    args: argparse.Namespace, action_horizon: int, metadata: DatasetMetadata | None
) -> DatasetSplit:
    """--data, with a frame for every step. `metadata` is that of --init or --checkpoint."""
    request = dataset_loader.DatasetRequest.from_args(
        args,
        action_horizon,
        IMAGE_SIZE,
        metadata=metadata,
        is_training=not args.checkpoint,
        needs_every_frame=True,
    )
    if request.name != "tabletop" and not all(Path(source).is_dir() for source in args.data):
        expected = "tabletop or LeRobot directories"
        raise InputError(f"{request.name}: is not video with actions; expected {expected}")
    split = dataset_loader.load_split(request)
    if not split.test.features.cameras:
        raise InputError(f"{request.name}: has no camera")
    return split


def require_matching_sizes(config: IdmConfig, dataset: ChunkDataset, name: str) -> None:
    """Raise InputError if the checkpoint called `name` was built for other data."""
    features = dataset.features
    sizes = {
        "camera_count": (config.camera_count, len(features.cameras)),
        "action_dim": (config.action_dim, len(features.action_names)),
        "fps": (config.fps, features.rate),
    }
    if config.state_dim:
        sizes["state_dim"] = (config.state_dim, len(features.state_names))
    for field, (model_value, data_value) in sizes.items():
        if model_value != data_value:
            raise InputError(f"{name} has {field}={model_value}, but --data has {data_value}")


def make_train_config(args: argparse.Namespace) -> TrainConfig:
    default_steps = TABLETOP_STEPS if args.data == ["tabletop"] else DEFAULT_STEPS
    return TrainConfig(args.steps or default_steps, learning_rate=4e-3, weight_decay=0.05)


def select_calibration_rows(dataset: ChunkDataset) -> Tensor:
    """Evenly spaced samples, which suffice for the statistics of pixels."""
    stride = len(dataset) // MAX_CALIBRATION_PAIRS + 1
    return torch.arange(0, len(dataset), stride)


def get_end_frame_indices(dataset: ChunkDataset) -> Tensor:
    """(N,): the frame H steps after each sample's own, or the last frame of its episode."""
    action_horizon = dataset.actions.shape[1]
    return dataset.frame_indices + (dataset.remaining_steps - 1).clamp(max=action_horizon)


def find_position_actions(dataset: ChunkDataset) -> Tensor:
    """(A,): which actions are position targets, as opposed to commands such as velocities."""
    return torch.tensor([index is not None for index in dataset.features.position_targets])


def compute_targets(dataset: ChunkDataset, state_dim: int = 0) -> Tensor:
    """The chunks (N, H, A + S) to predict, in which a position target is its change per step."""
    changes = dataset.actions.diff(dim=1, prepend=dataset.previous_actions[:, -1:])
    actions = torch.where(find_position_actions(dataset), changes, dataset.actions)

    # Consecutive samples are consecutive steps, so the following rows hold a chunk's states.
    offsets = torch.arange(actions.shape[1]).minimum(dataset.remaining_steps[:, None] - 1)
    rows = torch.arange(len(dataset))[:, None] + offsets
    return torch.cat([actions, dataset.states[rows, :state_dim]], dim=-1)


# ---- Video to label ------------------------------------------------------------------------------


def read_frames(paths: list[Path], model: IdmModel) -> Tensor:
    """(F, C, size, size, 3), from a video file or a directory of frames for each camera."""
    names = ", ".join(map(str, paths))
    if len(paths) != model.config.camera_count:
        expected = f"one video for each camera, and camera_count={model.config.camera_count}"
        raise InputError(f"{names}: expected {expected}")
    videos = []
    for index, path in enumerate(paths):
        crop = model.metadata.get_crop(index) if model.metadata else None
        if path.is_dir():
            videos.append(image_io.read_image_directory(path, IMAGE_SIZE, crop))
        else:
            videos.append(video_io.read_video(path, model.config.fps, IMAGE_SIZE, crop))
    frame_counts = [len(video) for video in videos]
    if len(set(frame_counts)) > 1:
        raise InputError(f"{names}: expected equal frame counts, got {frame_counts}")
    if frame_counts[0] < 2:
        raise InputError(f"{names}: has one frame, and an action needs two")
    return torch.from_numpy(np.stack(videos, axis=1))


def label_files(model: IdmModel, args: argparse.Namespace) -> None:
    """Write the actions in the video of --label to actions.npy."""
    output_directory = runs.create_output_directory(args, "labels")
    actions = model.predict_actions(read_frames(args.label, model))
    with open_atomically(output_directory / "actions.npy") as file:
        np.save(file, actions.numpy())
    metrics = {"actions": len(actions), "actions_per_second": model.config.fps}
    runs.report_metrics(output_directory, metrics)
