"""A batch of simulated Unitree G1 robots: 29 joints under PD control at 50 Hz, in MuJoCo.

g1_state.py defines the frames, and the layout of qpos, the observation and the state.

Shapes: B robots.
Needs:  torch; g1_model.py and what it needs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch

import g1_model
import g1_state
import rotations
from g1_state import CONTROL_RATE, JOINT_ANGLES, JOINT_COUNT, ROOT_QUATERNION

ACTION_SCALE = 0.4  # rad: a joint's PD target is REST + ACTION_SCALE * action
REST = np.concatenate(  # rad: the default joint angles
    [
        [-0.3, 0, 0, 0.63, -0.33, 0],  # left leg
        [-0.3, 0, 0, 0.63, -0.33, 0],  # right leg
        [0, 0, 0],  # waist
        [0.2, 0.2, 0, 1, 0, 0, 0],  # left arm
        [0.2, -0.2, 0, 1, 0, 0, 0],  # right arm
    ]
)
STANDING_HEIGHT = 0.761  # m: of the pelvis, with the joints at REST and the soles on the floor
STANDING_QPOS = np.r_[0, 0, STANDING_HEIGHT, 1, 0, 0, 0, REST]
MAX_DELAY = 5  # control steps

# Domain randomization: each is drawn uniformly, once for each robot.
MAX_RANDOM_DELAY = 2  # control steps
FRICTION_RANGE = (0.5, 1.3)
ADDED_MASS_RANGE = (-1.5, 3)  # kg, on the torso
COM_OFFSET_RANGE = (-0.02, 0.02)  # m, of the torso's center of mass
LOG2_ARMATURE_SCALE_RANGE = (-1, 1)
MOTOR_STRENGTH_RANGE = (0.88, 1.12)


def convert_to_action(joint_angles: np.ndarray) -> np.ndarray:
    """The action whose PD targets are these angles (..., 29)."""
    return (joint_angles - REST) / ACTION_SCALE


@dataclass(frozen=True)
class SimToRealConfig:
    """Ways in which a real robot differs from the ideal simulation, which is the default."""

    model: mujoco.MjModel | None = None  # from g1_model.read_model(), instead of the built-in one
    delay: int = 0  # control steps from an action to the motors
    noise_scale: float = 0.0  # observation noise, as a multiple of SENSOR_NOISE
    measures_base_velocity: bool = True  # if not, BASE_LINEAR_VELOCITY reads 0


class Robots:
    """B robots, each in its own world. Body poses lag qpos by one physics step."""

    def __init__(
        self,
        count: int,
        feet_only: bool = False,
        sim_to_real: SimToRealConfig | None = None,
        seed: int = 0,
    ) -> None:
        self.count = count
        self.sim_to_real = sim_to_real or SimToRealConfig()
        self.model = self.sim_to_real.model or g1_model.build_model(feet_only)
        self.decimation = round(1 / CONTROL_RATE / self.model.opt.timestep)
        self.body_ids = self.model.jnt_bodyid  # the 30 bodies with a joint; a model may have more
        self.batch = Batch(self.model, count, min(count, torch.get_num_threads()))

        # Views of the batch's arrays, under MuJoCo's names.
        self.qpos = self.batch.qpos
        self.qvel = self.batch.qvel
        self.xpos = self.batch.xpos
        self.xmat = self.batch.xmat
        self.cvel = self.batch.cvel
        self.subtree_com = self.batch.subtree_com

        self.action_buffer = np.zeros((count, MAX_DELAY + 1, JOINT_COUNT))  # the latest first
        self.delays = np.full(count, self.sim_to_real.delay)
        self.noise_rng = np.random.default_rng(seed)
        self.reset(np.arange(count))

    def reset(
        self, env_ids: np.ndarray, qpos: np.ndarray = STANDING_QPOS, qvel: np.ndarray | float = 0.0
    ) -> None:
        self.qpos[env_ids] = qpos
        self.qvel[env_ids] = qvel
        self.action_buffer[env_ids] = convert_to_action(qpos[..., None, JOINT_ANGLES])
        self.batch.forward(env_ids, mujoco.mjtStage.mjSTAGE_VEL)

    def step(self, action: np.ndarray) -> None:
        """Send actions (B, 29), and simulate one control period."""
        self.action_buffer[:, 1:] = self.action_buffer[:, :-1]
        self.action_buffer[:, 0] = action
        delayed_action = self.action_buffer[np.arange(self.count), self.delays]
        self.batch.ctrl[:] = REST + ACTION_SCALE * delayed_action
        self.batch.step(nstep=self.decimation)

    def observe(self) -> np.ndarray:
        """(B, 96): joint angles and velocities, gravity, base velocities and the last action."""
        rotation = rotations.convert_to_matrices(self.qpos[:, ROOT_QUATERNION])
        parts = [
            self.qpos[:, JOINT_ANGLES] - REST,
            self.qvel[:, 6:],
            -rotation[:, 2],  # projected gravity
            np.einsum("bij,bi->bj", rotation, self.qvel[:, :3]),  # into the pelvis frame
            self.qvel[:, 3:6],
            self.action_buffer[:, 0],
        ]
        observation = np.hstack(parts, dtype=np.float32)
        if self.sim_to_real.noise_scale:
            unit_noise = self.noise_rng.uniform(-1, 1, observation.shape)
            observation += self.sim_to_real.noise_scale * g1_state.SENSOR_NOISE * unit_noise
        if not self.sim_to_real.measures_base_velocity:
            observation[:, g1_state.BASE_LINEAR_VELOCITY] = 0
        return observation

    def run_rollout(
        self, policy: Callable[[int], np.ndarray], seconds: float
    ) -> Iterator[np.ndarray]:
        """Apply policy(step_index), and yield which robots (B,) have fallen so far."""
        fallen = np.zeros(self.count, bool)
        for step_index in range(round(seconds * CONTROL_RATE)):
            self.step(np.where(fallen[:, None], self.get_passive_action(), policy(step_index)))
            fallen = fallen | self.has_fallen()
            yield fallen

    # ---- Ground truth, which a policy does not observe ----

    @property
    def body_positions(self) -> np.ndarray:
        return self.xpos[:, self.body_ids]  # (B, 30, 3)

    def get_state(self) -> np.ndarray:
        """The whole-body state (B, 188)."""
        # MuJoCo stores a body's velocity as a twist (angular, linear) at the center of mass.
        positions = self.body_positions
        twists = self.cvel[:, self.body_ids]
        lever_arms = positions - self.subtree_com[:, self.body_ids[:1]]
        velocities = twists[..., 3:] + np.cross(twists[..., :3], lever_arms)
        return g1_state.compute_state(self.qpos, self.qvel, positions, velocities)

    def get_foot_clearance(self) -> np.ndarray:
        """(B, 2): the height in m of each foot's lowest corner."""
        foot_ids = self.body_ids[g1_state.FEET]
        up = self.xmat[:, foot_ids, 6:]  # the world's z axis in each foot's frame
        center_height = self.xpos[:, foot_ids, 2] + up @ g1_model.FOOT_GEOM.points
        return center_height - np.abs(up) @ g1_model.FOOT_GEOM.size

    def has_fallen(self) -> np.ndarray:
        return g1_state.has_fallen(self.qpos)

    def get_passive_action(self) -> np.ndarray:
        """The action that leaves only joint damping, so that a fallen robot lies still."""
        return convert_to_action(self.qpos[:, JOINT_ANGLES])

    # ---- Changing the physics ----

    def push(self, speeds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add speeds (B,) in m/s to the roots, in random directions. Returns the change (B, 2)."""
        angles = rng.uniform(0, 2 * np.pi, len(speeds))
        velocity_change = speeds[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        self.qvel[:, :2] += velocity_change
        return velocity_change

    def randomize_dynamics(self, rng: np.random.Generator) -> None:
        """Domain randomization of the delay, friction, mass, armature and motor strength."""
        count = self.count
        get_field = self.batch.expand  # a model field, with a separate copy for each robot
        torso_id = self.body_ids[g1_state.TORSO]
        self.delays = rng.integers(MAX_RANDOM_DELAY + 1, size=count)
        get_field("geom_friction")[:, 0, 0] = rng.uniform(*FRICTION_RANGE, count)  # the floor's
        get_field("body_mass")[:, torso_id] += rng.uniform(*ADDED_MASS_RANGE, count)
        get_field("body_ipos")[:, torso_id] += rng.uniform(*COM_OFFSET_RANGE, (count, 3))
        armature_scale = 2 ** rng.uniform(*LOG2_ARMATURE_SCALE_RANGE, (count, JOINT_COUNT))
        get_field("dof_armature")[:, 6:] *= armature_scale
        motor_strength = rng.uniform(*MOTOR_STRENGTH_RANGE, (count, JOINT_COUNT, 1))
        get_field("actuator_gainprm")[:] *= motor_strength
        get_field("actuator_biasprm")[:] *= motor_strength
        self.batch.set_const()
        self.reset(np.arange(count))

    def set_decimation(self, decimation: int) -> None:
        """Divide a control period into this many physics steps."""
        self.decimation = decimation
        self.batch.expand("opt.timestep")[:] = 1 / CONTROL_RATE / decimation
