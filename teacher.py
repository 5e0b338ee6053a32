"""The teacher: a PPO policy that makes the simulated G1 track a reference motion.

It observes the next frames of the reference, and outputs a residual on the reference's joint
angles. It trains with action delay, sensor noise, pushes and randomized dynamics. PredActor later
learns from its rollouts, and needs no reference.

Run:     python teacher.py                  from scratch, or from the weights of --init
         python teacher.py --motions DIR    fine-tune the shipped teacher on your clips
         python teacher.py --evaluate       evaluate the shipped teacher, or --checkpoint
Paper:   PPO (Schulman et al., 2017); the tracking task follows DeepMimic (Peng et al., 2018).
Differs: a small MLP that tracks velocities, not a world position. The action noise follows a
         schedule, so there is no learned standard deviation and no entropy bonus.
Shapes:  B environments, F steps of a rollout, N = F B samples, A residual actions.
Needs:   teacher_eval.py, motion_files.py, training.py and what they need; data/teacher.pt.
"""

import argparse
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import checkpoint
import cli
import devices
import g1_model
import g1_state
import motion_files
import motions
import plots
import runs
import teacher_eval
import tracking
import training
from file_io import hash_arrays
from muon import Muon
from tracking import TrackingEnv


@dataclass(frozen=True)
class Config:
    hidden_dims: tuple[int, int] = (384, 192)
    # Residuals on the legs only; the other joints follow the reference. Noise on the arms would
    # swamp the legs' gradient, and with the waist the policy learns to balance by rocking.
    action_dim: int = 12


@dataclass(frozen=True)
class PPOConfig:
    max_iterations: int = 3000  # each is one rollout and one update
    num_envs: int = 256
    num_steps_per_env: int = 24  # in a rollout
    num_learning_epochs: int = 3  # passes over each rollout
    num_mini_batches: int = 3
    learning_rate: float = 4e-3  # at its peak
    gamma: float = 0.97  # the discount: a horizon of about 30 steps
    gae_lambda: float = 0.9  # 0 bootstraps from the next value; 1 uses the Monte Carlo return
    clip_param: float = 0.2  # epsilon: the probability ratio is clipped to 1 +- this
    max_grad_norm: float = 1.0  # of the actor and the critic, separately
    noise_std: tuple[float, float] = (0.7, 0.14)  # of the legs' actions: initial and final
    max_push_velocity: tuple[float, float] = (1.8, 2.9)  # m/s: initial and final
    unpushed_fraction: float = 0.375  # of the environments, in which the policy learns precision
    joint_error_weight: float = 0.0  # 1/rad: for poses so far off that the other rewards are flat
    coarse_physics_fraction: float = 0.6  # of the iterations use 10 ms steps: 1.5 times as fast


# A teacher that already walks needs a lower learning rate and less exploration.
WARM_START_CONFIG = PPOConfig(learning_rate=9e-4, noise_std=(0.3, 0.14))
FINE_TUNING_CONFIG = PPOConfig(
    max_iterations=500,
    learning_rate=7e-4,
    noise_std=(0.25, 0.14),
    max_push_velocity=(2, 2),
    joint_error_weight=15,
    coarse_physics_fraction=0,
)

# ---- The actor-critic ----------------------------------------------------------------------------


def make_mlp(hidden_dims: tuple[int, int], output_dim: int) -> nn.Sequential:
    first_dim, second_dim = hidden_dims
    return nn.Sequential(
        nn.Linear(tracking.OBSERVATION_DIM, first_dim),
        nn.SiLU(),
        nn.Linear(first_dim, second_dim),
        nn.SiLU(),
        nn.Linear(second_dim, output_dim),
    )


