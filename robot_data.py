"""Episodes as action chunks to train on, and their split into a train set and a test set.

Shapes: N samples, F frames, T steps, C cameras, H steps in a chunk, A action dimensions,
        S state dimensions.
Needs:  torch, numpy; dataset_metadata.py, episode_hashes.py and what they need.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import episode_hashes
from dataset_metadata import DatasetFeatures, DatasetMetadata
from errors import InputError, warn

DEFAULT_ACTION_HORIZON = 16
TEST_FRACTION = 0.1  # of the episodes
MAX_TEST_EPISODES = 50
SINGLE_EPISODE_TEST_FRACTION = 0.2  # of its steps
MAX_STORED_PROMPTS = 1000
# Of a training episode's hashes. It is low because a policy may have had a frame at only every
# third step of an episode that an inverse dynamics model reads whole.
MIN_HASH_OVERLAP = 0.25


class Episode(NamedTuple):
    frames: np.ndarray  # (F, C, size, size, 3) uint8
    states: np.ndarray  # (T, S)
    actions: np.ndarray  # (T, A)
    prompts: list[str]  # one for each step
    frame_indices: np.ndarray | None = None  # (F,): the steps that have a frame; None if all do


@dataclass(frozen=True)
class ChunkDataset:
    """N samples, each an observation, a prompt and the chunk of actions that followed."""

    features: DatasetFeatures
    frames: Tensor  # (F, C, size, size, 3) uint8. Subsets share it, so it is never copied.
    frame_indices: Tensor  # (N,) into `frames`
    prompts: np.ndarray  # (N,) str
    states: Tensor  # (N, S)
    previous_states: Tensor  # (N, S): at step t - 1, and NaN at the start of an episode
    previous_actions: Tensor  # (N, 2, A): at steps t - 2 and t - 1
    actions: Tensor  # (N, H, A)
    step_indices: Tensor  # (N,): t, from the start of the episode
    remaining_steps: Tensor  # (N,) until the episode ends; the rest of a chunk is padding
    episode_indices: Tensor  # (N,)

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, selection: slice | list[int] | Tensor) -> ChunkDataset:
        rows = torch.arange(len(self))[selection]
        return replace(
            self,
            frame_indices=self.frame_indices[rows],
            prompts=self.prompts[rows.numpy()],
            states=self.states[rows],
            previous_states=self.previous_states[rows],
            previous_actions=self.previous_actions[rows],
            actions=self.actions[rows],
            step_indices=self.step_indices[rows],
            remaining_steps=self.remaining_steps[rows],
            episode_indices=self.episode_indices[rows],
        )

    @property
    def images(self) -> Tensor:
        """(N, C, size, size, 3). This is a copy, so take a subset first."""
        return self.frames[self.frame_indices]

    @property
    def action_mask(self) -> Tensor:
        """(N, H): false where a chunk is padding."""
        return torch.arange(self.actions.shape[1]) < self.remaining_steps[:, None]

    @property
    def episode_count(self) -> int:
        return len(self.episode_indices.unique())

    def subsample(self, max_count: int) -> ChunkDataset:
        """At most `max_count` samples, evenly spaced."""
        stride = max(1, math.ceil(len(self) / max_count))
        return self[::stride]

    def compute_hashes(self) -> np.ndarray:
        """(N,): a hash of each sample's state, previous action and action."""
        values = torch.cat([self.states, self.previous_actions[:, 1], self.actions[:, 0]], dim=1)
        return episode_hashes.hash_frames(values.numpy())


class DatasetSplit(NamedTuple):
    train: ChunkDataset
    test: ChunkDataset  # held out, for the reported metrics only; empty with --train-on-all


def build_chunk_dataset(
    episodes: Sequence[Episode],
    features: DatasetFeatures,
    action_horizon: int = DEFAULT_ACTION_HORIZON,
    frames: np.ndarray | None = None,
) -> ChunkDataset:
    """A sample for each frame, in order. Pass the episodes' `frames` if they are in one array."""
    hold_matrix = features.make_hold_matrix()
    columns = defaultdict(list)
    for episode_index, episode in enumerate(episodes):
        step_count = len(episode.actions)
        steps = np.arange(step_count) if episode.frame_indices is None else episode.frame_indices
        # Past the episode's end, a chunk repeats the last action.
        chunk_steps = np.minimum(steps[:, None] + np.arange(action_horizon), step_count - 1)
        # Before its start, the robot held its first state.
        padded_actions = np.vstack([episode.states[[0, 0]] @ hold_matrix, episode.actions])
        columns["prompts"].append(np.array(episode.prompts, object)[steps])
        columns["states"].append(episode.states[steps])
        previous_states = np.where(steps[:, None] > 0, episode.states[steps - 1], np.nan)
        columns["previous_states"].append(previous_states)
        columns["previous_actions"].append(padded_actions[steps[:, None] + [0, 1]])
        columns["actions"].append(episode.actions[chunk_steps])
        columns["step_indices"].append(steps)
        columns["remaining_steps"].append(step_count - steps)
        columns["episode_indices"].append(np.full_like(steps, episode_index))
    if frames is None:
        frames = np.concatenate([episode.frames for episode in episodes])

    def concatenate_column(name: str) -> Tensor:
        return torch.from_numpy(np.concatenate(columns[name]))

    return ChunkDataset(
        features=features,
        frames=torch.from_numpy(frames),
        frame_indices=torch.arange(len(frames)),
        prompts=np.concatenate(columns["prompts"]),
        states=concatenate_column("states").float(),
        previous_states=concatenate_column("previous_states").float(),
        previous_actions=concatenate_column("previous_actions").float(),
        actions=concatenate_column("actions").float(),
        step_indices=concatenate_column("step_indices"),
        remaining_steps=concatenate_column("remaining_steps"),
        episode_indices=concatenate_column("episode_indices"),
    )


