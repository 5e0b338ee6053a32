"""Flow matching: learn the velocity field that transports noise to an action chunk.

Take a point on the straight line from a noise sample to a true chunk, and train a network to
predict the line's slope there. To sample, start from new noise and integrate that velocity.

Time:   t = 0 is noise and t = 1 is data. openpi and LeRobot run the other way.
Paper:  Lipman et al., 2022 (flow matching); Black et al., 2025 (real-time chunking).
Shapes: B batch, H steps in a chunk, A action dimensions. A sample may have any shape (B, ...), and
        time is always (B,), in training and in sampling.
Needs:  torch; no sibling files.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

type Velocity = Callable[[Tensor, Tensor], Tensor]  # x_t (B, ...) and t (B,) give (B, ...)
type Integrator = Callable[[Velocity, Tensor, int], Tensor]  # such as integrate_euler


def broadcast_time(t: Tensor, x: Tensor) -> Tensor:
    """Times (B,) as (B, 1, ...), to broadcast against samples x (B, ...)."""
    if t.shape != x.shape[:1]:
        raise ValueError(f"t has shape {tuple(t.shape)}; expected one time a sample, ({len(x)},)")
    return t.reshape(-1, *[1] * (x.ndim - 1))


def sample_time(*shape: int) -> Tensor:
    """Training times as in π0: 1 - t is Beta(1.5, 1), which favors the noisy end."""
    beta = torch.rand(shape) ** (1 / 1.5)  # inverse transform sampling: the CDF is x^1.5
    return 0.999 * (1 - beta)


def compute_flow_loss(
    velocity: Velocity, actions: Tensor, noise: Tensor, t: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Mean squared velocity error. `mask`, such as (B, H, 1), is False where a chunk is padded."""
    if mask is None:
        mask = torch.ones_like(actions, dtype=torch.bool)
    if noise.shape != actions.shape or mask.ndim != actions.ndim:
        shapes = [tuple(tensor.shape) for tensor in (actions, noise, mask)]
        raise ValueError(f"actions, noise and mask must have the same axes, got {shapes}")
    actions = torch.where(mask, actions, 0)  # or padding would reach valid steps through attention

    time = broadcast_time(t, actions)
    x_t = (1 - time) * noise + time * actions
    target = actions - noise  # a straight line has a constant slope, so t drops out
    predicted = velocity(x_t, t)
    if predicted.shape != target.shape:
        raise ValueError(
            f"the velocity has shape {tuple(predicted.shape)}; expected {tuple(target.shape)}"
        )

    error = (predicted - target).square()
    return (error * mask).sum() / mask.expand_as(error).sum().clamp(min=1)


def integrate_euler(velocity: Velocity, noise: Tensor, step_count: int = 10) -> Tensor:
    """Integrate the velocity from noise at t = 0 to a sample at t = 1, in equal steps."""
    if step_count < 1:
        raise ValueError(f"step_count must be 1 or more, got {step_count}")
    x = noise
    for step in range(step_count):
        t = noise.new_full(noise.shape[:1], step / step_count)
        x = x + velocity(x, t) / step_count
    return x


# ---- Real-time chunking (RTC) --------------------------------------------------------------------
# A robot executes the previous chunk while the next one is computed. Two independent samples may
# disagree, and the robot then jerks at the switch. RTC guides the new chunk to continue the old.


def get_prefix_weights(action_horizon: int, inference_delay: int, overlap: int) -> Tensor:
    """(H,): how closely each step of a new chunk must match the previous chunk.

    The first `inference_delay` steps run before the new chunk is ready, so they have weight 1. The
    weight then decays exponentially, to 0 at step `overlap`, where the previous chunk ends.
    """
    ramp = (overlap - torch.arange(action_horizon)) / (overlap - inference_delay + 1)
    ramp = ramp.clamp(0, 1)
    return ramp * ramp.expm1() / (math.e - 1)


def apply_rtc_guidance(
    velocity: Velocity, previous_chunk: Tensor, weights: Tensor, max_guidance_weight: float = 10.0
) -> Velocity:
    """A velocity whose sample matches `previous_chunk` (B, H, A), as closely as `weights` say."""

    def predict_guided_velocity(x_t: Tensor, t: Tensor) -> Tensor:
        time = broadcast_time(t, x_t)
        with torch.enable_grad():
            x_t = x_t.detach().requires_grad_()
            v_t = velocity(x_t, t)
            x_1 = x_t + (1 - time) * v_t  # the sample that one Euler step from here would give
            error = (weights[:, None] * (x_1 - previous_chunk).square()).sum() / 2
            (gradient,) = torch.autograd.grad(error, x_t)  # through the whole network
        guidance_weight = (time**2 + (1 - time) ** 2) / (time * (1 - time))  # infinite at t = 0
        return v_t.detach() - guidance_weight.clamp(max=max_guidance_weight) * gradient

    return predict_guided_velocity
