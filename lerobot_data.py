"""Read LeRobot data sets as episodes: select, check, and decode their images.

Shapes: T rows, F frames, C cameras, K numbers in a row.
Needs:  dataset_checks.py, lerobot_frames.py and what they need.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import dataset_checks
import lerobot_frames
from dataset_metadata import DatasetFeatures
from errors import InputError, add_error_context, require_finite, warn
from file_io import hash_arrays
from image_io import MAX_IMAGE_COUNT, Crop
from lerobot_frames import ImageLocations
from lerobot_tables import (
    ENVIRONMENT_STATE_KEY,
    NEW_IMAGE_KEY,
    EpisodeTable,
    LeRobotDirectory,
    format_list,
    get_column_names,
)
from robot_data import Episode

BOOKKEEPING_WORDS = ("timestamp", "index", "next.", NEW_IMAGE_KEY)  # no policy uses these


@dataclass(frozen=True)
class DirectoryContents:
    """The selected episodes of one directory, before their images are decoded."""

    root: Path
    features: DatasetFeatures
    robot_columns: list[int]  # the state's columns that are not the environment's
    episodes: dict[int, Episode]  # by episode index, as are the next
    locations: dict[int, list[ImageLocations]]  # one for each camera
    frame_rows: dict[int, np.ndarray]  # the rows that have a frame of their own


# ---- Selecting episodes, cameras, state features and crops ---------------------------------------
# An option decides; without it, the checkpoint's choice; without that, the data set's default.


@dataclass(frozen=True)
class Selection:
    """The options as they were typed. An empty tuple means that one was not passed."""

    episodes: tuple[str, ...] = ()  # for each directory, such as "0-39,45" or "all"
    cameras: tuple[str, ...] = ()
    state_features: tuple[str, ...] = ()
    crops: tuple[str, ...] = ()  # such as "wrist=0.125,0,0.875,1"
    positions: str = "auto"


def parse_episodes(text: str, available: Collection[int]) -> set[int]:
    """The episode indices in a list such as 0-39,45, whose ranges include both ends."""
    if text == "all":
        return set(available)
    selected: set[int] = set()
    for item in text.split(","):
        if not re.fullmatch(r"\d+(-\d+)?", item.strip()):
            raise InputError(f"--episodes {text}: expected all, or a list such as 0-39,45")
        bounds = [int(number) for number in item.split("-")]
        if bounds != sorted(bounds) or any(bound not in available for bound in bounds):
            raise InputError(
                f"--episodes {item}: not in the data set, whose {len(available)} episodes run "
                f"from {min(available)} to {max(available)}"
            )
        selected.update(range(bounds[0], bounds[-1] + 1))
    return selected.intersection(available)


def resolve_key(option: str, name: str, keys: Sequence[str]) -> str:
    """The key that is `name`, or else ends in it: observation.images.wrist for wrist."""
    matches = [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]
    if len(matches) != 1:
        raise InputError(f"{option} {name}: expected one of {', '.join(matches or keys) or 'none'}")
    return matches[0]


def resolve_keys(option: str, names: Sequence[str], keys: Sequence[str]) -> list[str]:
    if list(names) == ["none"]:
        return []
    return list(dict.fromkeys(resolve_key(option, name, keys) for name in names))


def has_inputs(directory: LeRobotDirectory, features: DatasetFeatures) -> bool:
    """Whether a data set has a checkpoint's cameras and state features, at its rate."""
    keys = {*features.cameras, *features.state_keys}
    return keys.issubset(directory.features) and features.rate in (directory.fps, None)


def select_cameras(
    directory: LeRobotDirectory,
    selection: Selection,
    previous: DatasetFeatures | None,
    is_training: bool,
) -> list[str]:
    """In alphabetical order. Fine-tuning also uses cameras that the checkpoint's data lacked."""
    if selection.cameras:
        return sorted(resolve_keys("--cameras", selection.cameras, directory.image_keys))
    if not previous:
        return directory.get_default_cameras()
    if not is_training and has_inputs(directory, previous):
        return list(previous.cameras)
    cameras = set(directory.get_default_cameras()).difference(previous.excluded_cameras)
    return [key for key in directory.image_keys if key in cameras or key in previous.cameras]


