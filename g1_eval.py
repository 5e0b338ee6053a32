"""The trials that score PredActor on the G1 in closed loop. `sim_eval.py g1` runs them.

Shapes: F control steps, B parallel environments, H predicted steps, S state dimensions.
Needs:  g1_rollout.py, motion_clip.py, command_parser.py, plots.py and what they need.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

import command_parser
import g1
import g1_control
import g1_model
import g1_state
import guidance
import motion_clip
import plots
from captions import CAPTIONS, GAITS
from g1_rollout import EVALUATION_WINDOW, Evaluator, Trajectory, make_command_callback
from g1_skills import GUIDED_STATE_INDICES, MIN_KICK_HEIGHT
from g1_state import CONTROL_RATE
from motion_synthesis import smooth_columns
from motions import HELD_OUT_CAPTIONS
from predactor_mini import Controller
from rotations import compute_yaw, rotate_by_yaw
from runs import Metrics

# These are also run for 20 s, switched between, and retrieved by the encoder.
CORE_SKILLS = [
    "stand",
    "walk",
    "jog",
    "run",
    "squat down",
    "get down",
    "jump up",
    "raise hand",
    "wave",
    "kick",
]


def scale_count(evaluator: Evaluator, default_count: int) -> int:
    """A trial's number of runs, which is `default_count` at the default run_count."""
    return evaluator.run_count * default_count // Evaluator.run_count


def average_by_label(labels: np.ndarray, values: np.ndarray) -> dict[str, float]:
    """The mean of values (B,) for each distinct label (B,), in order of appearance."""
    return {str(label): float(values[labels == label].mean()) for label in dict.fromkeys(labels)}


# ---- Commands ------------------------------------------------------------------------------------

MIN_FLIGHT_CLEARANCE = 0.005  # m, under both feet
PENETRATION_STEP_STRIDE = 5  # collision checks are slow, and these poses change little


def compute_retrieval_accuracy(
    encoder_name: str, states: np.ndarray, captions: np.ndarray
) -> float:
    """How often the encoder matches states (F, B, S) to their own caption, among CORE_SKILLS."""
    encoder = motion_clip.load(encoder_name)
    center_step = (EVALUATION_WINDOW.start + EVALUATION_WINDOW.stop) // 2
    windows = states[center_step + motion_clip.WINDOW_OFFSETS].swapaxes(0, 1)
    with torch.no_grad():
        latents = encoder.encode_motion(motion_clip.extract_features(windows))
        return float(np.mean(encoder.classify_latents(latents, CORE_SKILLS) == captions))


def measure_style(evaluator: Evaluator, trajectory: Trajectory, captions: np.ndarray) -> Metrics:
    """Qualities of a motion that its caption does not capture."""
    clearance = trajectory.foot_clearance[EVALUATION_WINDOW]
    qpos = trajectory.qpos[EVALUATION_WINDOW]
    knee_degrees = np.degrees(qpos[..., g1_state.JOINT_ANGLES][..., g1_state.KNEES])  # (F, B, 2)
    is_kicking = clearance[..., 1] > MIN_KICK_HEIGHT  # with the right foot
    kick_degrees = np.where(is_kicking, knee_degrees[..., 1], 180)[:, captions == "kick"]
    is_in_flight = clearance[:, captions == "jog"].min(2) > MIN_FLIGHT_CLEARANCE
    has_close_limbs = np.isin(captions, ["get down", "raise hand"])
    poses = qpos[::PENETRATION_STEP_STRIDE, has_close_limbs].reshape(-1, g1_state.QPOS_DIM)
    return {
        "walk_knee_degrees": knee_degrees[:, captions == "walk"].mean(),
        "kick_knee_degrees": kick_degrees.min(0).mean(),  # at its straightest
        "jog_flight_share": is_in_flight.mean(),
        "overlap_m": g1_model.compute_self_penetration(poses, evaluator.sim_to_real.model).max(),
    }


def evaluate_skills(evaluator: Evaluator) -> Metrics:
    """Every caption for 5 s. The many trained pairings of legs and arms get 1/8 of the runs."""
    known = [caption for caption in CAPTIONS if caption in evaluator.policy.config.phrases]
    skills = [caption for caption in known if " and " not in caption]
    untrained_pairings = [caption for caption in known if caption in HELD_OUT_CAPTIONS]
    pairings = [caption for caption in known if caption not in skills + untrained_pairings]
    run_counts = np.where(
        np.isin(known, pairings), math.ceil(evaluator.run_count / 8), evaluator.run_count
    )
    captions = np.repeat(known, run_counts)

    trajectory = evaluator.run_rollout(len(captions), make_command_callback(captions.tolist()), 5)
    success = average_by_label(captions, np.equal(trajectory.classify_motions(), captions))
    is_core = np.isin(captions, CORE_SKILLS)
    return {
        "skill_success": {caption: success[caption] for caption in skills},
        "pairing_success": {caption: success[caption] for caption in pairings},
        "untrained_pairing_success": {caption: success[caption] for caption in untrained_pairings},
        "text_retrieval": compute_retrieval_accuracy(
            evaluator.encoder_name, trajectory.states[:, is_core], captions[is_core]
        ),
        **measure_style(evaluator, trajectory, captions),
    }


