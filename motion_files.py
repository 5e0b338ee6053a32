"""Read a user's G1 motions from npz or CSV files, as captioned clips at 50 Hz.

Shapes: F frames.
Needs:  motion_captions.py, motion_conventions.py, motions.py, cli.py and what they need.
"""

import argparse
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

import cli
import g1_model
import g1_state
import motion_captions
import motion_conventions
import rotations
from captions import normalize_text
from errors import InputError, add_error_context, warn
from file_io import open_atomically, open_npz
from g1_state import BODY_COUNT, CONTROL_RATE, JOINT_ANGLES, JOINT_COUNT, QPOS_DIM, ROOT_QUATERNION
from motion_conventions import JOINT_ORDERS, QUATERNION_ORDERS, Convention
from motions import Clip

MAX_FILE_BYTES = 500_000_000
MIN_DURATION = 0.2  # s
MAX_DURATION = 3600  # s


def check_duration(frame_count: int, fps: float, min_duration: float = MIN_DURATION) -> None:
    if not 0 < fps < np.inf:
        raise ValueError(f"fps must be a positive number, got {fps:g}")
    if not min_duration <= max(frame_count - 1, 0) / fps <= MAX_DURATION:
        raise ValueError(
            f"has {frame_count} frames at {fps:g} fps; a clip must last {MIN_DURATION} to "
            f"{MAX_DURATION} s"
        )


def find_joint_columns(names: list[str]) -> list[int]:
    """The index of each G1 joint in `names`, which may have prefixes or units."""
    names = [re.sub(r"\W+", "_", name.lower()) for name in names]
    columns = []
    for joint in g1_model.get_joint_names():
        matches = [i for i, name in enumerate(names) if joint.removesuffix("_joint") in name]
        if not matches:
            raise ValueError(f"has no joint named {joint}")
        columns.append(matches[0])
    return columns


def make_candidates(quaternion_orders: list[str], has_joint_names: bool) -> list[Convention]:
    """The conventions that a file may have, the most common first."""
    joint_orders = ["MuJoCo"] if has_joint_names else list(JOINT_ORDERS)
    return [Convention(*orders) for orders in product(quaternion_orders, joint_orders)]


def convert_plausibly(
    path: Path, table: np.ndarray, candidates: list[Convention], fps: float
) -> np.ndarray:
    """The qpos (F, 36) of a table whose convention no body positions can confirm."""
    convention = motion_conventions.select_plausible(table, candidates, fps)
    if convention != candidates[0]:
        warn(f"{path}: read with {convention}, which keep its feet on the floor")
    return convention.convert_to_qpos(table)


# ---- CSV: root position, root quaternion and 29 angles in each row -------------------------------

# A "#" starts a comment, unless it starts a spreadsheet's error value in a cell, such as #DIV/0!.
COMMENT = re.compile(r"""(^["']?|\s)#(?![A-Z#][A-Z#/0]*[!?]?["']?[,;\t]\s*["']?[-\d]).*""")
STARTS_WITH_NUMBER = re.compile(r"""[\s"',;]*[-+\N{MINUS SIGN}]?\.?\d""")
NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
MIN_NUMBERS_IN_ROW = 8  # a line before the table with fewer is a title or a header
DEFAULT_PANDAS_HEADER = [str(column) for column in range(QPOS_DIM)]
MAX_INDEX_STEP_RATIO = 1.75  # to the median step: a larger one means that rows are missing


def iterate_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from file


def count_rows(path: Path) -> int:
    """The number of data rows, to within a header, without parsing or storing any."""
    return sum(1 for line in iterate_lines(path) if STARTS_WITH_NUMBER.match(line))


