"""Does labeled video improve a policy? An experiment with the Delta-IDM on the tabletop.

Only a fifth of the episodes keep their actions. An inverse dynamics model (IDM) trains on those,
and labels the video of the rest. Three policies then learn from:

    success_labelled_only    the fifth with actions
    success_with_video       that fifth, and the video with the IDM's labels
    success_all_actions      every episode with its true actions, as an upper bound

Video has no state, so none of the policies gets one.

Run:    python learn_from_video.py [--episodes 3000]
Paper:  VPT (arXiv:2206.11795).
Needs:  delta_idm.py, pi0_data.py, tabletop_eval.py and what they need.
"""

import math
from dataclasses import replace

import torch

import cli
import delta_idm
import pi0_data
import pi0_mini
import pi0_training
import runs
import tabletop
import tabletop_eval
from pi0_inference import get_metadata
from robot_data import DatasetSplit, Episode, build_chunk_dataset
from tokenizer import build_vocabulary
from training import Run, TrainConfig

DEFAULT_STEPS = 6000  # for the IDM, and for each policy
WEIGHT_DECAY = 0.05
EPISODES_PER_LABELED_EPISODE = 5
IDM_ACTION_HORIZON = 4  # a fifth of the episodes is too little to learn 16 steps from two frames
MIN_EPISODE_LENGTH = 3  # steps: one is dropped, and an action needs two frames
MAX_EVALUATION_EPISODES = 200


def collect_episodes(count: int, seed: int) -> list[Episode]:
    """Demonstrations whose state is the previous action, so that a delta action is its change."""
    return [
        Episode(
            frames=episode.frames[1:],
            states=episode.actions[:-1],
            actions=episode.actions[1:],
            prompts=episode.prompts[1:],
        )
        for episode in tabletop.collect_demonstrations(count, [seed, 0])
        if len(episode.frames) >= MIN_EPISODE_LENGTH  # a recovery may start at its goal
    ]


def train_idm(episodes: list[Episode], steps: int, run: Run) -> delta_idm.DeltaIdm:
    """From scratch, since the shipped policies were trained on true actions."""
    torch.manual_seed(run.seed)
    model = delta_idm.DeltaIdm(delta_idm.Config(action_horizon=IDM_ACTION_HORIZON))
    dataset = build_chunk_dataset(episodes, tabletop.FEATURES, IDM_ACTION_HORIZON)
    delta_idm.train(model, dataset, TrainConfig(steps, weight_decay=WEIGHT_DECAY), run)
    return model


def label_episode(model: delta_idm.DeltaIdm, episode: Episode) -> Episode:
    """An episode from only its frames and prompts. Its positions are relative to its start."""
    changes = model.label(episode.frames).numpy()
    positions = changes.cumsum(0)
    return Episode(
        frames=episode.frames[:-1],
        states=positions - changes,
        actions=positions,
        prompts=episode.prompts[:-1],
    )


def train_policy(episodes: list[Episode], steps: int, run: Run) -> pi0_mini.Pi0:
    """A π0.5 that predicts delta actions from the image and the prompt."""
    dataset = build_chunk_dataset(episodes, tabletop.FEATURES)
    split = DatasetSplit(train=dataset, test=dataset[:0])
    config = pi0_mini.Config("pi05", build_vocabulary(tabletop.PROMPTS))
    torch.manual_seed(run.seed)
    policy = pi0_data.build_model(pi0_mini.Pi0, config, split, "state", use_state=False)
    # Labeled positions have an unknown origin, so their range must not limit the policy.
    policy.metadata = replace(get_metadata(policy), action_low=None, action_high=None, limits=None)
    pi0_mini.train(policy, dataset, replace(pi0_training.TABLETOP_TRAINING, steps=steps), run)
    return policy


@cli.handle_errors()
def main() -> None:
    parser = cli.make_parser(__doc__, trains=True)
    parser.add_argument(
        "--episodes", type=cli.parse_positive_int, default=3000, help="with and without actions"
    )
    args = parser.parse_args()
    run = Run.from_args(args, "video")
    steps = args.steps or DEFAULT_STEPS

    episodes = collect_episodes(args.episodes, args.seed)
    labeled_count = math.ceil(len(episodes) / EPISODES_PER_LABELED_EPISODE)
    labeled_episodes = episodes[:labeled_count]
    idm = train_idm(labeled_episodes, steps, run)
    video_episodes = [label_episode(idm, episode) for episode in episodes[labeled_count:]]

    training_sets = {
        "labelled_only": labeled_episodes,
        "with_video": labeled_episodes + video_episodes,
        "all_actions": episodes,
    }
    evaluation_count = min(args.episodes, MAX_EVALUATION_EPISODES)
    metrics = {}
    for name, training_episodes in training_sets.items():
        policy = train_policy(training_episodes, steps, run.create_stage(name))
        scores = tabletop_eval.run_episodes(policy, evaluation_count, args.seed)
        metrics[f"success_{name}"] = scores["success"]
    runs.report_metrics(run.output_directory, metrics)


if __name__ == "__main__":
    main()
