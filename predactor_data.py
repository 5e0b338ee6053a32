"""From collected rollouts to a trained PredActor: text labels, augmented batches and DAgger.

Paper:  Ross et al., 2011 (DAgger).
Shapes: B batch, N records, H steps in a chunk, S state and A action dimensions.
Needs:  collect.py, motion_clip.py, training.py, g1_commands.py and what they need.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

import cli
import collect
import motions
import runs
import training
from captions import CAPTIONS, GAITS, WALKING_GAITS, split_caption
from errors import InputError
from g1_commands import CommandState
from g1_state import JOINT_COUNT, LAST_ACTION, SENSOR_NOISE
from motion_clip import MotionClip
from preprocess import Normalizer
from teacher import Teacher
from teacher import load as load_teacher

TRAIN_CONFIG = training.TrainConfig(
    steps=5400, batch_size=512, weight_decay=0.02, warmup_steps=100, ema_decay=0.995
)
SMOKE_STEP_COUNT = 10


@dataclass(frozen=True, match_args=False)  # which makes the members read-only
class PolicyConfig(Protocol):
    """The fields of predactor_mini.Config that shape a batch."""

    conditional: bool
    state_dim: int
    action_dim: int
    n_obs_steps: int
    action_horizon: int
    estimated_step_count: int
    guided_state_indices: tuple[int, ...]


class TrainablePolicy(Protocol):
    """A predactor_mini.PredActor."""

    observation_normalizer: Normalizer
    state_normalizer: Normalizer
    action_normalizer: Normalizer

    @property
    def config(self) -> PolicyConfig: ...


class Controller(Protocol):
    """A predactor_mini.Controller."""

    commands: CommandState

    def __call__(self, observation: np.ndarray) -> np.ndarray: ...


type ControllerFactory = Callable[[int, int], Controller]  # from an environment count and a seed

# ---- The data set --------------------------------------------------------------------------------

LABEL_LOOKAHEAD = (
    5  # frames: the teacher moves this long before its reference, so the text must too
)
MAX_NORMALIZER_SAMPLES = 50_000
# Guidance moves only 4 state entries of 188, and the bodies' own velocities would outweigh them.
# So those 4 are normalized to a size that outlasts the diffusion noise, and the others to less.
UNGUIDED_STATE_STD = 1 / 2
GUIDED_STATE_GAIN = 12  # relative to the others


class RolloutDataset:
    """A data set from collect.py, with a text latent for each reference frame."""

    def __init__(
        self, directory: Path, encoder: MotionClip, teacher: Teacher | None = None
    ) -> None:
        self.records, self.clips = collect.read(directory)
        self.text_encoder = encoder.text_encoder
        self.teacher = teacher  # which labels the DAgger rounds
        captions = {str(caption) for clip in self.clips for caption in set(clip.captions)}
        if unknown_captions := sorted(captions - set(encoder.config.phrases)):
            raise InputError(
                f"the encoder has no phrase {', '.join(unknown_captions)}; "
                "pass an --encoder from motion_clip.py --motions"
            )
        self.library = library = motions.MotionLibrary(self.clips)
        label_frames = library.offset_frames(np.arange(len(library.qpos)), LABEL_LOOKAHEAD)
        self.labels = encoder.label_frames(library)[label_frames]

    def get_hash_sample(self) -> list[ArrayLike]:
        """Enough of the data for --resume to detect a change."""
        return [self.records["action"][::7], self.labels[::97]]

    def fit_normalizers(self, policy: TrainablePolicy) -> None:
        """The minimum scales keep the noise of a nearly constant entry from being amplified."""
        records = self.records[:: len(self.records) // MAX_NORMALIZER_SAMPLES + 1]
        policy.observation_normalizer.fit(torch.tensor(records["observation"]), min_scale=0.1)
        policy.state_normalizer.fit(torch.tensor(records["state"]), min_scale=0.02)
        policy.action_normalizer.fit(torch.tensor(records["action"]), min_scale=0.4)
        state_scale = policy.state_normalizer.scale
        state_scale /= UNGUIDED_STATE_STD
        state_scale[list(policy.config.guided_state_indices)] /= GUIDED_STATE_GAIN

    def add_records(self, records: np.ndarray) -> None:
        """Prepend `records`, and drop as many from the end to keep the size."""
        kept_count = len(self.records) - len(records)
        self.records = np.concatenate([records, self.records[:kept_count]])


def load_or_collect(
    args: argparse.Namespace, output_directory: Path, encoder: MotionClip
) -> RolloutDataset:
    """The --data directory, or else a new collection in `output_directory`."""
    directory = args.data or output_directory / "data"
    if not args.data and not (directory / "meta.json").exists():
        config = collect.CollectionConfig("standard")
        if args.smoke:
            config = replace(config, total_frames=collect.SMOKE_FRAME_COUNT)
        teacher = load_teacher(args.teacher or "teacher")
        clips = motions.make_training_clips([], args.smoke)
        collect.collect_rollouts(teacher, clips, directory, config, args.seed)

    teacher_path = directory / "teacher.pt"
    if args.data and args.teacher and (teacher_path.exists() or not args.dagger):
        raise InputError(f"--teacher would have no effect: {directory} has its own labels")
    if not args.dagger:
        return RolloutDataset(directory, encoder)
    teacher_name = teacher_path if teacher_path.exists() else args.teacher
    if not teacher_name:
        raise InputError(f"{directory} has no teacher.pt, so --dagger needs --teacher")
    return RolloutDataset(directory, encoder, load_teacher(teacher_name))


# ---- Batches -------------------------------------------------------------------------------------

TEXT_CHANGE_DURATION = 6  # frames that count as just after a change of text
TEXT_CHANGE_SIMILARITY = 0.9  # latents with a lower cosine are of different phrases
SAME_PHRASE_SIMILARITY = 0.97  # and with a higher one, of the same phrase


@dataclass(frozen=True)
class AugmentationConfig:
    """A `_fraction` is the probability for each sample."""

    text_change_copies: int = 4  # extra copies of the rare frames just after the text changes
    shared_timestep_fraction: float = 0.5  # states and actions are equally noisy, as in sampling
    state_dropout_fraction: float = 0.25  # the states are pure noise
    action_dropout_fraction: float = 0.3  # the actions are, so that they learn to use the states
    text_dropout_fraction: float = 0.15  # classifier-free guidance needs an unconditional model
    text_noise_std: float = 0.005
    relabel_fraction: float = 0.2  # of other walks become "walk", or guidance could not reach them
    max_relabel_timestep: float = 0.85  # noisier states no longer show which walk it is
    max_sensor_noise: float = 1.2  # times SENSOR_NOISE
    max_sensor_noise_fraction: float = 0.25  # the other samples have a uniform fraction of it
    # The teacher's last action leaks the true base velocity. A policy that read it from there
    # would feed back its own estimate, so that part of the observation gets extra noise.
    last_action_noise_std: float = 0.15


def sample_mask(batch_size: int, probability: float) -> Tensor:
    return torch.rand(batch_size) < probability


class BatchSampler:
    """Samples the arguments of PredActor's loss."""

    def __init__(self, dataset: RolloutDataset, config: PolicyConfig) -> None:
        self.config = config
        self.augmentation = AugmentationConfig()
        self.records = np.asarray(dataset.records)  # indexing a np.memmap is slower
        self.frames = self.records["frame"].copy()
        self.library = dataset.library
        self.labels = dataset.labels
        encoder = dataset.text_encoder
        gaits = [gait for gait in WALKING_GAITS if gait in encoder.phrases]  # "walk" is first
        self.walk_latents = torch.stack([encoder.encode_phrase(gait) for gait in gaits])

        # A sample's history and future must lie in one episode.
        episodes = self.records["episode"].copy()
        rows = np.arange(config.n_obs_steps, len(episodes) - config.action_horizon)
        rows = rows[episodes[rows - config.n_obs_steps] == episodes[rows + config.action_horizon]]
        # The history predicts the next action better than the text does, except just after the
        # text changes. A skill starts in those frames, so they are oversampled.
        similarity = (self.labels * self.labels.roll(TEXT_CHANGE_DURATION, 0)).sum(1)
        has_changed = (similarity < TEXT_CHANGE_SIMILARITY).numpy()
        extra_rows = rows[has_changed[self.frames[rows]]]
        self.rows = np.r_[rows, extra_rows.repeat(self.augmentation.text_change_copies)]

    def read_field(self, name: str, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.records[name][rows]).float()

    def sample_history(self, rows: np.ndarray) -> Tensor:
        """The observations (B, n_obs_steps, 96) up to each row, with sensor noise."""
        augmentation = self.augmentation
        batch_size = len(rows)
        step_count = self.config.n_obs_steps
        history = self.read_field("observation", rows[:, None] + np.arange(1 - step_count, 1))

        level = torch.rand(batch_size, 1, 1) / (1 - augmentation.max_sensor_noise_fraction)
        noise_scale = augmentation.max_sensor_noise * level.clamp(max=1)
        sensor_noise = torch.from_numpy(SENSOR_NOISE) * (2 * torch.rand_like(history) - 1)
        # Half the variance is shared by a sample's steps, so that averaging cannot remove it.
        shared_noise = torch.randn(batch_size, 1, JOINT_COUNT)
        action_noise = shared_noise + torch.randn(batch_size, step_count, JOINT_COUNT)
        history[..., LAST_ACTION] += augmentation.last_action_noise_std * action_noise / 2**0.5
        return history + noise_scale * sensor_noise

    def read_states(self, rows: np.ndarray) -> Tensor:
        """(B, H, S): the measured states for the estimated steps, and then the reference's.

        Measured states further ahead would reveal the pushes, and the actions would then rely on
        them for balance, not on the observations.
        """
        steps = np.arange(self.config.action_horizon)
        estimated_steps, planned_steps = np.split(steps, [self.config.estimated_step_count])
        measured = self.read_field("state", rows[:, None] + estimated_steps)
        # A record's state is the one after its action, so it matches the next reference frame.
        frames = self.library.offset_frames(self.frames[rows, None], 1 + planned_steps)
        return torch.cat([measured, torch.from_numpy(self.library.states[frames])], dim=1)

    def sample_timesteps(self, batch_size: int) -> Tensor:
        """Diffusion timesteps (B, 2) of the states and of the actions. 1 is pure noise."""
        augmentation = self.augmentation
        timesteps = torch.rand(batch_size, 2)
        is_shared = sample_mask(batch_size, augmentation.shared_timestep_fraction)
        timesteps[is_shared, 1] = timesteps[is_shared, 0]
        timesteps[sample_mask(batch_size, augmentation.state_dropout_fraction), 0] = 1
        timesteps[sample_mask(batch_size, augmentation.action_dropout_fraction), 1] = 1
        return timesteps

    def sample_text(self, rows: np.ndarray, state_timesteps: Tensor) -> Tensor:
        """Text latents (B, 512), which are zero where the text is dropped."""
        augmentation = self.augmentation
        text = self.labels[self.frames[rows]].float()
        # Relabel only where the states show the gait, so that from pure noise "walk" is forward.
        is_walk = (text @ self.walk_latents.T).amax(1) > SAME_PHRASE_SIMILARITY
        is_visible = state_timesteps < augmentation.max_relabel_timestep
        is_relabelled = is_walk & is_visible & sample_mask(len(rows), augmentation.relabel_fraction)
        text[is_relabelled] = self.walk_latents[0]
        text += augmentation.text_noise_std * torch.randn_like(text)
        dropout_fraction = augmentation.text_dropout_fraction if self.config.conditional else 1
        text[sample_mask(len(rows), dropout_fraction)] = 0
        return text

    def sample_batch(self, batch_size: int) -> tuple[Tensor, ...]:
        config = self.config
        rows = self.rows[torch.randint(len(self.rows), (batch_size,)).numpy()]
        history = self.sample_history(rows)
        states = self.read_states(rows)
        actions = self.read_field("action", rows[:, None] + np.arange(config.action_horizon))
        timesteps = self.sample_timesteps(batch_size)
        text = self.sample_text(rows, timesteps[:, 0])
        noise = torch.randn(batch_size, config.action_horizon, config.state_dim + config.action_dim)
        return history, text, states, actions, timesteps, noise


