"""A tabletop environment: a SCARA arm, three cubes, a bowl, a plate and a scripted expert.

Every layout contains all five objects, so only the prompt identifies which of six tasks is meant.
An action is the hand's next position target, (x, y, z, opening) in m, at 10 Hz.

Shapes: B parallel environments.
Needs:  torch, mujoco, tqdm; camera.py, robot_data.py and what they need.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from tqdm import trange

from camera import Camera
from dataset_metadata import DatasetFeatures
from robot_data import Episode

CONTROL_RATE = 10  # Hz
DECIMATION = 20  # physics steps per control step
MAX_STEPS = 120

CUBE_COLORS = {"red": "0.95 0.1 0.1", "green": "0.1 0.85 0.1", "blue": "0.15 0.3 1"}
GOALS = ["in the bowl", "on the plate"]
PROMPTS = [f"put the {color} cube {goal}" for color in CUBE_COLORS for goal in GOALS]

# Lengths are in m.
BASE_POSITION = np.array([-0.32, 0])
LINK_LENGTH = 0.25
ARM_JOINT_COUNT = 6  # shoulder, elbow, wrist, lift and two fingers; the cubes follow in qpos
CUBE_HALF_SIZE = 0.018
TRAVEL_HEIGHT = 0.085  # of the hand, at which it clears every object
MAX_OPENING = 0.07
ACTION_LOW = np.array([-0.15, -0.2, CUBE_HALF_SIZE, 0])
ACTION_HIGH = np.array([0.14, 0.2, 0.12, MAX_OPENING])
EXPERT_MAX_STEP = np.array([0.014, 0.014, 0.014, 0.02])  # change of the target per control step
MAX_TARGET_STEP = 1.5 * EXPERT_MAX_STEP  # a policy may be somewhat faster than the expert

# An episode succeeds when the cube rests in the goal and the hand has left it.
SUCCESS_RADIUS = 0.04
SUCCESS_MAX_CUBE_HEIGHT = CUBE_HALF_SIZE + 0.008
SUCCESS_MIN_HAND_HEIGHT = 0.065

CAMERA = Camera((0.55, 0, 0.8), field_of_view=24)
CAMERA_TARGET = np.array([-0.015, 0, 0.02])
FEATURES = DatasetFeatures(
    cameras=("observation.images.top",),
    state_keys=("observation.state",),
    state_names=("x", "y", "z", "opening"),
    action_names=("x", "y", "z", "opening"),
    rate=CONTROL_RATE,
    position_targets=(0, 1, 2, 3),
)

# ---- The environment -----------------------------------------------------------------------------


@cache
def build_model() -> mujoco.MjModel:
    angles = np.arange(9) * np.pi / 4  # the bowl's rim is an octagon of capsules
    rim = [f"{0.052 * np.cos(angle):.4f} {0.052 * np.sin(angle):.4f} 0.014" for angle in angles]
    bowl = "".join(
        f'<geom type="capsule" size=".007" fromto="{start} {end}"/>' for start, end in pairwise(rim)
    )
    cube_size = f"{CUBE_HALF_SIZE} " * 3
    cubes = "".join(
        f'<body><freejoint/><geom type="box" size="{cube_size}" mass="0.05" rgba="{rgb} 1"/></body>'
        for rgb in CUBE_COLORS.values()
    )
    fingers = "".join(
        f"""<body pos="0 {0.005 * side} 0" gravcomp="1">
        <joint name="finger{side}" type="slide" axis="0 {side} 0"/>
        <geom type="box" size=".012 .005 .026" pos="0 0 .012" conaffinity="0" rgba="1 .85 .1 1"/>
        </body>"""
        for side in (1, -1)
    )
    base_x = BASE_POSITION[0]
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <option timestep="{1 / CONTROL_RATE / DECIMATION}" integrator="implicitfast"
              cone="elliptic" impratio="10"/>
      <default>
        <geom rgba="0.95 0.95 0.95 1"/> <joint armature="0.02"/> <position dampratio="1"/>
        <default class="arm">
          <geom type="capsule" contype="0" conaffinity="0" density="200" rgba="0.7 0.72 0.76 1"/>
        </default>
      </default>
      <worldbody>
        <geom type="plane" size="0 0 1" rgba="0.42 0.36 0.3 1"/>
        <geom class="arm" fromto="{base_x} 0 0 {base_x} 0 0.3" size="0.03"/>
        <body pos="{base_x} 0 0.3" gravcomp="1"><joint name="shoulder"/>
          <geom class="arm" fromto="0 0 0 {LINK_LENGTH} 0 0" size="0.018"/>
          <body pos="{LINK_LENGTH} 0 0" gravcomp="1"><joint name="elbow"/>
            <geom class="arm" fromto="0 0 0 {LINK_LENGTH} 0 0" size="0.013"/>
            <body name="hand" pos="{LINK_LENGTH} 0 -0.3" gravcomp="1">
              <joint name="wrist"/> <joint name="lift" type="slide"/>
              <geom class="arm" fromto="0 0 0.045 0 0 0.3" size="0.005"/>
              <geom class="arm" fromto="0 -.04 .042 0 .04 .042" size=".006" rgba=".1 .9 .9 1"/>
              {fingers}
            </body>
          </body>
        </body>
        {cubes}
        <body mocap="true">{bowl}<geom type="cylinder" size=".05 .002" rgba=".8 .8 .8 1"/></body>
        <body mocap="true"><geom type="cylinder" size="0.052 0.003" rgba="0.7 0.3 0.75 1"/></body>
      </worldbody>
      <actuator>
        <position joint="shoulder" kp="400"/> <position joint="elbow" kp="200"/>
        <position joint="wrist" kp="100"/> <position joint="lift" kp="800"/>
        <position joint="finger1" kp="300"/> <position joint="finger-1" kp="300"/>
      </actuator>
    </mujoco>""")


