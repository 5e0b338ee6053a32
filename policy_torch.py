"""A Policy's backend for a torch checkpoint: numpy in and out, with real-time chunking.

Shapes: B robots, H steps in a chunk, K steps left of the previous chunk, A action dimensions.
Needs:  torch, numpy; pi0_mini.py and what it needs.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import flow
import pi0_mini


class TorchBackend:
    def __init__(self, source: str | Path | pi0_mini.Pi0, seed: int) -> None:
        model = pi0_mini.load(source) if isinstance(source, str | Path) else source
        if any(weight.is_inference() for weight in model.parameters()):
            with torch.inference_mode(False):  # guidance needs weights that autograd accepts
                model = copy.deepcopy(model)
        self.model = model
        self.config = model.config
        self.metadata = model.metadata
        self.action_transform = model.action_transform
        self.generator = torch.Generator().manual_seed(seed)

    def sample_noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return torch.randn(shape, generator=self.generator).numpy()

    @torch.no_grad()
    def sample(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Actions (B, H, A), from the images, tokens, state and noise of Pi0.sample()."""
        images, tokens, state, noise = map(torch.from_numpy, inputs)
        return self.model.sample(images, tokens, state, noise).numpy()

    @torch.inference_mode(False)
    @torch.no_grad()
    def sample_with_rtc(
        self, inputs: Sequence[np.ndarray], previous_chunk: np.ndarray, inference_delay: int
    ) -> np.ndarray:
        """sample(), guided to start as `previous_chunk` (B, K, A) continues."""
        images, tokens, state, noise = map(torch.from_numpy, inputs)
        horizon = self.config.action_horizon
        overlap = previous_chunk.shape[1]
        padded = F.pad(torch.from_numpy(previous_chunk), (0, 0, 0, horizon - overlap))
        target = self.model.normalize_actions(padded, state)
        weights = flow.get_prefix_weights(horizon, inference_delay, overlap)

        def integrate(velocity: flow.Velocity, x_0: Tensor, step_count: int) -> Tensor:
            guided_velocity = flow.apply_rtc_guidance(velocity, target, weights)
            return flow.integrate_euler(guided_velocity, x_0, step_count)

        return self.model.sample(images, tokens, state, noise, integrate).numpy()
