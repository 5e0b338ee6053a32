"""The metadata and the parquet tables of a LeRobot data set: v2.0, v2.1 or v3.0.

In v2 every episode has its own files. In v3.0 a file holds many, and meta/episodes says which.

Shapes: T rows, K numbers in a feature.
Needs:  pyarrow from the [lerobot] extra; video_io.py and what it needs.
"""

import glob
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from errors import InputError, add_error_context, import_optional, warn
from video_io import require_downloaded

if TYPE_CHECKING:
    from pyarrow import Array
    from pyarrow.parquet import ParquetFile

VERSIONS = ("v2.0", "v2.1", "v3.0")
MAX_ROW_COUNT = 2_000_000
DEFAULT_PROMPT = "act"  # for a task with no text
ACTION_KEYS = ("action", "actions")  # LeRobot's name, then openpi's
STATE_KEYS = ("observation.state", "state")
DROID_STATE_KEYS = ("joint_position", "gripper_position")  # as openpi converts DROID
ENVIRONMENT_STATE_KEY = "observation.environment_state"
NEW_IMAGE_KEY = "is_new_image"  # false where a video only repeats a slower camera's last image
BOOKKEEPING_KEYS = ("episode_index", "frame_index", "task_index", "timestamp", NEW_IMAGE_KEY)
IMAGE_DTYPES = ("video", "image")
TEXT_DTYPES = ("string", "language")

type Record = dict[str, Any]  # a JSON object, or a row of a metadata table
type Columns = dict[str, np.ndarray]  # each (T, K)


def format_list(items: Iterable[object], max_count: int = 10) -> str:
    """For a message: the first `max_count` items, and how many more there are."""
    names = [str(item) for item in items]
    if len(names) > max_count:
        return f"{', '.join(names[:max_count])} and {len(names) - max_count} more"
    return ", ".join(names)


# ---- Files ---------------------------------------------------------------------------------------


def open_parquet(path: Path) -> ParquetFile:
    parquet = import_optional("pyarrow.parquet", "lerobot")
    require_downloaded(path)
    with add_error_context(path):
        return parquet.ParquetFile(path)


def read_records(path: Path) -> list[Record]:
    """The rows of a JSON Lines or parquet file in meta/, without per-episode statistics."""
    if path.suffix == ".parquet":
        with open_parquet(path) as file, add_error_context(path):
            keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
            return file.read(keys).to_pylist()
    require_downloaded(path)
    with add_error_context(path):
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def convert_column(key: str, column: Array) -> np.ndarray:
    """A column of numbers, or of nested lists of them, as (T, K). A null number becomes NaN."""
    arrow = import_optional("pyarrow", "lerobot")
    row_count = len(column)
    while isinstance(column.type, arrow.ListType | arrow.LargeListType | arrow.FixedSizeListType):
        if column.null_count or len(column.value_lengths().unique()) > 1:
            raise ValueError(f"the rows of {key} differ in length")
        column = column.flatten()
    return column.to_numpy(zero_copy_only=False).reshape(row_count, -1)


@dataclass(frozen=True)
class DataFile:
    """The numeric columns of a file in data/."""

    path: Path
    columns: Columns
    episode_rows: dict[int, np.ndarray]  # for each episode index, its row indices

    @staticmethod
    def read(path: Path, feature_keys: Sequence[str]) -> DataFile:
        with open_parquet(path) as file, add_error_context(path):
            available_keys = file.schema_arrow.names
            for key in ["episode_index", *feature_keys]:
                if key not in available_keys:
                    raise KeyError(key)
            keys = [key for key in available_keys if key in (*BOOKKEEPING_KEYS, *feature_keys)]
            table = file.read(keys)
            if not table.num_rows:
                return DataFile(path, {}, {})
            columns = {key: convert_column(key, table[key].combine_chunks()) for key in keys}
        order = np.argsort(columns["episode_index"][:, 0], kind="stable")
        episodes, starts = np.unique(columns["episode_index"][order, 0], return_index=True)
        episode_rows = dict(zip(episodes.tolist(), np.split(order, starts[1:]), strict=True))
        return DataFile(path, columns, episode_rows)


@dataclass(frozen=True)
class EpisodeTable:
    """One episode's rows, in the order of their frame_index."""

    columns: Columns
    paths: np.ndarray  # (T,): the file that each row is in
    file_rows: np.ndarray  # (T,): its index in that file

    def __len__(self) -> int:
        return len(self.file_rows)


# ---- Features ------------------------------------------------------------------------------------


def find_feature_keys(numeric_keys: Sequence[str], spellings: Sequence[str]) -> list[str]:
    """The feature with one of these names or else its parts, such as action.arm and action.hand."""
    prefixes = tuple(f"{spelling}." for spelling in spellings)
    matches = [key for key in spellings if key in numeric_keys]
    return matches[:1] or [key for key in numeric_keys if key.startswith(prefixes)]