# ---- DAgger --------------------------------------------------------------------------------------

DAGGER_ROUND_COUNT = 4  # without DAgger, the policy balances poorly
MAX_DAGGER_ROUND_COUNT = 20
DAGGER_DATA_DIVISOR = 5  # a round replaces a fifth of the data set
SMOKE_DAGGER_FRAME_COUNT = 2000
# (control steps in which the student acts, period). The teacher acts for the rest of the period.
LONG_BURST = (60, 75)
SHORT_BURST = (12, 25)
SHORT_BURST_ENV_STRIDE = 4  # or a student that cannot stand yet would collect nothing
STEADY_LEG_CAPTIONS = [*GAITS, "stand", "squat down", "get down"]


class BurstStudent:
    """A collect.Student that alternates between the policy and the teacher.

    Long bursts expose the slow drift of a gait or a pose. But the policy cannot see the reference's
    phase: in a jump, a kick or a custom clip it would fall out of phase, and learn not to move.
    Those get short bursts.
    """

    def __init__(
        self, dataset: RolloutDataset, make_controller: ControllerFactory, seed: int
    ) -> None:
        self.labels = dataset.labels
        self.make_controller = make_controller
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        steady = [
            caption for caption in CAPTIONS if split_caption(caption)[0] in STEADY_LEG_CAPTIONS
        ]
        self.is_steady = np.isin(dataset.library.captions, steady)  # by reference frame

    def __call__(
        self, step: int, observation: np.ndarray, frames: np.ndarray, teacher_action: np.ndarray
    ) -> np.ndarray:
        if step == 0:  # a new batch of episodes
            self.controller = self.make_controller(len(frames), self.seed + int(frames[0]))
        self.controller.commands.set_latents(self.labels[frames].float())
        sensor_noise = SENSOR_NOISE * self.rng.uniform(-1, 1, observation.shape)
        student_action = self.controller(observation + sensor_noise)

        is_long = self.is_steady[frames]
        is_long[::SHORT_BURST_ENV_STRIDE] = False
        duration, period = np.where(is_long[:, None], LONG_BURST, SHORT_BURST).T
        is_student = step % period < duration
        return np.where(is_student[:, None], student_action, teacher_action)


