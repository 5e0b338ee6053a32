"""PredActor: one diffusion model predicts a humanoid's next states and actions together.

Only the first action is executed, with no tracking controller. The predicted states exist to be
steered: guidance moves them while they are denoised, and the actions, which attend to them, follow.

Run:     python predactor_mini.py [--data DIR] [--encoder FILE] [--dagger N] [--unconditional]
Paper:   PredActor (Predictive Action Diffusion), after its manual.
Differs: 10 tokens of four future steps each, where the original has 40 of one step; the history is
         added to the tokens, not cross-attended; no base velocity; 2 DDIM steps; generated motions.
Shapes:  B batch, H predicted steps, S state dimensions, A action dimensions, K targets, T tokens,
         W width, D head dimension.
Needs:   torch, numpy; ddim.py, guidance.py, preprocess.py; g1_commands.py and what it needs.
Command: predactor_data.py and what it needs; data/predactor.pt.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

import ddim
import g1_control
import guidance
from errors import InputError, require_finite
from g1_commands import CommandState
from preprocess import Normalizer, check_shape
from text_encoder import DEFAULT_SENTENCE_ENCODER, LATENT_DIM, TextEncoder

TEXT_FEATURE_DIM = 32  # a few dozen captions need far fewer than the latent's 512
TEXT_SCALE = 8  # the entries of a unit latent are tiny beside z-scored observations
TIMESTEP_FREQUENCY_COUNT = 8
TIMESTEP_BASE_FREQUENCY = 1.5  # rad: just under a quarter turn over the timesteps 0 to 1
POSITION_INIT_STD = 0.3  # large enough to distinguish tokens of pure noise from the start
MASKED_LOGIT = -1e4  # zero after the softmax, and finite in float16

ACTION_LOSS_WEIGHT = 40  # actions keep the balance, and their errors are far below the states'
ACTION_HUBER_DELTA = 0.25  # under a squared error, the steps after a push would dominate
ACTION_STEP_DECAY = 0.5  # only the first action is executed, so each later one counts half as much
MIN_ACTION_STEP_WEIGHT = 0.01  # but all are trained, since the next DDIM step takes them as input
ESTIMATE_LOSS_WEIGHT = 0.1  # on the current velocity and height, which the Controller feeds back


@dataclass(frozen=True)
class Config:
    """The dimensions and indices are the G1's. Change them for another robot."""

    phrases: tuple[str, ...] = ("stand",)  # this field and the next two define the text encoder
    sentence_encoder: str = DEFAULT_SENTENCE_ENCODER
    sentence_dim: int = 384
    conditional: bool = True  # False is the baseline that ignores text

    observation_dim: int = 96
    state_dim: int = 188  # S
    action_dim: int = 29  # A
    masked_observation_indices: tuple[int, ...] = (61, 62, 63)  # base velocity: a G1 has no sensor
    guided_state_indices: tuple[int, ...] = (0, 1, 3, 4)  # K: forward, lateral, yaw rate, height
    n_obs_steps: int = 4  # observations in the history
    action_horizon: int = 20  # H
    estimated_step_count: int = 4  # these first states estimate the motion, and the rest plan it

    token_count: int = 5  # for the states, and as many for the actions: T is twice this
    width: int = 128  # W
    history_width: int = 512
    depth: int = 2
    head_count: int = 4
    num_inference_steps: int = 2

    def __post_init__(self) -> None:
        if self.token_count < 2 or self.action_horizon % self.token_count:
            horizon = f"action_horizon={self.action_horizon}"
            raise InputError(f"token_count={self.token_count} must be over 1, and divide {horizon}")
        if self.width % self.head_count:
            raise InputError(f"head_count={self.head_count} must divide width={self.width}")
        for name, limit in [
            ("estimated_step_count", "action_horizon"),
            ("masked_observation_indices", "observation_dim"),
            ("guided_state_indices", "state_dim"),
        ]:
            indices, length = getattr(self, name), getattr(self, limit)
            if not np.isin(indices, range(length)).all():
                raise InputError(f"{name}={indices} must be 0 or more, and below {limit}={length}")


