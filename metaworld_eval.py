"""Score a policy on the public benchmark Meta-World MT50, or record demonstrations for it.

One policy gets one camera, 4 state values and a prompt, for 50 tasks on a Sawyer arm. It is never
given the position of an object or a goal. An episode succeeds if the task's own test passes within
400 steps, and the score is the mean over four tiers of difficulty.

Run:    python metaworld_eval.py [--checkpoint FILE] [--episodes 10] [--brightness 1]
        python metaworld_eval.py --collect DIRECTORY     for pi0_mini.py --data DIRECTORY
Paper:  Meta-World (arXiv:1910.10897). Published protocols differ; docs/pi0.md compares them.
Needs:  the venv of requirements-metaworld.txt; metaworld_env.py, benchmark_tools.py, pi0_policy.py,
        cli.py and what they need. --collect takes lerobot_writer.py.
"""

import argparse
import json
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import benchmark_tools
import cli
import metaworld_env
import runs
import tokenizer
from benchmark_tools import GIF_EPISODE_COUNT, Z_SCORE_95, EpisodeVideo
from errors import InputError, import_optional
from file_io import write_atomically
from metaworld_env import (
    FEATURES,
    FRAME_SIZE,
    IMAGE_SIZE,
    MAX_STEPS,
    PROMPTS,
    TASK_INDICES,
    TIERS,
    MetaWorldEnv,
)
from pi0_policy import Policy

if TYPE_CHECKING:
    from lerobot_writer import DatasetWriter

EVALUATION_EPISODES_PER_TASK = 10
DEMONSTRATIONS_PER_TASK = 50
DEFAULT_REPLAN = 8  # steps
COLLECTION_STREAM = 0  # part of each layout's seed, so that evaluation repeats no demonstration
EVALUATION_STREAM = 1
GIF_TASKS = ["assembly", "shelf-place", "stick-pull", "hammer", "basketball", "door-open"]
GIF_FRAME_STRIDE = 4  # steps


# ---- Evaluation ----------------------------------------------------------------------------------


class TaskResult(NamedTuple):
    successes: list[bool]  # of each episode
    video: EpisodeVideo  # of the first; it has frames only if the task is in the GIF


def run_episode(
    env: MetaWorldEnv, policy: Policy, prompt: str, args: argparse.Namespace, record_video: bool
) -> tuple[bool, list[np.ndarray]]:
    """Whether the policy succeeds from the current state, and the frames for a GIF."""

    def render_frame() -> np.ndarray:
        return benchmark_tools.apply_lighting(env.render_frame(), args.brightness, args.gains)

    @lru_cache(maxsize=1)  # both cameras' images come from one frame
    def render_images(step: int) -> np.ndarray:
        frame = np.zeros((FRAME_SIZE, FRAME_SIZE, 3), np.uint8) if args.no_image else render_frame()
        return env.make_images(frame)

    def render_image(step: int, camera_index: int) -> np.ndarray:
        return render_images(step)[camera_index]

    policy.reset()
    frames = []
    for step in range(MAX_STEPS):
        if record_video and step % GIF_FRAME_STRIDE == 0:
            frames.append(render_frame())
        observation: dict[str, object] = {"observation.state": env.get_state(), "task": prompt}
        for index, camera in enumerate(FEATURES.cameras):  # called only when a chunk is predicted
            observation[camera] = partial(render_image, step, index)
        if env.step(policy.select_action(observation)):
            return True, frames
    return False, frames


def evaluate_task(task: str, args: argparse.Namespace, gif_tasks: list[str]) -> TaskResult:
    # With limits, a hand that strays far from the demonstrations would abort the evaluation.
    policy = Policy(args.checkpoint, args.replan, seed=args.seed, limits=False)
    other_prompts = [prompt for prompt in PROMPTS.values() if prompt != PROMPTS[task]]
    rng = np.random.default_rng([args.seed, TASK_INDICES[task]])
    successes = []
    gif_frames = []
    with closing(MetaWorldEnv(task)) as env:
        for episode_index in range(args.episodes or EVALUATION_EPISODES_PER_TASK):
            prompt = rng.choice(other_prompts) if args.shuffle_prompts else PROMPTS[task]
            record_video = episode_index == 0 and task in gif_tasks
            env.reset([args.seed, EVALUATION_STREAM, TASK_INDICES[task], episode_index])
            is_success, frames = run_episode(env, policy, prompt, args, record_video)
            successes.append(is_success)
            gif_frames += frames
    return TaskResult(successes, EpisodeVideo(PROMPTS[task], gif_frames, successes[0]))


def estimate_rate_variance(successes: list[bool]) -> float:
    """The variance of a success rate. Half a count on each side keeps it above 0 at 10 of 10."""
    rate = (sum(successes) + 0.5) / (len(successes) + 1)
    return rate * (1 - rate) / len(successes)


def compute_scores(successes: dict[str, list[bool]]) -> dict[str, object]:
    """The mean of the tiers' success rates, with a 95% interval over the random layouts."""
    task_rates = {task: float(np.mean(episodes)) for task, episodes in successes.items()}
    tier_rates = {}
    tier_variances = []
    for tier, tier_tasks in TIERS.items():
        if tasks := [task for task in tier_tasks if task in successes]:
            tier_rates[tier] = float(np.mean([task_rates[task] for task in tasks]))
            variances = [estimate_rate_variance(successes[task]) for task in tasks]
            tier_variances.append(sum(variances) / len(tasks) ** 2)
    success = float(np.mean(list(tier_rates.values())))
    margin = Z_SCORE_95 * sum(tier_variances) ** 0.5 / len(tier_rates)
    interval = {"low": max(success - margin, 0.0), "high": min(success + margin, 1.0)}
    return {"tasks": task_rates, "tiers": tier_rates, "success": success, "interval": interval}


