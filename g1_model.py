"""The MuJoCo model of the 29-joint Unitree G1, built from a table of links, and its kinematics.

Shapes: F frames.
Needs:  mujoco; g1_state.py and what it needs; errors.py, file_io.py, data/g1_links.json.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

import rotations
from errors import add_error_context, warn
from file_io import DATA_DIRECTORY
from g1_state import BODY_COUNT, CONTROL_RATE, FEET, JOINT_COUNT, QPOS_DIM

DECIMATION = 4  # physics steps per control step
# It integrates the PD actuators' damping implicitly, which is stable at any time step.
INTEGRATOR = mujoco.mjtIntegrator.mjINT_IMPLICITFAST

# PD gains. Stiffness is in N m/rad.
LEG_STIFFNESS = [70, 100, 50, 110, 40, 30]  # hip pitch, roll and yaw; knee; ankle pitch and roll
WAIST_STIFFNESS = [60, 80, 80]  # yaw, roll and pitch
ARM_STIFFNESS = [30, 30, 20, 20, 15, 15, 15]  # shoulder (3), elbow, wrist (3)
STIFFNESS = np.array(2 * LEG_STIFFNESS + WAIST_STIFFNESS + 2 * ARM_STIFFNESS)
DAMPING_PER_STIFFNESS = 0.05  # s: also the time by which an unloaded joint lags its target

# ---- Links and geoms -----------------------------------------------------------------------------


@dataclass(frozen=True)
class Link:
    """A row of data/g1_links.json: a body, and the hinge joint to its parent. SI units."""

    body: str
    parent: str
    pos: list[float]
    quat: list[float]
    mass: float
    com: list[float]
    inertia_quat: list[float]
    inertia: list[float]
    joint: str = ""  # the pelvis has none
    axis: list[float] = field(default_factory=list)
    range: list[float] = field(default_factory=list)
    torque: float = 0.0  # the motor's limit
    armature: float = 0.0


@cache
def load_links() -> list[Link]:
    return [Link(**row) for row in json.loads((DATA_DIRECTORY / "g1_links.json").read_text())]


def get_body_names() -> list[str]:
    return [link.body for link in load_links()]


def get_joint_names() -> list[str]:
    return [link.joint for link in load_links()[1:]]


class Geom(NamedTuple):
    type: mujoco.mjtGeom
    points: tuple[float, ...]  # its center, or a capsule's two ends
    size: tuple[float, ...]
    rgba: tuple[float, ...]


CAPSULE = mujoco.mjtGeom.mjGEOM_CAPSULE
SPHERE = mujoco.mjtGeom.mjGEOM_SPHERE
PLANE = mujoco.mjtGeom.mjGEOM_PLANE
SILVER = (0.80, 0.82, 0.86, 1)
BLACK = (0.16, 0.17, 0.20, 1)
BLUE = (0.15, 0.65, 1.0, 1)
FLOOR_COLOR = (0.74, 0.78, 0.82, 1)

FOOT_GEOM = Geom(mujoco.mjtGeom.mjGEOM_BOX, (0.035, 0, -0.02), (0.09, 0.032, 0.015), BLACK)
GEOMS = {  # of the left side; the right is its mirror image
    "pelvis": [Geom(CAPSULE, (0, -0.02, -0.06, 0, 0.02, -0.06), (0.072,), BLACK)],
    "hip_pitch": [Geom(SPHERE, (0, 0.04, -0.02), (0.058,), BLACK)],
    "hip_yaw": [Geom(CAPSULE, (-0.015, 0, 0.05, -0.065, 0, -0.13), (0.056,), SILVER)],
    "knee": [Geom(CAPSULE, (0.005, 0, -0.01, 0.005, 0, -0.25), (0.047,), SILVER)],
    "ankle_roll": [FOOT_GEOM],
    "torso": [
        Geom(CAPSULE, (0.003, 0.03, 0.1, 0.003, 0.03, 0.235), (0.075,), SILVER),  # left chest
        Geom(CAPSULE, (0.003, -0.03, 0.1, 0.003, -0.03, 0.235), (0.075,), SILVER),  # right chest
        Geom(CAPSULE, (0.01, 0, 0.375, 0.01, 0, 0.415), (0.066,), BLACK),  # head
        Geom(SPHERE, (0.042, 0, 0.415), (0.042,), BLUE),  # visor
    ],
    "waist_roll": [Geom(SPHERE, (0, 0, 0), (0.05,), BLACK)],
    "shoulder_pitch": [Geom(SPHERE, (0, 0.03, -0.01), (0.047,), BLACK)],
    "shoulder_yaw": [Geom(CAPSULE, (0, 0, 0.06, 0.01, 0, -0.07), (0.034,), SILVER)],
    "elbow": [Geom(CAPSULE, (0, 0, -0.005, 0.16, 0, -0.01), (0.03,), SILVER)],
    "wrist_yaw": [Geom(CAPSULE, (0.03, 0, 0, 0.1, 0, 0), (0.03,), BLACK)],
}

# ---- Building the model --------------------------------------------------------------------------


def add_link(spec: mujoco.MjSpec, link: Link, collides_with_floor: bool) -> None:
    """Add a body with its geoms and joint. Its inertia is the table's, not that of the geoms."""
    body = spec.body(link.parent).add_body(name=link.body, pos=link.pos, quat=link.quat)
    body.explicitinertial = True
    body.mass = link.mass
    body.ipos = link.com
    body.inertia = link.inertia
    body.iquat = link.inertia_quat

    part = link.body.removeprefix("left_").removeprefix("right_").removesuffix("_link")
    y_sign = -1 if link.body.startswith("right") else 1
    for index, geom in enumerate(GEOMS.get(part, [])):
        points = (np.reshape(geom.points, (-1, 3)) * (1, y_sign, 1)).ravel()
        body.add_geom(
            name=f"{link.body}_{index}",
            type=geom.type,
            size=np.resize(geom.size, 3),
            rgba=geom.rgba,
            contype=collides_with_floor,
            conaffinity=0,
            **{"fromto" if geom.type == CAPSULE else "pos": points},
        )

    if link.joint:
        body.add_joint(name=link.joint, axis=link.axis, range=link.range, armature=link.armature)
    else:
        body.add_freejoint()


