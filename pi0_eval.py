"""Evaluate a π0 in open loop: its error on held-out episodes against simple baselines, and plots.

Shapes: N samples, H steps in a chunk, A action dimensions.
Needs:  action_limits.py, pi0_training.py and what they need.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import checkpoint
import driving_data
import flow
import plots
import synthetic
from action_limits import Limiter
from action_transforms import find_periods, wrap_angles
from pi0_inference import Pi0Model, get_metadata, get_state_dim, sample_noise
from pi0_training import get_previous_actions
from preprocess import tokenise
from robot_data import ChunkDataset, DatasetSplit
from tokenizer import encode_prompts, split_words

MAX_EVALUATION_SAMPLES = 1024
INFERENCE_BATCH_SIZE = 128
MAX_PLOTTED_STEPS = 3000  # of an episode
ANIMATED_SAMPLE_COUNT = 40
CONFIDENCE = 0.95

# ---- Predictions and errors ----------------------------------------------------------------------


@torch.no_grad()
def predict_chunks(model: Pi0Model, dataset: ChunkDataset, seed: int = 0) -> Tensor:
    """The chunks (N, H, A) that a Policy would return."""
    metadata = get_metadata(model)
    limiter = Limiter(metadata, get_state_dim(model), model.config.action_size)
    states = dataset.states[:, : limiter.state_dim].numpy()
    previous_actions = limiter.forget_if_displaced(states, get_previous_actions(dataset))
    previous_states = dataset.previous_states[:, : limiter.state_dim].numpy()
    transform = model.action_transform
    state = limiter.build_state_input(transform, states, previous_states, previous_actions)
    tokens = encode_prompts(dataset.prompts, model.config.vocabulary, metadata.prompts)
    noise = sample_noise(model, len(dataset), seed)
    device = model.action_normalizer.scale.device
    chunks = []
    for rows in torch.arange(len(dataset)).split(INFERENCE_BATCH_SIZE):
        inputs = dataset[rows].images, tokens[rows.numpy()], state[rows.numpy()], noise[rows]
        images, batch_tokens, batch_state, batch_noise = (
            torch.as_tensor(values, device=device) for values in inputs
        )
        chunks.append(model.sample(images, batch_tokens, batch_state, batch_noise).cpu())
    actions = torch.cat(chunks)
    if dataset.features.is_trajectory:
        return actions
    return torch.from_numpy(limiter.limit_actions(actions.numpy(), states, previous_actions))


def compute_differences(dataset: ChunkDataset, predicted: Tensor) -> Tensor:
    """Predicted minus true actions (N, H, A). For an angle that wraps around, the short way."""
    chunk_indices = np.arange(len(dataset)).repeat(dataset.actions.shape[1])
    periods = find_periods(dataset.actions.flatten(0, 1).numpy(), chunk_indices)
    return torch.from_numpy(wrap_angles((predicted - dataset.actions).numpy(), periods))


def compute_distances(dataset: ChunkDataset, predicted: Tensor) -> Tensor:
    """(N, H): distances from the true actions or, for a trajectory, from the true positions."""
    difference = compute_differences(dataset, predicted)
    if dataset.features.is_trajectory:
        difference = difference.cumsum(1)
    return difference.norm(dim=-1)


def compute_error(dataset: ChunkDataset, predicted: Tensor) -> float:
    return compute_distances(dataset, predicted)[dataset.action_mask].mean().item()


def compute_model_error(model: Pi0Model, dataset: ChunkDataset, seed: int = 0) -> float:
    return compute_error(dataset, predict_chunks(model, dataset, seed))


def predict_baselines(dataset: ChunkDataset, mean_action: Tensor) -> dict[str, Tensor]:
    """The chunks (N, H, A) of policies that have learned nothing."""
    second_last, last = dataset.previous_actions[:, :, None].unbind(1)  # (N, 1, A) each
    steps = torch.arange(1, dataset.actions.shape[1] + 1)[:, None]
    hold = dataset.states @ torch.from_numpy(dataset.features.make_hold_matrix())
    predictions = {
        "hold_state": torch.zeros(()) if dataset.features.is_trajectory else hold[:, None],
        "repeat_last": last,
        "mean_action": mean_action,
        "constant_velocity": last + steps * (last - second_last),
    }
    return {name: chunks.expand_as(dataset.actions) for name, chunks in predictions.items()}


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Student's t for a two-sided interval. With t = √ν tan θ, the density is cos^(ν - 1) θ."""
    angles = np.linspace(0, np.pi / 2, 100_000)
    probabilities = np.cumsum(np.cos(angles) ** (degrees_of_freedom - 1))
    angle = np.interp(CONFIDENCE, probabilities / probabilities[-1], angles)
    return float(np.sqrt(degrees_of_freedom) * np.tan(angle))