def evaluate_endurance(evaluator: Evaluator) -> Metrics:
    """Each of CORE_SKILLS for 20 s."""
    captions = np.repeat(CORE_SKILLS, math.ceil(evaluator.run_count / 4))
    trajectory = evaluator.run_rollout(len(captions), make_command_callback(captions.tolist()), 20)
    quaternions = trajectory.qpos[..., g1_state.ROOT_QUATERNION]
    yaw = np.unwrap([compute_yaw(row) for row in quaternions], axis=0)  # (F, B)
    drift = average_by_label(captions, np.degrees(np.abs(yaw[-1] - yaw[0])))
    return {
        "fall_rate": trajectory.fallen[-1].mean(),
        "heading_drift_degrees": {caption: drift[caption] for caption in drift if caption in GAITS},
    }


def evaluate_switches(evaluator: Evaluator) -> Metrics:
    """Every ordered pair of CORE_SKILLS, switched after 2 to 3.5 s, and run for 3 s or more."""
    pairs = list(permutations(CORE_SKILLS, 2)) * math.ceil(evaluator.run_count / 16)
    first_captions, second_captions = np.array(pairs).T
    switch_steps = evaluator.rng.integers(2 * CONTROL_RATE, int(3.5 * CONTROL_RATE), len(pairs))

    def switch_commands(step: int, controller: Controller, robots: g1.Robots) -> None:
        if step == 0 or step in switch_steps:
            captions = np.where(switch_steps > step, first_captions, second_captions)
            controller.say(*map(str, captions))

    trajectory = evaluator.run_rollout(len(pairs), switch_commands, 6.5)
    return {"switch_survival": 1 - trajectory.fallen[-1].mean()}


def evaluate_paraphrases(evaluator: Evaluator) -> Metrics:
    """Commands that are not in the parser's lexicon, scored by what a standing robot then does."""

    def parse_or_refuse(command: str) -> str:
        try:
            captions = command_parser.parse_command(command, "stand", evaluator.policy.text_encoder)
        except command_parser.CommandParseError:
            return "refused"
        return ", then ".join(captions) or "stand"

    rows = [
        (category, parse_or_refuse(command), caption)
        for category, cases in command_parser.load_evaluation_commands().items()
        for command, caption in cases.items()
    ]
    categories, parsed, expected = np.array(rows).T
    is_refused = parsed == "refused"
    callback = make_command_callback(np.where(is_refused, "stand", parsed).tolist())
    observed = evaluator.run_rollout(len(rows), callback, 5).classify_motions()
    is_correct = np.where(expected == "refused", is_refused, observed == expected)
    return {"sentence_success": average_by_label(categories, is_correct)}


# ---- Targets and pushes --------------------------------------------------------------------------

# Forward and lateral m/s, and yaw rad/s: the range that a walk can reach.
MIN_VELOCITY_TARGET = (-0.3, -0.25, -0.7)
MAX_VELOCITY_TARGET = (0.9, 0.25, 0.7)
HEIGHT_TARGET_RANGE = (0.55, 0.75)  # m
PUSH_VELOCITIES = [0.5, 1.0, 1.5, 2.5]  # m/s
JOG_STEP_DURATION = 19  # control steps, over which the plotted speed is averaged


