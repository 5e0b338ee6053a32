"""How π0 is trained: the default settings for each kind of data, and its augmented batches.

Shapes: B batch, C cameras, N samples, A action dimensions.
Needs:  augmentation.py, dataset_loader.py, pi0_inference.py, training.py and what they need.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import augmentation
import dataset_loader
import flow
from pi0_inference import Pi0Model
from preprocess import tokenise
from robot_data import ChunkDataset, DatasetSplit
from training import TrainConfig

EPOCH_COUNT = 45  # the default length of a training on recorded episodes
MIN_STEPS = 600
MAX_STEPS = 30_000
HISTORY_DROPOUT = 0.15  # so that the policy also serves a client that sends only the present
PARTIAL_HISTORY_DROPOUT = 0.1  # of the previous state, and of the previous action, alone
EPISODE_START_STEPS = 8  # the time constant of the extra weight on an episode's start
HASHED_IMAGE_COUNT = 256  # by which --resume recognizes the data


@dataclass(frozen=True)
class Pi0TrainConfig(TrainConfig):
    batch_size: int = 64
    weight_decay: float = 0.05
    ema_decay: float = 0.998
    noise_sample_count: int = 2  # for each observation, whose prefix is then encoded once
    episode_start_weight: float = 0
    shift_images: bool = True
    vary_lighting: bool = True


# Generated scenes are too many to memorize, so they need no shift.
TABLETOP_TRAINING = Pi0TrainConfig(
    13_000, batch_size=32, noise_sample_count=3, episode_start_weight=10, shift_images=False
)
ROADS_TRAINING = replace(
    TABLETOP_TRAINING, steps=600, learning_rate=6e-3, weight_decay=0, ema_decay=0
)


def choose_train_config(args: argparse.Namespace, dataset: ChunkDataset) -> Pi0TrainConfig:
    """The defaults for this data."""
    if args.data == ["tabletop"]:
        return TABLETOP_TRAINING
    if args.data[0] in dataset_loader.GENERATED_DATASETS or args.overfit:
        return ROADS_TRAINING
    steps = EPOCH_COUNT * len(dataset) // Pi0TrainConfig.batch_size
    # From a vehicle, a shifted image is another heading, which calls for another path.
    shift_images = not dataset.features.is_trajectory
    return Pi0TrainConfig(min(max(steps, MIN_STEPS), MAX_STEPS), shift_images=shift_images)


def make_train_config(args: argparse.Namespace, split: DatasetSplit) -> Pi0TrainConfig:
    config = choose_train_config(args, split.train)
    if args.init:
        config = replace(config, learning_rate=config.learning_rate / 3)
    if args.no_augmentation:
        config = replace(config, shift_images=False, vary_lighting=False)
    names = "steps", "batch_size", "learning_rate", "episode_start_weight"
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return replace(config, **options)


# ---- Batches -------------------------------------------------------------------------------------


def get_previous_actions(dataset: ChunkDataset) -> np.ndarray:
    """(N, A), and NaN at the start of an episode."""
    is_known = dataset.step_indices[:, None] > 0
    return dataset.previous_actions[:, -1].where(is_known, torch.nan).numpy()


def sample_state_input(model: Pi0Model, dataset: ChunkDataset) -> Tensor:
    """The model's `state` argument for training, with some of the history made unknown."""
    transform = model.action_transform
    if not transform:
        return dataset.states
    is_dropped = torch.rand(len(dataset), 1) < HISTORY_DROPOUT
    is_dropped = is_dropped | (torch.rand(2, len(dataset), 1) < PARTIAL_HISTORY_DROPOUT)
    previous_states = np.where(is_dropped[0], np.nan, dataset.previous_states)
    previous_actions = np.where(is_dropped[1], np.nan, get_previous_actions(dataset))
    state = transform.build_input(dataset.states.numpy(), previous_states, previous_actions)
    return torch.from_numpy(state)


class BatchSampler:
    """Samples the seven arguments of Pi0.forward()."""

    def __init__(self, model: Pi0Model, dataset: ChunkDataset, config: Pi0TrainConfig) -> None:
        self.model = model
        self.dataset = dataset
        self.config = config
        self.tokens = tokenise(dataset.prompts, model.config.vocabulary)
        # Once a scripted arm moves, its state predicts its goal, and the image is hardly needed.
        # The start of an episode, where only the image shows the goal, can be sampled more often.
        start_weights = (-dataset.step_indices / EPISODE_START_STEPS).exp()
        self.weights = 1 + config.episode_start_weight * start_weights
        images = dataset.subsample(HASHED_IMAGE_COUNT).images
        self.contents = [images, self.tokens, dataset.states, dataset.actions, self.weights]

    def augment_images(self, images: Tensor) -> Tensor:
        """(B, C, size, size, 3), with its own shift and lighting for each camera."""
        augmented = images.flatten(0, 1)
        if self.config.shift_images and len(augmented):
            augmented = augmentation.shift_images(augmented)
        if self.config.vary_lighting:
            augmented = augmentation.vary_lighting(augmented)
        return augmented.view(images.shape)

    def __call__(self, batch_size: int) -> tuple[Tensor, ...]:
        rows = torch.multinomial(self.weights, batch_size, replacement=True)
        batch = self.dataset[rows]
        images = self.augment_images(batch.images)
        state = sample_state_input(self.model, batch)
        noise = torch.randn(batch_size, self.config.noise_sample_count, *batch.actions.shape[1:])
        t = flow.sample_time(batch_size, self.config.noise_sample_count)
        return images, self.tokens[rows], state, batch.actions, batch.action_mask, noise, t