class Teacher(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.actor = make_mlp(config.hidden_dims, config.action_dim)
        self.critic = make_mlp(config.hidden_dims, 1)
        for weight in self.actor[-1].parameters():
            nn.init.zeros_(weight)  # a zero residual plays the reference unchanged

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """The action mean (B, A) and the value (B,)."""
        with devices.enable_mixed_precision(observations.device):
            return self.actor(observations).float(), self.critic(observations).float()[:, 0]

    @torch.no_grad()
    def select_action(self, env: TrackingEnv) -> np.ndarray:
        """The deterministic policy: the reference plus the mean residual, (B, 29)."""
        action_mean = self.actor(torch.from_numpy(env.compute_observations()))
        return env.compute_action(action_mean.numpy())

    def get_hidden_matrices(self) -> list[Tensor]:
        """The weights that Muon trains: all matrices but the output layers'."""
        names = ["actor.0", "actor.2", "critic.0", "critic.2"]
        return [self.get_parameter(f"{name}.weight") for name in names]


# ---- Collecting a rollout ------------------------------------------------------------------------


class Rollout(NamedTuple):
    observations: Tensor  # (N, 205)
    actions: Tensor  # (N, A): the sampled residuals
    old_log_probs: Tensor  # (N,): of those actions, under the policy that sampled them
    advantages: Tensor  # (N,)
    returns: Tensor  # (N,): the critic's targets


def compute_log_prob(actions: Tensor, action_mean: Tensor, action_std: Tensor) -> Tensor:
    """The Gaussian log density, less a constant that cancels in the probability ratio."""
    return -0.5 * ((actions - action_mean) / action_std).square().sum(-1)


def compute_advantages(
    rewards: Tensor, values: Tensor, terminated: Tensor, truncated: Tensor, config: PPOConfig
) -> Tensor:
    """Generalized advantage estimation (GAE). `values` is (F + 1, B), and the rest are (F, B)."""
    advantages = torch.zeros_like(values)
    for t in reversed(range(len(rewards))):
        # On truncation, bootstrap from values[t]: values[t + 1] belongs to the next episode.
        next_value = torch.where(truncated[t], values[t], values[t + 1])
        next_value = torch.where(terminated[t], 0, next_value)
        # Rewards are scaled by 1 - gamma, so that a value has the size of one reward.
        td_error = (1 - config.gamma) * rewards[t] + config.gamma * next_value - values[t]
        next_advantage = torch.where(terminated[t] | truncated[t], 0, advantages[t + 1])
        advantages[t] = td_error + config.gamma * config.gae_lambda * next_advantage
    return advantages[:-1]


@torch.no_grad()
def collect_rollout(
    teacher: Teacher,
    env: TrackingEnv,
    action_std: Tensor,
    config: PPOConfig,
    rng: np.random.Generator,
) -> tuple[Rollout, dict[str, float]]:
    """Run the stochastic policy for num_steps_per_env steps. Also returns statistics to log."""
    device = action_std.device

    def observe_with_noise() -> Tensor:
        unit_noise = rng.uniform(-1, 1, (env.num_envs, g1_state.OBSERVATION_DIM))
        observations = env.compute_observations(g1_state.SENSOR_NOISE * unit_noise)
        return torch.from_numpy(observations).to(device)

    policy_outputs = []
    env_outputs = []
    for _ in range(config.num_steps_per_env):
        observation = observe_with_noise()
        action_mean, value = teacher(observation)
        action = action_mean + action_std * torch.randn(action_mean.shape).to(device)
        log_prob = compute_log_prob(action, action_mean, action_std)
        policy_outputs.append((observation, action, log_prob, value))
        env_outputs.append(env.step(action.cpu().numpy(), rng))
    observations, actions, log_probs, values = map(torch.stack, zip(*policy_outputs, strict=True))
    rewards, terminated, truncated = map(np.stack, zip(*env_outputs, strict=True))

    _, last_value = teacher(observe_with_noise())
    advantages = compute_advantages(
        torch.from_numpy(rewards).float(),
        torch.cat([values, last_value[None]]).cpu(),
        torch.from_numpy(terminated),
        torch.from_numpy(truncated),
        config,
    ).to(device)
    returns = advantages + values
    # Falls dominate the variance, so the unpushed environments are normalized separately.
    unpushed_count = count_unpushed_envs(config)
    for group in (advantages[:, :unpushed_count], advantages[:, unpushed_count:]):
        group[:] = (group - group.mean()) / group.std()

    columns = (observations, actions, log_probs, advantages, returns)
    statistics = {
        "reward": rewards.mean(),
        "terminations_per_second": terminated.mean() * g1_state.CONTROL_RATE,
    }
    return Rollout(*(column.flatten(0, 1) for column in columns)), statistics


def count_unpushed_envs(config: PPOConfig) -> int:
    """This many environments, the first ones, are never pushed."""
    return round(config.unpushed_fraction * config.num_envs)


# ---- Updating the policy -------------------------------------------------------------------------

MAX_LOG_RATIO = 2  # a mirrored action may be far more probable than the one that was sampled


def compute_surrogate_loss(ratio: Tensor, advantages: Tensor, clip_param: float) -> Tensor:
    """PPO's clipped objective, negated. It gives no gradient to move `ratio` further from 1."""
    clipped_ratio = ratio.clamp(1 - clip_param, 1 + clip_param)
    return -torch.min(ratio * advantages, clipped_ratio * advantages).mean()


def update_policy(
    teacher: Teacher,
    rollout: Rollout,
    action_std: Tensor,
    config: PPOConfig,
    optimizers: Sequence[torch.optim.Optimizer],
) -> None:
    """PPO's update, with symmetry augmentation: each sample is mirrored in every other epoch."""
    mirrored_observations = tracking.OBSERVATION_MIRROR.apply(rollout.observations)
    mirrored_actions = tracking.JOINT_MIRROR.truncate(len(action_std)).apply(rollout.actions)
    observations = torch.stack([rollout.observations, mirrored_observations])  # (2, N, 205)
    actions = torch.stack([rollout.actions, mirrored_actions])  # (2, N, A)

    for epoch in range(config.num_learning_epochs):
        for indices in torch.randperm(len(rollout.returns)).chunk(config.num_mini_batches):
            sides = (indices + epoch) % 2
            action_mean, values = teacher(observations[sides, indices])
            log_probs = compute_log_prob(actions[sides, indices], action_mean, action_std)
            ratio = (log_probs - rollout.old_log_probs[indices]).clamp(max=MAX_LOG_RATIO).exp()

            advantages = rollout.advantages[indices]
            surrogate_loss = compute_surrogate_loss(ratio, advantages, config.clip_param)
            value_loss = (values - rollout.returns[indices]).square().mean()
            teacher.zero_grad()
            (surrogate_loss + value_loss).backward()
            for network in (teacher.actor, teacher.critic):
                nn.utils.clip_grad_norm_(network.parameters(), config.max_grad_norm)
            for optimizer in optimizers:
                optimizer.step()


# ---- Training ------------------------------------------------------------------------------------

NOISE_SCALE_BY_JOINT = [1.0] * 12 + [0.6] * 3 + [0.4] * 14  # legs, waist, arms
PUSH_RAMP_FRACTION = 0.3  # of the iterations, until max_push_velocity has its final value
COARSE_DECIMATION = 2
WARMUP_ITERATIONS = 10
LEARNING_RATE_DECAY = 0.95  # it falls linearly by this fraction
MUON_MOMENTUM = 0.8  # lower than usual, since on-policy data changes quickly
MUON_WEIGHT_DECAY = 0.01


def get_action_std(config: PPOConfig, progress: float, action_dim: int) -> Tensor:
    """(A,). It decays exponentially as `progress` goes from 0 to 1."""
    initial_std, final_std = config.noise_std
    leg_std = initial_std * (final_std / initial_std) ** progress
    return torch.tensor(NOISE_SCALE_BY_JOINT[:action_dim]) * leg_std


def update_curriculum(env: TrackingEnv, config: PPOConfig, progress: float) -> None:
    """Stronger pushes, then finer physics and the bonus rewards, as `progress` goes from 0 to 1."""
    push_velocity = np.interp(progress, (0, PUSH_RAMP_FRACTION), config.max_push_velocity)
    env.max_push_velocity[count_unpushed_envs(config) :] = push_velocity
    is_coarse = progress < config.coarse_physics_fraction
    env.robots.set_decimation(COARSE_DECIMATION if is_coarse else g1_model.DECIMATION)
    env.bonus_enabled = not is_coarse  # any earlier, the bonus keeps it from learning to balance


def train(
    teacher: Teacher, clips: list[motions.Clip], config: PPOConfig, run: training.Run
) -> list[float]:
    """Alternate rollouts and updates. Returns each iteration's mean reward."""
    rng = np.random.default_rng(run.seed)
    env = TrackingEnv(motions.MotionLibrary(clips), config.num_envs, feet_only=True)
    env.joint_error_weight = config.joint_error_weight
    env.robots.randomize_dynamics(rng)
    env.reset_to_random_frames(np.arange(config.num_envs), rng)

    device = devices.select_device(run.device)
    matrices = teacher.to(device).get_hidden_matrices()
    other_weights = [weight for weight in teacher.parameters() if weight not in set(matrices)]
    muon = Muon(matrices, weight_decay=MUON_WEIGHT_DECAY, momentum=MUON_MOMENTUM)
    adam = torch.optim.Adam(other_weights, fused=True)

    mean_rewards = torch.zeros(config.max_iterations)
    state: training.TrainingState = {
        "muon": muon,
        "adam": adam,
        "env": env,
        "rewards": mean_rewards,
    }
    settings = asdict(config) | {"data": hash_arrays(clip.qpos for clip in clips)}
    iterations = training.iterate_resumable_steps(
        run, teacher, config.max_iterations, settings, state
    )
    with closing(training.ProgressBar(config.max_iterations)) as progress_bar:
        for iteration in iterations:
            progress = iteration / config.max_iterations
            update_curriculum(env, config, progress)
            action_std = get_action_std(config, progress, teacher.config.action_dim).to(device)
            scale = min((iteration + 1) / WARMUP_ITERATIONS, 1 - LEARNING_RATE_DECAY * progress)
            for optimizer in (muon, adam):
                optimizer.param_groups[0]["lr"] = config.learning_rate * scale

            rng = np.random.default_rng([run.seed, iteration])  # the same after --resume
            rollout, statistics = collect_rollout(teacher, env, action_std, config, rng)
            update_policy(teacher, rollout, action_std, config, [muon, adam])
            mean_rewards[iteration] = statistics["reward"]
            progress_bar.update(iteration, **statistics)
    teacher.cpu()
    return mean_rewards.tolist()


# ---- Loading, and the command --------------------------------------------------------------------

MIN_ENV_COUNT = 8  # so that both groups of advantages have a standard deviation
MAX_ENV_COUNT = 65_536
CUSTOM_FRAME_FRACTION = 0.35  # of the training frames, with --motions
EVALUATION_CLIP_COUNT = 200
SMOKE_CLIP_COUNT = 8
SMOKE_ITERATIONS = 2


def load(name: str | Path = "teacher") -> Teacher:
    return checkpoint.load_model(name, Teacher, Config)


def load_warm_start(name: str | Path) -> Teacher:
    """A teacher with these weights and the default action_dim. Further outputs are dropped."""
    pretrained = load(name)
    teacher = Teacher(Config(pretrained.config.hidden_dims))
    state_dict = pretrained.state_dict()
    for key in ("actor.4.weight", "actor.4.bias"):
        state_dict[key] = state_dict[key][: teacher.config.action_dim]
    teacher.load_state_dict(state_dict)
    return teacher


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__, trains=True, smoke=True)
    motion_files.add_motion_options(parser)
    add = parser.add_argument
    add("--evaluate", action="store_true", help="evaluate a teacher, without training")
    add("--checkpoint", help="the teacher to evaluate or fine-tune (default: the shipped one)")
    add("--init", help="run the whole schedule, starting from these weights")
    add(
        "--robots",
        dest="num_envs",
        type=int,
        default=PPOConfig.num_envs,
        help="parallel environments (default: %(default)s); use more with many cores",
    )
    args = parser.parse_args()
    if not MIN_ENV_COUNT <= args.num_envs <= MAX_ENV_COUNT:
        parser.error(f"--robots must be {MIN_ENV_COUNT} to {MAX_ENV_COUNT}, got {args.num_envs}")
    if args.evaluate:
        training_options = "--steps --resume --device --init --robots"
        cli.reject_unused_options(args, training_options, "with --evaluate")
    if args.init:
        cli.reject_unused_options(args, "--checkpoint", "with --init")
    return args


