"""A servo robot's episodes: read .mt scripts, and write and read recordings with camera images.

A recording is episode_*/images/*.jpg with actions.npy (F, A). Image t was captured just before row
t was sent. An optional columns.json beside the episodes names the A columns.

Shapes: F rows, A columns, N windows.
Needs:  torch, numpy, pillow; file_io.py, image_io.py, mt_parser.py, preprocess.py and
        what they need.
"""

import json
import os
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

import image_io
import mt_parser
from errors import InputError, add_error_context, require_finite, warn
from file_io import open_atomically, write_atomically
from preprocess import IMAGE_SIZE

UNCLOSED_MARKER = ".recording"  # a file in an episode whose Recorder was not closed
SYNTHETIC_NAME = "synthetic"  # of an episode that has no file
JPEG_QUALITY = 95
ROW_DTYPE = "<f4"
SCRIPT_PATTERN = "[!.]*.[mM][tT]"
MIN_SHARED_COLUMN_FRACTION = 0.5  # a script with fewer is for another robot
COLUMN_KINDS = {"f": "tones", "frequency": "tones", "delay": "delays"}  # by suffix


class Episode(NamedTuple):
    """One script or recording."""

    name: str
    rows: Tensor  # (F, A), with NaN in a column that its file lacks
    images: Tensor | None = None  # (F, 64, 64, 3) uint8


def make_windows(episodes: list[Episode], history_length: int) -> tuple[Tensor, Tensor | None]:
    """All sliding windows (N, history_length + 1, A), and the image before each one's last row."""
    windows = []
    images = []
    for episode in episodes:
        if len(episode.rows) > history_length:
            windows.append(episode.rows.unfold(0, history_length + 1, 1).mT)
            if episode.images is not None:
                images.append(episode.images[history_length:])
    return torch.cat(windows), torch.cat(images) if images else None


def classify_columns(columns: Sequence[str]) -> np.ndarray:
    """(A,): "angles", "tones" or "delays". Each kind has its own unit."""
    suffixes = [column.rpartition(".")[2].lower() if "." in column else "" for column in columns]
    return np.array([COLUMN_KINDS.get(suffix, "angles") for suffix in suffixes])


# ---- Scripts -------------------------------------------------------------------------------------


def read_script(path: Path) -> mt_parser.Script:
    try:
        return mt_parser.read(path)
    except mt_parser.ScriptError as error:
        raise InputError(str(error)) from error


