"""Run a policy in closed loop in MuJoCo: score it, or record one run as a GIF.

Run:    python sim_eval.py g1                     every score of PredActor; --model takes your G1
        python sim_eval.py g1 --text stand jog    a GIF; also --velocity, --destination, --push
        python sim_eval.py tabletop               π0.5's scores and a GIF; with --text, only a GIF
Needs:  g1_eval.py, tabletop_eval.py, predactor_onnx.py, cli.py and what they need;
        data/predactor.pt, data/motion_clip.pt, data/pi05.pt.
"""

import argparse
from pathlib import Path

import numpy as np

import cli
import g1
import g1_control
import g1_eval
import g1_model
import runs
import tabletop_eval
from command_parser import parse_command
from errors import InputError, add_error_context, require_finite
from g1_rollout import Evaluator, StepCallback, record_video
from g1_state import CONTROL_RATE
from predactor_mini import Controller
from predactor_onnx import load_policy
from text_encoder import TextEncoder

CHECKPOINT_HELP = "a checkpoint, the name of shipped weights, or an exported model.onnx"

# ---- π0 on the tabletop --------------------------------------------------------------------------


def run_tabletop(args: argparse.Namespace) -> None:
    model = tabletop_eval.load_model(args.checkpoint)
    if args.prompt:
        cli.reject_unused_options(args, "--episodes --delay", "with --text, which only records")
    output_directory = runs.create_output_directory(args, "tabletop")
    metrics: runs.Metrics = {}
    if not args.prompt:
        metrics = tabletop_eval.evaluate_policy(model, args.episode_count, args.seed, args.delay)
    tabletop_eval.record_video(model, output_directory / "tabletop.gif", args.seed, args.prompt)
    runs.report_metrics(output_directory, metrics)


def add_tabletop_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_tabletop)
    add = parser.add_argument
    add("--checkpoint", default="pi05", help=CHECKPOINT_HELP)
    add(
        "--episodes",
        dest="episode_count",
        type=cli.parse_positive_int,
        default=100,
        metavar="N",
        help="for each score",
    )
    add(
        "--delay",
        type=int,
        default=4,
        help="the inference delay, in steps, for scoring real-time chunking; 0 skips that",
    )
    add("--text", dest="prompt", help="record this instruction, and score nothing")


# ---- PredActor on the G1 -------------------------------------------------------------------------

VIDEO_OPTIONS = {"--text", "--velocity", "--height", "--destination", "--push"}
MIN_DEFAULT_SECONDS = 8
DEFAULT_SECONDS_PER_CAPTION = 3
MAX_SECONDS = 120  # all frames are held in memory
MAX_PUSH_VELOCITY = 10  # m/s; four times what the policy survives
MAX_NOISE_SCALE = 10


def read_targets(args: argparse.Namespace) -> np.ndarray:
    """A Controller's targets (1, 4), from --velocity and --height. NaN is no target."""
    targets = np.full((1, 4), np.nan)
    if args.velocity is not None:
        require_finite("--velocity", args.velocity)
        targets[0, g1_control.VELOCITY] = args.velocity
    if args.height is not None:
        require_finite("--height", args.height)
        targets[0, g1_control.HEIGHT] = args.height
    with add_error_context("--velocity or --height"):
        g1_control.check_targets(targets)
    return targets


def parse_commands(commands: list[str], text_encoder: TextEncoder) -> list[str]:
    """The captions of the commands, in order. Each command is relative to the one before it."""
    captions: list[str] = []
    for command in commands:
        parsed = parse_command(command, captions[-1] if captions else "stand", text_encoder)
        print(f"Parsed {command!r} as: {', then '.join(parsed) or 'no change'}")
        captions += parsed
    return captions


