"""Run PredActor on simulated G1s in closed loop, and record their trajectories or a GIF.

Every rollout starts with half a second of standing. Its step indices count from the end of that.

Shapes: F control steps, B parallel environments, S state dimensions, N points of a line.
Needs:  predactor_mini.py, g1_skills.py, camera.py, motion_files.py, plots.py, devices.py and what
        they need.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from tqdm import tqdm

import g1
import g1_state
import motion_files
import plots
from camera import Camera
from devices import use_single_torch_thread
from g1_control import DEFAULT_GUIDANCE_GAIN
from g1_skills import GUIDED_STATE_INDICES, classify_motion
from g1_state import CONTROL_RATE
from predactor_mini import Controller, SamplingPolicy
from runs import Metrics

WARMUP_STEPS = CONTROL_RATE // 2
EVALUATION_WINDOW = slice(2 * CONTROL_RATE, 5 * CONTROL_RATE)  # 3 s, after 2 s of transition
INITIAL_QVEL_STD = 0.05  # m/s and rad/s, so that no two runs start alike

# Gives commands and pushes. It is called with the step index, before the policy acts.
type StepCallback = Callable[[int, Controller, g1.Robots], None]


class Trajectory(NamedTuple):
    states: np.ndarray  # (F, B, S)
    foot_clearance: np.ndarray  # (F, B, 2), in m
    qpos: np.ndarray  # (F, B, 36)
    fallen: np.ndarray  # (F, B): at that step or before

    def classify_motions(self) -> list[str]:
        """The caption of each robot's motion in EVALUATION_WINDOW, or "fall"."""
        states = self.states[EVALUATION_WINDOW]
        clearance = self.foot_clearance[EVALUATION_WINDOW]
        return [
            "fall" if has_fallen else classify_motion(states[:, index], clearance[:, index])
            for index, has_fallen in enumerate(self.fallen[EVALUATION_WINDOW.stop - 1])
        ]


def make_command_callback(
    commands: Sequence[str], targets: ArrayLike = np.nan, destinations: ArrayLike | None = None
) -> StepCallback:
    """At step 0, give one command to all robots or one to each, with targets or destinations."""

    def give_commands(step: int, controller: Controller, robots: g1.Robots) -> None:
        if step == 0:
            controller.say(*commands)
            controller.targets[:] = targets
            controller.go_to(destinations)

    return give_commands


def iterate_control_steps(
    controller: Controller, robots: g1.Robots, callback: StepCallback, seconds: float
) -> Iterator[np.ndarray]:
    """Run the warmup and then `seconds` more. After each step, yield which robots have fallen."""

    def select_action(step: int) -> np.ndarray:
        if step >= WARMUP_STEPS:
            callback(step - WARMUP_STEPS, controller, robots)
        return controller(robots.observe(), robots.qpos)

    return robots.run_rollout(select_action, seconds + WARMUP_STEPS / CONTROL_RATE)


@dataclass
class Evaluator:
    """A policy, and the conditions under which it is evaluated."""

    policy: SamplingPolicy
    run_count: int = 32  # of each skill; the other trials scale with it
    seed: int = 0
    sim_to_real: g1.SimToRealConfig = field(default_factory=g1.SimToRealConfig)
    guidance_scale: float | None = None  # None is the policy's default
    guidance_gain: float = DEFAULT_GUIDANCE_GAIN
    encoder_name: str = "motion_clip"  # which scores text retrieval
    output_directory: Path = Path()

    def __post_init__(self) -> None:
        self.reset_rng()

    def reset_rng(self, *stream: int) -> None:
        self.rng = np.random.default_rng([self.seed, 3, *stream])  # training never uses stream 3

    def create_envs(self, env_count: int) -> tuple[Controller, g1.Robots]:
        robots = g1.Robots(env_count, sim_to_real=self.sim_to_real, seed=self.seed)
        robots.qvel += self.rng.normal(0, INITIAL_QVEL_STD, robots.qvel.shape)
        controller = Controller(
            self.policy, env_count, self.seed, self.guidance_scale, self.guidance_gain
        )
        return controller, robots

    def run_rollout(self, env_count: int, callback: StepCallback, seconds: float) -> Trajectory:
        """The trajectory of `seconds` after the warmup."""
        controller, robots = self.create_envs(env_count)
        steps = iterate_control_steps(controller, robots, callback, seconds)
        step_count = WARMUP_STEPS + round(seconds * CONTROL_RATE)
        rows = [
            (robots.get_state(), robots.get_foot_clearance(), robots.qpos.copy(), fallen)
            for fallen in tqdm(steps, total=step_count, leave=False, disable=None)
        ]
        columns = zip(*rows[WARMUP_STEPS:], strict=True)
        return Trajectory(*map(np.array, columns))


# ---- A GIF of one run ----------------------------------------------------------------------------
# The predicted trajectories of the pelvis, hands and feet are orange, and the markers of a
# destination or a push are blue. Lines are in world coordinates, in m.

