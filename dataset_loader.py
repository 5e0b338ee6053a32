"""Turn `--data` into a split: generated scenes, a driving manifest, or LeRobot data sets.

Needs:  cli.py, driving_data.py, lerobot_data.py and what they need. For `--data tabletop`:
        tabletop.py.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import cli
import lerobot_data
import robot_data
import synthetic
from dataset_metadata import DatasetMetadata
from driving_data import build_driving_dataset, read_manifest
from errors import InputError, warn
from lerobot_data import Selection
from preprocess import IMAGE_SIZE
from robot_data import DEFAULT_ACTION_HORIZON, ChunkDataset, DatasetSplit, build_chunk_dataset

GENERATED_DATASETS = ("roads", "forks", "tabletop")
FEATURE_OPTIONS = "--cameras --state-features --crop --positions"  # a trained model fixes these
DATASET_OPTIONS = f"--data --episodes {FEATURE_OPTIONS}"


class ExtendValues(cli.StoreValue):
    """argparse's "extend" action, so that `--crop A --crop B` is `--crop A B`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        all_values = getattr(namespace, self.dest) + values
        super().__call__(parser, namespace, all_values, option_string)


def add_dataset_options(parser: argparse.ArgumentParser, default: str = "roads") -> None:
    parser.add_argument(
        "--data",
        nargs="+",
        default=[default],
        help=f"{', '.join(GENERATED_DATASETS)}, a manifest, or LeRobot directories",
    )
    group = parser.add_argument_group("for LeRobot data sets")
    for option, metavar, description in [
        ("--episodes", "LIST", "for each directory, its episodes to use: 0-39,45 or all"),
        ("--cameras", "NAME", "the cameras to use, or none (default: all but depth maps)"),
        ("--state-features", "NAME", "the features that make up the state, in order, or none"),
        ("--crop", "CAMERA=L,T,R,B", "left, top, right and bottom, as fractions of the image"),
    ]:
        group.add_argument(
            option, nargs="+", action=ExtendValues, default=[], metavar=metavar, help=description
        )
    group.add_argument(
        "--positions", default="auto", help="which actions are position targets: all, none, 0,1,-"
    )


@dataclass(frozen=True)
class DatasetRequest:
    """Which data a run uses, and the form in which its model needs it."""

    sources: tuple[str, ...]
    seed: int = 0  # for generated data
    action_horizon: int = DEFAULT_ACTION_HORIZON
    image_size: int = IMAGE_SIZE
    metadata: DatasetMetadata | None = None  # of the checkpoint to fine-tune or evaluate
    is_training: bool = True
    needs_every_frame: bool = False  # every step must have a frame
    selection: Selection = Selection()

    @staticmethod
    def from_args(
        args: argparse.Namespace,
        action_horizon: int,
        image_size: int,
        metadata: DatasetMetadata | None = None,
        is_training: bool = True,
        needs_every_frame: bool = False,
    ) -> DatasetRequest:
        """The request for add_dataset_options()'s options. Raises if one would have no effect."""
        selection = Selection(
            episodes=tuple(args.episodes),
            cameras=tuple(args.cameras),
            state_features=tuple(args.state_features),
            crops=tuple(args.crop),
            positions=args.positions,
        )
        request = DatasetRequest(
            sources=tuple(args.data),
            seed=args.seed,
            action_horizon=action_horizon,
            image_size=image_size,
            metadata=metadata,
            is_training=is_training,
            needs_every_frame=needs_every_frame,
            selection=selection,
        )
        if not request.is_lerobot:
            options = f"--episodes {FEATURE_OPTIONS}"
            cli.reject_unused_options(args, options, "without a LeRobot directory")
        if not is_training:
            cli.reject_unused_options(args, FEATURE_OPTIONS, "with --checkpoint")
        return request

    @property
    def name(self) -> str:
        return " ".join(self.sources)

    @property
    def is_generated(self) -> bool:
        return self.name in GENERATED_DATASETS

    @property
    def is_manifest(self) -> bool:
        return not self.is_generated and len(self.sources) == 1 and Path(self.name).is_file()

    @property
    def is_lerobot(self) -> bool:
        return not self.is_generated and not self.is_manifest


# ---- Generated data ------------------------------------------------------------------------------


def generate_tabletop(request: DatasetRequest) -> DatasetSplit:
    import tabletop

    if request.image_size != IMAGE_SIZE:
        raise InputError(
            f"the tabletop's images have {IMAGE_SIZE} pixels a side, not {request.image_size}"
        )
    # A policy learns more from many layouts than from neighboring frames.
    episode_count, frame_stride = (2500, 1) if request.needs_every_frame else (6000, 3)
    train_episodes = tabletop.collect_demonstrations(
        episode_count if request.is_training else 4,
        [request.seed, 0],
        frame_stride,
        with_recoveries=not request.needs_every_frame,
    )
    test_episodes = tabletop.collect_demonstrations(40, [request.seed, 1], with_recoveries=False)
    train = build_chunk_dataset(train_episodes, tabletop.FEATURES, request.action_horizon)
    test = build_chunk_dataset(test_episodes, tabletop.FEATURES, request.action_horizon)
    return DatasetSplit(train, test)