def solve_inverse_kinematics(hand_target: np.ndarray) -> np.ndarray:
    """Joint targets (B, 6) from hand targets (B, 4)."""
    x, y = (hand_target[:, :2] - BASE_POSITION).T
    elbow = 2 * np.arccos(np.minimum(np.hypot(x, y) / (2 * LINK_LENGTH), 1))
    shoulder = np.arctan2(y, x) - elbow / 2
    wrist = -shoulder - elbow  # keeps the gripper aligned with the table
    finger = hand_target[:, 3] / 2
    return np.c_[shoulder, elbow, wrist, hand_target[:, 2], finger, finger]


def sample_layout(rng: np.random.Generator) -> np.ndarray:
    """Positions (5, 2) of the cubes, the bowl and the plate, by rejection sampling."""
    radii = np.array([0.037, 0.037, 0.037, 0.066, 0.06])  # including room for the fingers
    is_same_object = np.eye(5, dtype=bool)
    while True:
        candidates = rng.uniform((-0.11, -0.145), (0.11, 0.145), (200, 5, 2))
        distances = np.linalg.norm(candidates[:, :, None] - candidates[:, None], axis=-1)
        is_clear = (distances > radii + radii[:, None]) | is_same_object
        valid_layouts = candidates[is_clear.all((1, 2))]
        if len(valid_layouts):
            return valid_layouts[0]


