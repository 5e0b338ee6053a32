"""Evaluate a tracking policy: tracking errors, three difficult skills, pushes and custom clips.

Shapes: B clips, F control steps.
Needs:  tracking.py and what it needs.
"""

from collections.abc import Callable

import numpy as np

import motions
import tracking
from g1_state import CONTROL_RATE, FORWARD_VELOCITY
from motion_synthesis import synthesize_motion
from motions import Clip, MotionLibrary
from tracking import TrackingEnv

type TrackingPolicy = Callable[[TrackingEnv], np.ndarray]  # returns the actions (B, 29)
type Measurements = dict[str, np.ma.MaskedArray]

INITIAL_QVEL_STD = 0.05  # so that no two episodes are the same
PUSH_STEP_RANGE = (100, 150)
PUSH_SPEEDS = (1.0, 1.5, 2.5)  # m/s
SKILL_STAND_FRAMES = 25  # before the command
SKILL_FRAMES = 275
SKILL_SCORING_START = SKILL_STAND_FRAMES + 2 * CONTROL_RATE  # when a run has reached its speed
SKILL_EPISODE_COUNT = 16
CUSTOM_CLIP_EPISODE_COUNT = 64


def measure_step(env: TrackingEnv) -> dict[str, np.ndarray]:
    error = np.abs(env.poses - env.get_reference())
    foot_clearance = env.robots.get_foot_clearance()
    return {
        "fallen": env.robots.has_fallen(),
        "velocity_error": np.linalg.norm(error[:, tracking.LINEAR_VELOCITY_XY], axis=1),
        "joint_error": error[:, tracking.JOINT_ANGLES].mean(1),
        "forward_velocity": env.poses[:, FORWARD_VELOCITY],
        "min_foot_clearance": foot_clearance.min(1),
        "max_foot_clearance": foot_clearance.max(1),
    }


def track_clips(
    policy: TrackingPolicy, clips: list[Clip], seed: int, push_speed: float = 0.0
) -> Measurements:
    """Track each clip once, with one push. Measurements are (F, B), masked after a clip's end."""
    rng = np.random.default_rng(seed)
    env = TrackingEnv(MotionLibrary(clips), len(clips))
    env.reset_envs(np.arange(len(clips)), env.library.clip_starts)
    env.robots.qvel += rng.normal(0, INITIAL_QVEL_STD, env.robots.qvel.shape)
    push_steps = rng.integers(*PUSH_STEP_RANGE, len(clips))

    rows = []
    last_steps = np.array([len(clip.qpos) - 1 for clip in clips])
    steps = np.arange(1, last_steps.max() + 1)
    for step in steps:
        env.robots.push(np.where(push_steps == step, push_speed, 0), rng)
        env.apply_action(policy(env))
        rows.append(measure_step(env))
    mask = steps[:, None] > last_steps
    return {key: np.ma.array([row[key] for row in rows], mask=mask) for key in rows[0]}


def evaluate_policy(
    policy: TrackingPolicy, custom_clips: list[Clip], clip_count: int, seed: int
) -> dict[str, object]:
    """Metrics on clip_count new generated clips, on skills and pushes, and on custom clips."""
    rng = np.random.default_rng([seed, 1])

    def track_skill(
        skill: str, episode_count: int = SKILL_EPISODE_COUNT, push_speed: float = 0.0
    ) -> Measurements:
        captions = np.repeat(["stand", skill], [SKILL_STAND_FRAMES, SKILL_FRAMES])
        clips = [
            Clip(skill, synthesize_motion(captions, rng), captions) for _ in range(episode_count)
        ]
        measurements = track_clips(policy, clips, seed, push_speed)
        return {key: values[SKILL_SCORING_START:] for key, values in measurements.items()}

    held_out_clips = motions.generate_clips(clip_count, motions.EVALUATION_SEED_OFFSET + seed)
    held_out = track_clips(policy, held_out_clips, seed)
    metrics: dict[str, object] = {
        "fall_rate": held_out["fallen"].any(0).mean(),
        "velocity_error": held_out["velocity_error"].mean(),
        "joint_error": held_out["joint_error"].mean(),
        "run_speed": track_skill("run")["forward_velocity"].mean(),
        "jump_clearance": track_skill("jump up")["min_foot_clearance"].max(0).mean(),
        "kick_height": track_skill("kick")["max_foot_clearance"].max(0).mean(),
    }
    for push_speed in PUSH_SPEEDS:
        fallen = track_skill("walk", clip_count // 2, push_speed)["fallen"].any(0)
        metrics[f"push_survival_{push_speed}"] = 1 - fallen.mean()
    for clip in custom_clips:
        episodes = track_clips(policy, [clip] * CUSTOM_CLIP_EPISODE_COUNT, seed)
        metrics[clip.name] = {
            "tracked": 1 - episodes["fallen"].any(0).mean(),
            "joint_error": episodes["joint_error"].mean(),
        }
    return metrics