def select_state_keys(
    directory: LeRobotDirectory, selection: Selection, previous: DatasetFeatures | None
) -> list[str]:
    if selection.state_features:
        # A model that saw the action in its state would learn to copy it.
        keys = [key for key in directory.numeric_keys if key not in directory.action_keys]
        return resolve_keys("--state-features", selection.state_features, keys)
    if previous and has_inputs(directory, previous):
        return list(previous.state_keys)
    return directory.get_default_state_keys()


def parse_crop(text: str, cameras: Sequence[str]) -> tuple[str, Crop]:
    """The camera and the crop in CAMERA=LEFT,TOP,RIGHT,BOTTOM."""
    name, _, bounds = text.rpartition("=")
    error = InputError(
        f"--crop {text}: expected CAMERA=LEFT,TOP,RIGHT,BOTTOM as fractions from 0 to 1, "
        "such as front=0.125,0,0.875,1"
    )
    try:
        left, top, right, bottom = map(float, bounds.split(","))
    except ValueError:
        raise error from None
    if not (name and 0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise error
    return resolve_key("--crop", name, cameras), (left, top, right, bottom)


def select_crops(
    cameras: Sequence[str], selection: Selection, previous: DatasetFeatures | None
) -> tuple[Crop | None, ...]:
    """A crop or None for each camera, or an empty tuple if none is cropped."""
    crops = dict(zip(previous.cameras, previous.crops, strict=False)) if previous else {}
    crops.update(parse_crop(text, cameras) for text in selection.crops)
    camera_crops = tuple(crops.get(camera) for camera in cameras)
    return camera_crops if any(camera_crops) else ()


# ---- One directory -------------------------------------------------------------------------------


def concatenate_features(table: EpisodeTable, keys: Sequence[str]) -> np.ndarray:
    """(T, K) float32: these features, side by side."""
    parts = [require_finite(key, table.columns[key]) for key in keys]
    return np.hstack(parts) if parts else np.zeros((len(table), 0), np.float32)


def read_selected_tables(
    directory: LeRobotDirectory,
    indices: list[int],
    state_keys: Sequence[str],
    episode_option: str | None,
    excluded_hashes: set[str],
) -> tuple[dict[int, EpisodeTable], set[str]]:
    """The tables that --episodes or else `excluded_hashes` selects, and the others' hashes.

    An index means nothing in another directory, so a checkpoint stores the choice as hashes.
    """
    keys = [*directory.action_keys, *state_keys]

    def hash_actions(table: EpisodeTable) -> str:
        return hash_arrays(table.columns[key].astype(np.float32) for key in directory.action_keys)

    if episode_option is None:
        tables = {index: directory.read_episode(index, keys) for index in indices}
        if excluded_hashes:
            excluded = [index for index in tables if hash_actions(tables[index]) in excluded_hashes]
            if excluded:
                print(f"{directory.root}: the checkpoint left out {format_list(excluded)}")
            for index in excluded:
                del tables[index]
        if not tables:
            raise InputError(f"{directory.root}: no episode is left; pass --episodes all")
        return tables, excluded_hashes

    with add_error_context(directory.root):
        selected = parse_episodes(episode_option, set(indices))
    tables = {index: directory.read_episode(index, keys) for index in indices if index in selected}
    other_hashes = set()
    for index in set(indices) - selected:
        with suppress(ValueError):  # it may be left out because it is corrupt
            other_hashes.add(hash_actions(directory.read_episode(index, keys)))
    return tables, other_hashes.difference(map(hash_actions, tables.values()))


def build_episodes(
    directory: LeRobotDirectory, tables: dict[int, EpisodeTable], state_keys: Sequence[str]
) -> dict[int, Episode]:
    """Episodes with no frames yet."""
    episodes = {}
    irregular_indices = []
    widths = None
    for index, table in tables.items():
        with add_error_context(f"{table.paths[0]}: episode {index}"):
            states = concatenate_features(table, state_keys)
            actions = concatenate_features(table, directory.action_keys)
            widths = widths or (states.shape[1], actions.shape[1])
            if (states.shape[1], actions.shape[1]) != widths:
                raise ValueError(f"expected {widths[0]} state and {widths[1]} action columns")
            episodes[index] = Episode(np.empty(0), states, actions, directory.get_prompts(table))
        if "frame_index" in table.columns and np.any(np.diff(table.columns["frame_index"].T) != 1):
            irregular_indices.append(index)
    if irregular_indices:
        warn(
            f"{directory.root}: frame_index skips or repeats in episodes "
            f"{format_list(irregular_indices)}, so their actions may jump"
        )
    return episodes


def read_directory(
    root: Path,
    selection: Selection,
    episode_option: str | None,
    previous: DatasetFeatures | None,
    is_training: bool,
) -> DirectoryContents:
    directory = LeRobotDirectory(root)
    with add_error_context(root):
        cameras = select_cameras(directory, selection, previous, is_training)
        state_keys = select_state_keys(directory, selection, previous)
        crops = select_crops(cameras, selection, previous)
    used_keys = {*directory.action_keys, *state_keys, *cameras}
    unused_keys = [
        key
        for key in directory.features
        if key not in used_keys and not any(word in key for word in BOOKKEEPING_WORDS)
    ]
    if unused_keys:
        print(f"{root}: not used: {', '.join(unused_keys)}")

    indices = directory.list_episodes(cameras)
    tables, excluded_hashes = read_selected_tables(
        directory,
        indices,
        state_keys,
        episode_option,
        set(previous.excluded_episodes if previous else ()),
    )
    directory.warn_about_unused_data(indices)
    episodes = build_episodes(directory, tables, state_keys)
    by_camera = [lerobot_frames.locate_images(directory, tables, camera) for camera in cameras]
    locations = {index: [located[index] for located in by_camera] for index in tables}
    frame_rows = {
        index: lerobot_frames.find_rows_with_frames(table, locations[index])
        for index, table in tables.items()
    }

    columns = next(iter(tables.values())).columns
    names = {
        key: get_column_names(key, directory.features[key], columns[key].shape[1])
        for key in [*state_keys, *directory.action_keys]
    }
    features = DatasetFeatures(
        cameras=tuple(cameras),
        state_keys=tuple(state_keys),
        state_names=tuple(name for key in state_keys for name in names[key]),
        action_names=tuple(name for key in directory.action_keys for name in names[key]),
        rate=directory.fps,
        crops=crops,
        excluded_episodes=tuple(sorted(excluded_hashes)),
        excluded_cameras=tuple(sorted(set(directory.get_default_cameras()).difference(cameras))),
    )
    column_keys = [key for key in state_keys for _ in names[key]]
    robot_columns = [
        column
        for column, key in enumerate(column_keys)
        if not key.startswith(ENVIRONMENT_STATE_KEY)
    ]
    return DirectoryContents(root, features, robot_columns, episodes, locations, frame_rows)


# ---- All directories -----------------------------------------------------------------------------


def merge_features(contents: Sequence[DirectoryContents]) -> DatasetFeatures:
    """The features of directories that must be of one robot, in one set of units."""
    first = contents[0]
    excluded_hashes: set[str] = set()
    groups = {}
    for part in contents:
        first.features.require_compatible(part.features, str(first.root), str(part.root))
        excluded_hashes.update(part.features.excluded_episodes)
        index_groups = dataset_checks.group_by_magnitude(part.episodes)
        for indices in index_groups:
            name = str(part.root)
            if len(index_groups) > 1:
                name += f" (episodes {format_list(indices, max_count=5)})"
            groups[name] = [part.episodes[index] for index in indices]
    dataset_checks.require_same_units(groups, first.features)
    return replace(first.features, excluded_episodes=tuple(sorted(excluded_hashes)))


def attach_frames(
    contents: Sequence[DirectoryContents], image_size: int, needs_every_frame: bool
) -> tuple[list[Episode], np.ndarray]:
    """The episodes with their frames, which are views of one array (F, C, size, size, 3)."""
    episodes = []
    locations = []
    frame_counts = []
    for part in contents:
        for index, episode in part.episodes.items():
            rows = np.arange(len(episode.actions)) if needs_every_frame else part.frame_rows[index]
            episodes.append(episode._replace(frame_indices=rows))
            locations.append([camera.select_rows(rows) for camera in part.locations[index]])
            frame_counts.append(len(rows))

    features = contents[0].features
    image_count = sum(frame_counts) * len(features.cameras)
    if image_count > MAX_IMAGE_COUNT:
        raise InputError(
            f"{contents[0].root}: has {image_count} images, but the limit is {MAX_IMAGE_COUNT}; "
            "select fewer with --episodes or --cameras"
        )
    shape = sum(frame_counts), len(features.cameras), image_size, image_size, 3
    frames = np.empty(shape, np.uint8)
    cache = lerobot_frames.get_cache_directory(part.root for part in contents)
    lerobot_frames.load_frames(frames, locations, features, cache)
    views = np.split(frames, np.cumsum(frame_counts)[:-1])
    pairs = zip(episodes, views, strict=True)
    return [episode._replace(frames=view) for episode, view in pairs], frames


def drop_duplicates(
    episodes: list[Episode], frames: np.ndarray, names: Sequence[str]
) -> tuple[list[Episode], np.ndarray]:
    """The distinct episodes, with their frames moved to the start of `frames`."""
    duplicates = dataset_checks.find_duplicates(episodes)
    if not duplicates:
        return episodes, frames
    pairs = [f"{names[index]} repeats {names[original]}" for index, original in duplicates.items()]
    warn(f"dropped {len(pairs)} duplicate episodes: {format_list(pairs, max_count=3)}")
    distinct_episodes = []
    frame_count = 0
    for index, episode in enumerate(episodes):
        if index not in duplicates:
            view = frames[frame_count : frame_count + len(episode.frames)]
            view[:] = episode.frames
            distinct_episodes.append(episode._replace(frames=view))
            frame_count += len(view)
    return distinct_episodes, frames[:frame_count]


def print_summary(features: DatasetFeatures, episode_count: int, frame_count: int) -> None:
    targets = zip(features.action_names, features.position_targets, strict=True)
    commands = [name for name, state_index in targets if state_index is None]
    target_count = len(features.action_names) - len(commands)
    state_keys = ", ".join(features.state_keys) or "none"
    print(f"{episode_count} episodes at {features.rate:g} Hz, with {frame_count} frames")
    print(f"Cameras: {', '.join(features.cameras) or 'none'}")
    for camera, crop in zip(features.cameras, features.crops, strict=False):
        if crop:
            print(f"Crop of {camera}: {crop}")
    print(f"State: {len(features.state_names)} columns ({state_keys})")
    print(f"Actions: {target_count} position targets and {len(commands)} commands", *commands)


def read_episodes(
    roots: Sequence[Path],
    image_size: int,
    selection: Selection,
    previous: DatasetFeatures | None = None,
    is_training: bool = True,
    needs_every_frame: bool = False,
) -> tuple[list[Episode], np.ndarray, DatasetFeatures]:
    """The directories' episodes, the array (F, C, size, size, 3) of their frames, and the features.

    `previous` is from the checkpoint that is fine-tuned or, without `is_training`, evaluated.
    Where a video has a lower rate than the rows, only some rows get a frame, unless
    `needs_every_frame` gives each the nearest.
    """
    if selection.episodes and len(selection.episodes) != len(roots):
        raise InputError(
            f"--episodes has {len(selection.episodes)} values for {len(roots)} directories; "
            "expected one for each, such as 0-39,45 or all"
        )
    episode_options = selection.episodes or [None] * len(roots)
    contents = [
        read_directory(root, selection, episode_option, previous, is_training)
        for root, episode_option in zip(roots, episode_options, strict=True)
    ]
    features = merge_features(contents)

    episodes = [episode for part in contents for episode in part.episodes.values()]
    if previous and not is_training:
        previous.require_compatible(features, "the checkpoint", " ".join(map(str, roots)))
    if previous and previous.position_targets and not is_training:
        targets = previous.position_targets
    elif selection.positions == "auto":
        robot_columns = contents[0].robot_columns
        targets = dataset_checks.detect_position_targets(episodes, features, robot_columns)
    else:
        targets = dataset_checks.parse_position_targets(selection.positions, features)
    features = replace(features, position_targets=targets)

    episodes, frames = attach_frames(contents, image_size, needs_every_frame)
    names = [f"{part.root} episode {index}" for part in contents for index in part.episodes]
    episodes, frames = drop_duplicates(episodes, frames, names)
    print_summary(features, len(episodes), len(frames))
    return episodes, frames, features
