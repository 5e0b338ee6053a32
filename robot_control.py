"""Run a π0 checkpoint or its export on a LeRobot robot, at the rate of its training data.

Other options go to lerobot-rollout: --robot.*, --task, --duration, --display_data and so on.
Joints and cameras are matched by name, before the robot is connected.

Run:    python robot_control.py FILE --robot.type=so101_follower --robot.port=/dev/ttyACM0
            --robot.id=my_arm --robot.cameras="{wrist: {type: opencv, ...}}" [--dry-run]
Needs:  LeRobot's own venv (Python 3.12 or 3.13); lerobot_adapter.py, pi0_policy.py, cli.py and what
        they need.
"""

import importlib.util
from collections.abc import Sequence

import cli
from dataset_metadata import DatasetFeatures
from errors import InputError
from pi0_policy import Policy
from policy_inputs import get_camera_name


def require_matching_names(
    features: DatasetFeatures, joints: Sequence[str], actions: Sequence[str], cameras: Sequence[str]
) -> None:
    """Raise InputError unless a robot with these keys has all that the training data had.

    It may have more sensors, but no more actuators, since nothing would command those.
    """
    expected_cameras = [get_camera_name(camera) for camera in features.cameras]
    differences = []
    if sorted(features.action_names) != sorted(actions):
        differences.append(f"it commands {list(features.action_names)}, the robot has {actions}")
    if not set(features.state_names) <= set(joints):
        differences.append(f"it reads {list(features.state_names)}, the robot has {joints}")
    if not set(expected_cameras) <= set(cameras):
        differences.append(f"it needs the cameras {expected_cameras}, the robot has {cameras}")
    if differences:
        raise InputError(f"the policy does not match the robot: {'; '.join(differences)}")


@cli.handle_errors()
def main() -> None:
    parser = cli.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", help="a checkpoint or an .onnx file")
    parser.add_argument("--dry-run", action="store_true", help="print the actions, and send none")
    parser.add_argument("--replan", type=cli.parse_positive_int, help="steps between chunks")
    parser.add_argument(
        "--delay", type=int, default=0, help="steps that computing a chunk may take"
    )
    parser.add_argument("--seed", type=cli.parse_seed, default=0, help="of the sampling noise")
    args, rollout_options = parser.parse_known_args()
    if not importlib.util.find_spec("lerobot"):
        raise InputError(
            "lerobot is not installed; in a venv of Python 3.12 or 3.13, run: "
            'pip install "lerobot[dataset,feetech]"'
        )
    policy = Policy(args.checkpoint, args.replan, args.delay, seed=args.seed)
    features = policy.metadata.features
    if not (features and features.rate):
        raise InputError(
            f"{args.checkpoint}: records no joint names or rate; train on a LeRobot data set"
        )

    import lerobot_adapter

    config = lerobot_adapter.parse_rollout_options(rollout_options, args.checkpoint, features.rate)
    keys = lerobot_adapter.get_robot_keys(config)
    require_matching_names(features, keys.joints, keys.actions, keys.cameras)
    if args.dry_run:
        lerobot_adapter.print_actions(policy, features.action_names, config)
    else:
        lerobot_adapter.run_rollout(policy, features.action_names, config, keys)


if __name__ == "__main__":
    main()