class Tables:
    """B parallel environments, each with a random layout, task and initial hand position."""

    def __init__(self, count: int, seed: list[int]) -> None:
        rng = np.random.default_rng(seed)
        self.batch = Batch(build_model(), count, min(count, torch.get_num_threads()))
        layouts = np.array([sample_layout(rng) for _ in range(count)])
        self.batch.mocap_pos[..., :2] = layouts[:, 3:]
        self.set_tasks(rng.integers(len(PROMPTS), size=count))

        low = (-0.1, -0.14, TRAVEL_HEIGHT, MAX_OPENING)
        high = (0.1, 0.14, TRAVEL_HEIGHT, MAX_OPENING)
        self.hand_target = rng.uniform(low, high, (count, 4))
        self.batch.qpos[:, :ARM_JOINT_COUNT] = solve_inverse_kinematics(self.hand_target)

        # These two are views of the simulator's state, so they follow every step.
        self.hand_position = self.batch.body("hand").xpos  # (B, 3)
        self.cube_poses = self.batch.qpos[:, ARM_JOINT_COUNT:].reshape(count, 3, 7)  # xyz, wxyz
        half_yaw = rng.uniform(-0.15, 0.15, (count, 3))
        self.cube_poses[..., :2] = layouts[:, :3]
        self.cube_poses[..., 2] = CUBE_HALF_SIZE
        self.cube_poses[..., 3] = np.cos(half_yaw)
        self.cube_poses[..., 6] = np.sin(half_yaw)
        self.batch.forward()

    def set_tasks(self, task_indices: np.ndarray) -> None:
        """Give each environment the task of that index (B,) into PROMPTS."""
        self.task_indices = task_indices
        self.prompts = [PROMPTS[index] for index in task_indices]
        self.cube_indices, goal_indices = np.divmod(task_indices, len(GOALS))
        self.goal_position = self.batch.mocap_pos[np.arange(len(task_indices)), goal_indices, :2]

    def step(self, action: np.ndarray, env_ids: np.ndarray | None = None) -> None:
        """Advance all environments, or only `env_ids`. `action` is (B, 4) in both cases."""
        rows = slice(None) if env_ids is None else env_ids
        target = action.clip(self.hand_target - MAX_TARGET_STEP, self.hand_target + MAX_TARGET_STEP)
        self.hand_target[rows] = target.clip(ACTION_LOW, ACTION_HIGH)[rows]
        self.batch.ctrl[:] = solve_inverse_kinematics(self.hand_target)
        self.batch.step(env_ids, DECIMATION)

    def get_state(self) -> np.ndarray:
        """(B, 4): the hand's target position, and the measured gap between the fingers."""
        finger_gap = self.batch.qpos[:, 4:6].sum(1)
        return np.c_[self.hand_target[:, :3], finger_gap].astype(np.float32)

    def render_images(self, env_ids: np.ndarray | None = None) -> np.ndarray:
        return CAMERA.render(self.batch, CAMERA_TARGET, env_ids)[:, None]  # (B, 1, 64, 64, 3)

    def observe(self) -> dict[str, object]:
        """A batched observation for a Policy."""
        return {
            FEATURES.cameras[0]: self.render_images()[:, 0],
            "observation.state": self.get_state(),
            "task": self.prompts,
        }

    def get_cube_position(self) -> np.ndarray:
        """(B, 3), of the cube that the prompt names."""
        return self.cube_poses[np.arange(len(self.prompts)), self.cube_indices, :3]

    def check_success(self) -> np.ndarray:
        """(B,): whether each task is complete in the current state."""
        cube = self.get_cube_position()
        is_over_goal = np.linalg.norm(cube[:, :2] - self.goal_position, axis=1) < SUCCESS_RADIUS
        is_resting = cube[:, 2] < SUCCESS_MAX_CUBE_HEIGHT
        return is_over_goal & is_resting & (self.hand_position[:, 2] > SUCCESS_MIN_HAND_HEIGHT)

    def run_rollout(
        self, policy: Callable[[int], np.ndarray], max_steps: int = MAX_STEPS
    ) -> Iterator[np.ndarray]:
        """Apply policy(step_index) until all succeed. Each step yields which have so far (B,)."""
        has_succeeded = np.zeros(len(self.prompts), bool)
        for step_index in range(max_steps):
            self.step(policy(step_index))
            has_succeeded = has_succeeded | self.check_success()
            yield has_succeeded
            if has_succeeded.all():
                return


# ---- The scripted expert -------------------------------------------------------------------------

