"""DDIM for a network that predicts the clean sample: the noise schedule, noising and sampling.

A noisy sample is x_t = alpha * x_0 + sigma * noise, where alpha^2 + sigma^2 = 1.

Time:   The timestep is continuous: 0 is data and 1 is pure noise, the reverse of flow.py's time.
Paper:  Song et al., 2020 (DDIM), with the cosine schedule of Nichol and Dhariwal, 2021.
Shapes: B batch. A sample may have any shape (B, ...), and the timestep is always (B,).
Needs:  torch; no sibling files.
"""

import math
from collections.abc import Callable

from torch import Tensor

type Denoiser = Callable[[Tensor, Tensor], Tensor]  # x_t (B, ...) and timestep (B,) give x_0
type Guide = Callable[[Tensor], Tensor]  # an estimate of x_0 gives a guided one


def get_alpha_sigma(timestep: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine schedule's signal and noise scales, as (B, 1, ...) to broadcast against x."""
    if timestep.shape != x.shape[:1]:
        raise ValueError(
            f"timestep has shape {tuple(timestep.shape)}; expected one a sample, ({len(x)},)"
        )
    angle = timestep.reshape(-1, *[1] * (x.ndim - 1)) * (math.pi / 2)
    return angle.cos(), angle.sin()


def add_noise(clean: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
    """The forward process: x_t from x_0."""
    alpha, sigma = get_alpha_sigma(timestep, clean)
    return alpha * clean + sigma * noise


def sample(
    denoise: Denoiser, noise: Tensor, num_inference_steps: int = 5, guide: Guide | None = None
) -> Tensor:
    """The reverse process: from pure noise to a sample, in equal deterministic steps.

    Nothing is clipped, since z-scored data is unbounded. Nothing divides by alpha, which is 0 at
    the first step.
    """
    if num_inference_steps < 1:
        raise ValueError(f"num_inference_steps must be 1 or more, got {num_inference_steps}")
    x = noise
    for step in range(num_inference_steps):
        timestep = 1 - step / num_inference_steps
        clean = denoise(x, noise.new_full(noise.shape[:1], timestep))

        # Solve x = alpha * clean + sigma * noise for the noise. DDIM reuses it and samples none.
        # These are get_alpha_sigma()'s values as floats, which an export stores as constants.
        angle = timestep * math.pi / 2
        predicted_noise = (x - math.cos(angle) * clean) / math.sin(angle)
        if guide:
            clean = guide(clean)

        # Recombine the two at the next timestep, which has less noise.
        next_timestep = 1 - (step + 1) / num_inference_steps
        next_angle = next_timestep * math.pi / 2
        x = math.cos(next_angle) * clean + math.sin(next_angle) * predicted_noise
    return x