CAMERA = Camera(offset=(1.3, -2.6, 0.55), width=400, height=300, field_of_view=36, tile_size=0.5)
CAMERA_TARGET_HEIGHT = 0.78  # m: a standing pelvis
FRAME_INTERVAL = 3  # control steps
DESTINATION_MARKER_RADIUS = 0.3  # m
PUSH_MARKER_DURATION = 40  # control steps


def render_frame(
    qpos: np.ndarray,
    caption: str,
    trajectories: Iterable[np.ndarray],
    markers: Iterable[np.ndarray],
) -> Image.Image:
    """One pose, with orange `trajectories` and blue `markers`, which are lines (N, 3)."""
    robot = g1.Robots(1)  # our own shapes show the pose, whichever model was simulated
    robot.reset(np.arange(1), qpos)
    target = np.r_[qpos[:2], CAMERA_TARGET_HEIGHT]
    return plots.annotate_frame(
        CAMERA.render(robot.batch, target)[0],
        caption,
        [CAMERA.project(line, target) for line in trajectories],
        [CAMERA.project(line, target) for line in markers],
    )


def make_destination_markers(destination: np.ndarray, pelvis: np.ndarray) -> list[np.ndarray]:
    """A circle on the floor around `destination` (2,), and a line to it from under the pelvis."""
    center = np.r_[destination, 0]
    angles = np.linspace(0, 2 * np.pi, 25)
    circle = np.c_[np.cos(angles), np.sin(angles), np.zeros_like(angles)]
    return [
        center + DESTINATION_MARKER_RADIUS * circle,
        np.linspace(pelvis * (1, 1, 0), center, 40),
    ]


def make_push_marker(direction: np.ndarray, pelvis: np.ndarray) -> np.ndarray:
    """An arrow along the unit vector `direction` (2,), which ends just short of the pelvis."""
    shaft = np.r_[0.5 * direction, 0]
    tip = pelvis - shaft / 4
    head_base = tip - shaft / 4
    half_width = np.array([0, 0, 0.06])
    return np.array([tip - shaft, tip, head_base + half_width, tip, head_base - half_width])


def describe_step(
    controller: Controller, qpos: np.ndarray, has_fallen: bool, push: np.ndarray | None
) -> tuple[str, list[np.ndarray]]:
    """A frame's caption and markers. `push` (2,) is a recent change of velocity, in m/s."""
    pelvis = qpos[g1_state.ROOT_POSITION]
    caption = f'"{controller.active_command}"' + (" (fallen)" if has_fallen else "")
    markers = []
    if controller.commands.has_destination[0]:
        destination = controller.commands.destinations[0]
        markers += make_destination_markers(destination, pelvis)
        caption += f"\n{np.linalg.norm(destination - pelvis[:2]):.1f} m to the destination"
    if push is not None:
        speed = np.linalg.norm(push)
        markers.append(make_push_marker(push / speed, pelvis))
        caption += f"\npushed at {speed:g} m/s"
    return caption, markers


def record_video(
    evaluator: Evaluator, callback: StepCallback, seconds: float, push_velocity: float
) -> Metrics:
    """Write g1.gif and motion.npz of one robot, which is pushed halfway through."""
    controller, robots = evaluator.create_envs(1)
    push_step = WARMUP_STEPS + round(seconds * CONTROL_RATE / 2)
    push = None
    frames = []
    states = []
    poses = []
    # Ray casting releases the GIL, so frames are rendered while the simulation continues.
    with use_single_torch_thread() as core_count, ThreadPoolExecutor(core_count) as pool:
        steps = iterate_control_steps(controller, robots, callback, seconds)
        for step, (has_fallen,) in enumerate(steps):
            qpos = robots.qpos[0].copy()
            poses.append(qpos)
            states.append(robots.get_state()[0])
            if push_velocity and step == push_step:
                push = robots.push(np.array([push_velocity]), evaluator.rng)[0]
            elif step == push_step + PUSH_MARKER_DURATION:
                push = None
            if step % FRAME_INTERVAL == 0:
                caption, markers = describe_step(controller, qpos, has_fallen, push)
                predicted = g1_state.compute_world_trajectories(
                    qpos, controller.predicted_states[0]
                )
                trajectories = () if has_fallen else predicted
                frames.append(pool.submit(render_frame, qpos, caption, trajectories, markers))

    images = [frame.result() for frame in frames]
    plots.save_gif(evaluator.output_directory / "g1.gif", images, CONTROL_RATE / FRAME_INTERVAL)
    motion_files.write_motion(evaluator.output_directory / "motion.npz", np.array(poses))
    means = np.mean(states[-2 * CONTROL_RATE :], axis=0)[GUIDED_STATE_INDICES].tolist()
    names = ["forward", "lateral", "yaw_rate", "height"]
    return {"fell": bool(has_fallen), "last_2_s": dict(zip(names, means, strict=True))}