def build_metadata(split: DatasetSplit, previous: DatasetMetadata | None = None) -> DatasetMetadata:
    """What a checkpoint records about its data. `previous` is that of a fine-tuned checkpoint."""
    train = split.train
    actions = train.actions[train.action_mask]
    hashes = set(train.compute_hashes().tolist())
    if previous and previous.training_hashes:
        hashes.update(previous.training_hashes)
    return DatasetMetadata(
        features=train.features,
        action_low=actions.amin(0).tolist(),
        action_high=actions.amax(0).tolist(),
        action_mean=actions.mean(0).tolist(),
        prompts=sorted(set(train.prompts))[:MAX_STORED_PROMPTS],
        training_hashes=tuple(sorted(hashes)),
    )


# ---- Splits --------------------------------------------------------------------------------------


def group_hashes(data: ChunkDataset, group_indices: Tensor) -> dict[int, list[int]]:
    """The samples' hashes, in order, for each distinct value of `group_indices` (N,)."""
    groups = defaultdict(list)
    hashes = data.compute_hashes().tolist()
    for group_index, frame_hash in zip(group_indices.tolist(), hashes, strict=True):
        groups[group_index].append(frame_hash)
    return groups


def find_original_episodes(data: ChunkDataset) -> Tensor:
    """(N,): each sample's episode, or the episode whose states and actions that one repeats.

    Splits go by this index, so that a copy with other images or prompts stays with its original.
    """
    originals = episode_hashes.find_originals(group_hashes(data, data.episode_indices))
    if len(set(originals.values())) == 1:  # the states and actions tell no two episodes apart
        return data.episode_indices
    return torch.tensor([originals[index] for index in data.episode_indices.tolist()])


def find_trained_samples(data: ChunkDataset, training_hashes: Collection[int]) -> Tensor:
    """(N,): whether each sample is from an episode that a checkpoint was trained on."""
    originals = find_original_episodes(data)
    episodes = {index: set(hashes) for index, hashes in group_hashes(data, originals).items()}
    stored_hashes = set(training_hashes)
    trained_episodes = [
        index
        for index, hashes in episode_hashes.remove_shared_hashes(episodes).items()
        if episode_hashes.is_training_episode(hashes, stored_hashes, MIN_HASH_OVERLAP)
    ]
    return torch.isin(originals, torch.tensor(trained_episodes, dtype=torch.long))


def require_untrained_samples(is_trained: Tensor, name: str) -> None:
    if is_trained.all():
        raise InputError(f"{name}: the checkpoint was trained on every episode; none is held out")


def split_single_episode(data: ChunkDataset, name: str) -> DatasetSplit:
    """Hold out the end of the episode, after a gap that no sample's history or chunk spans."""
    history_length = data.states.shape[1] // 2 if data.features.is_trajectory else 0
    test_start = len(data) - max(1, round(SINGLE_EPISODE_TEST_FRACTION * len(data)))
    train_end = test_start - history_length - data.actions.shape[1]
    if train_end <= 0:
        raise InputError(
            f"{name}: {len(data)} rows of one episode are too few to hold any out; "
            "add more, or use --overfit"
        )
    train = data[:train_end]
    if not data.features.is_trajectory:  # its chunks must end where the gap begins
        remaining_steps = train.remaining_steps - data.remaining_steps[train_end]
        train = replace(train, remaining_steps=remaining_steps)
    return DatasetSplit(train, data[test_start:])


def split_for_training(
    data: ChunkDataset, name: str, training_hashes: Collection[int] | None = None
) -> DatasetSplit:
    """Split by episode, the same for every seed. Episodes in `training_hashes` go to `train`."""
    if data.episode_count == 1:
        return split_single_episode(data, name)
    originals = find_original_episodes(data)
    episodes = originals.unique()
    candidates = episodes[np.random.default_rng(0).permutation(len(episodes))]
    if training_hashes:
        is_trained = find_trained_samples(data, training_hashes)
        require_untrained_samples(is_trained, name)
        candidates = candidates[~torch.isin(candidates, originals[is_trained])]
    test_count = max(1, min(round(TEST_FRACTION * len(episodes)), MAX_TEST_EPISODES))
    is_test = torch.isin(originals, candidates[:test_count])
    return DatasetSplit(data[~is_test], data[is_test])


def split_for_evaluation(
    data: ChunkDataset, name: str, training_hashes: Collection[int] | None
) -> DatasetSplit:
    """Test on every episode that a checkpoint was not trained on."""
    if training_hashes is None:
        warn("the checkpoint does not record its training episodes, so the default split is used")
        return split_for_training(data, name)
    is_trained = find_trained_samples(data, training_hashes)
    if is_trained.all() and data.episode_count == 1:
        split = split_single_episode(data, name)
        if not find_trained_samples(split.test, training_hashes).any():
            return split
    require_untrained_samples(is_trained, name)
    return DatasetSplit(data[is_trained], data[~is_trained])