@cli.handle_errors()
def main() -> None:
    args = parse_options()
    custom_clips = motion_files.load_custom_clips(args)
    torch.manual_seed(args.seed)
    if args.init:
        teacher = load_warm_start(args.init)
        config = WARM_START_CONFIG
    elif custom_clips or args.evaluate or args.checkpoint:
        teacher = load(args.checkpoint or "teacher")
        config = FINE_TUNING_CONFIG
    else:
        teacher = Teacher(Config())
        config = PPOConfig()
    run = training.Run.from_args(args, "teacher")

    metrics: dict[str, object] = {}
    if not args.evaluate:
        iterations = args.steps or (SMOKE_ITERATIONS if args.smoke else config.max_iterations)
        config = replace(config, max_iterations=iterations, num_envs=args.num_envs)
        clips = motions.make_training_clips(custom_clips, args.smoke, CUSTOM_FRAME_FRACTION)
        mean_rewards = train(teacher, clips, config, run)
        plots.plot_training_curve(run.output_directory / "reward.png", mean_rewards, "mean reward")
        metrics["control_steps"] = iterations * config.num_envs * config.num_steps_per_env

    clip_count = SMOKE_CLIP_COUNT if args.smoke else EVALUATION_CLIP_COUNT
    policy = teacher.select_action
    metrics |= teacher_eval.evaluate_policy(policy, custom_clips, clip_count, args.seed)
    runs.report_metrics(run.output_directory, metrics)


if __name__ == "__main__":
    main()