def generate_split(request: DatasetRequest) -> DatasetSplit:
    """Train and test sets from different seeds. For an evaluation, the train set is tiny."""
    if request.name == "tabletop":
        return generate_tabletop(request)
    generate = synthetic.generate_roads if request.name == "roads" else synthetic.generate_forks
    train_count = 8192 if request.is_training else 64
    train_scenes = generate(train_count, [request.seed, 0], point_count=request.action_horizon)
    test_scenes = generate(512, [request.seed, 1], point_count=request.action_horizon)
    train = build_driving_dataset(train_scenes, request.image_size)
    test = build_driving_dataset(test_scenes, request.image_size)
    return DatasetSplit(train, test)


# ---- Data from files -----------------------------------------------------------------------------


def read_manifest_dataset(request: DatasetRequest) -> ChunkDataset:
    """With the default action horizon, a chunk is the manifest's whole future, of any length."""
    scenes = read_manifest(Path(request.name), request.image_size)
    data = build_driving_dataset(scenes, request.image_size)
    if request.metadata and request.metadata.features and not request.is_training:
        request.metadata.features.require_compatible(data.features, "the checkpoint", request.name)
    if request.action_horizon == DEFAULT_ACTION_HORIZON:
        return data
    point_count = data.actions.shape[1]
    if request.action_horizon > point_count:
        raise InputError(
            f"{request.name}: has futures of {point_count} points, too few for a horizon of "
            f"{request.action_horizon}"
        )
    return replace(data, actions=data.actions[:, : request.action_horizon])


def read_lerobot_dataset(request: DatasetRequest) -> ChunkDataset:
    previous = request.metadata.features if request.metadata else None
    episodes, frames, features = lerobot_data.read_episodes(
        [Path(source) for source in request.sources],
        request.image_size,
        request.selection,
        previous,
        request.is_training,
        request.needs_every_frame,
    )
    if previous and request.selection.state_features and features.state_keys != previous.state_keys:
        warn(
            "with other --state-features, the checkpoint cannot identify its training episodes, "
            "so some may be among those held out"
        )
    return build_chunk_dataset(episodes, features, request.action_horizon, frames)


def read_dataset(request: DatasetRequest) -> ChunkDataset:
    """All of a manifest, or of one or more LeRobot directories."""
    for source in request.sources:
        if not Path(source).exists():
            choices = f"{', '.join(GENERATED_DATASETS)}, a manifest, or LeRobot directories"
            raise InputError(f"{source}: not found; --data takes {choices}")
    try:
        if request.is_manifest:
            return read_manifest_dataset(request)
        return read_lerobot_dataset(request)
    except MemoryError as error:
        raise InputError(
            f"{request.name}: does not fit in memory ({error}); use fewer rows or smaller images"
        ) from error


def load_split(request: DatasetRequest) -> DatasetSplit:
    """The train and test sets. No episode that trained the checkpoint is tested on."""
    if request.is_generated:
        return generate_split(request)
    data = read_dataset(request)
    training_hashes = request.metadata.training_hashes if request.metadata else None
    if request.is_training:
        return robot_data.split_for_training(data, request.name, training_hashes)
    return robot_data.split_for_evaluation(data, request.name, training_hashes)


def load_overfit_split(request: DatasetRequest) -> DatasetSplit:
    """The first sample under four changes of contrast and brightness, as both train and test."""
    if request.name == "roads":
        scene = synthetic.make_single_road(request.action_horizon)
        data = build_driving_dataset(scene, request.image_size)
    elif request.is_generated:
        data = generate_split(replace(request, is_training=False)).train
    else:
        data = read_dataset(request)
    contrast = torch.tensor([1, 0.85, 1.15, 0.9]).view(4, 1, 1, 1, 1)
    brightness = torch.tensor([0, 0, 0, 20]).view(4, 1, 1, 1, 1)
    frames = (data[:1].images * contrast + brightness).clamp(0, 255).byte()
    copies = replace(data[[0, 0, 0, 0]], frames=frames, frame_indices=torch.arange(4))
    return DatasetSplit(copies, copies)


def get_dataset_metrics(
    request: DatasetRequest, split: DatasetSplit
) -> dict[str, int | list[int | None]]:
    """What metrics.json says about LeRobot data. For other data it is empty."""
    if not request.is_lerobot:
        return {}
    return {
        "episode_count": len(torch.cat([part.episode_indices for part in split]).unique()),
        "frame_count": len(split.test.frames),  # all parts share the array of frames
        "position_targets": list(split.test.features.position_targets),
    }
