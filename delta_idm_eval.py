"""Evaluate an inverse dynamics model: its held-out error, and an open-loop replay of its labels.

Shapes: N samples, H steps in a chunk, A action dimensions, S state dimensions.
Needs:  delta_idm_data.py, plots.py and what they need. The replay takes tabletop.py.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import plots
from delta_idm_data import IdmModel, compute_targets, find_position_actions, get_end_frame_indices
from robot_data import ChunkDataset

REPLAY_EPISODE_COUNT = 100


def compute_mean_distance(errors: Tensor, dataset: ChunkDataset) -> float:
    """The mean norm of action errors (N, H, A). A position's errors accumulate along the chunk."""
    errors = torch.where(find_position_actions(dataset), errors.cumsum(1), errors)
    return errors.norm(dim=-1)[dataset.action_mask].mean().item()


def compute_errors(model: IdmModel, dataset: ChunkDataset) -> dict[str, float]:
    """The model's error, and that of the baseline which labels every step with zeros."""
    action_dim = model.config.action_dim
    targets = compute_targets(dataset, model.config.state_dim)  # (N, H, A + S)
    end_indices = get_end_frame_indices(dataset)
    errors = model.predict_chunks(dataset.frames, dataset.frame_indices, end_indices) - targets
    metrics = {
        "error": compute_mean_distance(errors[..., :action_dim], dataset),
        "error_baseline": compute_mean_distance(targets[..., :action_dim], dataset),
    }
    if model.config.state_dim:
        state_distances = errors[..., action_dim:].norm(dim=-1)
        metrics["state_error"] = state_distances[dataset.action_mask].mean().item()
    return metrics


def replay_labels(model: IdmModel, seed: int, episode_count: int) -> dict[str, float]:
    """Record the tabletop's expert on new layouts, label the video, and execute the labels.

    The replay is open loop, so errors accumulate. `eef_error_mm` is the mean distance between the
    expert's end effector and the replay's.
    """
    import tabletop

    # One seed gives three identical sets of environments.
    recording, expert, replay = (tabletop.Tables(episode_count, [seed, 4]) for _ in range(3))
    videos = [torch.from_numpy(episode.frames) for episode in tabletop.record(recording)]
    labels = [model.predict_actions(video)[:, : model.config.action_dim] for video in videos]
    lengths = np.array([len(changes) for changes in labels])
    padded_labels = torch.nn.utils.rnn.pad_sequence(labels).numpy()  # (steps, episodes, A)

    distances = []
    for step_index, changes in enumerate(padded_labels):
        env_ids = np.flatnonzero(step_index < lengths)
        expert.step(tabletop.compute_expert_action(expert), env_ids)
        replay.step(replay.hand_target + changes, env_ids)
        offsets = expert.hand_position[env_ids] - replay.hand_position[env_ids]
        distances += np.linalg.norm(offsets, axis=1).tolist()
    return {
        "eef_error_mm": 1000 * float(np.mean(distances)),
        "replay_success": float(replay.check_success().mean()),
    }


def plot_first_pair(dataset: ChunkDataset, path: Path) -> None:
    start_index = int(dataset.frame_indices[0])
    end_index = int(get_end_frame_indices(dataset)[0])
    first_frame, last_frame = dataset.frames[[start_index, end_index], 0].numpy()
    plots.plot_frame_difference(path, first_frame, last_frame, end_index - start_index)


def evaluate_model(
    model: IdmModel, dataset: ChunkDataset, args: argparse.Namespace, output_directory: Path
) -> dict[str, float]:
    """The metrics of a run. It also writes delta.png."""
    plot_first_pair(dataset, output_directory / "delta.png")
    metrics = compute_errors(model, dataset)
    if args.data == ["tabletop"]:
        metrics |= replay_labels(model, args.seed, REPLAY_EPISODE_COUNT)
    return metrics