class Block(nn.Module):
    """A pre-norm transformer block over the state tokens, followed by the action tokens.

    attends to  states  actions
    states        yes     no      The states do not depend on the actions,
    actions       yes     yes     so moving the states is a way to command the actions.
    """

    attention_bias: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.head_count = config.head_count
        self.attention_norm = nn.LayerNorm(width)
        self.qkv_proj = nn.Linear(width, 3 * width)
        self.out_proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.ReLU(inplace=True),
            nn.Linear(2 * width, width),
        )
        bias = torch.zeros(2 * config.token_count, 2 * config.token_count)
        bias[: config.token_count, config.token_count :] = MASKED_LOGIT  # the "no" above
        self.register_buffer("attention_bias", bias, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = tokens.flatten(0, 1)  # (B T, W): on matrices, ONNX fuses each product with its bias
        qkv = self.qkv_proj(self.attention_norm(x))
        heads = qkv.view(*tokens.shape[:2], 3 * self.head_count, -1).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)  # each (B, heads, T, D)
        logits = query @ key.mT * query.shape[-1] ** -0.5 + self.attention_bias
        attention_output = (logits.softmax(-1) @ value).transpose(1, 2).reshape(x.shape)
        x = x + self.out_proj(attention_output)
        x = x + self.mlp(x)
        return x.view(tokens.shape)


