"""What the Meta-World and PushT evaluations share: lighting changes, worker processes and a GIF.

Needs:  torch, tqdm; plots.py and what it needs.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

import plots

Z_SCORE_95 = 1.96  # a two-sided 95% interval of the normal distribution
GIF_EPISODE_COUNT = 6
GIF_COLUMN_COUNT = 3
GIF_SCALE = 2
GIF_FPS = 12
GIF_COLOR_COUNT = 200


# ---- Lighting ------------------------------------------------------------------------------------


def parse_gain(text: str) -> float:
    gain = float(text)
    if not 0 <= gain < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite factor of 0 or more, got {text}")
    return gain


def add_lighting_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--brightness", type=parse_gain, default=1.0, help="multiplies every pixel, such as 0.75"
    )
    parser.add_argument(
        "--gains",
        type=parse_gain,
        nargs=3,
        default=[1.0, 1.0, 1.0],
        metavar=("R", "G", "B"),
        help="multiply each color channel, such as 1.1 1 0.85",
    )


def apply_lighting(image: np.ndarray, brightness: float, gains: Sequence[float]) -> np.ndarray:
    """A uint8 RGB image under another exposure and white balance. It saturates at 255."""
    scaled = image * (brightness * np.array(gains))
    return scaled.round().clip(0, 255).astype(np.uint8)


# ---- Running and showing episodes ----------------------------------------------------------------


class EpisodeVideo(NamedTuple):
    caption: str
    frames: list[np.ndarray]  # uint8 (size, size, 3)
    is_success: bool


def map_in_processes[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], label: str
) -> list[Result]:
    """function(job) for each job, in order, in one single-threaded process per core."""
    worker_count = min(len(jobs), torch.get_num_threads())
    context = get_context("spawn")  # an OpenGL context does not survive fork()
    with ProcessPoolExecutor(worker_count, context, torch.set_num_threads, (1,)) as pool:
        return list(tqdm(pool.map(function, jobs), label, len(jobs), disable=None))


def draw_tile(video: EpisodeVideo, frame_index: int) -> Image.Image:
    """One frame with its caption. After the episode's end, the last frame with the outcome."""
    caption = video.caption
    if frame_index >= len(video.frames):
        caption += "\nsuccess" if video.is_success else "\nfailure"
    frame = video.frames[min(frame_index, len(video.frames) - 1)]
    return plots.annotate_frame(frame.repeat(GIF_SCALE, 0).repeat(GIF_SCALE, 1), caption)


def save_episode_grid(path: Path, videos: Sequence[EpisodeVideo]) -> None:
    """A GIF of episodes side by side, which ends on their outcomes for one second."""
    tile_size = GIF_SCALE * len(videos[0].frames[0])
    column_count = min(len(videos), GIF_COLUMN_COUNT)
    row_count = math.ceil(len(videos) / column_count)
    grids = []
    for frame_index in range(max(len(video.frames) for video in videos) + GIF_FPS):
        grid = Image.new("RGB", (column_count * tile_size, row_count * tile_size), "white")
        for video_index, video in enumerate(videos):
            row, column = divmod(video_index, column_count)
            grid.paste(draw_tile(video, frame_index), (column * tile_size, row * tile_size))
        grids.append(grid)
    plots.save_gif(path, grids, GIF_FPS, GIF_COLOR_COUNT)
