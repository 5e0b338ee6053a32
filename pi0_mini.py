"""π0 and π0.5: images, a prompt and a state go in, and flow matching samples an action chunk.

The model is two transformers, the experts, each with its own weights. The vision-language model
(VLM) encodes the prefix: image and prompt tokens. The action expert denoises the suffix, the state
and the noisy actions, and attends to the VLM's keys and values in every layer. π0.5 moves the state
into the prefix as discrete tokens, and conditions the action expert's norms on the time (adaRMS).

Run:     python pi0_mini.py --steps 600 [--variant pi05] [--data roads|forks|tabletop|DIRECTORY]
Paper:   π0 (arXiv:2410.24164) and π0.5 (arXiv:2504.16054). Methods follow openpi's pi0.py.
Time:    t = 0 is noise and t = 1 is data, as in flow.py. openpi's time is 1 - t.
Differs: 1M parameters trained from scratch; a small CNN, which also gets the prompt, replaces
         SigLIP; tokens are whole words and state bins; π0.5 predicts no subtasks.
Shapes:  B batch, C cameras, L prompt length, P prefix tokens, T tokens, S state dimensions, H steps
         in a chunk, A action dimensions, W an expert's width, D head dimension, K noise samples.
Needs:   torch, numpy; flow.py, image_encoder.py, preprocess.py, tokenizer.py, errors.py.
Command: pi0_data.py, pi0_training.py, pi0_eval.py and what they need; data/pi0.pt.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

import flow
from errors import InputError
from image_encoder import IMAGE_SIZE_MULTIPLE, ImageEncoder
from preprocess import Normalizer, check_pixel_range, check_shape, resize_with_pad
from tokenizer import PADDING_ID

if TYPE_CHECKING:
    from action_transforms import DeltaActions
    from dataset_metadata import DatasetMetadata
    from image_io import ImageSource
    from pi0_training import Pi0TrainConfig
    from robot_data import ChunkDataset
    from training import Run

STATE_BIN_COUNT = 256  # π0.5 discretizes each normalized state dimension, from -1 to 1
STATE_BIN_FEATURES = 16  # sines and cosines that encode a bin's index
MIN_PIXEL_SCALE = 8.0  # of 255; a smaller scale would amplify a camera's noise


@dataclass(frozen=True)
class Config:
    variant: str = "pi0"  # or "pi05"
    vocabulary: tuple[str, ...] = ()  # the command takes this and the next three from its data
    camera_count: int = 1  # C
    state_size: int = 16  # S; 0 disables the state
    action_size: int = 2  # A
    action_horizon: int = 16  # H
    image_size: int = 64  # pixels a side
    image_grid_size: int = 2  # an image becomes this many tokens a side
    max_prompt_length: int | None = None  # L; later tokens are ignored
    vlm_width: int = 128
    action_expert_width: int = 64
    mlp_widths: tuple[int, int] = (256, 128)  # of the VLM and the action expert
    gelu_approximation: str = "none"  # Gemma's is "tanh", which is slower on a CPU
    depth: int = 3
    head_count: int = 4  # query heads; they share one key head and one value head
    head_dim: int = 24  # D; equal in both experts, so that they can share the attention
    num_inference_steps: int = 10  # Euler steps

    def __post_init__(self) -> None:
        if self.variant not in ("pi0", "pi05"):
            raise InputError(f'variant must be "pi0" or "pi05", got {self.variant!r}')
        if self.image_size % IMAGE_SIZE_MULTIPLE:
            raise InputError(
                f"image_size must be a multiple of {IMAGE_SIZE_MULTIPLE}, got {self.image_size}"
            )
        if self.image_grid_size not in (1, 2, 4):
            raise InputError(f"image_grid_size must be 1, 2 or 4, got {self.image_grid_size}")
        if self.head_dim % 2 or self.action_expert_width % 2 or self.action_expert_width < 4:
            raise InputError("head_dim must be even, and action_expert_width even and 4 or more")


# ---- Attention -----------------------------------------------------------------------------------


def make_attention_mask(token_mask: Tensor, block_indices: Tensor) -> Tensor:
    """(B, T, T): which keys each query attends to. `token_mask` (B, T) is False for padding.

    block      image  prompt  pad  state  actions
    0 prefix     x      x      .     .       .      A query attends to its own and earlier blocks.
    1 state      x      x      .     x       .      So the prefix does not depend on the actions,
    2 actions    x      x      .     x       x      and its keys and values can be cached.
    """
    is_visible = block_indices[None, :] <= block_indices[:, None]  # (query, key)
    return is_visible & token_mask[:, None, :]


def compute_rope(token_mask: Tensor, head_dim: int) -> Tensor:
    """Cosines and signed sines (B, T, 2, 1, D) of the rotary position embedding (RoPE)."""
    positions = token_mask.long().cumsum(1) - 1  # padding takes no position
    frequencies = 10_000 ** -(torch.arange(0, head_dim, 2, device=token_mask.device) / head_dim)
    angles = positions[..., None, None] * frequencies
    cos = torch.cat([angles.cos(), angles.cos()], dim=-1)
    sin = torch.cat([-angles.sin(), angles.sin()], dim=-1)
    return torch.stack([cos, sin], dim=2)


def apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate heads (B, T, heads, D) by position, so that q·k depends on relative position."""
    cos, sin = rope.unbind(2)
    swapped_halves = x.roll(x.shape[-1] // 2, -1)  # entries i and i + D/2 rotate as a pair
    return x * cos + swapped_halves * sin


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Multi-query attention: the heads of q (B, T, heads, D) share k and v (B, keys, D)."""
    queries = q.flatten(1, 2)  # (B, T*heads, D): a head is just another query
    scores = torch.baddbmm(bias, queries, k.mT, alpha=q.shape[-1] ** -0.5)  # bias + q k / sqrt(D)
    output = scores.softmax(-1) @ v
    return output.view(*q.shape[:2], -1)  # (B, T, heads*D)


def embed_sinusoidal(x: Tensor, width: int, min_period: float, max_period: float) -> Tensor:
    """(...,) to (..., width): sines, then cosines, with geometrically spaced periods."""
    ratio = (max_period / min_period) ** (1 / (width // 2 - 1))
    frequencies = [2 * math.pi / min_period / ratio**index for index in range(width // 2)]
    angles = x[..., None] * x.new_tensor(frequencies)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def make_position_embedding(token_count: int, width: int) -> nn.Parameter:
    """Learned, as in SigLIP: it tells which patch, camera or state dimension a token is."""
    return nn.Parameter(0.3 * torch.randn(token_count, width))


# ---- An expert: Gemma's transformer --------------------------------------------------------------

type KeyValue = tuple[Tensor, Tensor]  # of one layer, each (B, T, D)


class RMSNorm(nn.Module):
    """If `adaptive` (adaRMS), a condition sets its scale and shift, and a gate for the branch."""

    def __init__(self, width: int, adaptive: bool) -> None:
        super().__init__()
        if adaptive:  # initially a plain norm: scale 0, shift 0, gate 1
            self.modulation = nn.Linear(width, 3 * width)
            nn.init.zeros_(self.modulation.weight)
            self.modulation.bias.data = torch.tensor([0.0, 0.0, 1.0]).repeat_interleave(width)
        else:
            self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, adarms_condition: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if adarms_condition is None:
            return F.rms_norm(x, x.shape[-1:], 1 + self.weight, eps=1e-6), None
        scale, shift, gate = self.modulation(adarms_condition).float().chunk(3, dim=-1)
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift, gate


def add_residual(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return x + branch if gate is None else x + gate * branch


class Block(nn.Module):
    """One transformer layer of one expert: attention, and then a gated MLP."""

    def __init__(self, config: Config, width: int, mlp_width: int, adaptive: bool) -> None:
        super().__init__()
        self.head_count = config.head_count
        self.head_dim = config.head_dim
        self.attention_norm = RMSNorm(width, adaptive)
        self.mlp_norm = RMSNorm(width, adaptive)
        self.qkv_proj = nn.Linear(width, (config.head_count + 2) * config.head_dim, bias=False)
        self.out_proj = nn.Linear(config.head_count * config.head_dim, width, bias=False)
        self.gate_proj = nn.Linear(width, mlp_width, bias=False)
        self.up_proj = nn.Linear(width, mlp_width, bias=False)
        self.down_proj = nn.Linear(mlp_width, width, bias=False)
        self.activation = nn.GELU(config.gelu_approximation)

    def compute_qkv(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens (B, T, W) to queries (B, T, heads, D), and keys and values (B, T, D)."""
        qk_width = (self.head_count + 1) * self.head_dim
        qk, v = self.qkv_proj(x).split_with_sizes([qk_width, self.head_dim], dim=2)
        qk = apply_rope(qk.view(*x.shape[:2], -1, self.head_dim), rope)
        q, k = qk.split_with_sizes([self.head_count, 1], dim=2)
        return q, k.squeeze(2), v

    def forward(
        self,
        x: Tensor,  # (B, T, W)
        attention_bias: Tensor,  # (B, T*heads, keys)
        rope: Tensor,
        adarms_condition: Tensor | None = None,
        cached: KeyValue | None = None,  # of earlier tokens, which x also attends to
    ) -> tuple[Tensor, KeyValue]:
        normed, gate = self.attention_norm(x, adarms_condition)
        q, k, v = self.compute_qkv(normed, rope)
        if cached is not None:  # the only path from the VLM to the action expert
            prefix_k, prefix_v = cached
            k = torch.cat([prefix_k, k], dim=1)
            v = torch.cat([prefix_v, v], dim=1)
        x = add_residual(x, self.out_proj(compute_attention(q, k, v, attention_bias)), gate)

        normed, gate = self.mlp_norm(x, adarms_condition)
        hidden = self.activation(self.gate_proj(normed)) * self.up_proj(normed)
        return add_residual(x, self.down_proj(hidden), gate), (k, v)


# ---- The model -----------------------------------------------------------------------------------


class Observation(NamedTuple):
    """The normalized inputs."""

    images: Tensor  # (B, C, size, size, 3)
    tokens: Tensor  # (B, L)
    state: Tensor  # (B, S)


class KVCache(NamedTuple):
    """All that the action expert needs of the prefix. None of it depends on x_t or t."""

    layers: list[KeyValue]
    attention_bias: Tensor  # the suffix's rows of the mask
    rope: Tensor  # at the suffix's positions

    def repeat(self, count: int) -> KVCache:
        """For `count` noise samples of each observation."""
        repeat = partial(torch.repeat_interleave, repeats=count, dim=0)
        layers = [(repeat(k), repeat(v)) for k, v in self.layers]
        return KVCache(layers, repeat(self.attention_bias), repeat(self.rope))


class Pi0(nn.Module):
    """calibrate() it, minimize what forward() returns, and then sample()."""

    # The command sets these two. Your own training loop needs neither.
    metadata: DatasetMetadata | None = None  # the training data's names, rate and ranges
    action_transform: DeltaActions | None = None  # absolute actions to deltas from a reference

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.pi05 = config.variant == "pi05"
        self.has_state_token = config.state_size > 0 and not self.pi05
        self.has_state_bins = config.state_size > 0 and self.pi05
        self.pixel_normalizer = Normalizer(3)
        self.state_normalizer = Normalizer(config.state_size)
        self.action_normalizer = Normalizer(config.action_size)

        # The prefix's embeddings.
        vlm_width = config.vlm_width
        expert_width = config.action_expert_width
        self.image_encoder = ImageEncoder(config.image_grid_size, vlm_width)
        image_token_count = config.camera_count * config.image_grid_size**2
        self.image_position_embedding = make_position_embedding(image_token_count, vlm_width)
        self.token_embedding = nn.Embedding(len(config.vocabulary) + 1, vlm_width)
        if self.has_state_bins:
            self.state_proj = nn.Linear(STATE_BIN_FEATURES, vlm_width)
            self.state_position_embedding = make_position_embedding(config.state_size, vlm_width)

        # The suffix's embeddings.
        if self.has_state_token:
            self.state_proj = nn.Linear(config.state_size, expert_width)
        self.action_in_proj = nn.Linear(config.action_size, expert_width)
        self.time_mlp = nn.Sequential(
            nn.Linear(expert_width if self.pi05 else 2 * expert_width, expert_width),
            nn.SiLU(),
            nn.Linear(expert_width, expert_width),
        )

        # The two experts.
        self.vlm = nn.ModuleList()
        self.action_expert = nn.ModuleList()
        for _ in range(config.depth):
            self.vlm.append(Block(config, vlm_width, config.mlp_widths[0], adaptive=False))
            self.action_expert.append(Block(config, expert_width, config.mlp_widths[1], self.pi05))
        self.final_norm = RMSNorm(expert_width, adaptive=self.pi05)
        self.action_out_proj = nn.Linear(expert_width, config.action_size)

    def get_hidden_matrices(self) -> list[Tensor]:
        """The weights that the Muon optimizer trains. AdamW trains the rest."""
        weights = [*self.vlm.parameters(), *self.action_expert.parameters()]
        matrices = [weight for weight in weights if weight.ndim == 2]
        return [*self.image_encoder.get_hidden_matrices(), *matrices]

    def embed_prefix(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The VLM's tokens (B, P, W): images, π0.5's state and the prompt. And their mask."""
        prompt = self.token_embedding(observation.tokens)  # (B, L, W)
        prompt_mask = observation.tokens != PADDING_ID
        parts = []
        if self.config.camera_count:  # unlike SigLIP, our encoder is told what to look for
            pooled_prompt = (prompt * prompt_mask[..., None]).sum(1)
            pooled_prompt = pooled_prompt.repeat_interleave(self.config.camera_count, 0)
            image_tokens = self.image_encoder(observation.images.flatten(0, 1), pooled_prompt)
            image_tokens = image_tokens.reshape(-1, *self.image_position_embedding.shape)
            parts.append(image_tokens + self.image_position_embedding)
        if self.has_state_bins:
            bins = ((observation.state + 1) / 2 * STATE_BIN_COUNT).floor()
            bins = bins.clamp(0, STATE_BIN_COUNT - 1)
            # A pretrained VLM knows that 127 is near 128. Ours gets that from smooth features.
            features = embed_sinusoidal(bins, STATE_BIN_FEATURES, min_period=64, max_period=1024)
            parts.append(self.state_proj(features) + self.state_position_embedding)
        prefix = torch.cat([*parts, prompt], dim=1)
        return prefix, F.pad(prompt_mask, (sum(part.shape[1] for part in parts), 0), value=True)

    def embed_suffix(self, state: Tensor, x_t: Tensor, t: Tensor) -> tuple[Tensor, Tensor | None]:
        """The action expert's tokens, and in π0.5 the adaRMS condition (B, 1, W)."""
        suffix = self.action_in_proj(x_t).float()  # under autocast, residuals stay in float32
        width = self.config.action_expert_width
        openpi_time = 1 - t[:, None]
        time_embedding = embed_sinusoidal(openpi_time, width, min_period=4e-3, max_period=4)
        if self.pi05:
            return suffix, F.silu(self.time_mlp(time_embedding))
        # π0 mixes the time into each action token, and puts a state token before them.
        suffix = torch.cat([suffix, time_embedding.expand_as(suffix)], dim=-1)
        suffix = self.time_mlp(suffix).float()
        if self.has_state_token:
            suffix = torch.cat([self.state_proj(state)[:, None], suffix], dim=1)
        return suffix, None

    def make_mask_and_rope(self, prefix_mask: Tensor) -> tuple[Tensor, Tensor]:
        """The attention mask (B, T, T) and RoPE of the whole sequence: prefix, state, actions."""
        state_block = [1] if self.has_state_token else []
        suffix_blocks = state_block + [2] * self.config.action_horizon
        block_indices = torch.tensor(suffix_blocks, device=prefix_mask.device)
        block_indices = F.pad(block_indices, (prefix_mask.shape[1], 0), value=0)
        token_mask = F.pad(prefix_mask, (0, len(suffix_blocks)), value=True)
        rope = compute_rope(token_mask, self.config.head_dim)
        return make_attention_mask(token_mask, block_indices), rope

    def compute_kv_cache(self, prefix: Tensor, prefix_mask: Tensor) -> KVCache:
        """Run the VLM, and keep each layer's keys and values. Its output itself is not used."""
        mask, rope = self.make_mask_and_rope(prefix_mask)
        bias = torch.where(mask, 0.0, -1e9).repeat_interleave(self.config.head_count, 1)
        length = prefix.shape[1]
        row_count = length * self.config.head_count  # the bias has a row for each token and head
        layers = []
        for block in self.vlm:
            prefix, key_value = block(prefix, bias[:, :row_count, :length], rope[:, :length])
            layers.append(key_value)
        return KVCache(layers, bias[:, row_count:], rope[:, length:])

    def predict_velocity(
        self, observation: Observation, x_t: Tensor, t: Tensor, kv_cache: KVCache | None = None
    ) -> Tensor:
        """The velocity (B, H, A) of noisy actions x_t: the forward pass of training and sampling.

        The prefix never attends to the suffix. So running the VLM and then the action expert equals
        the paper's joint attention, and a `kv_cache` saves running the VLM again.
        """
        if kv_cache is None:
            kv_cache = self.compute_kv_cache(*self.embed_prefix(observation))
        suffix, condition = self.embed_suffix(observation.state, x_t, t)
        for block, cached in zip(self.action_expert, kv_cache.layers, strict=True):
            suffix, _ = block(suffix, kv_cache.attention_bias, kv_cache.rope, condition, cached)
        action_tokens, _ = self.final_norm(suffix[:, -self.config.action_horizon :], condition)
        return self.action_out_proj(action_tokens).float()

    def compute_loss(
        self,
        observation: Observation,
        actions: Tensor,  # (B, H, A), normalized
        action_mask: Tensor,  # (B, H): False past the end of an episode
        noise: Tensor,  # (B, K, H, A): K noise samples share one pass of the VLM
        t: Tensor,  # (B, K)
    ) -> Tensor:
        """The flow matching loss."""
        count = t.shape[1]
        kv_cache = self.compute_kv_cache(*self.embed_prefix(observation)).repeat(count)
        observation = observation._replace(state=observation.state.repeat_interleave(count, 0))
        velocity = partial(self.predict_velocity, observation, kv_cache=kv_cache)
        actions = actions.repeat_interleave(count, 0)  # (B*K, H, A)
        mask = action_mask.repeat_interleave(count, 0)[..., None]
        return flow.compute_flow_loss(velocity, actions, noise.flatten(0, 1), t.flatten(), mask)

    def sample_actions(
        self,
        observation: Observation,
        noise: Tensor,  # (B, H, A)
        integrate: flow.Integrator = flow.integrate_euler,
    ) -> Tensor:
        """Normalized actions (B, H, A). The VLM runs once, and the action expert at each step."""
        kv_cache = self.compute_kv_cache(*self.embed_prefix(observation))
        velocity = partial(self.predict_velocity, observation, kv_cache=kv_cache)
        return integrate(velocity, noise, self.config.num_inference_steps)

    # ---- The same in the data's units. openpi has this part in transforms.py. --------------------

    def check_shapes(self, **tensors: Tensor) -> None:
        """Raise InputError, naming the argument and the config field, for a wrong shape."""
        axes = {
            "images": "B camera_count image_size image_size 3",
            "tokens": "B L",
            "state": "B state_size" if self.config.state_size else "B S",
            "actions": "B action_horizon action_size",
            "action_mask": "B action_horizon",
            "noise": "B action_horizon action_size",
        }
        if self.action_transform:
            axes["state"] = f"B {self.action_transform.input_dim}"
        for name, tensor in tensors.items():
            check_shape(name, tensor, axes[name], self.config, B=tensors["state"].shape[0])

    def normalize_observation(self, images: Tensor, tokens: Tensor, state: Tensor) -> Observation:
        tokens = tokens[:, : self.config.max_prompt_length]
        state = state[:, : self.config.state_size]  # DeltaActions may append its reference
        return Observation(self.pixel_normalizer(images), tokens, self.state_normalizer(state))

    def normalize_actions(self, actions: Tensor, state: Tensor) -> Tensor:
        if self.action_transform:
            actions = self.action_transform.to_delta(actions, state)
        return self.action_normalizer(actions)

    def unnormalize_actions(self, actions: Tensor, state: Tensor) -> Tensor:
        actions = self.action_normalizer.unnormalize(actions)
        if self.action_transform:
            actions = self.action_transform.to_absolute(actions, state)
        return actions

    def calibrate(
        self, images: Tensor, state: Tensor, actions: Tensor, action_mask: Tensor
    ) -> None:
        """Fit the normalizers to training data: z-scores in π0, and quantiles in π0.5."""
        check_shape("images", images, "N camera_count image_size image_size 3", self.config)
        check_pixel_range("images", images)
        self.check_shapes(state=state, actions=actions, action_mask=action_mask)
        if self.action_transform:
            actions = self.action_transform.to_delta(actions, state)
        self.pixel_normalizer.fit(images, min_scale=MIN_PIXEL_SCALE)
        self.state_normalizer.fit(state[:, : self.config.state_size], quantiles=self.pi05)
        self.action_normalizer.fit(actions[action_mask], quantiles=self.pi05)

    def forward(
        self,
        images: Tensor,  # (B, C, size, size, 3), from 0 to 255
        tokens: Tensor,  # (B, L)
        state: Tensor,  # (B, S)
        actions: Tensor,  # (B, H, A)
        action_mask: Tensor,  # (B, H)
        noise: Tensor,  # (B, K, H, A)
        t: Tensor,  # (B, K)
    ) -> Tensor:
        """compute_loss() on raw values."""
        self.check_shapes(state=state, images=images, tokens=tokens)
        self.check_shapes(state=state, actions=actions, action_mask=action_mask)
        check_shape("noise", noise, "B K action_horizon action_size", self.config, B=len(state))
        check_shape("t", t, "B K", B=len(state), K=noise.shape[1])
        check_pixel_range("images", images)
        observation = self.normalize_observation(images, tokens, state)
        actions = self.normalize_actions(actions, state)
        return self.compute_loss(observation, actions, action_mask, noise, t)

    def sample(
        self,
        images: Tensor,  # (B, C, height, width, 3), of any size
        tokens: Tensor,
        state: Tensor,
        noise: Tensor,  # (B, H, A)
        integrate: flow.Integrator = flow.integrate_euler,
    ) -> Tensor:
        """sample_actions() on raw values: actions (B, H, A) in the data's units."""
        check_shape("images", images, "B camera_count height width 3", self.config)
        check_pixel_range("images", images)
        if self.config.camera_count:
            images = resize_with_pad(images.float(), self.config.image_size)
        self.check_shapes(state=state, tokens=tokens, noise=noise)
        observation = self.normalize_observation(images, tokens, state)
        return self.unnormalize_actions(self.sample_actions(observation, noise, integrate), state)

    # ==== The model ends here. What follows imports more, but only when it is called. =============

    def path(
        self, image: ImageSource, sentence: str, history: ArrayLike, seed: int = 0
    ) -> np.ndarray:
        """A driving model's next positions (H, 2) in m, after those in `history` (points, 2)."""
        import pi0_inference

        return pi0_inference.predict_trajectory(self, image, sentence, history, seed)


def load(name: str | Path = "pi0") -> Pi0:
    """A checkpoint file, or the shipped weights of that name."""
    import checkpoint
    from action_transforms import DeltaActions
    from dataset_metadata import DatasetMetadata

    saved = checkpoint.read_checkpoint(name, "Pi0")
    model = checkpoint.restore_model(saved, Pi0, Config)
    model.metadata = DatasetMetadata.from_fields(saved.metadata)
    if saved.action_transform:
        model.action_transform = DeltaActions(**saved.action_transform)
    return model


def train(model: Pi0, dataset: ChunkDataset, config: Pi0TrainConfig, run: Run) -> list[float]:
    """Fit a calibrated model. It ends with the exponential moving average of its weights."""
    import pi0_training
    import training

    sampler = pi0_training.BatchSampler(model, dataset, config)
    return training.fit(model, sampler, config, run, sampler.contents)


def main() -> None:
    import cli
    import dataset_loader
    import pi0_data
    import pi0_eval
    import pi0_training
    import runs
    import training

    with cli.handle_errors():
        args = pi0_data.parse_options(__doc__)
        pretrained = load(args.checkpoint or args.init) if args.checkpoint or args.init else None
        config = pi0_data.apply_options(pretrained.config if pretrained else Config(), args)
        request = pi0_data.make_request(args, config, pretrained)
        run = training.Run.from_args(args, config.variant, parallel=not args.checkpoint)
        split = pi0_data.load_split(request, args)

        torch.manual_seed(args.seed)
        model = pi0_data.prepare_model(Pi0, config, split, args, pretrained)
        if not args.checkpoint:
            losses = train(model, split.train, pi0_training.make_train_config(args, split), run)
            run.finish(losses, "flow matching loss")
        metrics = pi0_eval.evaluate_policy(model, split, args, run.output_directory)
        metrics |= dataset_loader.get_dataset_metrics(request, split)
        runs.report_metrics(run.output_directory, metrics)


if __name__ == "__main__":
    main()