def evaluate_guidance(evaluator: Evaluator) -> Metrics:
    """Tracking errors over 5 s, after 2 s to settle. Heights are held standing and walking."""
    height_count = evaluator.run_count
    velocity_count = 2 * height_count
    velocity_envs = slice(velocity_count)
    height_envs = slice(velocity_count, None)
    targets = np.full((velocity_count + height_count, 4), np.nan)
    targets[velocity_envs, :3] = evaluator.rng.uniform(
        MIN_VELOCITY_TARGET, MAX_VELOCITY_TARGET, (velocity_count, 3)
    )
    targets[height_envs, 3] = evaluator.rng.uniform(*HEIGHT_TARGET_RANGE, height_count)
    commands = ["walk"] * velocity_count + np.resize(["stand", "walk"], height_count).tolist()

    trajectory = evaluator.run_rollout(len(targets), make_command_callback(commands, targets), 7)
    errors = trajectory.states[2 * CONTROL_RATE :, :, GUIDED_STATE_INDICES] - targets  # (F, B, 4)
    mean_errors = np.abs(errors.mean(0))
    instantaneous_errors = np.linalg.norm(errors[:, velocity_envs, :2], axis=-1)
    return {
        "velocity_error": np.linalg.norm(mean_errors[velocity_envs, :2], axis=-1).mean(),
        "velocity_error_instantaneous": instantaneous_errors.mean(),
        "yaw_rate_error": mean_errors[velocity_envs, 2].mean(),
        "height_error": mean_errors[height_envs, 3].mean(),
        "guided_fall_rate": trajectory.fallen[-1].mean(),
    }


def evaluate_pushes(evaluator: Evaluator) -> Metrics:
    """One push after 2 to 3 s of walking at 0.5 m/s, and then 3 s or more in which to fall."""
    velocities = np.repeat(PUSH_VELOCITIES, scale_count(evaluator, 100))
    push_steps = evaluator.rng.integers(2 * CONTROL_RATE, 3 * CONTROL_RATE, len(velocities))
    give_commands = make_command_callback(["walk"], targets=(0.5, 0, 0, np.nan))

    def walk_and_push(step: int, controller: Controller, robots: g1.Robots) -> None:
        give_commands(step, controller, robots)
        robots.push(np.where(step == push_steps, velocities, 0), evaluator.rng)

    trajectory = evaluator.run_rollout(len(velocities), walk_and_push, 6)
    return {"push_survival": average_by_label(velocities, ~trajectory.fallen[-1])}


def measure_speed(evaluator: Evaluator, command: str, target_speed: float = np.nan) -> np.ndarray:
    """The mean forward speed (F,) in the 5 s after a command."""
    callback = make_command_callback([command], targets=(target_speed, np.nan, np.nan, np.nan))
    trajectory = evaluator.run_rollout(math.ceil(evaluator.run_count / 4), callback, 5)
    speeds = trajectory.states[..., g1_state.FORWARD_VELOCITY]
    return smooth_columns(speeds, np.ones(JOG_STEP_DURATION)).mean(1)


def evaluate_steering(evaluator: Evaluator) -> Metrics:
    """Plot steering.png: the speed of "jog" by CFG scale, and of a guided "walk" by CG gain."""
    speed_by_scale = {
        f"scale {scale}": measure_speed(replace(evaluator, guidance_scale=scale), "jog")
        for scale in (0, 0.5, 1.5)
    }
    speed_by_gain = {
        f"gain {gain}": measure_speed(replace(evaluator, guidance_gain=gain), "walk", 0.2)
        for gain in (0, 0.1, 1)
    }
    plots.plot_line_groups(
        evaluator.output_directory / "steering.png",
        np.arange(5 * CONTROL_RATE) / CONTROL_RATE,
        {'CFG: "jog"': speed_by_scale, 'CG: "walk", with a target of 0.2 m/s': speed_by_gain},
        "seconds since the command",
        "forward speed (m/s)",
    )
    speeds = speed_by_scale | speed_by_gain
    return {"speed_at": {label: speed[-CONTROL_RATE:].mean() for label, speed in speeds.items()}}


# ---- Destinations and obstacles. Lengths are in m. -----------------------------------------------

ARRIVAL_RADIUS = 0.3
MAX_FINAL_DISPLACEMENT = 0.05  # in the last second, to count as stopped
MIN_OBSTACLE_DISTANCE = 0.45  # from the pelvis, to count as avoided
OBSTACLE_MARGIN = 0.8  # what the cost aims for; guidance falls short of it
OBSTACLE_COST_WEIGHT = 20


def sample_destinations(
    rng: np.random.Generator,
    count: int,
    distance_range: tuple[float, float],
    yaw_range: tuple[float, float],
) -> np.ndarray:
    """World positions (B, 2), uniform in their distance and bearing from the origin."""
    near, far = distance_range
    points_ahead = rng.uniform((near, 0), (far, 0), (count, 2))
    return rotate_by_yaw(points_ahead, rng.uniform(*yaw_range, count))


def compute_distances(trajectory: Trajectory, points: np.ndarray) -> np.ndarray:
    """The horizontal distance (F, B) from each pelvis to its point (B, 2)."""
    return np.linalg.norm(trajectory.qpos[..., :2] - points, axis=2)


