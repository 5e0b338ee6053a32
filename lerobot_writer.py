"""Write episodes as a LeRobot v3.0 data set, with lossless video.

Each episode has its own files. So several processes can write at once, and an interrupted
collection loses only the episodes in progress.

Shapes: N rows, F frames.
Needs:  pyarrow and av from the [lerobot] extra; robot_data.py, file_io.py and what they need.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataset_metadata import DatasetFeatures
from file_io import open_atomically, write_atomically
from robot_data import Episode

VERSION = "v3.0"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_PER_CHUNK = 1000
QUANTILE_PERCENTS = (1, 10, 50, 90, 99)  # those that LeRobot's normalizers can use
SCALAR_DTYPES = {
    "is_new_image": "bool",
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}


def write_table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        pq.write_table(table, file)


def write_video(path: Path, frames: np.ndarray, fps: int) -> None:
    """uint8 frames (F, height, width, 3) as lossless H.264."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file, av.open(file, "w", "mp4") as container:
        options = {"crf": "0", "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264rgb", fps, options)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def compute_statistics(table: pa.Table) -> dict[str, dict[str, list[float]]]:
    """LeRobot's statistics of the state and action columns."""
    statistics = {}
    for key in ("observation.state", "action"):
        values = table[key].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        arrays = {
            "min": values.min(0),
            "max": values.max(0),
            "mean": values.mean(0, dtype=float),
            "std": values.std(0, dtype=float),
            "count": np.array([len(values)]),
        }
        for percent in QUANTILE_PERCENTS:
            arrays[f"q{percent:02d}"] = np.percentile(values, percent, axis=0)
        statistics[key] = {name: array.tolist() for name, array in arrays.items()}
    return statistics


@dataclass(frozen=True)
class DatasetWriter:
    """write_episode() for each index from 0, in any order or process, and then finalize()."""

    root: Path
    features: DatasetFeatures
    image_size: int
    prompts: list[str]  # a prompt's index here is its task_index

    @property
    def fps(self) -> int:
        return int(self.features.rate or 0)

    def get_path(self, template: str, episode_index: int, camera: str = "") -> Path:
        chunk_index, file_index = divmod(episode_index, FILES_PER_CHUNK)
        name = template.format(chunk_index=chunk_index, file_index=file_index, video_key=camera)
        return self.root / name

    def has_episode(self, episode_index: int) -> bool:
        paths = [self.get_path(VIDEO_PATH, episode_index, key) for key in self.features.cameras]
        return all(path.exists() for path in [*paths, self.get_path(DATA_PATH, episode_index)])

    def write_episode(self, episode_index: int, episode: Episode) -> None:
        """LeRobot needs a frame for every row. So where a step has no image of its own, the latest
        one is repeated, and the column `is_new_image` is false."""
        steps = np.arange(len(episode.actions))
        image_steps = steps if episode.frame_indices is None else episode.frame_indices
        is_new_image = np.isin(steps, image_steps)
        frames = episode.frames[is_new_image.cumsum() - 1]
        for index, camera in enumerate(self.features.cameras):
            path = self.get_path(VIDEO_PATH, episode_index, camera)
            write_video(path, frames[:, index], self.fps)

        columns = {
            "observation.state": list(episode.states.astype(np.float32)),
            "action": list(episode.actions.astype(np.float32)),
            "is_new_image": is_new_image,
            "timestamp": (steps / self.fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full_like(steps, episode_index),
            "index": steps,  # finalize() adds the length of the earlier episodes
            "task_index": [self.prompts.index(prompt) for prompt in episode.prompts],
        }
        write_table(self.get_path(DATA_PATH, episode_index), pa.table(columns))

    def finalize(self, episode_count: int) -> dict[str, int]:
        """Number the rows across episodes, and write meta/. Returns the totals."""
        tables = []
        entries = []
        row_count = 0
        for episode_index in range(episode_count):
            path = self.get_path(DATA_PATH, episode_index)
            table = pq.read_table(path)
            if table["index"][0].as_py() != row_count:
                indices = pa.array(row_count + np.arange(len(table)))
                table = table.set_column(table.column_names.index("index"), "index", indices)
                write_table(path, table)
            tables.append(table)
            entries.append(self.make_episode_entry(episode_index, table, row_count))
            row_count += len(table)

        meta = self.root / "meta"
        write_table(meta / "episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(entries))
        write_table(meta / "tasks.parquet", self.make_task_table())
        statistics = compute_statistics(pa.concat_tables(tables))
        write_atomically(meta / "stats.json", json.dumps(statistics, indent=2).encode())
        totals = {"total_episodes": episode_count, "total_frames": row_count}
        write_atomically(meta / "info.json", json.dumps(self.make_info(totals), indent=2).encode())
        return totals

    def make_episode_entry(
        self, episode_index: int, table: pa.Table, first_row: int
    ) -> dict[str, object]:
        chunk_index, file_index = divmod(episode_index, FILES_PER_CHUNK)
        entry: dict[str, object] = {
            "episode_index": episode_index,
            "tasks": [self.prompts[index] for index in table["task_index"].unique().to_pylist()],
            "length": len(table),
            "data/chunk_index": chunk_index,
            "data/file_index": file_index,
            "dataset_from_index": first_row,
            "dataset_to_index": first_row + len(table),
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        for camera in self.features.cameras:
            entry[f"videos/{camera}/chunk_index"] = chunk_index
            entry[f"videos/{camera}/file_index"] = file_index
            entry[f"videos/{camera}/from_timestamp"] = 0.0
            entry[f"videos/{camera}/to_timestamp"] = len(table) / self.fps
        for key, statistics in compute_statistics(table).items():
            entry |= {f"stats/{key}/{name}": values for name, values in statistics.items()}
        return entry

    def make_task_table(self) -> pa.Table:
        """LeRobot reads it with pandas, and expects the prompts as the DataFrame's index."""
        table = pa.table({"task_index": range(len(self.prompts)), "task": self.prompts})
        index = {"name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
        pandas_metadata = {"index_columns": ["task"], "columns": [index]}
        return table.replace_schema_metadata({"pandas": json.dumps(pandas_metadata)})

    def make_info(self, totals: Mapping[str, int]) -> dict[str, object]:
        video_feature = {
            "dtype": "video",
            "shape": [self.image_size, self.image_size, 3],
            "names": ["height", "width", "channels"],
            "info": {"video.fps": self.fps},  # LeRobot's edit tools reject the pix_fmt, gbrp
        }
        features: dict[str, object] = dict.fromkeys(self.features.cameras, video_feature)
        column_names = {
            "observation.state": self.features.state_names,
            "action": self.features.action_names,
        }
        for key, names in column_names.items():
            features[key] = {"dtype": "float32", "shape": [len(names)], "names": names}
        for key, dtype in SCALAR_DTYPES.items():
            features[key] = {"dtype": dtype, "shape": [1], "names": None}
        return {
            "codebase_version": VERSION,
            "fps": self.fps,
            **totals,
            "total_tasks": len(self.prompts),
            "splits": {"train": f"0:{totals['total_episodes']}"},
            "chunks_size": FILES_PER_CHUNK,
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": features,
        }