def plan_video(args: argparse.Namespace, text_encoder: TextEncoder) -> tuple[StepCallback, int]:
    """The callback that gives a video's commands, and its length in s. Validates the options."""
    targets = read_targets(args)
    if args.destination:
        cli.reject_unused_options(args, "--velocity", "with --destination")
    if not 0 <= args.push_velocity <= MAX_PUSH_VELOCITY:
        raise InputError(f"--push must be 0 to {MAX_PUSH_VELOCITY} m/s, got {args.push_velocity}")
    captions = parse_commands(args.commands or ["walk"], text_encoder)
    seconds = args.seconds or max(MIN_DEFAULT_SECONDS, DEFAULT_SECONDS_PER_CAPTION * len(captions))
    if seconds > MAX_SECONDS:
        raise InputError(f"--seconds must be at most {MAX_SECONDS}, got {seconds}")
    step_count = seconds * CONTROL_RATE
    schedule = {index * step_count // len(captions): text for index, text in enumerate(captions)}

    def give_commands(step: int, controller: Controller, robots: g1.Robots) -> None:
        if step in schedule:
            controller.say(schedule[step])
        if step == 0:
            controller.targets[:] = targets
            controller.go_to(args.destination)

    return give_commands, seconds


def make_evaluator(args: argparse.Namespace) -> Evaluator:
    if not 0 <= args.noise_scale <= MAX_NOISE_SCALE:
        raise InputError(f"--noise must be 0 to {MAX_NOISE_SCALE}, got {args.noise_scale}")
    sim_to_real = g1.SimToRealConfig(
        model=g1_model.read_model(args.model_path) if args.model_path else None,
        delay=args.delay,
        noise_scale=args.noise_scale,
        measures_base_velocity=not args.no_velocity,
    )
    return Evaluator(
        load_policy(args.checkpoint),
        run_count=args.run_count,
        seed=args.seed,
        sim_to_real=sim_to_real,
        guidance_scale=args.guidance_scale,
        guidance_gain=args.guidance_gain,
        encoder_name=args.encoder,
    )


def run_g1(args: argparse.Namespace) -> None:
    evaluator = make_evaluator(args)
    if args.passed_options & VIDEO_OPTIONS:
        cli.reject_unused_options(args, "--runs --only --obstacle --encoder", "on a video")
        callback, seconds = plan_video(args, evaluator.policy.text_encoder)
        evaluator.output_directory = runs.create_output_directory(args, "g1")
        metrics = record_video(evaluator, callback, seconds, args.push_velocity)
    else:
        cli.reject_unused_options(args, "--seconds", "on the scores; add --text for a video")
        trials = [*args.trials, "obstacle"] if args.obstacle else args.trials
        evaluator.output_directory = runs.create_output_directory(args, "g1")
        metrics = g1_eval.run_trials(evaluator, trials or g1_eval.DEFAULT_TRIALS)
    runs.report_metrics(evaluator.output_directory, metrics)


def add_g1_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run_g1)
    add = parser.add_argument_group("the policy").add_argument
    add("--checkpoint", default="predactor", help=CHECKPOINT_HELP)
    add(
        "--cfg",
        dest="guidance_scale",
        type=float,
        help="of classifier-free guidance; 1 disables it (default: the policy's own)",
    )
    add(
        "--gain",
        dest="guidance_gain",
        type=float,
        default=g1_control.DEFAULT_GUIDANCE_GAIN,
        help="of classifier guidance, 0 to 4",
    )

    add = parser.add_argument_group("the robot").add_argument
    add(
        "--model",
        dest="model_path",
        type=Path,
        help="your MuJoCo G1, which is given our PD actuators and the implicitfast integrator",
    )
    add(
        "--delay",
        type=int,
        default=0,
        choices=range(g1.MAX_DELAY + 1),
        help="from an action to the motors, in control steps of 20 ms",
    )
    add(
        "--noise",
        dest="noise_scale",
        type=float,
        nargs="?",
        default=0,
        const=1,
        help="sensor noise, as a multiple of the typical level (1 without a value)",
    )
    add("--no-velocity", action="store_true", help="the base velocity reads 0, as on a real G1")

    add = parser.add_argument_group("the scores").add_argument
    add(
        "--runs",
        dest="run_count",
        type=cli.parse_positive_int,
        default=Evaluator.run_count,
        help="of each skill; the other trials scale with it",
    )
    add("--only", dest="trials", nargs="+", choices=g1_eval.TRIALS, default=[], help="these trials")
    add("--obstacle", action="store_true", help="the trial of walking around a post")
    add("--encoder", default="motion_clip", help="the checkpoint that scores text retrieval")

    add = parser.add_argument_group("a video, in place of the scores").add_argument
    add("--text", dest="commands", nargs="+", help="commands, which share the time equally")
    add("--velocity", type=float, nargs=3, help="forward m/s, lateral m/s and yaw rad/s")
    add("--height", type=float, help="of the pelvis, in m")
    add("--destination", type=float, nargs=2, metavar=("X", "Y"), help="in m")
    add("--push", dest="push_velocity", type=float, default=0.0, help="in m/s, halfway through")
    add("--seconds", type=cli.parse_positive_int, help="default: 8, or 3 for each command")


@cli.handle_errors()
def main() -> None:
    parser = cli.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="environment", required=True)
    common = cli.make_parser(None)
    add_g1_options(subparsers.add_parser("g1", parents=[common], add_help=False))
    add_tabletop_options(subparsers.add_parser("tabletop", parents=[common], add_help=False))
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
