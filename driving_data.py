"""Driving data: read a manifest of images and trajectories, and turn scenes into action chunks.

Shapes: N scenes, F points in a history or a future.
Needs:  tqdm; ego_frame.py, image_io.py, preprocess.py, robot_data.py, synthetic.py, tokenizer.py
        and what they need.
"""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from dataset_metadata import DatasetFeatures
from ego_frame import transform_to_ego_frame
from errors import InputError, add_error_context, require_finite, warn
from file_io import open_npz
from image_io import MAX_IMAGE_COUNT, read_image
from preprocess import IMAGE_SIZE, resize_with_pad
from robot_data import ChunkDataset
from synthetic import DrivingScenes
from tokenizer import split_words

DEFAULT_PROMPT = "drive"
MAX_MANIFEST_BYTES = 500_000_000
MAX_POINT_COUNT = 1_000  # in a history or a future


def build_driving_dataset(scenes: DrivingScenes, image_size: int = IMAGE_SIZE) -> ChunkDataset:
    """The state is the history. The actions are the steps between the future's points."""
    scene_count, history_length, _ = scenes.history.shape
    history_steps = range(1 - history_length, 1)
    features = DatasetFeatures(
        cameras=("observation.images.front",),
        state_keys=("observation.state",),
        state_names=tuple(f"{axis}{step}" for step in history_steps for axis in "xy"),
        action_names=("ahead", "left"),
        rate=None,
        is_trajectory=True,
    )
    position = scenes.history[:, -1:]  # (N, 1, 2)
    states = torch.tensor(scenes.history - position).float().flatten(1)
    actions = torch.tensor(np.diff(scenes.future, axis=1, prepend=position)).float()
    last_step = states @ torch.from_numpy(features.make_hold_matrix())  # (N, 2)
    return ChunkDataset(
        features=features,
        frames=resize_with_pad(torch.from_numpy(scenes.images)[:, None], image_size),
        frame_indices=torch.arange(scene_count),
        prompts=np.array(scenes.prompts, object),
        states=states,
        previous_states=torch.full_like(states, torch.nan),  # the state is a history already
        previous_actions=last_step[:, None].expand(-1, 2, -1),
        actions=actions,
        step_indices=torch.zeros(scene_count, dtype=torch.long),
        remaining_steps=torch.full((scene_count,), actions.shape[1]),
        episode_indices=torch.tensor(scenes.clip_indices or range(scene_count)),
    )


# ---- Manifests -----------------------------------------------------------------------------------


class ManifestRow(NamedTuple):
    image_path: str  # relative to the manifest, as is the next
    trajectory_path: str
    instruction: str  # empty if the row has none, as is the next
    clip_id: str


def iterate_records(path: Path) -> Iterator[tuple[str, object]]:
    """Each value of a JSON array or a JSON Lines file, after its location for error messages."""
    content = path.read_bytes()
    if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        with add_error_context(path):
            records = json.loads(content)
        yield from ((f"item {number}", record) for number, record in enumerate(records, 1))
        return
    for number, line in enumerate(content.splitlines(), 1):
        if line.strip():
            with add_error_context(f"{path} line {number}"):
                record = json.loads(line)
            yield f"line {number}", record


def parse_row(record: object) -> ManifestRow:
    if not isinstance(record, dict):
        raise ValueError("expected a JSON object with image_path and trajectory_path")
    # An optional key that differed only in spelling would be ignored without an error.
    fields = {"_".join(key.lower().split()): value for key, value in record.items()}
    for key in ("image_path", "trajectory_path"):
        if not isinstance(fields.get(key), str):
            raise ValueError(f"expected a string for {key}, got {fields.get(key)!r}")
    instruction = fields.get("instruction") or ""
    if not isinstance(instruction, str):
        raise ValueError(f"expected a string for instruction, got {instruction!r}")
    split_words(instruction or DEFAULT_PROMPT)  # raises here, where the line number is known
    clip_id = fields.get("clip_id")
    if isinstance(clip_id, float) and clip_id.is_integer():  # as pandas writes some integers
        clip_id = int(clip_id)
    return ManifestRow(
        image_path=fields["image_path"].replace("\\", "/"),
        trajectory_path=fields["trajectory_path"].replace("\\", "/"),
        instruction=instruction,
        clip_id="" if clip_id is None else str(clip_id).strip(),
    )


def read_rows(path: Path) -> dict[ManifestRow, str]:
    """A manifest's distinct rows, in order, each with its location."""
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_MANIFEST_BYTES // 10**6} MB")
    locations: dict[ManifestRow, str] = {}
    duplicates = []
    for location, record in iterate_records(path):
        with add_error_context(f"{path} {location}"):
            row = parse_row(record)
        if locations.setdefault(row, location) != location:
            duplicates.append(location)
    if not 0 < len(locations) <= MAX_IMAGE_COUNT:
        raise InputError(f"{path}: has {len(locations)} rows; expected 1 to {MAX_IMAGE_COUNT}")
    if duplicates:
        warn(f"{path}: dropped {len(duplicates)} duplicate rows, the first at {duplicates[0]}")
    for key, outcome in (("instruction", f'get "{DEFAULT_PROMPT}"'), ("clip_id", "form one clip")):
        missing = [location for row, location in locations.items() if not getattr(row, key)]
        if 0 < len(missing) < len(locations):
            warn(f"{path}: {len(missing)} rows with no {key} {outcome}, the first at {missing[0]}")
    return locations


def read_trajectory(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """`history_xyz` and `future_xyz`, each (F, 3), in float64 for the sake of world coordinates."""
    parts = []
    with add_error_context(path), open_npz(path) as arrays:
        for key, min_count in (("history_xyz", 2), ("future_xyz", 1)):
            points = arrays[key].astype(float) if key in arrays else np.zeros((0, 0))
            if points.shape[1:] not in [(2,), (3,)] or not (
                min_count <= len(points) <= MAX_POINT_COUNT
            ):
                raise ValueError(f"expected {key} of shape ({min_count} to {MAX_POINT_COUNT}, 3)")
            require_finite(key, points)
            parts.append(np.pad(points, [(0, 0), (0, 3 - points.shape[1])]))
    return parts[0], parts[1]


def read_manifest(path: Path, image_size: int = IMAGE_SIZE) -> DrivingScenes:
    """Every row of a manifest, with its trajectory in the vehicle's own frame."""
    rows = read_rows(path)
    images = np.empty((len(rows), image_size, image_size, 3), np.uint8)
    trajectories = []
    expected_lengths = None
    for row, image in zip(tqdm(rows, "reading", delay=2, disable=None), images, strict=True):
        with add_error_context(f"{path} {rows[row]}"):
            history, future = read_trajectory(path.parent / row.trajectory_path)
            lengths = len(history), len(future)
            expected_lengths = expected_lengths or lengths
            if lengths != expected_lengths:
                raise ValueError(f"has {lengths} points, but the first row has {expected_lengths}")
            image[:] = read_image(path.parent / row.image_path, image_size)
        trajectories.append(np.vstack([history, future]))

    with add_error_context(path):
        points, yaw = transform_to_ego_frame(np.stack(trajectories), len(history))
    if yaw.any():
        print(f"{path}: positions are in a world frame; each row is rotated into the ego frame")
    _, clip_indices = np.unique([row.clip_id for row in rows], return_inverse=True)
    return DrivingScenes(
        images=images,
        prompts=[row.instruction or DEFAULT_PROMPT for row in rows],
        history=points[:, : len(history)],
        future=points[:, len(history) :],
        clip_indices=clip_indices.tolist(),
    )
