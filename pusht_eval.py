"""Score a policy on PushT, a public benchmark of learning from human demonstrations.

A round pusher must move a T-shaped block onto a target. The policy gets a 96 x 96 image and the
pusher's position, never the block's pose. An episode succeeds if the block covers more than 95% of
the target within 300 steps. A step's reward is the coverage divided by 0.95, at most 1.

Run:    python pusht_eval.py --checkpoint FILE [--episodes 500] [--brightness 1]
Paper:  Diffusion Policy (arXiv:2303.04137). The simulator is LeRobot's gym-pusht.
Shapes: B parallel environments.
Needs:  the venv of requirements-metaworld.txt, with gym-pusht; benchmark_tools.py, pi0_policy.py,
        cli.py and what they need.
"""

import argparse
import math
import os
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

import benchmark_tools
import cli
import runs
from benchmark_tools import GIF_EPISODE_COUNT, Z_SCORE_95, EpisodeVideo
from errors import InputError
from pi0_policy import Policy

BATCH_SIZE = 25  # environments that share each call of the policy
GIF_FRAME_STRIDE = 2  # steps
INSTALL_ADVICE = (
    "in a venv of its own, run: "
    "pip install -r requirements-metaworld.txt && pip install --no-deps gym-pusht==0.1.8"
)


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class PushTEpisode:
    """One episode of gym-pusht, which renders only on request."""

    def __init__(self, seed: int) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        try:
            import gymnasium

            # With an obs_type that has pixels, step() would render every frame.
            self.env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state")
        except ModuleNotFoundError as error:
            raise InputError(f"gym-pusht cannot be imported; {INSTALL_ADVICE}") from error
        _, info = self.env.reset(seed=seed)
        self.pusher_position = info["pos_agent"]
        self.image: np.ndarray | None = None
        self.max_reward = 0.0
        self.is_success = False
        self.is_done = False

    def step(self, action: np.ndarray) -> None:
        _, reward, terminated, truncated, info = self.env.step(action)
        self.pusher_position = info["pos_agent"]
        self.image = None
        self.max_reward = max(self.max_reward, float(reward))
        self.is_success = bool(info["is_success"])
        self.is_done = terminated or truncated

    def render_image(self) -> np.ndarray:
        """uint8 (96, 96, 3), rendered at most once per step."""
        if self.image is None:
            # This is the "pixels" observation. The public render() draws the action into it.
            self.image = self.env.unwrapped._render()
        return self.image


class EpisodeResult(NamedTuple):
    max_reward: float
    video: EpisodeVideo  # it has frames only if the episode is in the GIF


def run_episodes(episode_indices: tuple[int, ...], args: argparse.Namespace) -> list[EpisodeResult]:
    """Run these episodes in parallel, until each has succeeded or timed out."""
    noise_seed = derive_seed(args.seed, 0, episode_indices[0])
    policy = Policy(args.checkpoint, args.replan, seed=noise_seed)
    episodes = {index: PushTEpisode(derive_seed(args.seed, 1, index)) for index in episode_indices}
    gif_frames: dict[int, list[np.ndarray]] = {index: [] for index in episode_indices}

    def render_image(episode: PushTEpisode) -> np.ndarray:
        return benchmark_tools.apply_lighting(episode.render_image(), args.brightness, args.gains)

    def render_images() -> np.ndarray:
        return np.stack([render_image(episode) for episode in episodes.values()])

    step_index = 0
    while not all(episode.is_done for episode in episodes.values()):
        positions = np.stack([episode.pusher_position for episode in episodes.values()])
        # Policy calls render_images() only when it predicts a chunk.
        observation = {"observation.image": render_images, "observation.state": positions}
        actions = policy.select_action(observation)  # (B, 2)
        for (index, episode), action in zip(episodes.items(), actions, strict=True):
            if episode.is_done:
                continue
            episode.step(action)
            is_gif_step = step_index % GIF_FRAME_STRIDE == 0 or episode.is_done
            if index < GIF_EPISODE_COUNT and is_gif_step:
                gif_frames[index].append(render_image(episode))
        step_index += 1

    results = []
    for index, episode in episodes.items():
        video = EpisodeVideo(f"episode {index}", gif_frames[index], episode.is_success)
        results.append(EpisodeResult(episode.max_reward, video))
    return results


def compute_wilson_interval(success_count: int, episode_count: int) -> dict[str, float]:
    """The 95% Wilson score interval of a success rate, which also holds near 0 and 1."""
    failure_count = episode_count - success_count
    z_squared = Z_SCORE_95**2
    center = success_count + z_squared / 2
    margin = Z_SCORE_95 * math.sqrt(success_count * failure_count / episode_count + z_squared / 4)
    total = episode_count + z_squared
    return {"low": max((center - margin) / total, 0.0), "high": min((center + margin) / total, 1.0)}


def compute_scores(results: list[EpisodeResult]) -> dict[str, object]:
    success_count = sum(result.video.is_success for result in results)
    return {
        "success": success_count / len(results),
        "interval": compute_wilson_interval(success_count, len(results)),
        "max_reward": float(np.mean([result.max_reward for result in results])),
        "episode_count": len(results),
    }


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, help="a checkpoint, or an exported model.onnx")
    add("--episodes", type=cli.parse_positive_int, default=500, help="(default: 500)")
    add(
        "--replan",
        type=cli.parse_positive_int,
        help="steps executed of each chunk (default: Policy's)",
    )
    benchmark_tools.add_lighting_options(parser)
    return parser.parse_args()


@cli.handle_errors()
def main() -> None:
    args = parse_options()
    PushTEpisode(seed=0)  # a missing dependency fails here, and not in every worker
    config = Policy(args.checkpoint, args.replan).config
    sizes = config.camera_count, config.action_size
    if sizes != (1, 2):
        raise InputError(f"{args.checkpoint} has (cameras, actions) {sizes}; PushT needs (1, 2)")

    output_directory = runs.create_output_directory(args, "pusht")
    batches = list(batched(range(args.episodes), BATCH_SIZE, strict=False))
    job = partial(run_episodes, args=args)
    batch_results = benchmark_tools.map_in_processes(job, batches, "evaluating batches")
    results = [result for batch in batch_results for result in batch]
    videos = [result.video for result in results[:GIF_EPISODE_COUNT]]
    benchmark_tools.save_episode_grid(output_directory / "pusht.gif", videos)
    runs.report_metrics(output_directory, compute_scores(results))


if __name__ == "__main__":
    main()