def read_scripts(source: Path) -> tuple[list[str], list[Episode]]:
    """One script, or all below a directory. The columns are the union of one robot's headers."""
    paths = [source] if source.is_file() else sorted(source.rglob(SCRIPT_PATTERN))
    if not paths:
        raise InputError(f"{source}: found no .mt scripts and no episode_* directories")
    if sum(path.stat().st_size for path in paths) > mt_parser.MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {mt_parser.MAX_BYTES // 10**6} MB")
    scripts = {path: read_script(path) for path in paths}

    headers = Counter(tuple(script.columns) for script in scripts.values())
    common_header, _ = headers.most_common(1)[0]
    columns = list(common_header)
    for path, script in list(scripts.items()):
        shared_count = len(set(script.columns) & set(common_header))
        if shared_count < MIN_SHARED_COLUMN_FRACTION * min(len(script.columns), len(common_header)):
            warn(f"{path}: dropped, since its columns are for another robot")
            del scripts[path]
        else:
            columns += [column for column in script.columns if column not in columns]
    episodes = [
        Episode(str(path), torch.from_numpy(mt_parser.arrange(script, columns)))
        for path, script in scripts.items()
    ]
    return columns, episodes


# ---- Recordings ----------------------------------------------------------------------------------


class Recorder:
    """Writes one new episode: add() each image with the row that you then send, and close().

    Every row is on disk when add() returns, so a killed program loses none.
    """

    def __init__(self, root: str | Path, columns: list[str]) -> None:
        self.columns = list(columns)
        self.row_count = 0
        columns_path = Path(root, "columns.json")
        if columns_path.exists() and read_column_names(columns_path) != self.columns:
            raise InputError(f"{columns_path}: names other columns; record into another directory")
        candidates = (Path(root, f"episode_{index:04d}") for index in count())
        self.folder = next(directory for directory in candidates if not directory.exists())
        (self.folder / "images").mkdir(parents=True)
        (self.folder / UNCLOSED_MARKER).touch()
        write_atomically(columns_path, json.dumps(self.columns).encode())
        np.save(self.folder / "actions.npy", np.zeros((0, len(self.columns)), ROW_DTYPE))

    def add(self, image: image_io.ImageSource, row: ArrayLike) -> None:
        values = require_finite("row", row).astype(ROW_DTYPE)
        if values.shape != (len(self.columns),):
            raise InputError(f"row has shape {values.shape}; expected ({len(self.columns)},)")
        with open_atomically(self.folder / "images" / f"{self.row_count:06d}.jpg") as buffer:
            pixels = image_io.convert_to_rgb(image)
            Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
        self.row_count += 1

        # Append the row, and then update the shape in the header, which numpy pads for this.
        shape = (self.row_count, len(self.columns))
        header = {"descr": ROW_DTYPE, "fortran_order": False, "shape": shape}
        with (self.folder / "actions.npy").open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(values.tobytes())
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)

    def close(self) -> None:
        (self.folder / UNCLOSED_MARKER).unlink(missing_ok=True)


def read_column_names(path: Path) -> list[str]:
    with add_error_context(path):
        names = json.loads(path.read_bytes())
        if not isinstance(names, list) or len(set(map(str, names))) != len(names):
            raise ValueError("expected a list of distinct column names")
        return list(map(str, names))


def read_episode_images(directory: Path, row_count: int) -> Tensor:
    images = image_io.read_image_directory(directory / "images", IMAGE_SIZE)
    if (directory / UNCLOSED_MARKER).exists() and len(images) > row_count:
        warn(f"{directory}: recording was interrupted; dropped the images after row {row_count}")
        images = images[:row_count]
    if len(images) != row_count:
        raise InputError(f"{directory}: has {len(images)} images, but {row_count} rows")
    return torch.from_numpy(images)


def read_recordings(root: Path) -> tuple[list[str], list[Episode]]:
    """The column names and the episodes of a directory that Recorder wrote."""
    if sum(1 for _ in root.glob("episode_*/images/*")) > image_io.MAX_IMAGE_COUNT:
        raise InputError(f"{root}: has more than the limit of {image_io.MAX_IMAGE_COUNT} images")
    columns_path = root / "columns.json"
    columns = read_column_names(columns_path) if columns_path.exists() else []
    episodes = []
    for directory in sorted(root.glob("episode_*/")):
        path = directory / "actions.npy"
        with add_error_context(path):
            rows = require_finite("the array", np.load(path) if path.exists() else [])
            if not rows.size:
                warn(f"{directory}: dropped, since it has no rows")
                continue
            if rows.ndim == 2 and not columns:
                columns = [f"column{index}" for index in range(rows.shape[1])]
            if rows.shape[1:] != (len(columns),):
                raise ValueError(f"has shape {rows.shape}; expected (rows, {len(columns) or 'A'})")
        images = read_episode_images(directory, len(rows))
        episodes.append(Episode(str(directory), torch.from_numpy(rows), images))
    return columns, episodes


def read_episodes(source: Path) -> tuple[list[str], list[Episode]]:
    """The column names and the episodes of recordings or, if `source` has none, of scripts."""
    if not any(source.glob("episode_*/")):
        return read_scripts(source)
    if any(source.rglob(SCRIPT_PATTERN)):
        warn(f"{source}: its .mt scripts are ignored, since it also contains recordings")
    return read_recordings(source)
