"""Match a LeRobot data set's rows to their images, and decode those once, at the training size.

The tables say how many images there are, so each is decoded straight into one array. A disk cache,
keyed by the content of each file, spares a second run the decoding.

Shapes: T rows, F frames, C cameras.
Needs:  tqdm; lerobot_tables.py and what they need.
"""

import hashlib
import io
import os
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from dataset_metadata import DatasetFeatures
from devices import use_single_torch_thread
from errors import InputError, add_error_context, warn
from image_io import Crop, read_image
from lerobot_tables import NEW_IMAGE_KEY, EpisodeTable, LeRobotDirectory, format_list, open_parquet
from video_io import Destinations, decode_video, find_nearest_frames, read_frame_times

TIME_TOLERANCE = 1e-4  # s; LeRobot's tolerance_s
MAX_FRAME_LAG = 0.501  # rows; a frame further from a row belongs to another
MAX_CACHE_BYTES = 10 * 10**9  # more than the largest data set at 64 pixels a side
MIN_FREE_BYTES = 2 * 10**9  # left on the disk, so that the run can still save its checkpoint
CACHE_SUFFIX = ".frames"


class ImageLocations(NamedTuple):
    """Where one camera's image is, for each row of an episode."""

    paths: np.ndarray  # (T,): a video, or a parquet file with a column of images
    indices: np.ndarray  # (T,): the frame in that video, or the row in that file
    lags: np.ndarray  # (T,): from the row's time to its frame's, in rows

    def select_rows(self, rows: np.ndarray) -> ImageLocations:
        return ImageLocations(self.paths[rows], self.indices[rows], self.lags[rows])


class Segment(NamedTuple):
    """The part of a video that meta/ gives to an episode."""

    start: float  # s
    end: float
    row_count: int


# ---- Rows against frames against metadata --------------------------------------------------------


def get_segment(directory: LeRobotDirectory, episode_index: int, camera: str) -> Segment:
    record = directory.records.get(episode_index, {})
    with add_error_context(f"{directory.root / 'meta'}: episode {episode_index}"):
        return Segment(
            start=float(record.get(f"videos/{camera}/from_timestamp", 0)),
            end=float(record.get(f"videos/{camera}/to_timestamp", np.inf)),
            row_count=int(record.get("length", 0)),
        )


def get_frame_period(frame_times: np.ndarray, fps: float) -> float:
    return float(np.median(np.diff(frame_times))) if len(frame_times) > 1 else 1 / fps


def partition_video(
    frame_times: np.ndarray, segments: Mapping[int, Segment], fps: float
) -> dict[int, range]:
    """Each episode's frames, for a video and all the segments that meta/ puts in it."""
    ordered = sorted(segments.items(), key=lambda item: item[1].start)
    starts, ends, row_counts = np.array([segment for _, segment in ordered]).T

    # If the segments follow one another and have a frame for every row, count frames and ignore
    # their times, which LeRobot's merge distorts if its inputs have different time bases.
    if (
        row_counts.sum() == len(frame_times)
        and np.all(np.abs((ends - starts) * fps - row_counts) < 0.5)
        and np.all((starts[1:] - ends[:-1]) * fps > -0.5)
    ):
        stop_frames = row_counts.cumsum().astype(int)
        first_frames = stop_frames - row_counts.astype(int)
    else:
        margin = get_frame_period(frame_times, fps) / 2
        first_frames = np.searchsorted(frame_times, starts - margin)
        stop_frames = np.searchsorted(frame_times, ends - margin)
        # Some writers give the last frame's time as the end. Then no episode starts at that frame.
        has_end_frame = np.searchsorted(frame_times, ends + margin) > stop_frames
        is_short = stop_frames - first_frames < row_counts
        stop_frames[has_end_frame & is_short & ~np.isin(stop_frames, first_frames)] += 1
    spans = zip(ordered, first_frames, stop_frames, strict=True)
    return {index: range(first, stop) for (index, _), first, stop in spans}


def get_timestamps(table: EpisodeTable, fps: float) -> np.ndarray:
    """(T,): each row's time in seconds from the start of its episode."""
    if "timestamp" in table.columns:
        return table.columns["timestamp"][:, 0].astype(float)
    return np.arange(len(table)) / fps


