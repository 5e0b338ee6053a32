"""Content hashes, by which a checkpoint identifies its training episodes under any name or index.

Checkpoints store these hashes, so the two hash functions must never change.

Shapes: N frames or windows, K numbers in a frame, F rows in a window, A action dimensions.
Needs:  numpy; file_io.py.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Set

import numpy as np

from file_io import hash_arrays

HASH_MULTIPLIER = 1_000_003
HASH_MODULUS = 2**31 - 1  # a prime that fits int32
SERVO_HASH_LENGTH = 10  # hex digits


def hash_frames(values: np.ndarray) -> np.ndarray:
    """(N,): a polynomial hash of the bits of each row of float32 `values` (N, K)."""
    hashes = np.zeros(len(values), np.int64)
    for column in values.view(np.int32).T:
        hashes = (hashes * HASH_MULTIPLIER + column) % HASH_MODULUS
    return hashes


def hash_servo_windows(windows: np.ndarray) -> set[str]:
    """A hash of each float32 window (N, F, A), whatever the order of its columns."""
    sorted_values = (np.sort(window[~np.isnan(window)]) for window in windows)
    return {hash_arrays([values])[:SERVO_HASH_LENGTH] for values in sorted_values}


def is_training_episode(
    episode_hashes: Collection[Hashable], training_hashes: Set[Hashable], min_overlap: float
) -> bool:
    """Whether more than the fraction `min_overlap` of an episode's hashes were trained on."""
    overlap = sum(frame_hash in training_hashes for frame_hash in episode_hashes)
    return overlap > min_overlap * len(episode_hashes)


def remove_shared_hashes(episodes: Mapping[int, Set[int]]) -> dict[int, Set[int]]:
    """Each episode's hashes that no other has: a rest pose or a homing motion identifies none.

    An episode with no hash of its own keeps them all.
    """
    counts = Counter(frame_hash for hashes in episodes.values() for frame_hash in hashes)
    shared = {frame_hash for frame_hash, count in counts.items() if count > 1}
    return {index: (hashes - shared) or hashes for index, hashes in episodes.items()}


def find_originals(episodes: Mapping[int, list[int]]) -> dict[int, int]:
    """For each episode's index, that of the episode which it copies or trims, or else its own."""
    hash_sets = {index: set(hashes) for index, hashes in episodes.items()}
    originals = {}
    containing: dict[int, list[int]] = {}  # for each hash, the originals that have it
    for index in sorted(episodes, key=lambda index: -len(episodes[index])):
        # The first frame's hash covers a previous action, which trimming changes.
        hashes = set(episodes[index][1:] or episodes[index])
        candidates = min((containing.get(frame_hash, []) for frame_hash in hashes), key=len)
        matches = (other for other in candidates if hashes <= hash_sets[other])
        originals[index] = next(matches, index)
        if originals[index] == index:
            for frame_hash in hash_sets[index]:
                containing.setdefault(frame_hash, []).append(index)
    return originals