def evaluate_policy(tasks: list[str], args: argparse.Namespace) -> None:
    """Write metrics.json and metaworld.gif."""
    config = Policy(args.checkpoint, args.replan).config
    sizes = config.camera_count, config.action_size
    expected_sizes = len(FEATURES.cameras), len(FEATURES.action_names)
    if sizes != expected_sizes:
        raise InputError(
            f"{args.checkpoint} has (cameras, actions) {sizes}; Meta-World needs {expected_sizes}"
        )
    prompts = PROMPTS.values() if args.shuffle_prompts else [PROMPTS[task] for task in tasks]
    tokenizer.encode_prompts(prompts, config.vocabulary)  # reject unknown words before any work

    output_directory = runs.create_output_directory(args, "metaworld")
    gif_tasks = tasks[:GIF_EPISODE_COUNT] if args.tasks else GIF_TASKS
    job = partial(evaluate_task, args=args, gif_tasks=gif_tasks)
    task_results = benchmark_tools.map_in_processes(job, tasks, "evaluating tasks")
    results = dict(zip(tasks, task_results, strict=True))
    videos = [results[task].video for task in gif_tasks]
    benchmark_tools.save_episode_grid(output_directory / "metaworld.gif", videos)
    successes = {task: result.successes for task, result in results.items()}
    runs.report_metrics(output_directory, compute_scores(successes))


# ---- Collecting demonstrations -------------------------------------------------------------------


def collect_task(task: str, writer: DatasetWriter, episodes_per_task: int, seed: int) -> None:
    """Record those episodes of one task that are not on disk yet."""
    first_episode_index = writer.prompts.index(PROMPTS[task]) * episodes_per_task
    first_layout_index = TASK_INDICES[task] * episodes_per_task  # independent of --tasks
    with closing(MetaWorldEnv(task)) as env:
        for offset in range(episodes_per_task):
            if not writer.has_episode(first_episode_index + offset):
                layout_seed = [seed, COLLECTION_STREAM, first_layout_index + offset]
                episode = metaworld_env.record_success(env, task, layout_seed)
                writer.write_episode(first_episode_index + offset, episode)


def collect_demonstrations(
    root: Path, tasks: list[str], episodes_per_task: int, seed: int
) -> dict[str, int]:
    """Write the data set, or continue an interrupted one with the same settings."""
    import_optional("av", "lerobot")
    import_optional("pyarrow", "lerobot")
    import lerobot_writer

    settings = {
        "tasks": tasks,
        "episodes": episodes_per_task,
        "seed": seed,
        "codebase_version": lerobot_writer.VERSION,
    }
    content = json.dumps(settings).encode()
    settings_path = root / "meta" / "collection.json"
    can_resume = settings_path.exists() and settings_path.read_bytes() == content
    if any(root.glob("[!.]*")) and not can_resume:
        raise InputError(
            f"{root} contains other files, or a collection with other settings or of an earlier "
            "release; choose a new directory"
        )
    settings_path.parent.mkdir(parents=True, exist_ok=True)
    runs.lock_directory(root)
    write_atomically(settings_path, content)

    prompts = [PROMPTS[task] for task in tasks]
    writer = lerobot_writer.DatasetWriter(root, FEATURES, IMAGE_SIZE, prompts)
    job = partial(collect_task, writer=writer, episodes_per_task=episodes_per_task, seed=seed)
    benchmark_tools.map_in_processes(job, tasks, "collecting tasks")
    return writer.finalize(len(tasks) * episodes_per_task)


# ---- The command ---------------------------------------------------------------------------------


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    positive = cli.parse_positive_int
    add("--collect", type=Path, metavar="DIRECTORY", help="record demonstrations, or resume that")
    add("--checkpoint", default="metaworld", help="a checkpoint, or an exported model.onnx")
    add("--episodes", type=positive, help="per task (default: 10 to evaluate, 50 to collect)")
    add("--tasks", nargs="+", choices=PROMPTS, metavar="TASK", help="only these, such as push")
    add("--replan", type=positive, default=DEFAULT_REPLAN, help="steps executed of each chunk")
    add("--no-picture", dest="no_image", action="store_true", help="give the policy a black image")
    add(
        "--shuffle-sentences",
        dest="shuffle_prompts",
        action="store_true",
        help="give the policy another task's prompt",
    )
    benchmark_tools.add_lighting_options(parser)
    args = parser.parse_args()
    if args.collect:
        options = "--checkpoint --out --replan --no-picture --shuffle-sentences"
        cli.reject_unused_options(args, f"{options} --brightness --gains", "with --collect")
    if args.no_image:
        cli.reject_unused_options(args, "--brightness --gains", "with --no-picture")
    return args


@cli.handle_errors()
def main() -> None:
    args = parse_options()
    tasks = list(dict.fromkeys(args.tasks or PROMPTS))
    MetaWorldEnv(tasks[0]).close()  # a missing dependency fails here, and not in every worker
    if args.collect:
        count = args.episodes or DEMONSTRATIONS_PER_TASK
        totals = collect_demonstrations(args.collect, tasks, count, args.seed)
        runs.report_metrics(args.collect, totals)
    else:
        evaluate_policy(tasks, args)


if __name__ == "__main__":
    main()
