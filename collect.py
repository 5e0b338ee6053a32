"""Collect the teacher's rollouts, which are PredActor's training data.

The robot executes a noisy action and is pushed, but the label is the teacher's noise-free action.
So the data shows how to recover from the states that an imperfect student will reach.

Run:     python collect.py [--mode deterministic|standard] [--teacher FILE] [--motions DIRECTORY]
Format:  a directory. frames.bin has RECORD_DTYPE records, reference.npz the clips, and teacher.pt
         the teacher that labelled them. meta.json, with the format's number, is written last.
Shapes:  B parallel environments, F control steps of a rollout, N records, J joints.
Needs:   teacher.py, motion_files.py, cli.py and what they need.
"""

import argparse
import json
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

import checkpoint
import cli
import motion_files
import motions
import runs
from errors import InputError, add_error_context
from file_io import open_atomically, open_npz, write_atomically
from g1_state import CONTROL_RATE, JOINT_COUNT, OBSERVATION_DIM, STATE_DIM
from motions import Clip, MotionLibrary
from teacher import Teacher
from teacher import load as load_teacher
from tracking import TrackingEnv

FORMAT = 1
RECORD_DTYPE = np.dtype(
    [
        ("observation", "<f2", OBSERVATION_DIM),  # before the action, with no sensor noise
        ("action", "<f2", JOINT_COUNT),  # the teacher's, without noise
        ("state", "<f2", STATE_DIM),  # after the action
        ("frame", "<i4"),  # an index into the concatenated reference clips
        ("episode", "<i4"),
    ]
)
MAX_EPISODE_LENGTH = 10 * CONTROL_RATE  # a longer clip is split into segments
STANDARD_EPISODE_LENGTH = 5 * CONTROL_RATE
STEPS_DROPPED_BEFORE_FALL = CONTROL_RATE  # the labels of that second did not prevent the fall
MIN_NOISE_FRACTION = 0.1  # of max_noise_std; some episodes should be almost noise-free
NOISE_SCALE_BY_JOINT = np.repeat([1, 0.6], [12, 17])  # mostly on the legs, which keep the balance
PUSH_INTERVAL = 2  # steps: half the teacher's push rate, which leaves time for the skills
SMOKE_FRAME_COUNT = 5000

# Chooses what is executed, from the step index, observations (B, 96), reference frames (B,) and
# the teacher's noisy actions (B, J).
type Student = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CollectionConfig:
    mode: str = "deterministic"  # every clip in full; "standard" samples random windows
    samples_per_motion: int = 5  # in deterministic mode
    max_attempts: int = 4  # of one sample
    total_frames: int = 1_200_000  # in standard mode
    min_episode_length: int = 100  # control steps
    max_noise_std: float = 0.2  # in action units; each episode samples its own
    noise_correlation: float = 0.5  # between consecutive steps
    max_push_velocity: float = 2.6  # m/s
    num_envs: int = 250

    def __post_init__(self) -> None:
        for option, value in [("--noise", self.max_noise_std), ("--push", self.max_push_velocity)]:
            if not 0 <= value < math.inf:
                raise InputError(f"{option} must be finite and 0 or more, got {value}")


class EpisodeRequest(NamedTuple):
    clip_name: str
    first_frame: int  # in the motion library
    length: int
    remaining_attempts: int


@dataclass
class CollectionCounts:
    """The Counters are by clip name."""

    frames: Counter[str] = field(default_factory=Counter)
    failed_samples: Counter[str] = field(default_factory=Counter)
    episode_count: int = 0
    fall_count: int = 0


# ---- Choosing episodes ---------------------------------------------------------------------------


def split_clips(
    clips: list[Clip], library: MotionLibrary, config: CollectionConfig
) -> list[EpisodeRequest]:
    """Each clip as equal segments of at most MAX_EPISODE_LENGTH frames."""
    segments = []
    for clip, clip_start in zip(clips, library.clip_starts.tolist(), strict=True):
        frames = clip_start + np.arange(len(clip.qpos))
        for segment in np.array_split(frames, math.ceil(len(frames) / MAX_EPISODE_LENGTH)):
            if len(segment) >= config.min_episode_length:
                first_frame = int(segment[0])
                request = EpisodeRequest(clip.name, first_frame, len(segment), config.max_attempts)
                segments.append(request)
    if not segments:
        raise InputError(f"no clip reaches --min-episode-length {config.min_episode_length}")
    return segments


