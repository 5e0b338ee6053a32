"""A Policy as a LeRobot plugin, so that lerobot-rollout's control loop can drive a robot with it.

LeRobot finds the parts of a policy type by name: MinisConfig, MinisPolicy and the function
make_minis_pre_post_processors_from_pretrained, all in the module that registered the type.

Shapes: S state dimensions, A action dimensions.
Needs:  lerobot 0.7; pi0_policy.py and what it needs.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import draccus
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.processor import PolicyProcessorPipeline, make_policy_processor_pipelines
from lerobot.robots import make_robot_from_config
from lerobot.robots.sim_robot import SimRobot
from lerobot.rollout import RolloutConfig
from lerobot.scripts.lerobot_rollout import rollout
from lerobot.utils.import_utils import register_third_party_plugins
from torch import Tensor

from errors import InputError
from pi0_policy import Policy

# Policy has its own weights, queue and real-time chunking, and cameras are matched by name.
UNSUPPORTED_OPTIONS = ("--policy", "--inference", "--rename_map", "--device", "--use_torch_compile")


class RobotKeys(NamedTuple):
    """A robot's keys, in the order of lerobot-rollout's tensors."""

    joints: list[str]
    actions: list[str]
    cameras: list[str]


def raise_not_implemented(*arguments: object) -> NoReturn:
    raise NotImplementedError("this policy is for lerobot-rollout; train it with pi0_mini.py")


@PreTrainedConfig.register_subclass("minis")
@dataclass
class MinisConfig(PreTrainedConfig):
    observation_delta_indices = action_delta_indices = reward_delta_indices = None
    get_optimizer_preset = get_scheduler_preset = validate_features = raise_not_implemented


class MinisPolicy(PreTrainedPolicy):
    """Translates between lerobot-rollout's tensors and a Policy's named joints."""

    config_class = MinisConfig
    name = "minis"
    forward = get_optim_params = predict_action_chunk = raise_not_implemented

    def __init__(
        self, policy: Policy, action_names: Sequence[str], config: RolloutConfig, keys: RobotKeys
    ) -> None:
        super().__init__(config.policy)
        self.policy = policy
        self.joints = keys.joints
        self.action_order = [action_names.index(name) for name in keys.actions]
        self.rollout_config = config
        # If Policy rejects the first observation, the shutdown must not command the robot either.
        self.return_to_initial_position = config.return_to_initial_position
        config.return_to_initial_position = False

    @classmethod
    def from_pretrained(
        cls, path: object, config: MinisConfig, revision: object
    ) -> PreTrainedPolicy:
        return config.instance

    def reset(self) -> None:
        self.policy.reset()

    def select_action(self, batch: dict[str, Tensor]) -> Tensor:
        """(1, A), from a batch of one."""
        observation = dict(batch)
        if self.joints:
            state = observation.pop("observation.state")  # (1, S)
            observation.update(zip(self.joints, state.T, strict=True))
        action = self.policy.select_action(observation).reshape(1, -1)
        self.rollout_config.return_to_initial_position = self.return_to_initial_position
        return torch.from_numpy(action[:, self.action_order])


def make_minis_pre_post_processors_from_pretrained(
    **settings: object,
) -> tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]:
    """Empty pipelines, since Policy resizes and normalizes."""
    return make_policy_processor_pipelines([], [])


def parse_rollout_options(options: Sequence[str], checkpoint: str, rate: float) -> RolloutConfig:
    """lerobot-rollout's config from its own options, with --fps at the training `rate`."""
    for option in options:
        if option.startswith(UNSUPPORTED_OPTIONS):
            raise InputError(f"{option} does not apply to this policy; see --help")
    register_third_party_plugins()
    defaults = ["--policy.type=minis", "--policy.device=cpu", f"--fps={rate}"]
    try:
        config = draccus.parse(RolloutConfig, args=[*defaults, *options])
    except draccus.utils.DraccusException as error:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise InputError(f"lerobot-rollout's options: {error}{cause}") from error
    if not math.isclose(config.fps, rate):
        raise InputError(f"--fps is {config.fps:g}, but {checkpoint} was trained at {rate:g} Hz")
    config.policy.pretrained_path = checkpoint
    return config


def get_robot_keys(config: RolloutConfig) -> RobotKeys:
    """The keys that lerobot-rollout passes on. This does not connect to the robot."""
    robot = make_robot_from_config(config.robot)
    suffixes = "" if isinstance(robot, SimRobot) else (".pos", ".vel")
    sensors = robot.observation_features
    return RobotKeys(
        joints=[key for key in sensors if sensors[key] is float and key.endswith(suffixes)],
        actions=[key for key in robot.action_features if key.endswith(suffixes)],
        cameras=[key for key in sensors if isinstance(sensors[key], tuple)],
    )


def run_rollout(
    policy: Policy, action_names: Sequence[str], config: RolloutConfig, keys: RobotKeys
) -> None:
    """Control the robot until --duration or Ctrl-C, and then return it to its initial pose."""
    config.policy.instance = MinisPolicy(policy, action_names, config, keys)
    rollout(config)


def print_actions(policy: Policy, action_names: Sequence[str], config: RolloutConfig) -> None:
    """A dry run: read the robot at the training rate, and print one action a second."""
    robot = make_robot_from_config(config.robot)
    with robot:  # connects and disconnects
        for step in itertools.count():
            start_time = time.perf_counter()
            if 0 < config.duration <= step / config.fps:
                return
            observation = robot.get_observation()
            action = policy.select_action(observation | {"task": config.task})
            if step % math.ceil(config.fps) == 0:
                print(f"At {step / config.fps:.0f} s (measured -> not sent):", flush=True)
                for name, target in zip(action_names, action, strict=True):
                    print(f"  {name:20} {observation.get(name, math.nan):8.2f} -> {target:8.2f}")
            time.sleep(max(0, start_time + 1 / config.fps - time.perf_counter()))