def get_column_names(key: str, feature: Record, width: int) -> list[str]:
    """A feature's `names` may be a list, a nested list or a dict. Without them: key[0], ..."""
    groups = feature.get("names") or []
    if isinstance(groups, dict):
        is_grouped = all(isinstance(group, list) for group in groups.values())
        groups = list(groups.values() if is_grouped else groups)
    nested = [group if isinstance(group, list) else [group] for group in groups]
    names = [str(name) for group in nested for name in group]
    return names if len(names) == width else [f"{key}[{index}]" for index in range(width)]


def is_depth_map(key: str, feature: Record) -> bool:
    info = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return "depth" in key.lower() or any(info[name] for name in info if "is_depth_map" in name)


# ---- The directory -------------------------------------------------------------------------------


class LeRobotDirectory:
    """A data set's meta/, and on request the rows of each episode."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.data_files: dict[tuple[Path, tuple[str, ...]], DataFile] = {}  # those read so far
        info_path = root / "meta" / "info.json"
        if not info_path.is_file():
            raise InputError(f"{root}: not a LeRobot data set, since it has no meta/info.json")
        require_downloaded(info_path)
        with add_error_context(info_path):
            self.parse_info(json.loads(info_path.read_bytes()))
        self.prompts = self.read_prompts()
        self.records = self.read_episode_records()

    def parse_info(self, info: Record) -> None:
        if info["codebase_version"] not in VERSIONS:
            raise ValueError(f"version {info['codebase_version']}; expected {', '.join(VERSIONS)}")
        if (storage_format := info.get("storage_format") or "lerobot") != "lerobot":
            raise ValueError(
                f'storage_format "{storage_format}" is unsupported; expected parquet and video'
            )
        if info.get("total_frames", 0) > MAX_ROW_COUNT:
            raise ValueError(f"has {info['total_frames']} rows; the limit is {MAX_ROW_COUNT}")
        self.info = info
        self.is_v3 = info["codebase_version"] == "v3.0"
        self.total_episodes = min(int(info.get("total_episodes") or 0), MAX_ROW_COUNT)
        self.fps = float(info["fps"])
        if not 0 < self.fps < np.inf:
            raise ValueError(f"fps is {self.fps}; expected more than 0")
        self.features: dict[str, Record] = info["features"]
        dtypes = {key: self.features[key]["dtype"] for key in self.features}
        self.image_keys = sorted(key for key in dtypes if dtypes[key] in IMAGE_DTYPES)
        self.video_keys = [key for key in self.image_keys if dtypes[key] == "video"]
        self.numeric_keys = [key for key in dtypes if dtypes[key] not in IMAGE_DTYPES + TEXT_DTYPES]
        self.action_keys = find_feature_keys(self.numeric_keys, ACTION_KEYS)
        if not self.action_keys:
            raise ValueError(f"has no action among its features: {', '.join(self.features)}")

    def get_default_cameras(self) -> list[str]:
        return [key for key in self.image_keys if not is_depth_map(key, self.features[key])]

    def get_default_state_keys(self) -> list[str]:
        """The robot's state, and then the environment's."""
        droid_keys = [key for key in DROID_STATE_KEYS if key in self.numeric_keys]
        robot_keys = find_feature_keys(self.numeric_keys, STATE_KEYS) or droid_keys
        return robot_keys + find_feature_keys(self.numeric_keys, [ENVIRONMENT_STATE_KEY])

    def read_prompts(self) -> dict[int, str]:
        """The text of each task index."""
        path = self.root / "meta" / ("tasks.parquet" if self.is_v3 else "tasks.jsonl")
        prompts = {}
        for record in read_records(path):
            with add_error_context(path):
                task_index = record["task_index"]
            # v3.0 stores the text as the pandas index, whose column may have any name.
            other_values = (value for key, value in record.items() if key != "task_index")
            task = record.get("task", next(other_values, None))
            has_words = task is not None and any(letter.isalnum() for letter in str(task))
            prompts[task_index] = str(task) if has_words else DEFAULT_PROMPT
        return prompts

    def read_episode_records(self) -> dict[int, Record]:
        """What meta/ says about each episode index: its length and, in v3.0, its files."""
        meta = self.root / "meta"
        records: dict[int, Record] = {}
        duplicates = []
        pattern = "episodes/*/[!.]*.parquet" if self.is_v3 else "episodes.jsonl"
        for path in sorted(meta.glob(pattern)):
            for record in read_records(path):
                with add_error_context(path):
                    index = int(record["episode_index"])
                    if index in records:
                        duplicates.append(index)
                    if records.setdefault(index, record) != record:
                        raise ValueError(f"has two different entries for episode {index}")
        if not records:
            raise InputError(f"{meta}: lists no episodes")
        if duplicates:
            warn(f"{meta}: dropped duplicate entries for episodes {format_list(duplicates)}")
        return records

    def get_path(self, episode_index: int, camera: str | None = None) -> Path:
        """An episode's video for a `camera`, or else its data file, by info.json's templates."""
        with add_error_context(self.root / "meta"):
            chunk_index = episode_index // (self.info.get("chunks_size") or 1000)
            fields = {"episode_index": episode_index, "video_key": camera}
            fields |= {"episode_chunk": chunk_index, "chunk_index": chunk_index}
            if self.is_v3:
                prefix = f"videos/{camera}" if camera else "data"
                for key in ("chunk_index", "file_index"):
                    fields[key] = int(self.records[episode_index][f"{prefix}/{key}"])
            return self.root / self.info["video_path" if camera else "data_path"].format(**fields)

    @cached_property
    def data_paths(self) -> list[Path]:
        """Every file that matches the template, whether or not meta/ refers to it."""
        pattern = re.sub(r"(\{.*?\})+", "*", self.info["data_path"])
        return sorted(self.root / name for name in glob.glob(pattern, root_dir=self.root))

    def read_data_file(self, path: Path, keys: tuple[str, ...]) -> DataFile:
        if (path, keys) not in self.data_files:
            self.data_files[path, keys] = DataFile.read(path, keys)
        return self.data_files[path, keys]

    @cached_property
    def episode_paths(self) -> dict[int, list[Path]]:
        """For each episode index, the data files that really have its rows."""
        paths: dict[int, list[Path]] = {}
        for path in self.data_paths:
            for index in self.read_data_file(path, ()).episode_rows:
                paths.setdefault(index, []).append(path)
        return paths

    def list_episodes(self, cameras: Sequence[str]) -> list[int]:
        """The listed episodes, and those that only info.json counts, if they can be read."""
        indices = list(self.records)
        if len(indices) >= self.total_episodes:
            return indices
        unlisted = set(range(self.total_episodes)).difference(indices)
        found = sorted(unlisted.intersection(self.episode_paths))
        if self.is_v3 and set(cameras).intersection(self.video_keys):
            found = []  # only the list says where in the videos an episode is
        message = f"info.json counts {self.total_episodes} episodes, but meta/ lists {len(indices)}"
        outcome = f"episodes {format_list(found)} were read" if found else "no others were read"
        warn(f"{self.root}: {message}; from data/, {outcome}")
        return sorted(indices + found)

    def locate_episode(self, index: int, keys: tuple[str, ...]) -> list[DataFile]:
        """The data files with an episode's rows, whose count must be the listed length."""

        def count_rows(files: list[DataFile]) -> int:
            return sum(len(file.episode_rows.get(index, ())) for file in files)

        if index not in self.records and self.is_v3:
            return [self.read_data_file(path, keys) for path in self.episode_paths[index]]
        path = self.get_path(index)
        length = self.records.get(index, {}).get("length")
        files = [self.read_data_file(path, keys)] if path.exists() else []
        if self.is_v3 and count_rows(files) != length:
            # LeRobot concatenates all files, so a stale file_index goes unnoticed there.
            files = [self.read_data_file(path, keys) for path in self.episode_paths.get(index, [])]
        row_count = count_rows(files)
        if not row_count or length not in (row_count, None):
            require_downloaded(path)
            raise InputError(f"{path}: has {row_count} rows of episode {index}; expected {length}")
        return files

    def read_episode(self, index: int, feature_keys: Sequence[str]) -> EpisodeTable:
        files = self.locate_episode(index, tuple(feature_keys))
        rows = [file.episode_rows[index] for file in files]
        with add_error_context(files[-1].path):
            columns = {
                key: np.concatenate([file.columns[key][file.episode_rows[index]] for file in files])
                for key in files[0].columns
            }
        paths = np.repeat(np.array([file.path for file in files]), [len(part) for part in rows])
        order = np.arange(len(paths))
        if "frame_index" in columns and len(np.unique(columns["frame_index"])) == len(order):
            order = np.argsort(columns["frame_index"][:, 0])
        columns = {key: values[order] for key, values in columns.items()}
        return EpisodeTable(columns, paths[order], np.concatenate(rows)[order])

    def get_prompts(self, table: EpisodeTable) -> list[str]:
        """A prompt for each row. A data set with a single task needs no task_index."""
        if "task_index" not in table.columns and len(self.prompts) == 1:
            return list(self.prompts.values()) * len(table)
        task_indices = table.columns["task_index"][:, 0].tolist()
        if unknown_indices := set(task_indices).difference(self.prompts):
            raise ValueError(f"has task_index {unknown_indices.pop()}, which meta/ does not list")
        return [self.prompts[task_index] for task_index in task_indices]

    def warn_about_unused_data(self, episode_indices: Sequence[int]) -> None:
        """Report what data/ has beyond the episodes that list_episodes() gave."""
        files = self.data_files.values()
        seen_indices = {index for file in files for index in file.episode_rows}
        if unused := sorted(seen_indices.difference(episode_indices)):
            warn(f"{self.root}: skipped episodes {format_list(unused)}, which meta/ omits")
        known_paths = {file.path for file in files} | set(map(self.get_path, self.records))
        if unread := [path for path in self.data_paths if path not in known_paths]:
            warn(f"{self.root}: skipped {len(unread)} data files that meta/ omits: {unread[0]}")
