"""Captioned clips of G1 motion: the generated training set, and a library that indexes frames.

Shapes: F frames of a clip at 50 Hz, N frames of a library.
Needs:  motion_synthesis.py and what it needs.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import g1
import g1_model
import g1_state
import rotations
from captions import CAPTIONS
from g1_state import CONTROL_RATE, ROOT_QUATERNION
from motion_synthesis import synthesize_motion


@dataclass(frozen=True)
class Clip:
    name: str
    qpos: np.ndarray  # (F, 36)
    captions: np.ndarray  # (F,) strings: the command at each frame
    is_custom: bool = False  # read from a user's file, not generated


class MotionLibrary:
    """Concatenated clips, so that one index identifies any frame of any clip."""

    def __init__(self, clips: list[Clip]) -> None:
        lengths = np.array([len(clip.qpos) for clip in clips])
        self.clip_starts = lengths.cumsum() - lengths
        self.first_frames = self.clip_starts.repeat(lengths)  # (N,): of each frame's clip
        self.last_frames = self.first_frames + lengths.repeat(lengths) - 1
        self.captions = np.concatenate([clip.captions for clip in clips])
        self.qpos = np.concatenate([clip.qpos for clip in clips])
        self.qvel = np.concatenate([g1_model.compute_qvel(clip.qpos) for clip in clips])
        self.body_positions, _ = g1_model.compute_forward_kinematics(self.qpos)

    def offset_frames(self, frames: np.ndarray, offsets: np.ndarray | int) -> np.ndarray:
        """frames + offsets, clamped to each frame's own clip."""
        return np.clip(frames + offsets, self.first_frames[frames], self.last_frames[frames])

    @cached_property
    def states(self) -> np.ndarray:
        """(N, 188): each frame as g1.Robots.get_state() would return it."""
        frames = np.arange(len(self.qpos))
        next_positions = self.body_positions[self.offset_frames(frames, 1)]
        previous_positions = self.body_positions[self.offset_frames(frames, -1)]
        velocities = (next_positions - previous_positions) * CONTROL_RATE / 2
        return g1_state.compute_state(self.qpos, self.qvel, self.body_positions, velocities)


# ---- Generated clips -----------------------------------------------------------------------------

# No clip has these, so that evaluation can test whether leg and arm commands compose.
HELD_OUT_CAPTIONS = [
    "jog and raise left hand",
    "squat down and wave both hands",
    "walk slowly and wave",
]
TRAINING_CAPTIONS = [caption for caption in CAPTIONS if caption not in HELD_OUT_CAPTIONS]
SINGLE_CAPTIONS = [caption for caption in TRAINING_CAPTIONS if " and " not in caption]
EVALUATION_SEED_OFFSET = 1000  # training clips have seed 0

# Sampling weights. Other single captions have 1.
CAPTION_WEIGHTS = {
    "stand": 3.5,
    "walk": 5,
    "walk fast": 1.5,
    "crouch walk": 1.5,
    "jog": 2,
    "run": 2,
    "jump up": 3,
    "kick": 2.5,
    "kick left foot": 2.5,
}
COMBINED_CAPTION_WEIGHT = 0.3  # of each combination of legs and arms, since there are many
INITIAL_STAND_FRAMES = (15, 40)
SEGMENT_FRAMES = (70, 190)
MAX_SEGMENT_COUNT = 41  # enough for a minute


def get_caption_weight(caption: str) -> float:
    return COMBINED_CAPTION_WEIGHT if " and " in caption else CAPTION_WEIGHTS.get(caption, 1)


def generate_clips(count: int = 500, seed: int = 0, seconds: float = 10) -> list[Clip]:
    """Clips that start from standing and follow a random sequence of captions."""
    weights = np.array([get_caption_weight(caption) for caption in TRAINING_CAPTIONS])
    probabilities = weights / weights.sum()
    clips = []
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        first_caption = SINGLE_CAPTIONS[index % len(SINGLE_CAPTIONS)]  # a few clips cover them all
        later_captions = rng.choice(TRAINING_CAPTIONS, MAX_SEGMENT_COUNT - 1, p=probabilities)
        stand_length = rng.integers(*INITIAL_STAND_FRAMES)
        lengths = [stand_length, *rng.integers(*SEGMENT_FRAMES, MAX_SEGMENT_COUNT)]
        captions = np.repeat(["stand", first_caption, *later_captions], lengths)
        captions = captions[: round(seconds * CONTROL_RATE)]
        qpos = synthesize_motion(captions, rng)
        clips.append(Clip(f"{index:03d} {first_caption}", qpos, captions))
    return clips


# ---- Custom clips --------------------------------------------------------------------------------

STAND_FRAMES = 30
BLEND_FRAMES = 25
MOTION_THRESHOLD = 0.25  # rad or m: a smaller change of qpos counts as static


def count_static_frames(qpos: np.ndarray) -> int:
    """Frames until qpos has changed by MOTION_THRESHOLD, or 0 if it never does."""
    return int((np.abs(qpos - qpos[0]).max(1) > MOTION_THRESHOLD).argmax())


def interpolate_from_standing(pose: np.ndarray) -> np.ndarray:
    """qpos (F, 36) that stands at the position and yaw of `pose` (36,), then blends into it."""
    standing = g1.STANDING_QPOS.copy()
    standing[:2] = pose[:2]
    upright = rotations.make_quaternions(rotations.compute_yaw(pose[None, ROOT_QUATERNION]))
    quaternions = np.vstack([pose[ROOT_QUATERNION], upright])
    standing[ROOT_QUATERNION] = rotations.align_quaternion_signs(quaternions)[1]

    weights = np.r_[np.zeros(STAND_FRAMES), np.hanning(2 * BLEND_FRAMES)[:BLEND_FRAMES]]
    qpos = standing + weights[:, None] * (pose - standing)
    qpos[:, ROOT_QUATERNION] = rotations.normalize_quaternions(qpos[:, ROOT_QUATERNION])
    return qpos


def add_standing_transitions(clip: Clip) -> Clip:
    """Blend a clip in from standing and out again, so that a policy learns to start and stop it.

    Static frames at either end are trimmed: a policy has no clock, and would stay in them forever.
    """
    start = count_static_frames(clip.qpos)
    end = len(clip.qpos) - count_static_frames(clip.qpos[start:][::-1])
    qpos = clip.qpos[start:end]
    captions = clip.captions[start:end].tolist()

    lead_in = interpolate_from_standing(qpos[0])
    lead_in_captions = ["stand"] * STAND_FRAMES + [captions[0]] * BLEND_FRAMES
    lead_out = interpolate_from_standing(qpos[-1])[::-1]
    lead_out_captions = ["stand"] * len(lead_out)
    return Clip(
        clip.name,
        np.vstack([lead_in, qpos, lead_out]),
        np.array(lead_in_captions + captions + lead_out_captions),
        is_custom=True,
    )


def make_training_clips(
    custom_clips: list[Clip], smoke: bool = False, custom_fraction: float = 0.06
) -> list[Clip]:
    """The generated clips, and custom clips repeated up to about custom_fraction of all frames."""
    generated = generate_clips(len(SINGLE_CAPTIONS)) if smoke else generate_clips()
    if not custom_clips:
        return generated
    custom = [add_standing_transitions(clip) for clip in custom_clips]
    generated_frames = sum(len(clip.qpos) for clip in generated)
    custom_frames = sum(len(clip.qpos) for clip in custom)
    target_frames = custom_fraction / (1 - custom_fraction) * generated_frames
    return generated + custom * max(1, round(target_frames / custom_frames))