# Its phase follows from the state, by these thresholds in m.
MIN_GRASP_GAP = 0.025  # fingers that are closer together have missed the cube
CLOSED_OPENING = 0.015  # a smaller opening target squeezes a cube
RELEASED_OPENING = 0.05  # a larger one has released it
APPROACH_OPENING = 0.06  # a larger one fits around a cube
MAX_HOLD_DISTANCE = 0.022  # from the hand to a cube that it holds
GRASP_TOLERANCE_XY = 0.009
GRASP_TOLERANCE_Z = 0.006
CARRY_HEIGHT = 0.04  # the hand's lowest with a cube
RELEASE_HEIGHT = 0.046
RELEASE_RADIUS = 0.012
DELIVERED_RADIUS = 0.035  # inside SUCCESS_RADIUS, for a margin

# The hand descends along a cone: its height grows with the horizontal distance to its waypoint.
CONE_RADIUS = 0.008  # m, at the bottom
CONE_SLOPE = 2.5
CLIMB_DISTANCE = 0.045  # m below the cone, where horizontal motion has slowed to zero
POSITION_GAIN = 0.6  # fraction of the horizontal error that one step removes


def compute_expert_action(tables: Tables, aim_error: np.ndarray | float = 0.0) -> np.ndarray:
    """(B, 4). The expert has no memory, so it recovers from any state.

    `aim_error` (B, 2) is added to the position at which it believes the cube to be.
    """
    cube = tables.get_cube_position()
    height = tables.hand_target[:, 2]
    opening = tables.hand_target[:, 3]
    hand_to_cube = cube[:, :2] + aim_error - tables.hand_target[:, :2]
    cube_to_goal = tables.goal_position - cube[:, :2]
    cube_distance = np.linalg.norm(hand_to_cube, axis=1)
    goal_distance = np.linalg.norm(cube_to_goal, axis=1)

    # The phase.
    has_finger_gap = tables.get_state()[:, 3] > MIN_GRASP_GAP
    is_in_hand = np.linalg.norm(cube - tables.hand_position, axis=1) < MAX_HOLD_DISTANCE
    is_holding = has_finger_gap & is_in_hand & (opening < CLOSED_OPENING)
    is_aligned = (cube_distance < GRASP_TOLERANCE_XY) & (height < cube[:, 2] + GRASP_TOLERANCE_Z)
    can_grasp = has_finger_gap & is_aligned
    is_delivered = ~is_holding & (goal_distance < DELIVERED_RADIUS)

    # Vertical motion. A closed, empty hand stays up; after delivery it opens before it rises.
    may_descend = can_grasp | (opening > APPROACH_OPENING)
    distance = np.select([is_holding, may_descend], [goal_distance, cube_distance], np.inf)
    min_height = np.where(is_holding, CARRY_HEIGHT, CUBE_HALF_SIZE)
    cone_height = min_height + CONE_SLOPE * np.maximum(distance - CONE_RADIUS, 0)
    retreat_height = np.where(opening > RELEASED_OPENING, TRAVEL_HEIGHT, height)
    target_height = np.where(is_delivered, retreat_height, np.minimum(cone_height, TRAVEL_HEIGHT))

    # Horizontal motion: proportional control with a speed limit.
    displacement = np.where(is_holding[:, None], cube_to_goal, hand_to_cube)
    speed_scale = np.clip(1 - (target_height - height) / CLIMB_DISTANCE, 0, 1)
    displacement *= np.where(is_delivered, 0, speed_scale)[:, None]
    length = np.linalg.norm(displacement, axis=1, keepdims=True) + 1e-9
    displacement *= np.minimum(POSITION_GAIN, EXPERT_MAX_STEP[0] / length)

    # The gripper.
    is_in_transit = (goal_distance > RELEASE_RADIUS) | (height > RELEASE_HEIGHT)
    should_close = np.where(is_holding, is_in_transit, can_grasp & ~is_delivered)
    target_opening = np.where(should_close, 0, MAX_OPENING)

    change = np.c_[displacement, target_height - height, target_opening - opening]
    return tables.hand_target + change.clip(-EXPERT_MAX_STEP, EXPERT_MAX_STEP)