def sample_windows(
    segments: list[EpisodeRequest], config: CollectionConfig, rng: np.random.Generator
) -> list[EpisodeRequest]:
    """Random windows of the segments: max_attempts times what total_frames needs, for the falls."""
    length = max(STANDARD_EPISODE_LENGTH, config.min_episode_length)
    window_count = config.max_attempts * (config.total_frames // length + 1)
    windows = []
    for index in rng.integers(len(segments), size=window_count):
        segment = segments[index]
        # A uniform center, shifted to fit, so that a segment's ends are covered too.
        offset = rng.integers(-length // 2, segment.length - length // 2)
        offset = np.clip(offset, 0, max(segment.length - length, 0))
        first_frame = segment.first_frame + int(offset)
        windows.append(
            EpisodeRequest(segment.clip_name, first_frame, min(segment.length, length), 1)
        )
    return windows


# ---- Collecting ----------------------------------------------------------------------------------


def simulate_episodes(
    teacher: Teacher,
    library: MotionLibrary,
    requests: list[EpisodeRequest],
    config: CollectionConfig,
    rng: np.random.Generator,
    student: Student | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The records (F, B) of one robot for each request, and the step (B,) of its fall, or F."""
    env_count = len(requests)
    step_count = max(request.length for request in requests)
    env = TrackingEnv(library, env_count, feet_only=True)
    env.robots.randomize_dynamics(rng)
    env.reset_envs(np.arange(env_count), np.array([request.first_frame for request in requests]))

    records = np.zeros((step_count, env_count), RECORD_DTYPE)
    fall_steps = np.full(env_count, step_count)
    noise_fraction = rng.uniform(MIN_NOISE_FRACTION, 1, (env_count, 1))
    noise_std = config.max_noise_std * noise_fraction * NOISE_SCALE_BY_JOINT
    noise = np.zeros((env_count, JOINT_COUNT))
    correlation = config.noise_correlation
    for step, record in enumerate(records):
        observation = env.robots.observe()
        action = teacher.select_action(env)
        record["observation"] = observation
        record["action"] = action
        record["frame"] = env.frames

        # Ornstein-Uhlenbeck noise. White noise would average out before it moved the robot.
        noise = correlation * noise + np.sqrt(1 - correlation**2) * rng.standard_normal(noise.shape)
        executed_action = action + noise_std * noise
        if student:
            executed_action = student(step, observation, env.frames, executed_action)
        env.apply_action(executed_action)

        record["state"] = env.robots.get_state()
        fall_steps[env.robots.has_fallen() & (fall_steps == step_count)] = step
        if (step + 1) % PUSH_INTERVAL == 0:
            env.push_robots(config.max_push_velocity, rng)
    return records, fall_steps


def write_episodes(
    file: BinaryIO,
    requests: list[EpisodeRequest],
    simulate: Callable[[list[EpisodeRequest]], tuple[np.ndarray, np.ndarray]],
    config: CollectionConfig,
) -> CollectionCounts:
    """Simulate the requests in batches, write the episodes that succeed, and retry the others."""
    is_deterministic = config.mode == "deterministic"
    requested_frames = sum(request.length for request in requests)
    target_frames = requested_frames if is_deterministic else config.total_frames
    queue = deque(requests)
    counts = CollectionCounts()

    with tqdm(total=target_frames, desc="collecting", disable=None) as progress_bar:
        while queue and counts.frames.total() < target_frames:
            max_needed = (target_frames - counts.frames.total()) // config.min_episode_length + 1
            batch = [queue.popleft() for _ in range(min(len(queue), config.num_envs, max_needed))]
            records, fall_steps = simulate(batch)
            for request, episode, fall_step in zip(batch, records.T, fall_steps, strict=True):
                length = request.length
                if fall_step < length:
                    counts.fall_count += 1
                    length = 0 if is_deterministic else int(fall_step) - STEPS_DROPPED_BEFORE_FALL

                if length >= config.min_episode_length and counts.frames.total() < target_frames:
                    episode["episode"] = counts.episode_count
                    file.write(episode[:length].tobytes())
                    counts.frames[request.clip_name] += length
                    counts.episode_count += 1
                elif request.remaining_attempts > 1:
                    queue.append(
                        request._replace(remaining_attempts=request.remaining_attempts - 1)
                    )
                elif is_deterministic:
                    counts.failed_samples[request.clip_name] += 1
            progress_bar.update(counts.frames.total() - progress_bar.n)
    return counts


def write_reference(path: Path, clips: list[Clip], library: MotionLibrary) -> None:
    with open_atomically(path) as file:
        np.savez_compressed(
            file,
            names=[clip.name for clip in clips],
            first=library.clip_starts,
            qpos=library.qpos,
            captions=library.captions,
        )


def collect_rollouts(
    teacher: Teacher,
    clips: list[Clip],
    directory: Path,
    config: CollectionConfig,
    seed: int,
    student: Student | None = None,
) -> runs.Metrics:
    """Write a data set to `directory`. If a `student` acts, the teacher only labels: DAgger."""
    if (directory / "meta.json").exists():
        raise InputError(f"{directory} already contains a data set; choose another --out")
    start_time = time.monotonic()
    rng = np.random.default_rng([seed, 2])  # a stream that no other stage uses
    library = MotionLibrary(clips)
    segments = split_clips(clips, library, config)
    if config.mode == "deterministic":
        requests = segments * config.samples_per_motion
    else:
        requests = sample_windows(segments, config, rng)

    def simulate(batch: list[EpisodeRequest]) -> tuple[np.ndarray, np.ndarray]:
        return simulate_episodes(teacher, library, batch, config, rng, student)

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "frames.bin").open("wb") as file:
        counts = write_episodes(file, requests, simulate, config)
    missing = sorted({clip.name for clip in clips if clip.is_custom} - counts.frames.keys())
    if missing or not counts.frames:
        raise InputError(
            f"no episode was collected of {', '.join(missing) or 'any clip'}: the teacher fell, or "
            f"the clip has under {config.min_episode_length} frames; train a teacher with "
            "teacher.py --motions, and pass it as --teacher"
        )

    write_reference(directory / "reference.npz", clips, library)
    checkpoint.save_checkpoint(directory / "teacher.pt", teacher)
    too_short = Counter(clip.name for clip in clips if len(clip.qpos) < config.min_episode_length)
    summary = {
        "frames": counts.frames.total(),
        "episodes": counts.episode_count,
        "falls": counts.fall_count,
        "not_collected": dict(too_short + counts.failed_samples),
    }
    metadata = {"format": FORMAT, "config": asdict(config), **summary}
    write_atomically(directory / "meta.json", json.dumps(metadata, indent=2).encode())
    frames_per_second = round(counts.frames.total() / (time.monotonic() - start_time))
    return {**summary, "frames_per_second": frames_per_second}


def read(directory: str | Path) -> tuple[np.ndarray, list[Clip]]:
    """A data set's records (N,), memory-mapped, and the clips that their `frame` indexes."""
    directory = Path(directory)
    with add_error_context(f"{directory}: not a complete data set from collect.py"):
        metadata = json.loads((directory / "meta.json").read_bytes())
        if metadata["format"] != FORMAT:
            raise ValueError(f"has format {metadata['format']}, and this release reads {FORMAT}")
        records = np.memmap(directory / "frames.bin", RECORD_DTYPE, "r", shape=metadata["frames"])
        with open_npz(directory / "reference.npz") as reference:
            names = reference["names"].tolist()
            qpos = np.split(reference["qpos"], reference["first"][1:])
            captions = np.split(reference["captions"], reference["first"][1:])
        clips = [Clip(*fields) for fields in zip(names, qpos, captions, strict=True)]
    return records, clips


# ---- The command ---------------------------------------------------------------------------------


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__, smoke=True)
    motion_files.add_motion_options(parser)
    add = parser.add_argument
    add("--teacher", default="teacher", help="a checkpoint from teacher.py")
    add(
        "--mode",
        choices=["deterministic", "standard"],
        default=CollectionConfig.mode,
        help="run every clip in full, or random windows of 5 s",
    )
    add(
        "--samples-per-motion", type=cli.parse_positive_int, help="runs of a clip, if deterministic"
    )
    add("--total-frames", type=cli.parse_positive_int, help="records to collect, in standard mode")
    add(
        "--min-episode-length",
        type=cli.parse_positive_int,
        default=CollectionConfig.min_episode_length,
        help="in control steps; a shorter episode is dropped",
    )
    add(
        "--noise",
        dest="max_noise_std",
        type=float,
        default=CollectionConfig.max_noise_std,
        help="the largest standard deviation of the action noise",
    )
    add(
        "--push",
        dest="max_push_velocity",
        type=float,
        default=CollectionConfig.max_push_velocity,
        help="the largest velocity change of a push, in m/s",
    )
    args = parser.parse_args()
    unused_option = "--samples-per-motion" if args.mode == "standard" else "--total-frames"
    cli.reject_unused_options(args, unused_option, f"in {args.mode} mode")
    return args


@cli.handle_errors()
def main() -> None:
    args = parse_options()
    defaults = CollectionConfig()
    if args.smoke:
        defaults = CollectionConfig(samples_per_motion=1, total_frames=SMOKE_FRAME_COUNT)
    config = CollectionConfig(
        mode=args.mode,
        samples_per_motion=args.samples_per_motion or defaults.samples_per_motion,
        total_frames=args.total_frames or defaults.total_frames,
        min_episode_length=args.min_episode_length,
        max_noise_std=args.max_noise_std,
        max_push_velocity=args.max_push_velocity,
    )
    teacher = load_teacher(args.teacher)
    custom_clips = motion_files.load_custom_clips(args)
    directory = runs.create_output_directory(args, "collect")
    clips = motions.make_training_clips(custom_clips, args.smoke)
    runs.report_metrics(directory, collect_rollouts(teacher, clips, directory, config, args.seed))


if __name__ == "__main__":
    main()