def split_cells(line: str) -> list[str]:
    """Between semicolons or tabs, a comma can only be a decimal separator."""
    line = line.replace("\N{MINUS SIGN}", "-")
    if ";" in line or "\t" in line.strip():
        cells = re.split("[;\t]", line.replace(",", "."))
    else:
        cells = line.split("," if "," in line else None)
    cells = [cell.strip().strip("\"'") for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def parse_row(cells: list[str], column_counts: tuple[int, ...]) -> np.ndarray:
    if len(cells) not in column_counts:
        expected = " or ".join(map(str, column_counts))
        raise ValueError(f"has {len(cells)} cells, from {cells[0][:20]!r}; expected {expected}")
    if len(cells) > QPOS_DIM and not cells[0]:
        cells = ["nan", *cells[1:]]  # an empty first column, or a missing index
    row = np.array(cells, dtype=float)
    if not np.isfinite(row[-QPOS_DIM:]).all():
        raise ValueError("contains NaN or infinity")
    return row


def check_index_column(path: Path, index: np.ndarray) -> None:
    steps = np.diff(index)
    if (steps <= 0).any():
        raise ValueError(f"has {QPOS_DIM + 1} columns, but the first is not an increasing index")
    gaps = np.flatnonzero(steps > MAX_INDEX_STEP_RATIO * np.median(steps))
    if len(gaps):
        warn(f"{path}: rows are missing after index {index[gaps[0]]:g} (gaps: {len(gaps)})")


def read_table(path: Path) -> tuple[np.ndarray, list[str]]:
    """The table (F, 36) without its index column, and its 36 column names if it has a header."""
    header: list[str] = []
    rows: list[np.ndarray] = []
    for line_number, line in enumerate(iterate_lines(path), 1):
        cells = split_cells(COMMENT.sub("", line) if "#" in line else line)
        if not rows and sum(bool(NUMBER.fullmatch(cell)) for cell in cells) < MIN_NUMBERS_IN_ROW:
            names = split_cells(line.lower().lstrip("# "))  # numpy writes its header as a comment
            if len(names) >= QPOS_DIM and not NUMBER.fullmatch(names[-1]):
                header = names[-QPOS_DIM:]
        elif cells and cells[-QPOS_DIM:] != DEFAULT_PANDAS_HEADER:
            with add_error_context(f"line {line_number}"):
                rows.append(parse_row(cells, (len(rows[0]),) if rows else (QPOS_DIM, QPOS_DIM + 1)))
    if len(rows) < 2:
        raise ValueError(f"expected UTF-8 text with 2 or more rows of {QPOS_DIM} numbers")

    table = np.array(rows)
    if table.shape[1] > QPOS_DIM:
        check_index_column(path, table[:, 0])
    return table[:, -QPOS_DIM:], header


def read_csv(path: Path, fps: float) -> np.ndarray:
    """qpos (F, 36) at the file's frame rate."""
    check_duration(count_rows(path) - 1, fps, min_duration=0)  # before parsing
    table, header = read_table(path)
    check_duration(len(table), fps)

    has_joint_names = any("knee" in name for name in header)
    if has_joint_names:
        table[:, JOINT_ANGLES] = table[:, find_joint_columns(header)]
    named_order = "".join(name[-1:] for name in header[ROOT_QUATERNION])
    quaternion_orders = [named_order] if named_order in QUATERNION_ORDERS else ["xyzw", "wxyz"]
    motion_conventions.check_units(table)
    return convert_plausibly(path, table, make_candidates(quaternion_orders, has_joint_names), fps)


# ---- npz -----------------------------------------------------------------------------------------

# An npz file's keys: those of Isaac Lab and holosoma, then those of AMASS-for-G1 and humanoid_amp.
JOINT_ANGLE_KEYS = ("joint_pos", "dof_positions")
BODY_POSITION_KEYS = ("body_pos_w", "body_positions")
BODY_QUATERNION_KEYS = ("body_quat_w", "body_rotations")
JOINT_NAME_KEYS = ("joint_names", "dof_names")
MIN_BODIES_FOR_KINEMATICS = 4


def find_key(file: NpzFile, keys: tuple[str, ...]) -> str:
    for key in keys:
        if key in file:
            return key
    raise ValueError(f"has no {' or '.join(keys)}")


def read_frames(file: NpzFile, keys: tuple[str, ...], *frame_shapes: tuple[int, ...]) -> np.ndarray:
    """The array under one of `keys`. It must be finite, with one of these shapes per frame."""
    key = find_key(file, keys)
    values = file[key].astype(float)
    if values.shape[1:] not in frame_shapes:
        expected = ", ".join(map(str, frame_shapes[0]))
        raise ValueError(f"{key} has shape {values.shape}; expected (frames, {expected})")
    if len(invalid := np.argwhere(~np.isfinite(values))):
        raise ValueError(f"{key} contains NaN or infinity in frame {invalid[0, 0] + 1}")
    return values


def read_names(file: NpzFile, keys: tuple[str, ...]) -> list[str]:
    """The names under one of `keys`, or an empty list."""
    return next((file[key].astype(str).tolist() for key in keys if key in file), [])


def read_npz(path: Path) -> tuple[np.ndarray, float]:
    """qpos (F, 36), and its frame rate."""
    with open_npz(path) as file:
        joint_names = read_names(file, JOINT_NAME_KEYS)
        body_names = read_names(file, ("body_names",))
        joint_count = len(joint_names) or JOINT_COUNT
        body_count = len(body_names) or BODY_COUNT
        # holosoma puts the root's 7 numbers before the angles.
        angles = read_frames(file, JOINT_ANGLE_KEYS, (joint_count,), (7 + joint_count,))
        positions = read_frames(file, BODY_POSITION_KEYS, (body_count, 3))
        quaternions = read_frames(file, BODY_QUATERNION_KEYS, (body_count, 4))
        fps = float(file[find_key(file, ("fps",))].item())
    if not len(angles) == len(positions) == len(quaternions):
        raise ValueError("its joint and body arrays have different numbers of frames")
    if body_names and "pelvis" not in body_names:
        raise ValueError("has no body named pelvis")
    check_duration(len(angles), fps)

    angles = angles[:, -joint_count:]
    if joint_names:
        angles = angles[:, find_joint_columns(joint_names)]
    if joint_count > JOINT_COUNT:
        warn(f"{path}: ignored {joint_count - JOINT_COUNT} joints that the 29-joint G1 lacks")
    pelvis = body_names.index("pelvis") if body_names else 0
    table = np.c_[positions[:, pelvis], quaternions[:, pelvis], angles]
    motion_conventions.check_units(table)
    candidates = make_candidates(["wxyz", "xyzw"], bool(joint_names and body_names))

    g1_names = g1_model.get_body_names()
    shared_names = [name for name in g1_names if name in (body_names or g1_names)]
    if len(shared_names) < MIN_BODIES_FOR_KINEMATICS:
        return convert_plausibly(path, table, candidates, fps), fps

    def get_bodies(joint_order: str) -> tuple[list[int], np.ndarray]:
        if body_names:
            columns = [body_names.index(name) for name in shared_names]
        else:  # the pelvis, then a body for each joint
            columns = [0, *(JOINT_ORDERS[joint_order] + 1)]
        return [g1_names.index(name) for name in shared_names], positions[:, columns]

    convention = motion_conventions.match_kinematics(table, candidates, get_bodies)
    if convention != candidates[0]:
        print(f"{path}: read with {convention}, which reproduce its body positions")
    return convention.convert_to_qpos(table), fps


# ---- Clips ---------------------------------------------------------------------------------------

FLOOR_QUANTILE = 0.2  # of the lowest point's height: a clip is on the floor at least this often
OUTLIER_QUANTILE = 0.02
MAX_FLOOR_OFFSET = 0.3  # m
MAX_FLOOR_PENETRATION = 0.2  # m
USUAL_FLOOR_OFFSET = 0.05  # m: retargeted motion often hovers by up to this


def resample(qpos: np.ndarray, fps: float) -> np.ndarray:
    """qpos at CONTROL_RATE, by linear interpolation."""
    qpos = qpos.copy()
    qpos[:, ROOT_QUATERNION] = rotations.align_quaternion_signs(qpos[:, ROOT_QUATERNION])
    duration = (len(qpos) - 1) / fps
    frame_count = int(duration * CONTROL_RATE + 1e-6) + 1  # rounding must not drop the last frame
    source_frames = np.arange(frame_count) * fps / CONTROL_RATE
    columns = [np.interp(source_frames, np.arange(len(qpos)), column) for column in qpos.T]
    qpos = np.column_stack(columns)
    qpos[:, ROOT_QUATERNION] = rotations.normalize_quaternions(qpos[:, ROOT_QUATERNION])
    return qpos


def estimate_floor_height(qpos: np.ndarray) -> float:
    """The z in m of the floor that a motion stands on."""
    body_positions, _ = g1_model.compute_forward_kinematics(qpos)
    lowest_points = body_positions[..., 2].min(1) - g1_state.SOLE_OFFSET
    minimum, floor_height = np.quantile(lowest_points, [OUTLIER_QUANTILE, FLOOR_QUANTILE])
    if abs(floor_height) > MAX_FLOOR_OFFSET or floor_height - minimum > MAX_FLOOR_PENETRATION:
        raise ValueError(
            f"its lowest point is at z = {minimum:.2f} m; z must be up, with the floor at 0"
        )
    return floor_height


def read_motion(path: str | Path, fps: float | None = None, caption: str | None = None) -> Clip:
    """One file as a clip at 50 Hz, placed on the floor. A CSV file needs `fps`.

    The default caption comes from the file's name, or its directory's if it is named motion.npz.
    """
    path = Path(path)
    with add_error_context(path):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
        if path.suffix.lower() != ".csv":
            qpos, fps = read_npz(path)
        elif fps is None:
            raise ValueError("a CSV file has no frame rate; pass it with --fps")
        else:
            qpos = read_csv(path, fps)
        qpos = resample(qpos, fps)
        floor_height = estimate_floor_height(qpos)
    qpos[:, 2] -= floor_height
    if abs(floor_height) > USUAL_FLOOR_OFFSET:
        warn(f"{path}: moved by {-floor_height:+.2f} m in z, to stand on the floor")

    name = Path(os.path.abspath(path)).parent.name if path.stem.lower() == "motion" else path.name
    caption = caption or motion_captions.infer_caption(name.removesuffix(path.suffix))
    return Clip(name, qpos, np.full(len(qpos), normalize_text(caption)), is_custom=True)


def write_motion(path: Path, qpos: np.ndarray) -> None:
    """Write qpos (F, 36) at 50 Hz as an npz file for read_motion()."""
    with open_atomically(path) as file:
        np.savez(
            file,
            fps=CONTROL_RATE,
            joint_pos=qpos[:, JOINT_ANGLES],
            body_pos_w=qpos[:, None, g1_state.ROOT_POSITION],
            body_quat_w=qpos[:, None, ROOT_QUATERNION],
            joint_names=g1_model.get_joint_names(),
            body_names=["pelvis"],
        )


# ---- The --motions option ------------------------------------------------------------------------

MAX_FALLEN_DURATION = 0.2  # s
MAX_LISTED_REASONS = 5


def describe_fall(qpos: np.ndarray) -> str | None:
    """Why training would count this motion as a fall, or None if it would not."""
    fallen = g1_state.has_fallen(qpos)
    duration = fallen.sum() / CONTROL_RATE
    if duration <= MAX_FALLEN_DURATION:
        return None
    if (min_height := qpos[:, 2].min()) < g1_state.FALL_HEIGHT:
        cause = f"its pelvis drops to {min_height:.2f} m (the limit is {g1_state.FALL_HEIGHT} m)"
    else:
        tilt = np.degrees(rotations.compute_tilt(qpos[fallen, ROOT_QUATERNION]).max())
        limit = np.degrees(g1_state.FALL_TILT)
        cause = (
            f"its pelvis tilts by {tilt:.0f} degrees (the limit is {limit:.0f}, except in a "
            "forward bend on level feet)"
        )
    return f"{cause}, which counts as a fall for {duration:.1f} s"


def add_motion_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--motions", type=Path, help="your own clips: an .npz or .csv file, or a directory of them")
    add("--fps", type=float, help="the frame rate of CSV clips")
    add("--caption", help="what your clips show (default: their file or directory names)")
    add("--babel", type=Path, nargs="+", help="BABEL's JSON files, which caption AMASS clips")


def find_motion_files(source: Path) -> list[Path]:
    paths = [source] if source.is_file() else sorted(source.rglob("[!.]*"))
    paths = [path for path in paths if path.suffix.lower() in (".npz", ".csv")]
    if not paths:
        raise InputError(f"{source}: found no .npz or .csv motion")
    return paths


def load_custom_clips(args: argparse.Namespace) -> list[Clip]:
    """The clips of --motions. Prints their captions, and warns of each one that it skips."""
    if args.motions is None:
        cli.reject_unused_options(args, "--fps --caption --babel", "without --motions")
        return []
    paths = find_motion_files(args.motions)
    if all(path.suffix.lower() == ".npz" for path in paths):
        cli.reject_unused_options(args, "--fps", "on npz files, which have their own")
    if args.babel:
        cli.reject_unused_options(args, "--caption", "with --babel")
    labels_by_clip = motion_captions.read_babel(args.babel or [])

    clips = []
    skip_reasons = []
    for path in paths:
        labels = labels_by_clip.get(motion_captions.get_amass_key(Path(os.path.abspath(path))))
        if args.babel and not labels:
            skip_reasons.append(f"{path}: it has no entry in BABEL")
            continue
        clip = read_motion(path, args.fps, args.caption)
        if reason := describe_fall(clip.qpos):
            skip_reasons.append(f"{path}: {reason}")
            continue
        if labels:
            captions = motion_captions.make_babel_captions(labels, len(clip.qpos))
            clip = replace(clip, captions=captions)
        print(f"{path}: {', '.join(dict.fromkeys(clip.captions))}")
        clips.append(clip)

    if not clips:
        raise InputError("; ".join(skip_reasons[:MAX_LISTED_REASONS]))
    for reason in skip_reasons:
        warn(f"skipped {reason}")
    return clips
