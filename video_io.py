"""Read video files with PyAV: the times of their frames, and the frames at a model's size.

Shapes: F frames.
Needs:  av from the [lerobot] extra; devices.py, image_io.py, preprocess.py and what they need.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from devices import use_single_torch_thread
from errors import InputError, import_optional
from image_io import MAX_IMAGE_COUNT, Crop, read_image
from preprocess import IMAGE_SIZE

if TYPE_CHECKING:
    from av.container import InputContainer

MAX_FRAME_COUNT = 2_000_000  # in one file
GIT_LFS_HEADER = b"version https://git-lfs"

# For each frame index in a file, the arrays (size, size, 3) that its image is written into.
type Destinations = dict[int, list[np.ndarray]]


def require_downloaded(path: Path) -> None:
    """Raise InputError if a file is missing, or is only the pointer that `git clone` leaves."""
    if not path.is_file():
        raise InputError(f"{path}: missing")
    with path.open("rb") as file:
        if file.read(len(GIT_LFS_HEADER)) == GIT_LFS_HEADER:
            raise InputError(f"{path}: is a Git LFS pointer, not the file itself; run git lfs pull")


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    av = import_optional("av", "lerobot")
    require_downloaded(path)
    try:
        with av.open(str(path)) as container:
            if not container.streams.video:
                raise InputError(f"{path}: has no video stream")
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{path}: cannot be decoded as video ({error})") from error


def read_frame_times(path: Path) -> np.ndarray:
    """(F,): each frame's presentation time, in seconds from the first. Nothing is decoded."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        if stream.frames > MAX_FRAME_COUNT:
            raise InputError(f"{path}: has {stream.frames} frames; the limit is {MAX_FRAME_COUNT}")
        packets = container.demux(stream)
        ticks = [packet.pts for packet in packets if packet.size and not packet.is_discard]
        if not ticks:
            raise InputError(f"{path}: has no frames")
        if None in ticks or not stream.time_base:  # a raw stream has only a frame rate
            return np.arange(len(ticks)) / float(stream.guessed_rate or 1)
        sorted_ticks = np.sort(np.array(ticks))
        return (sorted_ticks - sorted_ticks[0]) * float(stream.time_base)


def find_nearest_frames(frame_times: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """For each query time, the index of the nearest frame. A tie goes to the earlier frame."""
    midpoints = (frame_times[1:] + frame_times[:-1]) / 2
    return np.searchsorted(midpoints + 1e-6, query_times)


def decode_video(path: Path, destinations: Destinations, size: int, crop: Crop | None) -> None:
    """Write the requested frames into their destinations, upright, cropped and resized."""
    last_index = max(destinations)
    # frame.to_ndarray() would set up a new color converter for every frame.
    reformatter = import_optional("av.video.reformatter", "lerobot").VideoReformatter()
    with open_video(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"  # decodes ahead while a frame is resized
        for index, frame in enumerate(container.decode(stream)):
            if index in destinations:
                pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
                image = read_image(np.rot90(pixels, frame.rotation // 90), size, crop)
                for destination in destinations[index]:
                    destination[:] = image
            if index == last_index:
                return
    raise InputError(f"{path}: is truncated before frame {last_index + 1}")


def read_video(
    path: Path, fps: float, image_size: int = IMAGE_SIZE, crop: Crop | None = None
) -> np.ndarray:
    """Frames (F, size, size, 3), resampled to `fps` by time, since a phone's frame rate varies."""
    frame_times = read_frame_times(path)
    frame_count = int(frame_times[-1] * fps + 0.5) + 1
    if frame_count > MAX_IMAGE_COUNT:
        raise InputError(f"{path}: would give {frame_count} frames; the limit is {MAX_IMAGE_COUNT}")
    frames = np.empty((frame_count, image_size, image_size, 3), np.uint8)
    frame_indices = find_nearest_frames(frame_times, np.arange(frame_count) / fps)
    destinations: Destinations = defaultdict(list)
    for index, frame in zip(frame_indices.tolist(), frames, strict=True):
        destinations[index].append(frame)
    with use_single_torch_thread():
        decode_video(path, destinations, image_size, crop)
    return frames