def match_frames(
    frame_times: np.ndarray, timestamps: np.ndarray, frame_period: float, fps: float
) -> tuple[np.ndarray, np.ndarray, bool]:
    """For an episode: each row's frame (T,), its lag (T,), and whether the durations agree.

    Frames go by timestamp, as in LeRobot. Real data sets have stray timestamps, though, so where
    there is exactly one frame for each row, they go by row.
    """
    if len(frame_times) == len(timestamps):
        return np.arange(len(timestamps)), np.zeros(len(timestamps)), True
    last_timestamp = timestamps.max()
    if (
        not len(frame_times)
        or not last_timestamp <= frame_times[-1] + frame_period + TIME_TOLERANCE
    ):
        raise ValueError(
            f"ends too early, with {len(frame_times)} frames for {len(timestamps)} rows"
        )
    indices = find_nearest_frames(frame_times, timestamps)
    lags = np.abs(timestamps - frame_times[indices]) * fps
    # At another frame rate, the durations may differ by just under the longer of the two periods.
    duration_error = abs(len(frame_times) * frame_period - (last_timestamp + 1 / fps))
    return indices, lags, bool(duration_error < 0.95 * max(frame_period, 1 / fps))


def require_disjoint_frames(path: Path, locations: Mapping[int, ImageLocations]) -> None:
    spans = sorted(
        (location.indices.min(), location.indices.max(), index)
        for index, location in locations.items()
    )
    overlaps = [
        f"{index} and {next_index}"
        for (_, last_frame, index), (first_frame, _, next_index) in pairwise(spans)
        if first_frame <= last_frame
    ]
    if overlaps:
        raise InputError(
            f"{path}: meta/ gives the same frames to episodes {'; '.join(overlaps[:5])}, so one of "
            "each pair would get the other's images; leave them out with --episodes"
        )


def locate_images(
    directory: LeRobotDirectory, tables: Mapping[int, EpisodeTable], camera: str
) -> dict[int, ImageLocations]:
    """One camera's image locations, for each episode index in `tables`."""
    if camera not in directory.video_keys:
        return {
            index: ImageLocations(table.paths, table.file_rows, np.zeros(len(table)))
            for index, table in tables.items()
        }
    videos: dict[Path, dict[int, Segment]] = defaultdict(dict)
    for index in directory.records | dict(tables):
        videos[directory.get_path(index, camera)][index] = get_segment(directory, index, camera)

    locations = {}
    mismatched_indices = []
    for path, segments in videos.items():
        selected_indices = [index for index in segments if index in tables]
        if not selected_indices:
            continue
        frame_times = read_frame_times(path)
        frame_period = get_frame_period(frame_times, directory.fps)
        spans = partition_video(frame_times, segments, directory.fps)
        for index in selected_indices:
            span = spans[index]
            times = frame_times[span.start : span.stop] - segments[index].start
            timestamps = get_timestamps(tables[index], directory.fps)
            with add_error_context(f"{path}: episode {index}"):
                indices, lags, is_consistent = match_frames(
                    times, timestamps, frame_period, directory.fps
                )
            locations[index] = ImageLocations(np.full(len(lags), path), span.start + indices, lags)
            if not is_consistent:
                mismatched_indices.append(index)
        require_disjoint_frames(path, {index: locations[index] for index in selected_indices})
    if mismatched_indices:
        warn(
            f"{directory.root}: in episodes {format_list(mismatched_indices)}, {camera} has too "
            "few or too many frames for the rows, so its images may be early or late; "
            "--episodes can leave them out"
        )
    return locations


def find_rows_with_frames(table: EpisodeTable, locations: list[ImageLocations]) -> np.ndarray:
    """The rows of an episode at which its fastest camera has a new frame."""
    if locations and np.any(table.columns.get(NEW_IMAGE_KEY, False)):
        return np.flatnonzero(table.columns[NEW_IMAGE_KEY])
    lags = min((location.lags for location in locations), key=np.mean, default=np.zeros(len(table)))
    return np.flatnonzero(lags <= max(MAX_FRAME_LAG, lags.min()))


# ---- The cache of decoded frames -----------------------------------------------------------------
# An entry is the frames' bytes and then their CRC-32. The cache is only a speed-up: an entry that
# cannot be read is decoded again, and one that cannot be written is skipped.


def get_cache_directory(data_directories: Iterable[Path]) -> Path | None:
    """None if ROBOT_MINIS_CACHE is set but empty, or if the cache would be inside the data."""
    user_cache = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache")
    setting = os.getenv("ROBOT_MINIS_CACHE", str(user_cache / "robot-minis"))
    directory = Path(os.path.expanduser(setting)).resolve()
    if not setting or any(directory.is_relative_to(root.resolve()) for root in data_directories):
        return None
    return directory