# ---- Demonstrations ------------------------------------------------------------------------------

MAX_BATCH_SIZE = 100  # environments that are simulated together
REST_TOLERANCE = 1e-4  # m: an episode ends once the expert's target changes by less
WRONG_TASK_PROBABILITY = 0.5
WRONG_TASK_MAX_STEPS = 18  # short, so that the wrong cube is seldom carried away
RIGHT_TASK_MAX_STEPS = 32
AIM_ERROR_STD = 0.013  # m
ACTION_NOISE_STD = 0.002  # m


def record(tables: Tables, frame_stride: int = 1) -> list[Episode]:
    """The expert's episode in each environment, with an image at every `frame_stride`-th step."""
    env_count = len(tables.prompts)
    frames: list[list[np.ndarray]] = [[] for _ in range(env_count)]
    states, actions = [], []
    lengths = np.zeros(env_count, int)
    is_running = np.ones(env_count, bool)
    for step_index in range(MAX_STEPS):
        env_ids = np.flatnonzero(is_running)
        if step_index % frame_stride == 0:
            for env_id, image in zip(env_ids, tables.render_images(env_ids), strict=True):
                frames[env_id].append(image)
        action = compute_expert_action(tables).astype(np.float32)
        states.append(tables.get_state())
        actions.append(action)
        lengths[env_ids] += 1

        is_at_rest = np.abs(action - tables.hand_target).max(1) < REST_TOLERANCE
        is_running &= ~(tables.check_success() & is_at_rest)
        if not is_running.any():
            break
        tables.step(action, np.flatnonzero(is_running))

    states_by_env = np.stack(states, axis=1)
    actions_by_env = np.stack(actions, axis=1)
    return [
        Episode(
            frames=np.stack(frames[env_id]),
            states=states_by_env[env_id, :length],
            actions=actions_by_env[env_id, :length],
            prompts=[tables.prompts[env_id]] * length,
            frame_indices=np.arange(0, length, frame_stride),
        )
        for env_id, length in enumerate(lengths)
    ]


def perturb_initial_states(tables: Tables, rng: np.random.Generator) -> None:
    """Run a noisy expert for a random number of steps, so that demonstrations show recoveries.

    It often approaches the wrong cube. Otherwise the nearest cube would almost always be the right
    one, and a policy would learn to ignore the prompt.
    """
    task_indices = tables.task_indices
    env_count = len(task_indices)
    has_wrong_task = rng.random(env_count) < WRONG_TASK_PROBABILITY
    random_task_indices = rng.integers(len(PROMPTS), size=env_count)
    tables.set_tasks(np.where(has_wrong_task, random_task_indices, task_indices))
    aim_error = rng.normal(0, AIM_ERROR_STD, (env_count, 2))
    max_step_counts = np.where(has_wrong_task, WRONG_TASK_MAX_STEPS, RIGHT_TASK_MAX_STEPS)
    step_counts = rng.integers(0, max_step_counts)
    for step_index in range(step_counts.max()):
        noise = rng.normal(0, ACTION_NOISE_STD, (env_count, 4))
        action = compute_expert_action(tables, aim_error) + noise
        tables.step(action, np.flatnonzero(step_index < step_counts))
    tables.set_tasks(task_indices)


def collect_demonstrations(
    count: int, seed: list[int], frame_stride: int = 1, with_recoveries: bool = True
) -> list[Episode]:
    """Up to `count` expert episodes. The rare ones that fail are dropped."""
    batch_size = min(count, MAX_BATCH_SIZE)
    episodes = []
    for batch_index in trange(math.ceil(count / batch_size), desc="demonstrating", disable=None):
        tables = Tables(batch_size, [*seed, batch_index])
        if with_recoveries:
            perturb_initial_states(tables, np.random.default_rng([*seed, batch_index, 1]))
        recorded = record(tables, frame_stride)
        episodes += [recorded[env_id] for env_id in np.flatnonzero(tables.check_success())]
    return episodes[:count]
