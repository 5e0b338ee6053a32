"""Run a π0 on the tabletop in closed loop: its success rate, or a GIF. `sim_eval.py` calls it.

Needs:  tabletop.py, pi0_policy.py, plots.py, runs.py and what they need.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import plots
import tabletop
from errors import InputError
from pi0_policy import Policy, PolicySource
from runs import Metrics
from tabletop import Tables
from tokenizer import split_words

REPLAN_INTERVAL = 4  # steps between observations
CAMERA_COUNT = 1
ACTION_DIM = 4
# Seed streams, which the training data does not use.
EVALUATION_STREAM = 2
VIDEO_STREAM = 3

VIDEO_CAMERA = replace(
    tabletop.CAMERA, offset=(0.7, 0.3, 0.5), width=360, height=270, field_of_view=33
)
VIDEO_CAMERA_TARGET = np.array([-0.06, 0, 0.12])  # m
VIDEO_TASK_INDICES = [0, 3, 4]  # into tabletop.PROMPTS, when no prompt is given
INSET_BORDER = 2  # pixels
FINAL_FRAME_COPIES = 5  # a pause between episodes


def load_model(name: str | Path) -> PolicySource:
    """A checkpoint or an export, after checking that it fits the tabletop."""
    policy = Policy(name)
    camera_count = policy.config.camera_count
    action_dim = policy.config.action_size
    if (camera_count, action_dim) != (CAMERA_COUNT, ACTION_DIM):
        raise InputError(
            f"{name} has {camera_count} cameras and {action_dim} action dimensions; "
            f"the tabletop has {CAMERA_COUNT} and {ACTION_DIM}"
        )
    return policy.model


def make_action_callback(
    policy: Policy, tables: Tables, prompts: Sequence[str]
) -> Callable[[int], np.ndarray]:
    """The argument of Tables.run_rollout(). It renders only when the policy replans."""

    def select_action(step: int) -> np.ndarray:
        # If the network has no state input, the state is only the reference of its delta actions.
        state = tables.get_state() if policy.config.state_size else tables.hand_target
        observation = {
            tabletop.FEATURES.cameras[0]: lambda: tables.render_images()[:, 0],
            "observation.state": state,
            "task": prompts,
        }
        return policy.select_action(observation)

    return select_action


def run_episodes(
    model: PolicySource,
    episode_count: int,
    seed: int,
    shuffle_prompts: bool = False,
    delay: int = 0,
    rtc: bool = False,
) -> dict[str, float]:
    """The success rate on new layouts, and the mean jump of the action where chunks switch."""
    tables = Tables(episode_count, [seed, EVALUATION_STREAM])
    prompts = tables.prompts[1:] + tables.prompts[:1] if shuffle_prompts else tables.prompts
    policy = Policy(model, max(REPLAN_INTERVAL, delay), delay, rtc, seed)
    jumps = []
    planned_action = None
    switch_steps = range(policy.replan + delay, tabletop.MAX_STEPS, policy.replan)
    rollout = tables.run_rollout(make_action_callback(policy, tables, prompts))
    for step, success in enumerate(rollout):
        if step in switch_steps and planned_action is not None:  # which is the previous chunk's
            distances = np.linalg.norm(planned_action - policy.previous_action, axis=1)
            jumps += distances[~success].tolist()
        planned_action = policy.action_queue[:, 0] if policy.action_queue.size else None
    return {"success": float(success.mean()), "jump_mm": 1000 * float(np.mean(jumps or 0))}


def evaluate_policy(model: PolicySource, episode_count: int, seed: int, delay: int) -> Metrics:
    """Success with the right prompts, with others' prompts, and with chunks `delay` steps late."""
    supports_rtc = Policy(model, max(REPLAN_INTERVAL, delay), delay).rtc  # also validates `delay`
    metrics: dict[str, object] = {}
    metrics["success"] = run_episodes(model, episode_count, seed)["success"]
    shuffled = run_episodes(model, episode_count, seed, shuffle_prompts=True)
    metrics["success_shuffled_text"] = shuffled["success"]
    if delay:
        metrics["delayed_naive"] = run_episodes(model, episode_count, seed, delay=delay)
    if delay and supports_rtc:
        metrics["delayed_rtc"] = run_episodes(model, episode_count, seed, delay=delay, rtc=True)
    return metrics


def render_frame(tables: Tables) -> np.ndarray:
    """The first table, with the policy's own image in the lower left corner."""
    frame = VIDEO_CAMERA.render(tables.batch, VIDEO_CAMERA_TARGET)[0]
    inset = tables.render_images()[0, 0]
    size = len(inset)
    frame[-size - INSET_BORDER :, : size + INSET_BORDER] = 255
    frame[-size:, :size] = inset
    return frame


def record_video(model: PolicySource, path: Path, seed: int, prompt: str | None) -> None:
    """Write a GIF of one episode with `prompt`, or of three with the tabletop's own prompts."""
    prompts = [prompt] if prompt else [tabletop.PROMPTS[index] for index in VIDEO_TASK_INDICES]
    frames = []
    for episode_index, text in enumerate(prompts):
        tables = Tables(1, [seed, VIDEO_STREAM, episode_index])
        # The episode ends on success in the task that shares the most words with the prompt.
        words = split_words(text)
        overlaps = [len(set(words) & set(task.split())) for task in tabletop.PROMPTS]
        tables.set_tasks(np.argmax(overlaps, keepdims=True))
        policy = Policy(model, REPLAN_INTERVAL, seed=seed)
        for _ in tables.run_rollout(make_action_callback(policy, tables, [text])):
            frames.append(plots.annotate_frame(render_frame(tables), " ".join(words)))
        frames += frames[-1:] * FINAL_FRAME_COPIES
    plots.save_gif(path, frames, tabletop.CONTROL_RATE)