def check_arrivals(trajectory: Trajectory, destinations: np.ndarray) -> np.ndarray:
    """(B,): whether each robot ends upright and stopped at its destination."""
    earlier_positions = trajectory.qpos[-CONTROL_RATE, :, :2]
    has_stopped = compute_distances(trajectory, earlier_positions)[-1] < MAX_FINAL_DISPLACEMENT
    is_near = compute_distances(trajectory, destinations)[-1] <= ARRIVAL_RADIUS
    return ~trajectory.fallen[-1] & has_stopped & is_near


def evaluate_destinations(evaluator: Evaluator) -> Metrics:
    """Destinations 2 to 5 m away in any direction, with 16 s to reach them."""
    count = scale_count(evaluator, 100)
    destinations = sample_destinations(evaluator.rng, count, (2, 5), (0, 2 * np.pi))
    callback = make_command_callback(["walk"], destinations=destinations)
    trajectory = evaluator.run_rollout(count, callback, 16)
    return {
        "destination_success": check_arrivals(trajectory, destinations).mean(),
        "destination_error": np.median(compute_distances(trajectory, destinations)[-1]),
    }


def make_obstacle_cost(
    obstacles: np.ndarray, destinations: np.ndarray, qpos: np.ndarray
) -> guidance.Cost:
    """A cost that the policy never trained on: pass obstacles (B, 2) at OBSTACLE_MARGIN."""
    ahead, left = torch.from_numpy(g1_control.compute_relative_position(obstacles, qpos)).T
    destination = torch.from_numpy(g1_control.compute_relative_position(destinations, qpos))
    side = (left * destination[:, 0] - ahead * destination[:, 1]).sign()  # 1: it stays on the left
    is_near = (ahead > -0.2) & (ahead < 2)
    lookahead_time = ahead.clamp(0.3, 1.5)  # s until it is abreast, at about 1 m/s
    velocity_per_yaw_rate = 0.4  # m: turning also moves the robot sideways

    def compute_cost(states: Tensor) -> Tensor:
        """(B,) of predicted states (B, H, S)."""
        _, lateral, yaw_rate, _ = states[..., GUIDED_STATE_INDICES].mean(1).T
        lateral_shift = lookahead_time * (lateral + velocity_per_yaw_rate * yaw_rate)
        violation = (OBSTACLE_MARGIN - side * (left - lateral_shift)).relu()
        return torch.where(is_near, OBSTACLE_COST_WEIGHT * violation.square(), 0)

    return compute_cost


def evaluate_obstacle(evaluator: Evaluator) -> Metrics:
    """A post halfway to a destination 4 to 5 m ahead, with the obstacle cost and without it."""
    count = scale_count(evaluator, 50)
    destinations = sample_destinations(evaluator.rng, count, (4, 5), (-0.5, 0.5))
    obstacles = destinations / 2 + evaluator.rng.uniform(-0.2, 0.2, (count, 2))
    give_commands = make_command_callback(["walk"], destinations=destinations)

    def avoid_obstacles(step: int, controller: Controller, robots: g1.Robots) -> None:
        give_commands(step, controller, robots)
        controller.cost = make_obstacle_cost(obstacles, destinations, robots.qpos)

    metrics = {}
    for suffix, callback in [("", avoid_obstacles), ("_without_cost", give_commands)]:
        trajectory = evaluator.run_rollout(count, callback, 14)
        distances = compute_distances(trajectory, obstacles).min(0)
        success = check_arrivals(trajectory, destinations) & (distances > MIN_OBSTACLE_DISTANCE)
        metrics[f"obstacle_success{suffix}"] = success.mean()
        metrics[f"obstacle_distance{suffix}"] = np.median(distances)
    return metrics


# ---- Running them --------------------------------------------------------------------------------

# By their names for --only. A trial's index seeds it, so add a new one at the end.
TRIALS: dict[str, Callable[[Evaluator], Metrics]] = {
    "skills": evaluate_skills,
    "endurance": evaluate_endurance,
    "switches": evaluate_switches,
    "guided": evaluate_guidance,
    "destinations": evaluate_destinations,
    "pushes": evaluate_pushes,
    "obstacle": evaluate_obstacle,
    "words": evaluate_paraphrases,
    "steering": evaluate_steering,
}
DEFAULT_TRIALS = ["skills", "endurance", "switches", "guided", "destinations", "pushes"]


def run_trials(evaluator: Evaluator, names: Sequence[str]) -> Metrics:
    """The merged metrics of these trials. Each has the same result alone as among the others."""
    metrics: dict[str, object] = {}
    for number, name in enumerate(names, 1):
        print(f"Trial {number} of {len(names)}: {name}", flush=True)
        evaluator.reset_rng(list(TRIALS).index(name))
        metrics |= TRIALS[name](evaluator)
    return metrics