def compute_cache_key(
    path: Path, column: str, destinations: Destinations, size: int, crop: Crop | None
) -> str:
    """A hash of all that decides the pixels. `column` is that of a parquet file, or empty."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr((column, sorted(destinations), size, crop)).encode())
    # With a resized test pattern in the hash, an edit to the resizing code invalidates the entry.
    test_pattern = np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8)
    digest.update(read_image(test_pattern, size, crop).tobytes())
    return digest.hexdigest() + CACHE_SUFFIX


def read_cache_entry(path: Path, destinations: Destinations) -> bool:
    """Fill the destinations from an entry. Returns whether it was there and intact."""
    checksum = 0
    try:
        with path.open("rb") as file:
            for index in sorted(destinations):
                image, *copies = destinations[index]
                file.readinto(image.data)
                checksum = zlib.crc32(image.data, checksum)
                for copy in copies:
                    copy[:] = image
            is_intact = file.read() == checksum.to_bytes(4)
    except OSError:
        return False
    with suppress(OSError):
        os.utime(path)  # marks it as recently used
    return is_intact


def write_cache_entry(path: Path, destinations: Destinations) -> None:
    """Store the filled destinations. The rename is atomic, so concurrent runs need no lock."""
    images = [destinations[index][0] for index in sorted(destinations)]
    byte_count = sum(image.nbytes for image in images)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < byte_count + MIN_FREE_BYTES:
            return
        # With this suffix, the file that a killed run leaves is evicted like any entry.
        with tempfile.NamedTemporaryFile(
            suffix=CACHE_SUFFIX, dir=path.parent, delete_on_close=False
        ) as file:
            checksum = 0
            for image in images:
                file.write(image.data)
                checksum = zlib.crc32(image.data, checksum)
            file.write(checksum.to_bytes(4))
            file.close()
            os.replace(file.name, path)


def evict_cache_entries(directory: Path) -> None:
    """Delete the least recently used entries beyond MAX_CACHE_BYTES."""
    with suppress(OSError):  # another run may be deleting them too
        statuses = {path: path.stat() for path in directory.glob(f"*{CACHE_SUFFIX}")}
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
            total_bytes += statuses[path].st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()


# ---- Decoding ------------------------------------------------------------------------------------


def decode_image_column(
    path: Path, column: str, destinations: Destinations, size: int, crop: Crop | None
) -> None:
    """decode_video(), for a parquet column of encoded images."""
    with open_parquet(path) as file, add_error_context(f"{path}: {column}"):
        if column not in file.schema_arrow.names:
            raise ValueError("is in info.json, but not in this file")
        batches = file.iter_batches(batch_size=64, columns=[column])
        cells = (cell for batch in batches for cell in batch[column].to_pylist())
        for row, cell in enumerate(cells):
            for destination in destinations.get(row, []):
                destination[:] = read_image(Image.open(io.BytesIO(cell["bytes"])), size, crop)


def load_images(
    path: Path, camera: str, crop: Crop | None, destinations: Destinations, cache: Path | None
) -> int:
    """Fill the destinations from the cache or else from the file. Returns their count."""
    size = len(next(iter(destinations.values()))[0])
    column = camera if path.suffix == ".parquet" else ""
    entry = None
    if cache:
        entry = cache / compute_cache_key(path, column, destinations, size, crop)
    if not entry or not read_cache_entry(entry, destinations):
        if column:
            decode_image_column(path, column, destinations, size, crop)
        else:
            decode_video(path, destinations, size, crop)
        if entry:
            write_cache_entry(entry, destinations)
    return sum(map(len, destinations.values()))


def load_frames(
    frames: np.ndarray,
    locations: list[list[ImageLocations]],
    features: DatasetFeatures,
    cache: Path | None,
) -> None:
    """Fill `frames` (F, C, size, size, 3). `locations` is by episode and then by camera."""
    jobs: dict[tuple[Path, int], Destinations] = defaultdict(lambda: defaultdict(list))
    for camera_index in range(len(features.cameras)):
        paths = np.concatenate([episode[camera_index].paths for episode in locations])
        indices = np.concatenate([episode[camera_index].indices for episode in locations])
        for path, index, frame in zip(paths, indices.tolist(), frames, strict=True):
            jobs[path, camera_index][index].append(frame[camera_index])

    def run_job(job: tuple[Path, int]) -> int:
        path, camera_index = job
        crop = features.crops[camera_index] if features.crops else None
        return load_images(path, features.cameras[camera_index], crop, jobs[job], cache)

    image_count = len(frames) * len(features.cameras)
    with (
        tqdm(desc="reading images", total=image_count, delay=2, disable=None) as progress,
        use_single_torch_thread() as thread_count,
        ThreadPoolExecutor(thread_count) as pool,
    ):
        for loaded_count in pool.map(run_job, jobs):
            progress.update(loaded_count)
    if cache:
        evict_cache_entries(cache)