def collect_dagger_round(
    dataset: RolloutDataset, make_controller: ControllerFactory, stage: training.Run, smoke: bool
) -> None:
    """Add rollouts in which the policy acts and the teacher labels. --resume reuses them."""
    directory = stage.output_directory
    if not (directory / "meta.json").exists():
        assert dataset.teacher, "load_or_collect() loads one whenever there are DAgger rounds"
        frame_count = len(dataset.records) // DAGGER_DATA_DIVISOR
        config = collect.CollectionConfig(
            "standard", total_frames=SMOKE_DAGGER_FRAME_COUNT if smoke else frame_count
        )
        student = BurstStudent(dataset, make_controller, stage.seed)
        collect.collect_rollouts(
            dataset.teacher, dataset.clips, directory, config, stage.seed, student
        )
    records, _ = collect.read(directory)
    dataset.add_records(records)


# ---- What predactor_mini.main() calls ------------------------------------------------------------


def train_policy(
    policy: TrainablePolicy,
    dataset: RolloutDataset,
    make_controller: ControllerFactory,
    run: training.Run,
    args: argparse.Namespace,
) -> list[float]:
    """Behavior cloning, and then args.dagger rounds of DAgger. Returns the losses of all steps."""

    def fit_stage(config: training.TrainConfig, stage: training.Run) -> list[float]:
        sampler = BatchSampler(dataset, policy.config)
        model = cast(nn.Module, policy)
        return training.fit(model, sampler.sample_batch, config, stage, dataset.get_hash_sample())

    step_count = args.steps or (SMOKE_STEP_COUNT if args.smoke else TRAIN_CONFIG.steps)
    losses = fit_stage(replace(TRAIN_CONFIG, steps=step_count), run)

    # A round only fine-tunes, so it has half the steps and a third of the learning rate.
    round_config = replace(
        TRAIN_CONFIG, steps=step_count // 2 + 1, learning_rate=TRAIN_CONFIG.learning_rate / 3
    )
    for round_number in range(1, args.dagger + 1):
        stage = run.create_stage(f"dagger-{round_number}")
        stage = replace(stage, seed=run.seed + 1000 * round_number)
        collect_dagger_round(dataset, make_controller, stage, args.smoke)
        losses += fit_stage(round_config, stage)
    return losses


def get_default_round_count(args: argparse.Namespace) -> int:
    """DAgger is on wherever it can run: it needs a teacher, and a single process."""
    has_teacher = args.teacher or not args.data or (args.data / "teacher.pt").exists()
    if not has_teacher or runs.WORLD_SIZE > 1:
        return 0
    return 1 if args.smoke else DAGGER_ROUND_COUNT


def parse_options(doc: str | None) -> argparse.Namespace:
    """The command line of predactor_mini.py."""
    parser = cli.make_parser(doc, trains=True, smoke=True)
    add = parser.add_argument
    add("--data", type=Path, help="a directory from collect.py (default: collect one now)")
    add("--encoder", default="motion_clip", help="the checkpoint that labels the data with text")
    add("--teacher", help="the checkpoint that collects (default: the shipped one)")
    add("--init", help="start from this policy's weights")
    add(
        "--dagger",
        type=int,
        choices=range(MAX_DAGGER_ROUND_COUNT + 1),
        metavar="N",
        help=f"rounds of DAgger (default: {DAGGER_ROUND_COUNT})",
    )
    add("--unconditional", action="store_true", help="train the baseline that ignores text")
    args = parser.parse_args()
    if args.dagger is None:
        args.dagger = get_default_round_count(args)
    return args
