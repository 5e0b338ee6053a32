"""Steer a diffusion model as it samples: classifier-free guidance and classifier guidance.

Classifier-free guidance (CFG) strengthens a condition that the model was trained on, such as text.
Classifier guidance (CG) moves the predicted clean states down the gradient of a cost that it never
saw. The cost applies to the prediction itself, so there is no backward pass through the network.

Paper:  Ho and Salimans, 2022 (CFG); Dhariwal and Nichol, 2021 (CG).
Shapes: B batch, H predicted steps, S state dimensions, K targets.
Needs:  torch; no sibling files.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MAX_GAIN = 4.0  # the range of PredActor's manual
type Cost = Callable[[Tensor], Tensor]  # states (B, H, S) give (B,)


def apply_classifier_free_guidance(
    conditional: Tensor, unconditional: Tensor, scale: Tensor | float
) -> Tensor:
    """Scale 0 ignores the condition, 1 is the conditional prediction, and more extrapolates."""
    return unconditional + scale * (conditional - unconditional)


def make_selection_matrix(indices: Sequence[int], states: Tensor) -> Tensor:
    """(K, S), whose row k is one-hot at indices[k]."""
    return torch.eye(states.shape[-1]).to(states)[list(indices)]


def apply_cost_guidance(
    states: Tensor, cost: Cost, gain: float = 1.0, indices: Sequence[int] | None = None
) -> Tensor:
    """One gradient step on any differentiable cost. If given, only state `indices` change."""
    if not 0 <= gain <= MAX_GAIN:
        raise ValueError(f"gain must be 0 to {MAX_GAIN:g}, got {gain}")
    with torch.enable_grad():
        variables = states.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(cost(variables).sum(), variables)
    if indices is not None:
        gradient = gradient * make_selection_matrix(indices, states).sum(0)
    return states - gain * gradient


def apply_target_guidance(
    states: Tensor, targets: Tensor, gains: Tensor, indices: Sequence[int]
) -> Tensor:
    """One gradient step on the cost H / 2 * gains * (mean over H - targets)^2, in closed form.

    It needs no autograd, so it exports to ONNX. The `targets` (B, K) apply to the mean of the H
    steps and not to each one, so a gait keeps its oscillation.
    """
    selection = make_selection_matrix(indices, states)
    error = states.mean(1) @ selection.T - targets  # (B, K)
    gradient = (gains * error) @ selection  # (B, S), the same at every step
    return states - gradient[:, None]
