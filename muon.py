"""Muon: momentum, orthogonalized, so that a matrix learns equally fast in all of its directions.

torch.optim.Muon always computes in bfloat16, which most laptops can only emulate.

Paper:  Jordan et al., 2024, with the step size of arXiv:2502.16982.
Shapes: N matrices.
Needs:  torch; devices.py and what it needs.
"""

from collections import defaultdict

import torch
from torch import Tensor

from devices import supports_bf16

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315  # Jordan's, for the steepest slope at 0
MAX_GRAM_SIZE = 256  # the cost is cubic in it, so a larger matrix is split in halves
ADAMW_UPDATE_RMS = 0.2  # updates are scaled to this, so that one learning rate serves both


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move every singular value of (N, rows, columns) to about 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # use the smaller Gram matrix
        return orthogonalize(matrices.mT).mT
    if matrices.shape[1] > MAX_GRAM_SIZE:
        return torch.cat([orthogonalize(half) for half in matrices.chunk(2, dim=1)], dim=1)
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if supports_bf16(x.device):
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):  # each singular value s becomes a s + b s³ + c s⁵
        gram = x @ x.mT
        polynomial = gram.baddbmm(gram, gram, beta=b, alpha=c)
        x = x.baddbmm(polynomial, x, beta=a)
    return x.float()


class Muon(torch.optim.Optimizer):
    """For hidden matrices, and kernels as (outputs, the rest). AdamW takes the other weights."""

    def __init__(self, matrices: list[Tensor], weight_decay: float, momentum: float = 0.95) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]  # it takes no closure
        (group,) = self.param_groups
        weights_by_shape = defaultdict(list)  # matrices of one shape are processed as a batch
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)

        for weights in weights_by_shape.values():
            gradients = torch.stack([weight.grad.flatten(1) for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(gradients)
            momentum = state["momentum_buffer"].lerp_(gradients, 1 - group["momentum"])
            updates = orthogonalize(gradients.lerp(momentum, group["momentum"]))  # Nesterov
            scale = ADAMW_UPDATE_RMS * max(gradients.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * scale)