class PredActor(nn.Module):
    """A denoiser of states and actions. forward() is its loss, and sample() its inference."""

    observation_mask: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.metadata = g1_control.ControlConfig()  # saved with the weights, for the Controller
        self.text_encoder = TextEncoder(
            config.phrases, config.sentence_encoder, config.sentence_dim
        ).requires_grad_(False)
        self.observation_normalizer = Normalizer(config.observation_dim)
        self.state_normalizer = Normalizer(config.state_dim)
        self.action_normalizer = Normalizer(config.action_dim)
        mask = torch.ones(config.observation_dim)
        mask[list(config.masked_observation_indices)] = 0
        self.register_buffer("observation_mask", mask, persistent=False)

        # The condition is encoded once for all DDIM steps, so width costs little here.
        width = config.width
        condition_dim = config.n_obs_steps * config.observation_dim + TEXT_FEATURE_DIM
        self.text_proj = nn.Linear(LATENT_DIM, TEXT_FEATURE_DIM, bias=False)
        self.condition_mlp = nn.Sequential(
            nn.Linear(condition_dim, config.history_width),
            nn.SiLU(),
            nn.Linear(config.history_width, config.history_width),
            nn.SiLU(),
            nn.Linear(config.history_width, 3 * width),
        )

        steps_per_token = config.action_horizon // config.token_count
        self.timestep_proj = nn.Linear(2 * TIMESTEP_FREQUENCY_COUNT, width)
        self.state_in_proj = nn.Linear(steps_per_token * config.state_dim, width)
        self.action_in_proj = nn.Linear(steps_per_token * config.action_dim, width)
        positions = POSITION_INIT_STD * torch.randn(2 * config.token_count, width)
        self.position_embedding = nn.Parameter(positions)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.depth)))
        self.state_out_proj = nn.Linear(width, steps_per_token * config.state_dim)
        self.action_out_proj = nn.Linear(width, steps_per_token * config.action_dim)

    def get_hidden_matrices(self) -> list[Tensor]:
        """The weights that the Muon optimizer trains."""
        weights = [*self.condition_mlp.parameters(), *self.blocks.parameters()]
        return [weight for weight in weights if weight.ndim == 2]

    def check_inputs(self, history: Tensor, text: Tensor, noise: Tensor, **others: Tensor) -> None:
        """Raise InputError for a shape that does not match the config."""
        config = self.config
        axes = {
            "history": "B n_obs_steps observation_dim",
            "text": f"B {LATENT_DIM}",
            "states": "B action_horizon state_dim",
            "actions": "B action_horizon action_dim",
            "timesteps": "B 2",
            "noise": "B action_horizon config.state_dim+config.action_dim",
            "guidance_scale": "B",
            "targets": "B len(config.guided_state_indices)",
            "gains": "B len(config.guided_state_indices)",
        }
        lengths = {
            "B": len(history),
            "config.state_dim+config.action_dim": config.state_dim + config.action_dim,
            "len(config.guided_state_indices)": len(config.guided_state_indices),
        }
        for name, tensor in {"history": history, "text": text, "noise": noise, **others}.items():
            check_shape(name, tensor, axes[name], config, **lengths)

    def encode_condition(self, history: Tensor, text: Tensor) -> Tensor:
        """What is added to the tokens (B, T, W), from raw observations and a text latent."""
        observations = self.observation_normalizer(history) * self.observation_mask
        text_features = self.text_proj(TEXT_SCALE * text)
        condition = self.condition_mlp(torch.cat([observations.flatten(1), text_features], dim=1))
        # Three vectors: for the state tokens, the executed action's token, and the other actions'.
        token_count = self.config.token_count
        group_indices = [0] * token_count + [1] + [2] * (token_count - 1)
        return condition.unflatten(1, (3, -1))[:, group_indices] + self.position_embedding

    def embed_trajectory(self, states: Tensor, actions: Tensor, timesteps: Tensor) -> Tensor:
        """Tokens (B, T, W) of noisy states and actions, which have a timestep each: (B, 2)."""
        config = self.config
        harmonics = torch.arange(1, TIMESTEP_FREQUENCY_COUNT + 1, device=timesteps.device)
        angles = timesteps[..., None] * harmonics * TIMESTEP_BASE_FREQUENCY
        time = self.timestep_proj(torch.cat([angles.sin(), angles.cos()], dim=-1))  # (B, 2, W)

        # Zero the estimated steps. In training they are true, so actions would learn to rely on
        # them, but at inference they are only the model's own prediction.
        first_planned = config.estimated_step_count
        states = F.pad(states[:, first_planned:], (0, 0, first_planned, 0))
        # Concatenate consecutive steps: (B, H, S) becomes (B, token_count, steps_per_token * S).
        states = states.unflatten(1, (config.token_count, -1)).flatten(2)
        actions = actions.unflatten(1, (config.token_count, -1)).flatten(2)
        state_tokens = self.state_in_proj(states) + time[:, :1]
        action_tokens = self.action_in_proj(actions) + time[:, 1:]
        return torch.cat([state_tokens, action_tokens], dim=1)

    def decode_trajectory(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted clean states (B, H, S) and actions (B, H, A), normalized."""
        config = self.config
        states = self.state_out_proj(tokens[:, : config.token_count])
        actions = self.action_out_proj(tokens[:, config.token_count :])
        states = states.view(-1, config.action_horizon, config.state_dim)
        return states, actions.view(-1, config.action_horizon, config.action_dim)

    def forward(
        self,
        history: Tensor,  # (B, n_obs_steps, observation_dim)
        text: Tensor,  # (B, 512); zero in some samples, to train the unconditional model too
        states: Tensor,  # (B, H, S)
        actions: Tensor,  # (B, H, A)
        timesteps: Tensor,  # (B, 2), of the states and the actions: 0 is clean and 1 is noise
        noise: Tensor,  # (B, H, S + A)
    ) -> Tensor:
        """The training loss on raw values: add noise, and predict the clean sample."""
        config = self.config
        self.check_inputs(history, text, noise, states=states, actions=actions, timesteps=timesteps)
        states = self.state_normalizer(states)
        actions = self.action_normalizer(actions)
        state_noise, action_noise = noise.split([config.state_dim, config.action_dim], dim=2)
        noisy_states = ddim.add_noise(states, state_noise, timesteps[:, 0])
        noisy_actions = ddim.add_noise(actions, action_noise, timesteps[:, 1])

        tokens = self.embed_trajectory(noisy_states, noisy_actions, timesteps)
        tokens = self.blocks(tokens + self.encode_condition(history, text))
        predicted_states, predicted_actions = self.decode_trajectory(tokens)

        steps = torch.arange(config.action_horizon, device=actions.device)
        step_weights = ACTION_STEP_DECAY**steps + MIN_ACTION_STEP_WEIGHT  # (H,)
        errors = F.huber_loss(predicted_actions, actions, "none", ACTION_HUBER_DELTA)
        action_loss = (errors.mean((0, 2)) * step_weights).sum() / step_weights.sum()
        guided = list(config.guided_state_indices)
        estimate_loss = F.mse_loss(predicted_states[:, 0, guided], states[:, 0, guided])
        state_loss = F.mse_loss(predicted_states, states)
        return state_loss + ACTION_LOSS_WEIGHT * action_loss + ESTIMATE_LOSS_WEIGHT * estimate_loss

    def sample(
        self,
        history: Tensor,  # (B, n_obs_steps, observation_dim)
        text: Tensor,  # (B, 512)
        noise: Tensor,  # (B, H, S + A)
        guidance_scale: Tensor,  # (B,), of classifier-free guidance
        targets: Tensor,  # (B, K), for the states at config.guided_state_indices
        gains: Tensor,  # (B, K), of classifier guidance; 0 leaves that state unguided
        cost: guidance.Cost | None = None,  # any other objective, on states in SI units
    ) -> tuple[Tensor, Tensor]:
        """The action to execute (B, A) and the predicted states (B, H, S), unnormalized."""
        config = self.config
        state_dim = config.state_dim
        if not torch.compiler.is_exporting():
            guidance_inputs = {"guidance_scale": guidance_scale, "targets": targets, "gains": gains}
            self.check_inputs(history, text, noise, **guidance_inputs)

        # One batch holds both passes of classifier-free guidance: with the text, and without.
        no_text = torch.zeros_like(text)
        both_texts = torch.cat([text if config.conditional else no_text, no_text])
        condition = self.encode_condition(history.repeat(2, 1, 1), both_texts)  # (2 B, T, W)
        unconditional_tokens = []  # of each DDIM step

        def denoise(x: Tensor, timestep: Tensor) -> Tensor:
            """Classifier-free guidance (CFG): extrapolate from the unconditional prediction."""
            timesteps = timestep[:, None].expand(-1, 2)
            tokens = self.embed_trajectory(x[..., :state_dim], x[..., state_dim:], timesteps)
            tokens = self.blocks(torch.cat([tokens, tokens]) + condition)
            conditional, unconditional = tokens.unflatten(0, (2, -1))
            unconditional_tokens.append(unconditional)
            # Decoding is linear, so mixing the tokens equals mixing the outputs, at half the cost.
            scale = guidance_scale[:, None, None]
            mixed = guidance.apply_classifier_free_guidance(conditional, unconditional, scale)
            return torch.cat(self.decode_trajectory(mixed), dim=-1)

        normalizer = self.state_normalizer
        guided = list(config.guided_state_indices)
        normalized_targets = (targets - normalizer.center[guided]) / normalizer.scale[guided]
        step_sizes = 2 * gains / (1 + gains)  # below 2, from where gradient descent diverges

        def guide(clean: Tensor) -> Tensor:
            """Classifier guidance (CG): move the planned states down a cost's gradient."""
            estimate = clean[:, : config.estimated_step_count]
            plan = clean[:, config.estimated_step_count :]
            plan = guidance.apply_target_guidance(plan, normalized_targets, step_sizes, guided)
            if cost:
                states = normalizer.unnormalize(plan[..., :state_dim])
                plan[..., :state_dim] = normalizer(guidance.apply_cost_guidance(states, cost))
            return torch.cat([estimate, plan], dim=1)

        x = ddim.sample(denoise, noise, config.num_inference_steps, guide)
        states = x[..., :state_dim]
        if config.masked_observation_indices:
            # states[:, 0] replaces the missing sensor, so take it from a pass that neither text
            # nor guidance has biased: the first unconditional one.
            current_state = self.state_out_proj(unconditional_tokens[0][:, :1])[..., :state_dim]
            states = torch.cat([current_state, states[:, 1:]], dim=1)
        action = self.action_normalizer.unnormalize(x[:, 0, state_dim:])
        return action, normalizer.unnormalize(states)


# ==================================================================================================
# The model ends here. Below are the G1's controller, and the command that trains its policy.
# ==================================================================================================


class SamplingPolicy(Protocol):
    """A PredActor, or its ONNX export."""

    config: Config
    metadata: g1_control.ControlConfig
    text_encoder: TextEncoder

    @property
    def sample(self) -> Callable[..., tuple[Tensor, Tensor]]: ...


class Controller:
    """Runs a policy in closed loop on B G1 robots. Call it once per control step."""

    def __init__(
        self,
        policy: SamplingPolicy,
        env_count: int = 1,
        seed: int = 0,
        guidance_scale: float | None = None,
        guidance_gain: float = g1_control.DEFAULT_GUIDANCE_GAIN,
    ) -> None:
        if guidance_scale is None:
            guidance_scale = policy.metadata.guidance_scale
        g1_control.check_range("the CFG scale", guidance_scale, 0, g1_control.MAX_GUIDANCE_SCALE)
        g1_control.check_range("the guidance gain", guidance_gain, 0, guidance.MAX_GAIN)
        self.policy = policy
        self.env_count = env_count
        self.guidance_scale = guidance_scale
        self.guidance_gain = guidance_gain
        self.generator = torch.Generator().manual_seed(seed)
        self.commands = CommandState(policy.text_encoder, env_count)
        self.cost: guidance.Cost | None = None
        self.reset()

    def reset(self) -> None:
        """Clear the observation history and the integral term. The commands stay in force."""
        config = self.policy.config
        self.history: deque[np.ndarray] = deque(maxlen=config.n_obs_steps)
        self.integral = np.zeros_like(self.targets)
        self.predicted_states = np.zeros((self.env_count, config.action_horizon, config.state_dim))

    @property
    def targets(self) -> np.ndarray:
        """(B, 4), writable: forward and lateral velocity, yaw rate and height. NaN is unguided."""
        return self.commands.targets

    @targets.setter
    def targets(self, targets: ArrayLike) -> None:
        self.commands.targets[:] = targets

    @property
    def active_command(self) -> str:
        """What the first robot is doing, and what is pending."""
        return self.commands.format_command(0)

    def say(self, *commands: str) -> str:
        """Give one text command to all robots, or one to each. Returns the active command."""
        self.commands.set_commands(commands)
        return self.active_command

    def go_to(self, destinations: ArrayLike | None) -> None:
        """Walk to world positions (B, 2), and stand there. None cancels."""
        self.commands.set_destinations(destinations)

    def compute_guidance_inputs(self, observation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets and gains (B, 4) of classifier guidance, at this control step."""
        config = self.policy.config
        control = self.policy.metadata
        use_defaults = control.use_default_targets and config.conditional and self.cost is None
        targets = self.commands.get_targets(control.default_speeds if use_defaults else None)
        gains = np.where(np.isnan(targets), 0, self.guidance_gain)

        # Feed back a sensor where the policy has one, and otherwise the policy's own estimate.
        measured = self.predicted_states[:, 0, list(config.guided_state_indices)]
        sensed = g1_control.YAW if config.masked_observation_indices else g1_control.VELOCITY
        measured[:, sensed] = g1_control.compute_base_velocity(observation)[:, sensed]
        self.integral = g1_control.update_integral(self.integral, targets, measured, control)
        # A destination or a cost closes its own loop, which the integral would work against.
        self.integral[self.commands.has_destination | (self.cost is not None)] = 0
        self.integral[gains == 0] = 0
        return np.where(gains > 0, targets + self.integral, 0), gains

    @torch.no_grad()
    def __call__(self, observation: ArrayLike, qpos: ArrayLike | None = None) -> np.ndarray:
        """The actions (B, A). Only a destination needs `qpos`; the policy never sees it."""
        config = self.policy.config
        observation = require_finite("observation", observation).copy()
        if observation.shape != (self.env_count, config.observation_dim):
            raise InputError(
                f"observation has shape {observation.shape}; expected "
                f"(env_count={self.env_count}, config.observation_dim={config.observation_dim})"
            )
        g1_control.check_targets(self.targets)
        self.commands.follow_destinations(qpos)
        self.commands.advance_plans()

        targets, gains = self.compute_guidance_inputs(observation)
        copy_count = 1 if self.history else config.n_obs_steps  # the first one fills the history
        self.history.extend([observation] * copy_count)
        shape = self.env_count, config.action_horizon, config.state_dim + config.action_dim
        action, states = self.policy.sample(
            torch.from_numpy(np.stack(self.history, axis=1)),
            self.commands.get_latents(),
            torch.randn(shape, generator=self.generator),
            torch.full((self.env_count,), float(self.guidance_scale)),
            torch.from_numpy(targets).float(),
            torch.from_numpy(gains).float(),
            self.cost,
        )
        self.predicted_states = states.numpy()
        return action.numpy()


def load(name: str | Path = "predactor") -> PredActor:
    """A checkpoint file, or the shipped weights."""
    import checkpoint

    saved = checkpoint.read_checkpoint(name, "PredActor")
    policy = checkpoint.restore_model(saved, PredActor, Config)
    policy.metadata = g1_control.ControlConfig.from_dict(saved.metadata)
    return policy


def main() -> None:
    import checkpoint
    import cli
    import motion_clip
    import predactor_data
    import runs
    import training

    with cli.handle_errors():
        args = predactor_data.parse_options(__doc__)
        encoder = motion_clip.load(args.encoder)
        pretrained = load(args.init) if args.init else None
        parallel = bool(args.data) and not args.dagger  # collection runs in one process
        run = training.Run.from_args(args, "predactor", parallel)
        dataset = predactor_data.load_or_collect(args, run.output_directory, encoder)

        torch.manual_seed(args.seed)
        config = pretrained.config if pretrained else Config()
        text_fields = {key: getattr(encoder.config, key) for key in motion_clip.TEXT_CONFIG_FIELDS}
        conditional = config.conditional and not args.unconditional
        policy = PredActor(replace(config, **text_fields, conditional=conditional))
        dataset.fit_normalizers(policy)
        if pretrained:  # all of it but the text encoder, which must match this dataset's labels
            pretrained.text_encoder = encoder.text_encoder
            policy.load_state_dict(pretrained.state_dict())
            policy.metadata = pretrained.metadata
        policy.text_encoder.load_state_dict(encoder.text_encoder.state_dict())

        make_controller = partial(Controller, policy)  # for DAgger
        losses = predactor_data.train_policy(policy, dataset, make_controller, run, args)
        run.finish(losses, "training loss")
        path = run.output_directory / "weights.pt"
        checkpoint.save_checkpoint(path, policy, half=True)
        parameter_count = sum(p.numel() for p in policy.parameters() if p.requires_grad)
        metrics = {"parameters": parameter_count, "frames": len(dataset.records)}
        runs.report_metrics(run.output_directory, metrics | {"loss": float(np.mean(losses[-100:]))})
        print(f"Score it with: python sim_eval.py g1 --checkpoint {path}")


if __name__ == "__main__":
    main()