def compute_interval(dataset: ChunkDataset, values: Tensor) -> list[float] | None:
    """A confidence interval of the mean of `values` (N, H), or None for a single episode.

    Steps within an episode are correlated, so the standard error is clustered by episode.
    """
    episode_count = dataset.episode_count
    if episode_count < 2:
        return None
    mask = dataset.action_mask
    mean = values[mask].mean().item()
    residuals = dataset.episode_indices.bincount(((values - mean) * mask).sum(1))
    variance = residuals.square().sum() * episode_count / (episode_count - 1)
    margin = compute_t_quantile(episode_count - 1) * float(variance.sqrt() / mask.sum())
    return [mean - margin, mean + margin]


def shuffle_cameras(dataset: ChunkDataset, order: Tensor, cameras: slice) -> ChunkDataset:
    """The same samples, with these cameras' images taken from the samples at `order`."""
    images = dataset.images
    images[:, cameras] = images[order, cameras]
    return replace(dataset, frames=images, frame_indices=torch.arange(len(dataset)))


def compute_ablations(model: Pi0Model, dataset: ChunkDataset, seed: int) -> dict[str, object]:
    """The error with one input shuffled between samples. If it does not rise, that is unused."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed))
    shuffled_images = shuffle_cameras(dataset, order, slice(None))
    shuffled_prompts = replace(dataset, prompts=dataset[order].prompts)
    metrics: dict[str, object] = {
        "error_shuffled_image": compute_model_error(model, shuffled_images, seed),
        "error_shuffled_text": compute_model_error(model, shuffled_prompts, seed),
    }
    if len(dataset.features.cameras) > 1:
        errors = {}
        for index, camera in enumerate(dataset.features.cameras):
            shuffled = shuffle_cameras(dataset, order, slice(index, index + 1))
            errors[camera] = compute_model_error(model, shuffled, seed)
        metrics["error_shuffled_camera"] = errors
    return metrics


def get_mean_action(model: Pi0Model, split: DatasetSplit) -> Tensor:
    if action_mean := get_metadata(model).action_mean:
        return torch.tensor(action_mean)
    return (split.train or split.test).actions[:, 0].mean(0)


def describe_comparison(error: float, baseline: str, interval: list[float] | None) -> str:
    """Model against `baseline`, in words. `interval` is that of the reduction in error."""
    if interval is None:
        outcome = "shows no clear difference from"
        evidence = "One held-out episode gives no confidence interval."
    else:
        low, high = interval
        if low > 0:
            outcome = "beats"
        elif high < 0:
            outcome = "LOSES to"
        else:
            outcome = "shows no clear difference from"
        evidence = f"It lowers the error by {low:.3g} to {high:.3g} (95%, over episodes)."
    return f"At {error:.3g}, the model {outcome} the best simple baseline: {baseline}.\n{evidence}"


def describe_split(split: DatasetSplit, source: str) -> str:
    train, test = (f"{part.episode_count} ({len(part)} samples)" for part in split)
    is_trajectory = split.test.features.is_trajectory
    unit = "positions, in meters" if is_trajectory else "actions, in the data's units"
    return (
        f"Episodes of {source}: {train} for training, and {test} held out.\n"
        f"An error is the mean distance from the true {unit}."
    )


# ---- Plots ---------------------------------------------------------------------------------------


def select_plotted_samples(
    model: Pi0Model, dataset: ChunkDataset, args: argparse.Namespace
) -> ChunkDataset:
    """Four evenly spaced samples or, on the generated roads, one scene under each prompt."""
    if args.data != ["roads"] or args.overfit:
        return dataset[torch.arange(4) * len(dataset) // 4]
    scenes = [
        synthetic.generate_roads(1, [args.seed, 2], maneuver, model.config.action_horizon)
        for maneuver in synthetic.MANEUVERS
    ]
    merged = synthetic.DrivingScenes(
        np.concatenate([scene.images for scene in scenes]),
        [scene.prompts[0] for scene in scenes],
        np.concatenate([scene.history for scene in scenes]),
        np.concatenate([scene.future for scene in scenes]),
    )
    return driving_data.build_driving_dataset(merged, model.config.image_size)


def plot_chunks(model: Pi0Model, dataset: ChunkDataset, path: Path) -> None:
    samples = np.stack([predict_chunks(model, dataset, seed) for seed in range(5)])
    plots.plot_action_chunks(
        path,
        dataset.images.numpy(),
        dataset.prompts.tolist(),
        dataset.actions.numpy(),
        samples,
        dataset.features.is_trajectory,
    )


def plot_mask(model: Pi0Model, prompt: str, path: Path) -> None:
    """The attention mask for `prompt`, followed by two tokens of padding."""
    config = model.config
    lengths = {
        "image": config.camera_count * config.image_grid_size**2,
        "state bins": config.state_size if model.has_state_bins else 0,
        "prompt": len(split_words(prompt)),
    }
    prefix_mask = F.pad(torch.ones(1, sum(lengths.values()), dtype=torch.bool), (0, 2))
    mask = model.make_mask_and_rope(prefix_mask)[0][0]
    lengths["padding"] = 2
    lengths["state"] = len(mask) - prefix_mask.shape[1] - config.action_horizon
    lengths["actions"] = config.action_horizon
    plots.plot_attention_mask(path, mask.numpy(), lengths)


def plot_episode(
    model: Pi0Model, split: DatasetSplit, baseline: str, errors: dict[str, float], path: Path
) -> None:
    """A held-out episode, as the first halves of chunks that each start from the true state.

    Any prediction that restarts from the truth looks close, so the baseline is drawn the same way.
    """
    test = split.test
    episode = test[test.episode_indices == test.episode_indices[0]][:MAX_PLOTTED_STEPS]
    length = max(model.config.action_horizon // 2, 1)
    frame_stride = int(episode.step_indices.diff().median()) if len(episode) > 1 else 1
    starts = episode[:: max(length // frame_stride, 1)]
    mask = starts.action_mask[:, :length]
    steps = (starts.step_indices[:, None] + torch.arange(length))[mask]
    seconds = steps.numpy() / (test.features.rate or 1)
    baselines = predict_baselines(starts, get_mean_action(model, split))
    chunks = {
        "true": starts.actions,
        "predicted": predict_chunks(model, starts),
        baseline.replace("_", " "): baselines[baseline],
    }
    series = {label: (seconds, chunk[:, :length][mask].numpy()) for label, chunk in chunks.items()}
    titles = [f"{name}: error {error:.2g}" for name, error in errors.items()]
    images = episode.subsample(8).images.transpose(0, 1).numpy()
    camera_images = dict(zip(test.features.cameras, images, strict=True))
    x_label = f"seconds; both predictions restart from the true state every {length} steps"
    plots.plot_columns(path, titles, series, x_label, camera_images)


# ---- A run's evaluation --------------------------------------------------------------------------


@torch.no_grad()
def evaluate_forks(
    model: Pi0Model, dataset: ChunkDataset, seed: int, directory: Path
) -> dict[str, float]:
    """On which side samples pass the obstacle, with all Euler steps and with one. Also flow.gif."""
    iterates = []

    def integrate_and_record(velocity: flow.Velocity, noise: Tensor, step_count: int) -> Tensor:
        def record_velocity(x_t: Tensor, t: Tensor) -> Tensor:
            iterates.append(x_t)
            return velocity(x_t, t)

        iterates.append(flow.integrate_euler(record_velocity, noise, step_count))
        return flow.integrate_euler(velocity, noise, step_count=1)

    tokens = tokenise(dataset.prompts, model.config.vocabulary)
    noise = torch.randn(dataset.actions.shape, generator=torch.Generator().manual_seed(seed))
    one_step = model.sample(dataset.images, tokens, dataset.states, noise, integrate_and_record)
    chunks = model.unnormalize_actions(torch.stack(iterates), dataset.states).numpy()
    plots.animate_flow(
        directory / "flow.gif",
        chunks[:, :ANIMATED_SAMPLE_COUNT],
        one_step[:ANIMATED_SAMPLE_COUNT].numpy(),
        synthetic.OBSTACLE_DISTANCE,
        synthetic.OBSTACLE_RADIUS,
    )
    sides = synthetic.classify_passing_side(chunks[-1].cumsum(1))
    one_step_sides = synthetic.classify_passing_side(one_step.numpy().cumsum(1))
    return {
        "cleared": float(np.mean(sides != 0)),
        "passed_left": float(np.mean(sides > 0)),
        "passed_right": float(np.mean(sides < 0)),
        "cleared_in_one_step": float(np.mean(one_step_sides != 0)),
    }


def evaluate_policy(
    model: Pi0Model, split: DatasetSplit, args: argparse.Namespace, directory: Path
) -> dict[str, object]:
    """A run's metrics. It also writes the plots, and prints the comparison with the baselines."""
    plotted = select_plotted_samples(model, split.test or split.train, args)
    plot_chunks(model, plotted, directory / "paths.png")
    plot_mask(model, plotted.prompts[0], directory / "mask.png")
    metrics: dict[str, object] = {"parameters": checkpoint.count_parameters(cast(nn.Module, model))}
    if split.train and not args.overfit:
        train = split.train.subsample(MAX_EVALUATION_SAMPLES // 4)
        metrics["error_training"] = compute_model_error(model, train, args.seed)
    if not split.test:
        return metrics

    test = split.test.subsample(MAX_EVALUATION_SAMPLES)
    predicted = predict_chunks(model, test, args.seed)
    if args.overfit:
        position_errors = (predicted - test.actions).cumsum(1)
        return metrics | {"trajectory_mse": position_errors.square().mean().item()}

    error = compute_error(test, predicted)
    metrics |= {"error": error, **compute_ablations(model, test, args.seed)}

    baselines = predict_baselines(test, get_mean_action(model, split))
    baseline_errors = {name: compute_error(test, chunks) for name, chunks in baselines.items()}
    best = min(baseline_errors, key=baseline_errors.__getitem__)
    reductions = compute_distances(test, baselines[best]) - compute_distances(test, predicted)
    interval = compute_interval(test, reductions)
    metrics["error_baseline"] = baseline_errors[best]
    metrics |= {f"error_{name}": value for name, value in baseline_errors.items()}
    metrics["error_reduction_interval"] = interval

    action_errors = compute_differences(test, predicted).abs()[test.action_mask].mean(0).tolist()
    errors_by_action = dict(zip(test.features.action_names, action_errors, strict=True))
    metrics["error_by_action"] = errors_by_action
    if args.data == ["forks"]:
        return metrics | evaluate_forks(model, split.test, args.seed, directory)

    if not test.features.is_trajectory:
        plot_episode(model, split, best, errors_by_action, directory / "episode.png")
    print(describe_split(split, " ".join(args.data)))
    baseline = f"{best.replace('_', ' ')}, at {baseline_errors[best]:.3g}"
    print(describe_comparison(error, baseline, interval))
    return metrics