def add_self_collision_pairs(spec: mujoco.MjSpec) -> None:
    """List only the pairs of geoms that can touch. Testing them takes a tenth of a step's time."""

    def get_geom_names(side: str, parts: list[str]) -> list[str]:
        return [f"{side}_{part}_link_0" for part in parts]

    leg = ["hip_yaw", "knee", "ankle_roll"]
    upper_leg = ["hip_pitch", "hip_yaw", "knee"]
    forearm = ["elbow", "wrist_yaw"]
    head = "torso_link_2"
    pairs = list(product(get_geom_names("left", leg), get_geom_names("right", leg)))
    pairs += product(get_geom_names("left", forearm), get_geom_names("right", forearm))
    for side, chest in (("left", "torso_link_0"), ("right", "torso_link_1")):
        pairs += product(get_geom_names(side, ["shoulder_yaw", *forearm]), [chest, head])
        pairs += product(get_geom_names(side, forearm), get_geom_names(side, upper_leg))
    for first, second in pairs:
        spec.add_pair(geomname1=first, geomname2=second)


def add_pd_actuators(spec: mujoco.MjSpec, torque_limits: list[float]) -> None:
    """Position control of each joint: torque = kp * (target - angle) - kv * velocity."""
    for joint, stiffness, limit in zip(get_joint_names(), STIFFNESS, torque_limits, strict=True):
        actuator = spec.add_actuator(target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        actuator.set_to_position(kp=stiffness, kv=DAMPING_PER_STIFFNESS * stiffness)
        actuator.forcerange = (-limit, limit)
        actuator.forcelimited = True
        actuator.ctrllimited = False
        actuator.gear[0] = 1


def add_floor(spec: mujoco.MjSpec) -> mujoco.MjsGeom:
    return spec.worldbody.add_geom(type=PLANE, size=(0, 0, 1), rgba=FLOOR_COLOR)


@cache
def build_model(feet_only: bool = False) -> mujoco.MjModel:
    """With `feet_only`, no other body collides with the floor: faster, and valid until a fall."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.integrator = INTEGRATOR
    spec.option.timestep = 1 / CONTROL_RATE / DECIMATION
    spec.option.iterations = 4 if feet_only else 20  # the solver needs more for more contacts
    spec.option.ls_iterations = 6 if feet_only else 20
    add_floor(spec).priority = 1  # so that contacts take the floor's friction
    for index, link in enumerate(load_links()):
        add_link(spec, link, collides_with_floor=index in FEET or not feet_only)
    add_self_collision_pairs(spec)
    add_pd_actuators(spec, [link.torque for link in load_links()[1:]])
    return spec.compile()


# ---- Reading another G1 model --------------------------------------------------------------------

ALL_COLLISION_BITS = 2**31 - 1


def get_torque_limits(spec: mujoco.MjSpec) -> list[float]:
    """Each joint's limit in N m: that of the model's actuator, or else the link table's."""
    limits = {link.joint: link.torque for link in load_links()[1:]}
    for actuator in spec.actuators:
        force_limit = actuator.forcerange[1]
        is_torque_motor = actuator.biastype == mujoco.mjtBias.mjBIAS_NONE
        if is_torque_motor and not force_limit:
            force_limit = actuator.ctrlrange[1] * actuator.gainprm[0]
        if force_limit and actuator.target in limits:
            limits[actuator.target] = force_limit * actuator.gear[0]
    return list(limits.values())


def remove_unused_elements(spec: mujoco.MjSpec) -> list[str]:
    """Leave only a free pelvis and the 29 hinges. Returns the changes that affect the physics."""
    constraints = [*spec.equalities, *spec.tendons]
    for element in [*spec.keys, *spec.sensors, *spec.actuators, *constraints]:
        spec.delete(element)
    joint_names = get_joint_names()
    pelvis = spec.joint(joint_names[0]).parent.parent
    other_joints = [
        joint for joint in spec.joints if joint.name not in joint_names and joint.parent != pelvis
    ]
    for joint in other_joints:
        spec.delete(joint)
    if not pelvis.joints:
        pelvis.add_freejoint()

    changes = []
    if constraints:
        changes.append(f"removed its tendons and equality constraints ({len(constraints)})")
    if other_joints:
        changes.append(f"welded the joints that the 29-joint G1 lacks ({len(other_joints)})")
    return changes


def set_simulation_options(spec: mujoco.MjSpec) -> list[str]:
    """Set INTEGRATOR, and a time step that divides the control period. Returns the changes."""
    changes = []
    if spec.option.integrator != INTEGRATOR:
        name = mujoco.mjtIntegrator(spec.option.integrator).name.removeprefix("mjINT_")
        changes.append(f"replaced its {name.lower()} integrator with implicitfast")
    spec.option.integrator = INTEGRATOR

    decimation = np.ceil(1 / CONTROL_RATE / spec.option.timestep - 1e-6)
    timestep = 1 / CONTROL_RATE / decimation
    if not np.isclose(timestep, spec.option.timestep):
        changes.append(f"shortened its time step from {spec.option.timestep:g} to {timestep:g} s")
    spec.option.timestep = timestep
    return changes


def read_model(path: Path) -> mujoco.MjModel:
    """Another G1 model, which keeps its geoms, inertias, joint parameters and torque limits.

    It gets our PD actuators, and a floor if it has none. Any other change gives a warning.
    """
    joint_names = get_joint_names()
    with add_error_context(path):
        spec = mujoco.MjSpec.from_file(str(path))
        if missing := [name for name in joint_names if not spec.joint(name)]:
            raise ValueError(f"is not a 29-joint G1: it has no {', '.join(missing)}")
        torque_limits = get_torque_limits(spec)
        changes = remove_unused_elements(spec) + set_simulation_options(spec)
        add_pd_actuators(spec, torque_limits)
        if not any(geom.type == PLANE for geom in spec.geoms):
            floor = add_floor(spec)
            floor.contype = floor.conaffinity = ALL_COLLISION_BITS

        model = spec.compile()
        hinge_names = [model.joint(index).name for index in range(1, model.njnt)]
        if model.nq != QPOS_DIM or hinge_names != joint_names:
            raise ValueError("its joints are not in Unitree's order: legs, waist, arms, left first")
    for change in changes:
        warn(f"{path}: {change}")
    return model


# ---- Kinematics ----------------------------------------------------------------------------------


def clip_joint_angles(joint_angles: np.ndarray) -> np.ndarray:
    """Angles (F, 29) within the joints' ranges."""
    lower, upper = build_model(feet_only=True).jnt_range[1:].T
    return joint_angles.clip(lower, upper)


def compute_forward_kinematics(qpos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """World positions of the bodies (F, 30, 3) and of the center of mass (F, 3)."""
    model = build_model(feet_only=True)
    data = mujoco.MjData(model)
    body_positions = np.empty((len(qpos), BODY_COUNT, 3))
    center_of_mass = np.empty((len(qpos), 3))
    # Take the views once: each attribute access of `data` creates a new array object.
    qpos_view = data.qpos
    positions_view = data.xpos[1:]  # body 0 is the world
    center_view = data.subtree_com[1]
    for frame, pose in enumerate(qpos):
        qpos_view[:] = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        body_positions[frame] = positions_view
        center_of_mass[frame] = center_view
    return body_positions, center_of_mass


def compute_sole_tilt(qpos: np.ndarray) -> np.ndarray:
    """(F, 2): each sole's angle to the floor, in rad."""
    model = build_model(feet_only=True)
    data = mujoco.MjData(model)
    quaternions = []
    for pose in qpos:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        quaternions.append(data.xquat[model.jnt_bodyid[FEET]])
    return rotations.compute_tilt(np.concatenate(quaternions)).reshape(-1, 2)


def compute_self_penetration(qpos: np.ndarray, model: mujoco.MjModel | None = None) -> np.ndarray:
    """(F,): the depth in m of the deepest contact between two of the robot's own geoms."""
    model = model or build_model(feet_only=True)
    data = mujoco.MjData(model)
    depths = []
    for pose in qpos:
        data.qpos[:] = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        is_self_contact = model.geom_bodyid[data.contact.geom].all(1)  # body 0 is the world
        depths.append(-data.contact.dist[is_self_contact].min(initial=0))
    return np.array(depths)


def compute_qvel(qpos: np.ndarray) -> np.ndarray:
    """qvel (F, 35) of a sequence (F, 36) at CONTROL_RATE, by central differences."""
    model = build_model(feet_only=True)
    differences = np.empty((len(qpos) - 1, 6 + JOINT_COUNT))
    for frame, velocity in enumerate(differences):
        mujoco.mj_differentiatePos(model, velocity, 1 / CONTROL_RATE, qpos[frame], qpos[frame + 1])
    backward = np.r_[differences[:1], differences]
    forward = np.r_[differences, differences[-1:]]
    return (backward + forward) / 2
