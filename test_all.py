"""All tests, one section a file. A test that needs an extra skips without it, and fails in CI."""

import ast
import importlib
import io
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import tomllib
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial, partialmethod
from graphlib import TopologicalSorter
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from PIL import Image, ImageColor

import actpred
import actpred_eval
import augmentation
import benchmark_tools
import checkpoint
import cli
import collect
import command_lexicon
import command_parser
import dataset_checks
import dataset_loader
import ddim
import delta_idm
import delta_idm_data
import delta_idm_eval
import devices
import driving_data
import episode_hashes
import errors
import export_onnx
import file_io
import flow
import footsteps
import g1
import g1_commands
import g1_control
import g1_eval
import g1_model
import g1_rollout
import g1_skills
import g1_state
import gamepad
import guidance
import image_encoder
import image_io
import learn_from_video
import lerobot_frames
import metaworld_env
import metaworld_eval
import motion_captions
import motion_clip
import motion_conventions
import motion_files
import motion_synthesis
import motions
import mt_extend
import mt_parser
import muon
import onnx_runner
import pi0_data
import pi0_eval
import pi0_mini
import pi0_training
import plots
import predactor_data
import predactor_mini
import predactor_onnx
import preprocess
import pusht_eval
import robot_data
import rotations
import runs
import sentence_encoder
import servo_data
import synthetic
import tabletop
import tabletop_eval
import teacher
import teacher_eval
import tracking
import training
import video_io
import web_simulation
import web_ui
from action_transforms import DeltaActions, find_periods
from camera import Camera
from captions import ARM_CAPTIONS, CAPTIONS, LEG_CAPTIONS, join_caption, split_caption
from command_parser import CommandParseError
from dataset_loader import DatasetRequest
from dataset_metadata import DatasetFeatures, DatasetMetadata
from errors import InputError
from g1_rollout import EVALUATION_WINDOW, Evaluator, Trajectory, make_command_callback
from motion_synthesis import synthesize_motion
from pi0_policy import Policy
from policy_server import make_server, pack_array, unpack_array
from predactor_mini import Controller
from text_encoder import TextEncoder

os.environ["ROBOT_MINIS_CACHE"] = ""  # no test touches the user's frame cache
ROOT = Path(__file__).parent
assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-4)


def skip_or_fail_in_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_extra(module, extra):
    try:
        return importlib.import_module(module)
    except ImportError:
        skip_or_fail_in_ci(f"needs the [{extra}] extra")


@pytest.fixture(autouse=True)
def seed_and_enter_tmp_path(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


def run_script(command):
    """Run `NAME.py ARGS` in this process. Returns the metrics if the command has --out."""
    name, *arguments = shlex.split(command)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        importlib.import_module(name.removesuffix(".py")).main()
    if "--out" in arguments:
        output_directory = Path(arguments[arguments.index("--out") + 1])
        return json.loads((output_directory / "metrics.json").read_text())


def get_error_message(command):
    """The one-line message with which a command exits."""
    with pytest.raises(SystemExit) as exit_info:
        run_script(command)
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


def have_equal_weights(first_path, second_path):
    first = checkpoint.read_checkpoint(first_path).weights
    second = checkpoint.read_checkpoint(second_path).weights
    return all(torch.equal(first[key], second[key]) for key in first)


# ---- flow.py -------------------------------------------------------------------------------------


def compute_gaussian_velocity(x, t, mean=2.0, std=0.5):
    """The exact velocity from N(0, 1) to N(mean, std)."""
    t = t[:, None, None]
    return mean + (t * std**2 - (1 - t)) / ((1 - t) ** 2 + (t * std) ** 2) * (x - t * mean)


def test_euler_integration_solves_a_gaussian_flow():
    noise = torch.randn(5, 3, 2)
    samples = flow.integrate_euler(compute_gaussian_velocity, noise, step_count=1000)
    assert_close(samples, 2 + 0.5 * noise, atol=0.01)


def test_training_times_follow_a_beta_distribution():
    expected = 1 - (0.001 + 0.999 * torch.distributions.Beta(1.5, 1.0).sample((50_000,)))
    levels = torch.linspace(0.05, 0.95, 10)
    assert_close(flow.sample_time(50_000).quantile(levels), expected.quantile(levels), atol=0.01)


def test_flow_loss_ignores_padded_steps_and_dimensions():
    actions, noise = torch.randn(2, 2, 4, 3)
    mask = torch.zeros(2, 4, 3, dtype=torch.bool)
    mask[:, :2, :2] = True
    padded = torch.where(mask, actions, torch.nan)
    loss = flow.compute_flow_loss(lambda x, t: 0 * x, padded, noise, torch.rand(2), mask)
    assert_close(loss, (actions - noise)[:, :2, :2].square().mean())


def test_flow_loss_is_zero_for_the_true_velocity():
    actions = torch.tensor([3.0, -2.0]).expand(50, 2)

    def compute_true_velocity(x, t):
        return (actions - x) / (1 - t[:, None])

    t = 0.9 * torch.rand(50)
    assert flow.compute_flow_loss(compute_true_velocity, actions, torch.randn(50, 2), t) < 1e-8


def test_velocity_receives_one_time_per_sample():
    shapes = set()
    x = torch.randn(5, 3)

    def record_time_shape(x, t):
        shapes.add(t.shape)
        return x

    flow.compute_flow_loss(record_time_shape, x, x, flow.sample_time(5))
    flow.integrate_euler(record_time_shape, x)
    assert shapes == {(5,)}


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"t": torch.ones(5, 1)}, "t has shape"),
        ({"mask": torch.ones(5, 3, 1).bool()}, "same axes"),
        ({"velocity": lambda x, t: x[:, None]}, "velocity has shape"),
    ],
)
def test_flow_loss_rejects_shapes_that_would_broadcast(change, cause):
    x = torch.randn(5, 3)
    arguments = {"velocity": lambda x, t: x, "actions": x, "noise": x, "t": torch.rand(5)}
    with pytest.raises(ValueError, match=cause):
        flow.compute_flow_loss(**arguments | change)


def test_prefix_weights_match_the_rtc_paper():
    c = np.array([3, 2, 1]) / 4  # its equation 5, for the three steps between delay and overlap
    expected = np.r_[1, 1, c * np.expm1(c) / (np.e - 1), 0, 0]
    np.testing.assert_allclose(flow.get_prefix_weights(7, 2, 5), expected, atol=1e-6)


def test_rtc_guidance_matches_finite_differences():
    matrix = torch.randn(6, 6).double()
    x, previous_chunk = torch.randn(2, 1, 6, 2).double()
    weights = flow.get_prefix_weights(6, 2, 4).double()
    t = torch.tensor([0.3]).double()

    def predict_velocity(x, t):
        return (matrix @ x).tanh()

    def compute_cost(x):
        x_1 = x + 0.7 * predict_velocity(x, t)
        return (weights[:, None] * (x_1 - previous_chunk) ** 2).sum() / 2

    steps = 1e-5 * torch.eye(12).double().view(12, 1, 6, 2)
    gradient = torch.stack([compute_cost(x + h) - compute_cost(x - h) for h in steps]) / 2e-5
    expected = predict_velocity(x, t) - 0.58 / 0.21 * gradient.view(1, 6, 2)
    assert_close(flow.apply_rtc_guidance(predict_velocity, previous_chunk, weights)(x, t), expected)


# ---- preprocess.py, tokenizer.py and image_io.py -------------------------------------------------


def make_values_with_an_outlier():
    """Three features: normal, constant, and constant but for one value."""
    values = torch.stack([3 * torch.randn(5000) + 7, torch.ones(5000), torch.zeros(5000)], dim=-1)
    values[0, 2] = 50
    return values


@pytest.mark.parametrize("quantiles, expected_scale", [(False, 3), (True, 3 * 2.326)])
def test_normalizer_fits_z_scores_or_quantiles(quantiles, expected_scale):
    normalizer = preprocess.Normalizer(3)
    normalizer.fit(make_values_with_an_outlier(), quantiles)
    assert normalizer.scale[0].item() == pytest.approx(expected_scale, rel=0.05)


@pytest.mark.parametrize("quantiles", [False, True])
def test_normalizer_is_bounded_and_invertible(quantiles):
    values = make_values_with_an_outlier()
    normalizer = preprocess.Normalizer(3)
    normalizer.fit(values, quantiles)
    assert normalizer(values).abs().max() <= 20.01
    assert_close(normalizer.unnormalize(normalizer(values)), values)


def test_tokens_ignore_case_and_punctuation():
    assert preprocess.tokenise(["Go, LEFT!", "go"], ("go", "left")).tolist() == [[1, 2], [1, 0]]


@pytest.mark.parametrize(
    "prompt, cause",
    [("go north", "unknown words: north"), ("go " * 49, "49 words"), ("?", "0 words")],
    ids=["unknown", "long", "empty"],
)
def test_tokenizer_rejects_a_prompt_instead_of_dropping_words(prompt, cause):
    with pytest.raises(InputError, match=cause):
        preprocess.tokenise([prompt], ("go", "left"))


def make_random_pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def test_resizing_pads_to_keep_the_aspect_ratio():
    image = image_io.read_image(np.full((40, 80, 3), 200, np.uint8), 64)
    assert image[:15].max() == image[49:].max() == 0
    assert (image[17:47] == 200).all()


def test_image_file_variants_give_the_same_pixels():
    gray = make_random_pixels(40, 90)
    image = Image.fromarray(gray)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation of a camera on its side
    image.save("gray.png")
    image.convert("RGBA").save("mit Alpha 图.png")
    image.rotate(90, expand=True).save("rotated.png", exif=exif)
    Image.fromarray(gray.astype(np.uint16) * 257).save("16_bits.png")
    Image.fromarray(np.float32(gray / 255)).save("float.tif")
    for path in Path().iterdir():
        np.testing.assert_array_equal(image_io.convert_to_rgb(path), np.dstack([gray] * 3))


@pytest.mark.parametrize(
    "convert, tolerance",
    [
        (lambda pixels: pixels / 255, 0),
        (lambda pixels: pixels.astype(float), 0),
        (lambda pixels: pixels.tolist(), 0),
        (lambda pixels: torch.tensor(pixels).permute(2, 0, 1) / 255, 0),
        (lambda pixels: (torch.tensor(pixels) / 255).bfloat16(), 1),
        (lambda pixels: np.where(pixels == 255, 1.02, np.where(pixels, pixels / 255, -0.01)), 0),
        (lambda pixels: np.where(pixels == 255, 261.5, np.where(pixels, pixels, -3.0)), 0),
    ],
    ids=["unit", "float", "list", "channels_first", "bfloat16", "overshoot", "overshoot_255"],
)
def test_image_array_variants_give_the_same_pixels(convert, tolerance):
    pixels = make_random_pixels(20, 30, 3)
    converted = image_io.convert_to_rgb(convert(pixels))
    np.testing.assert_allclose(converted.astype(int), pixels, atol=tolerance)


@pytest.mark.parametrize(
    "convert, cause",
    [
        (lambda pixels: pixels.astype(np.uint16) * 16, "another scale"),
        (lambda pixels: pixels / 127.5 - 1, "another scale"),
        (lambda pixels: pixels / 25.5, "another scale"),
        (lambda pixels: np.where(pixels > 9, pixels / 255, np.nan), "NaN"),
        (lambda pixels: np.zeros((1, 10_001), np.uint8), "limit is 10000"),
        (lambda pixels: "missing.png", "missing.png"),
    ],
    ids=["12_bits", "signed", "depth", "nan", "too_wide", "missing"],
)
def test_ambiguous_or_invalid_image_is_rejected(convert, cause):
    with pytest.raises(InputError, match=cause):
        image_io.convert_to_rgb(convert(make_random_pixels(20, 30, 3)))


def test_crop_is_in_fractions_of_the_image():
    pixels = make_random_pixels(64, 128, 3)
    cropped = image_io.read_image(pixels, 32, crop=(0.25, 0.5, 0.5, 1))
    np.testing.assert_array_equal(cropped, pixels[32:, 32:64])


# ---- errors.py, file_io.py, runs.py and cli.py ---------------------------------------------------


def test_missing_extra_names_its_install_command():
    with pytest.raises(InputError, match=r'pip install ".\[web\]"'):
        errors.import_optional("no_such_package", "web")


def test_full_disk_keeps_the_previous_file(monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    file_io.write_atomically(Path("file"), b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="file: could not be written .No space"):
        file_io.write_atomically(Path("file"), b"new")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"old"]


def test_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="invalid literal"), cli.handle_errors():
        int("a bug")


def test_invalid_option_exits_with_one_line():
    assert "--steps: expected an integer of 1 or more" in get_error_message("pi0_mini.py --steps 0")


def test_metrics_list_only_this_runs_warnings(capsys):
    errors.warn("from an earlier run")
    with cli.handle_errors():
        errors.warn("episode 3 was dropped")
        runs.report_metrics(Path(), {"error": 0.5})
    metrics = json.loads(Path("metrics.json").read_text())
    assert metrics == {"error": 0.5, "warnings": ["episode 3 was dropped"]}
    assert "warning: episode 3 was dropped" in capsys.readouterr().out


def test_output_directory_is_not_overwritten():
    Path("recording").mkdir()
    np.save("recording/actions.npy", [1])
    assert "already contains actions.npy" in get_error_message("pi0_mini.py --out recording")
    assert np.load("recording/actions.npy") == [1]


def test_output_directory_that_is_a_file_is_rejected():
    Path("notes.txt").touch()
    assert "--out notes.txt" in get_error_message("pi0_mini.py --out notes.txt")


def test_output_directory_rejects_concurrent_run(monkeypatch):
    monkeypatch.setattr(dataset_loader, "load_split", None)  # it comes before any data is read
    with FileLock("busy/.lock"):
        assert "in use by another run" in get_error_message("pi0_mini.py --out busy")


@pytest.mark.parametrize(
    "command, cause",
    [
        ("pi0_mini.py --checkpoint pi0 --steps 5", "--steps would have no effect"),
        ("pi0_mini.py --init pi0 --width=64", "--width would have no effect"),
        ("pi0_mini.py --checkpoint pi0 --batch 32", "--batch would"),  # its default
        ("pi0_mini.py --positions all", "--positions would"),
        ("delta_idm.py --label film.mp4 --look 4", "--lookahead would"),
        ("actpred.py --init actpred --encoder gru", "--encoder would"),
        ("actpred.py --rows 5", "--rows would"),
        ("teacher.py --evaluate --steps 5", "--steps would"),
        ("teacher.py --robots 1", "--robots must be 8 to"),
        ("collect.py --total-frames 5", "--total-frames would"),
        ("collect.py --fps 30", "--fps would"),
        ("sim_eval.py g1 --seconds 1", "--seconds would"),
        ("sim_eval.py g1 --text walk --runs 2", "--runs would"),
        ("sim_eval.py g1 --velocity 50 0 0", "-0.55 to 2.5, got 50"),
        ("sim_eval.py g1 --height nan", "NaN"),
        ("sim_eval.py tabletop --text go --episodes 3", "--episodes would"),
    ],
)
def test_unusable_option_is_rejected_before_any_file_is_written(command, cause):
    assert cause in get_error_message(command)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["pi0_mini", "delta_idm", "sim_eval", "pi0_policy"])
def test_help_prints_in_a_windows_code_page(name, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        run_script(f"{name}.py --help")
    sys.stdout.flush()
    assert b"?0" in sys.stdout.buffer.getvalue()  # π0


@pytest.mark.parametrize(
    "command", ["teacher.py", "predactor_mini.py", "actpred.py --checkpoint actpred"]
)
def test_single_process_command_rejects_torchrun(command, monkeypatch):
    monkeypatch.setattr(runs, "WORLD_SIZE", 2)
    assert "not torchrun" in get_error_message(command)
    assert not list(Path().iterdir())


# ---- checkpoint.py and migrations.py -------------------------------------------------------------


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_pickled_code_in_a_checkpoint_never_runs():
    torch.save({"format": MaliciousPickle()}, "malicious.pt")
    with pytest.raises(InputError, match="malicious.pt: .*pickled code"):
        checkpoint.read_checkpoint("malicious.pt")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "name, cause",
    [
        ("truncated.pt", "truncated"),
        ("newer.pt", "format 99"),
        ("other.pt", "not a robot-minis checkpoint"),
        ("empty.pt", "do not match Pi0"),
        ("missing.pt", "no such checkpoint"),
        ("teacher", "contains a Teacher model; expected a Pi0"),
    ],
)
def test_invalid_checkpoint_is_named_with_the_cause(name, cause):
    content = {"format": checkpoint.FORMAT, "model": "Pi0", "config": {}, "weights": {}}
    Path("truncated.pt").write_bytes((ROOT / "data/pi0.pt").read_bytes()[:9000])
    torch.save(content | {"format": 99}, "newer.pt")
    torch.save({"a": 1}, "other.pt")
    torch.save(content, "empty.pt")
    assert re.search(f"{name}: .*{cause}", get_error_message(f"pi0_mini.py --checkpoint {name}"))


def test_only_weights_of_the_same_shape_are_copied():
    model = torch.nn.Linear(3, 2)
    weights = {"weight": torch.ones(2, 5), "bias": torch.tensor([4.0, 5.0])}
    assert checkpoint.copy_matching_weights(model, weights) == {"bias"}
    assert model.bias.tolist() == [4, 5]


def test_copying_an_unknown_weight_is_an_error():
    with pytest.raises(KeyError, match="renamed"):
        checkpoint.copy_matching_weights(torch.nn.Linear(3, 2), {"renamed": torch.ones(2)})


def extract_release(archive):
    """Files as a release wrote them. Returns their inputs and outputs in that release."""
    zipfile.ZipFile(ROOT / "data" / archive).extractall()
    return torch.load("answers.pt")


@pytest.mark.parametrize(
    "name, module",
    [
        ("pi0.pt", pi0_mini),
        ("pi05.pt", pi0_mini),
        ("delta_idm", delta_idm),
        ("actpred.pt", actpred),
        ("gru.pt", actpred),
        ("predactor.pt", predactor_mini),
    ],
)
def test_format_1_policy_gives_the_same_outputs(name, module):
    inputs, expected = extract_release("released.zip")[name]
    assert_close(module.load(name).sample(*inputs), expected, rtol=1e-5)


def test_format_1_teacher_gives_the_same_outputs():
    observations, expected = extract_release("released.zip")["teacher.pt"]
    assert_close(teacher.load("teacher.pt").actor(observations), expected)


def test_format_1_motion_encoder_gives_the_same_outputs():
    motions, expected = extract_release("released.zip")["clip.pt"]
    assert_close(motion_clip.load("clip.pt").encode_motion(motions), expected)


def test_format_1_collection_is_read_whole():
    expected = extract_release("released.zip")["collection"]
    records, clips = collect.read(Path("collection"))
    assert_close(torch.tensor(records["action"]), expected)
    assert clips[0].captions[0] == "stand"


def test_unversioned_recording_is_read_whole():
    expected = extract_release("released.zip")["recording"]
    _, (episode,) = servo_data.read_recordings(Path("recording"))
    assert_close(episode.rows, expected)


def test_format_1_predactor_accepts_only_the_commands_that_it_learned():
    extract_release("released.zip")
    controller = predactor_mini.Controller(predactor_mini.load("predactor.pt"))
    assert controller.say("walk") == "walk"
    assert controller.say("do not run") == "walk"
    for command in ("12345", "wave your left hand", "walk and wave"):
        with pytest.raises(ValueError, match=command):
            controller.say(command)


def test_unversioned_export_gives_the_same_outputs():
    require_extra("onnxruntime", "onnx")
    inputs, expected = extract_release("released.zip")["pi0.onnx"]
    feed = dict(zip(["images", "tokens", "state", "noise"], map(np.asarray, inputs), strict=True))
    actions = onnx_runner.OnnxModel("pi0.onnx").run(feed)["actions"]
    assert_close(torch.from_numpy(actions), expected)


def test_unversioned_export_runs_in_a_policy():
    require_extra("onnxruntime", "onnx")
    (images, _, state, _), _ = extract_release("released.zip")["pi05.pt"]
    observation = {"observation.images.top": images[0, 0], "observation.state": state[0]}
    assert Policy("pi0.onnx").select_action(observation | {"task": "go"}).shape == (4,)


@pytest.mark.parametrize(
    "name, module",
    [
        ("previous", pi0_mini),
        ("no_state", pi0_mini),
        ("absolute", pi0_mini),
        ("trajectory", pi0_mini),
        ("delta_idm", delta_idm),
        ("actpred", actpred),
        ("actpred_plain", actpred),
        ("predactor", predactor_mini),
    ],
)
def test_format_2_policy_gives_the_same_outputs(name, module):
    inputs, expected = extract_release("released_0_2.zip")[name]
    assert_close(module.load(f"{name}.pt").sample(*inputs), expected, rtol=1e-5)


def test_format_1_policy_is_evaluated_with_its_own_encoder(fewer_scenes):
    extract_release("released.zip")
    command = "pi0_mini.py --checkpoint pi0.pt --euler-steps 1 --out run"
    expected = checkpoint.count_parameters(pi0_mini.load("pi0.pt"))
    assert run_script(command)["parameters"] == expected


@pytest.mark.parametrize("name", ["previous", "no_state"])
def test_format_2_policy_can_be_saved_and_exported_again(name):
    require_extra("onnxruntime", "onnx")
    inputs, expected = extract_release("released_0_2.zip")[name]
    checkpoint.save_checkpoint("saved.pt", pi0_mini.load(f"{name}.pt"))
    run_script("export_onnx.py saved.pt --out run")
    graph = onnx_runner.OnnxModel("run/model.onnx")
    feed = dict(zip(graph.metadata.inputs, map(np.asarray, inputs), strict=True))
    assert_close(torch.from_numpy(graph.run(feed)["actions"]), expected, atol=1e-3)


def test_format_2_metadata_keeps_its_public_keys():
    extract_release("released_0_2.zip")
    about = Policy("previous.pt").about
    assert about["cameras"] == ("observation.images.top",)
    assert about["state_names"] == ("elbow", "wrist")
    assert about["action_names"] == ("wrist", "elbow", "grip")
    assert about["rate"] == 10
    assert about["action_high"] == pytest.approx([1, 1, 1], abs=0.01)


def test_format_2_export_and_checkpoint_give_the_same_chunk():
    require_extra("onnxruntime", "onnx")
    extract_release("released_0_2.zip")
    observation = {
        "observation.images.top": np.zeros((64, 64, 3), np.uint8),
        "observation.state": [0.2, 0.4],
        "previous_action": [0.45, 0.25, 1],
    }
    expected = Policy("previous.pt").infer(observation)["actions"]
    actions = Policy("previous.onnx").infer(observation)["actions"]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_format_2_training_resumes_with_its_own_model_and_settings():
    expected_losses = extract_release("released_0_2.zip")["unfinished"]
    model = pi0_mini.load("unfinished/checkpoint.pt")
    dataset = dataset_loader.load_overfit_split(DatasetRequest(("roads",))).train
    config = replace(pi0_training.ROADS_TRAINING, steps=4, batch_size=2, vary_lighting=False)
    run = training.Run(Path("unfinished"), resume=True)
    losses = pi0_mini.train(model, dataset, config, run)
    assert_close(torch.tensor(losses), expected_losses, rtol=0.02)  # bfloat16 may round


def test_unfinished_format_2_training_is_kept_and_can_be_fine_tuned():
    extract_release("released_0_2.zip")
    stored_bytes = Path("unfinished/checkpoint.pt").read_bytes()
    options = "--overfit --steps 4 --batch 2 --euler-steps 1"
    message = get_error_message(
        f"pi0_mini.py {options} --width 8 --depth 1 --out unfinished --resume"
    )
    assert "cannot resume, because these changed: mlp_widths" in message
    assert Path("unfinished/checkpoint.pt").read_bytes() == stored_bytes

    run_script(f"pi0_mini.py {options} --init unfinished/checkpoint.pt --learning-rate 0 --out run")
    expected = pi0_mini.load("unfinished/checkpoint.pt").image_encoder.state_dict()
    assert_close(pi0_mini.load("run/checkpoint.pt").image_encoder.state_dict(), expected)


# ---- training.py, muon.py and devices.py ---------------------------------------------------------


@dataclass(frozen=True)
class LinearConfig:
    size: int = 4


class LinearModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.config = LinearConfig()
        self.layer = torch.nn.Linear(4, 4)

    def get_hidden_matrices(self):
        return [self.layer.weight]

    def forward(self, x):
        return (self.layer(x) - x.flip(1)).square().mean()


def fit_linear_model(directory, resume=False, on_batch=None, data=(), **config):
    """`on_batch(index, batch)` may change a batch in place."""
    Path(directory).mkdir(exist_ok=True)
    indices = count()

    def sample_batch(batch_size):
        batch = torch.randn(batch_size, 4)
        if on_batch:
            on_batch(next(indices), batch)
        return (batch,)

    run = training.Run(Path(directory), 0, "cpu", resume)
    config = training.TrainConfig(**{"steps": 30} | config)
    return training.fit(LinearModel(), sample_batch, config, run, data)


def interrupt_linear_training(directory, signal_number=signal.SIGINT, **config):
    def send_signal(index, _):
        if index == 11:
            signal.raise_signal(signal_number)

    with pytest.raises(KeyboardInterrupt, match="after step 12"):
        fit_linear_model(directory, on_batch=send_signal, **config)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_and_resumed_run_equals_an_uninterrupted_one(signal_number):
    expected = fit_linear_model("whole", ema_decay=0.9)
    interrupt_linear_training("parts", signal_number, ema_decay=0.9)
    assert fit_linear_model("parts", resume=True, ema_decay=0.9) == expected
    assert have_equal_weights("whole/checkpoint.pt", "parts/checkpoint.pt")


@pytest.mark.parametrize("change", [{"ema_decay": 0.5}, {"data": [np.ones(2)]}], ids=str)
def test_resume_names_a_changed_setting(change):
    interrupt_linear_training("run")
    with pytest.raises(InputError, match=f"changed: {next(iter(change))} from"):
        fit_linear_model("run", resume=True, **change)


@pytest.mark.parametrize(
    "option, cause",
    [("--batch 2", "batch_size from 32 to 2"), ("--temperature 1", "temperature from")],
)
def test_resume_names_a_changed_option(option, cause):
    command = "pi0_mini.py --overfit --steps 1 --width 8 --depth 1 --euler-steps 1 --out run"
    run_script(command)
    assert cause in get_error_message(f"{command} --resume {option}")


def test_fit_works_outside_the_main_thread():
    with ThreadPoolExecutor(1) as executor:
        history = executor.submit(fit_linear_model, "thread").result()
    assert history == fit_linear_model("main")


def test_saved_weights_are_the_exponential_moving_average(monkeypatch):
    biases = []
    forward = LinearModel.forward

    def record_bias(self, x):
        biases.append(self.layer.bias.detach().clone())
        return forward(self, x)

    monkeypatch.setattr(LinearModel, "forward", record_bias)
    fit_linear_model("run", ema_decay=0.5, learning_rate=0.05)
    saved = checkpoint.read_checkpoint("run/checkpoint.pt")
    expected = biases[0]
    for step, bias in enumerate([*biases[1:], saved.training_state["online_model"]["layer.bias"]]):
        expected = torch.lerp(bias, expected, min(0.5, step / (step + 10)))
    assert_close(saved.weights["layer.bias"], expected, atol=1e-6)
    assert not torch.allclose(expected, bias, atol=1e-5)


def test_non_finite_loss_keeps_the_last_checkpoint(monkeypatch):
    def corrupt_batch(index, batch):
        if index == 5:
            batch.fill_(torch.nan)

    monkeypatch.setattr(training, "SAVE_INTERVAL", 0)
    with pytest.raises(FloatingPointError, match="step 5"):
        fit_linear_model("run", on_batch=corrupt_batch)
    assert checkpoint.read_checkpoint("run/checkpoint.pt").training_state["step"] == 5


def test_redirected_training_logs_lines_instead_of_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(training, "LOG_INTERVAL", 0)
    losses = fit_linear_model("run", steps=2)
    output = capsys.readouterr()
    assert output.out.splitlines()[1] == f"step 2 of 2: loss {losses[1]:.4g}"
    assert not output.err


KILL_LOOP_SCRIPT = """
import os, pathlib, random, signal, sys, time, torch._dynamo, actpred, actpred_eval, checkpoint
import training
training.SAVE_INTERVAL = 0
path = pathlib.Path("killed/checkpoint.pt")
step = 0
random.seed(0)
for _ in range(20):
    modified = path.exists() and path.stat().st_mtime_ns
    if not (child := os.fork()):  # far faster than starting Python again
        sys.argv += ["--resume"] * path.exists()
        actpred.main()
        os._exit(0)
    while modified == (path.exists() and path.stat().st_mtime_ns):
        assert not os.waitpid(child, os.WNOHANG)[0], "the run ended by itself"
        time.sleep(0.001)
    time.sleep(random.uniform(0, 0.02))  # it saves after every step, so many kills hit a save
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert step < (step := checkpoint.read_checkpoint(path).training_state["step"]) < 200
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs Unix, to fork and kill")
def test_run_that_is_killed_twenty_times_resumes_exactly():
    command = "actpred.py --steps 200 --device cpu --out"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    arguments = [sys.executable, "-c", KILL_LOOP_SCRIPT, *command.split()[1:], "killed"]
    subprocess.run(arguments, env=environment, check=True)
    assert run_script(f"{command} killed --resume") == run_script(f"{command} whole")
    assert have_equal_weights("killed/checkpoint.pt", "whole/checkpoint.pt")


@pytest.mark.parametrize("name", ["checkpoint.pt", "weights.pt"])
def test_trained_weights_are_not_overwritten(name):
    Path("run").mkdir()
    Path("run", name).touch()
    assert "contains a checkpoint" in get_error_message("pi0_mini.py --out run")


def test_two_processes_give_the_losses_of_one():
    write_manifest(12, 4)
    options = "--data manifest.jsonl --steps 4 --device cpu"
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    command = [sys.executable, *torchrun.split(), ROOT / "pi0_mini.py", *options.split()]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    (directory,) = Path("runs").iterdir()  # only rank 0 writes
    run_script(f"pi0_mini.py {options} --out one")
    expected = checkpoint.read_checkpoint("one/checkpoint.pt").training_state["losses"]
    losses = checkpoint.read_checkpoint(directory / "checkpoint.pt").training_state["losses"]
    assert_close(losses, expected, rtol=2e-3)


def test_muon_agrees_with_torch():
    weights = [torch.randn(shape, requires_grad=True) for shape in [(6, 9), (6, 9), (9, 4)]]
    expected = [weight.detach().clone().requires_grad_() for weight in weights]
    optimizers = [
        muon.Muon(weights, weight_decay=0.1),
        torch.optim.Muon(expected, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        for weight, expected_weight in zip(weights, expected, strict=True):
            weight.grad = expected_weight.grad = torch.randn_like(weight)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert_close(weights, expected, atol=0.01)  # torch's rounds to bfloat16


@pytest.mark.parametrize("shape", [(300, 500), (500, 301)])
def test_large_matrix_is_orthogonalized_in_halves(shape):
    matrix = torch.randn(1, *shape)
    update = muon.orthogonalize(matrix)
    for half in update[0].chunk(2, dim=int(np.argmin(shape))):
        assert (torch.linalg.svdvals(half) - 1).abs().max() < 0.35
    assert torch.cosine_similarity(update.flatten(), matrix.flatten(), dim=0) > 0.9


def test_auto_device_is_the_cpu_even_with_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices.select_device("auto").type == "cpu"


def test_each_torchrun_process_sets_its_own_gpu(monkeypatch):
    current_devices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current_devices.append)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [devices.select_device("cuda")] == current_devices == [torch.device("cuda", 1)]


def test_more_processes_than_gpus_are_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match="a GPU for each of 2"):
        devices.select_device("cuda")


@pytest.mark.parametrize("device", ["mps", "meta"])
def test_gradient_clipping_arguments_suit_devices_without_foreach(device, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.utils, "clip_grad_norm_", lambda _, *a, **k: calls.append((a, k)))
        fit_linear_model("run", steps=1)
    arguments, keywords = calls[0]
    with torch._subclasses.FakeTensorMode():
        weight = torch.empty(3, device=device)
        weight.grad = torch.empty(3, device=device)
        assert torch.nn.utils.clip_grad_norm_([weight], *arguments, **keywords).ndim == 0


def test_thread_count_is_restored_after_an_error():
    thread_count = torch.get_num_threads()
    with pytest.raises(InputError), devices.use_single_torch_thread():
        assert torch.get_num_threads() == 1
        raise InputError("truncated")
    assert torch.get_num_threads() == thread_count


# ---- pi0_mini.py, image_encoder.py, augmentation.py and action_transforms.py ---------------------

LEROBOT_WEIGHT_NAMES = {
    "vlm.layers": "vlm",
    "action.layers": "action_expert",
    "action.norm": "final_norm",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "self_attn.o_proj": "out_proj",
    "self_attn.q_proj": "qkv_proj",
    ".mlp.": ".",
    "dense": "modulation",
    "action_time": "time",
    "time_mlp_in": "time_mlp.0",
    "time_mlp_out": "time_mlp.2",
}


def convert_lerobot_weights(reference):
    weights = {}
    for key, weight in reference.items():
        if not key.startswith("w.") or re.search(r"\.[kv]_proj|vlm.norm", key):
            continue
        if "q_proj" in key:
            weight = torch.cat([reference[key.replace("q_proj", f"{x}_proj")] for x in "qkv"])
        name = key.removeprefix("w.")
        for lerobot_name, local_name in LEROBOT_WEIGHT_NAMES.items():
            name = name.replace(lerobot_name, local_name)
        weights[name] = weight
    return weights


@pytest.mark.parametrize("variant", ["pi0", "pi05"])
def test_pi0_matches_lerobot_reference(variant):
    arrays = np.load(ROOT / f"data/{variant}_reference.npz")
    reference = {key: torch.from_numpy(value) for key, value in arrays.items()}
    state = reference.get("state", torch.zeros(3, 0))
    config = pi0_mini.Config(
        variant,
        state_size=state.shape[1],
        action_size=4,
        action_horizon=5,
        vlm_width=24,
        action_expert_width=16,
        mlp_widths=(48, 32),
        depth=2,
        gelu_approximation="tanh",
        head_count=8,
        head_dim=4,
    )
    model = pi0_mini.Pi0(config)
    missing, unexpected = model.load_state_dict(convert_lerobot_weights(reference), strict=False)
    assert not unexpected
    assert all(re.match(r"image_|token_embedding|\w+_normalizer", key) for key in missing)

    # The reference starts after the image encoder and the token embedding.
    model.embed_prefix = lambda _: (reference["prefix"], reference["prefix_valid"].bool())
    observation = pi0_mini.Observation(None, None, state)
    actions, noise, t = reference["actions"], reference["noise"], reference["t"]
    x_t = torch.lerp(noise, actions, t[:, None, None])
    assert_close(model.predict_velocity(observation, x_t, t), reference["velocity"])
    assert_close(model.sample_actions(observation, noise), reference["sample"])
    mask = torch.ones(3, 5, dtype=torch.bool)
    loss = model.compute_loss(observation, actions, mask, noise[:, None], t[:, None])
    assert_close(loss, (reference["velocity"] - (actions - noise)).square().mean())


def make_random_pi0(variant="pi0", state_size=3):
    config = pi0_mini.Config(variant, ("a", "b"), 2, state_size, vlm_width=32, depth=2)
    model = pi0_mini.Pi0(config)
    for weight in model.parameters():
        weight.data += 0.03 * torch.randn_like(weight)  # adaRMS's zero init would hide mistakes
    return model


def sample_pi0(model, tokens=(1, 2), state=0.2):
    generator = torch.Generator().manual_seed(0)
    images = 255 * torch.rand(1, 2, 64, 64, 3, generator=generator)
    noise = torch.randn(1, 16, 2, generator=generator)
    return model.sample(images, torch.tensor([tokens]), torch.full((1, 3), state), noise)


@pytest.mark.parametrize("variant", ["pi0", "pi05"])
def test_pi0_ignores_padding_but_not_word_order(variant):
    model = make_random_pi0(variant)
    assert_close(sample_pi0(model, (1, 0, 2, 0)), sample_pi0(model, (1, 2)))
    assert not torch.allclose(sample_pi0(model, (2, 1)), sample_pi0(model, (1, 2)))


@pytest.mark.parametrize("variant", ["pi0", "pi05"])
@pytest.mark.parametrize("state_size", [0, 3])
def test_pi0_uses_the_state_exactly_when_it_is_enabled(variant, state_size):
    model = make_random_pi0(variant, state_size)
    assert torch.equal(sample_pi0(model, state=-0.5), sample_pi0(model)) == (state_size == 0)


def test_pi05_clamps_state_bins():
    model = make_random_pi0("pi05")
    assert_close(sample_pi0(model, state=-30.0), sample_pi0(model, state=-1.0))
    assert_close(sample_pi0(model, state=30.0), sample_pi0(model, state=0.999))


def make_pi0_batch(noise_sample_count=1):
    return {
        "images": torch.randint(256, (4, 2, 64, 64, 3)),
        "tokens": torch.randint(1, 3, (4, 2)),
        "state": torch.randn(4, 3),
        "actions": torch.randn(4, 16, 2),
        "action_mask": torch.ones(4, 16, dtype=torch.bool),
        "noise": torch.randn(4, noise_sample_count, 16, 2),
        "t": torch.rand(4, noise_sample_count),
    }


def test_noise_samples_that_share_a_prefix_give_the_mean_of_their_losses():
    model = make_random_pi0()
    batch = make_pi0_batch(noise_sample_count=3)
    samples = [{key: batch[key][:, [index]] for key in ("noise", "t")} for index in range(3)]
    expected = torch.stack([model(**batch | sample) for sample in samples]).mean()
    assert_close(model(**batch), expected)


@pytest.mark.parametrize(
    "name, shape, cause",
    [
        ("images", (4, 2, 96, 96, 3), "config.image_size=64"),
        ("images", (4, 1, 64, 64, 3), "config.camera_count=2"),
        ("images", (4, 2, 3, 64, 64), "config.image_size=64, 3)"),
        ("images", (4, 64, 64, 3), "config.camera_count=2"),
        ("state", (4, 7), "config.state_size=3"),
        ("actions", (4, 8, 2), "config.action_horizon=16"),
        ("actions", (4, 16, 7), "config.action_size=2"),
        ("action_mask", (4,), "config.action_horizon=16"),
        ("noise", (4, 16, 2), "K"),
        ("t", (4,), "K=1"),
        ("tokens", (1, 2), "B=4"),
    ],
)
def test_pi0_names_the_argument_with_a_wrong_shape(name, shape, cause):
    with pytest.raises(InputError) as error:
        make_random_pi0()(**make_pi0_batch() | {name: torch.zeros(shape)})
    assert str(error.value).startswith(f"{name} has shape {shape}; expected")
    assert cause in str(error.value)


@pytest.mark.parametrize("low", [0, -1])
def test_pi0_rejects_images_on_a_unit_scale(low):
    model = make_random_pi0()
    batch = make_pi0_batch() | {"images": torch.empty(4, 2, 64, 64, 3).uniform_(low, 1)}
    images, tokens, state, actions, action_mask, noise, _ = batch.values()
    for call in (
        partial(model.calibrate, images, state, actions, action_mask),
        partial(model, **batch),
        partial(model.sample, images, tokens, state, noise[:, 0]),
    ):
        with pytest.raises(InputError, match="images has values .* expected 0 to 255"):
            call()


@pytest.mark.parametrize("field", [{"variant": "pi0.5"}, {"image_size": 100}], ids=str)
def test_invalid_pi0_config_names_the_field(field):
    with pytest.raises(InputError, match=next(iter(field))):
        pi0_mini.Config(**field)


def test_spatial_softmax_finds_each_peak_to_a_fraction_of_a_cell():
    heatmaps = torch.zeros(1, 2, 7, 7)
    heatmaps[0, 0, 0, 6] = 50  # top right
    heatmaps[0, 1, 6, 3:5] = 50  # between two cells of the bottom row
    keypoints = image_encoder.compute_spatial_softmax(heatmaps)
    assert_close(keypoints[0], torch.tensor([[-3.0, 3.0], [3.0, 0.5]]))


def test_image_encoder_ignores_a_uniform_color_but_not_the_prompt():
    encoder = make_random_pi0().image_encoder
    images = torch.randn(2, 64, 64, 3)
    prompts = torch.randn(2, 32)
    tokens = encoder(images, prompts)
    assert_close(encoder(images + torch.tensor([2, 1, -1]), prompts), tokens)
    assert not torch.allclose(encoder(images, prompts.flip(0)), tokens, atol=0.01)


@pytest.mark.parametrize("image_size", [32, 96])
@pytest.mark.parametrize("grid_size", [1, 2, 4])
def test_image_encoder_gives_a_grid_of_tokens_at_any_size(image_size, grid_size):
    images = torch.randn(2, image_size, image_size, 3)
    tokens = image_encoder.ImageEncoder(grid_size, 16)(images, torch.zeros(2, 16))
    assert tokens.shape == (2, grid_size**2, 16)


def test_shift_moves_each_image_by_up_to_3_pixels_and_repeats_the_border():
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    image = torch.stack([rows, columns, 0 * rows + 9], dim=-1).byte()
    shifted = augmentation.shift_images(image.expand(500, -1, -1, -1)).long()
    offsets = shifted[:, 32, 32, :2] - 32
    assert set(map(tuple, offsets.tolist())) == {(y - 3, x - 3) for y, x in np.ndindex(7, 7)}
    assert torch.equal(shifted[..., :2], (image[..., :2] + offsets[:, None, None]).clamp(0, 63))


def test_lighting_covers_dim_bright_and_tinted_rooms_and_clips():
    images = torch.tensor([100, 250]).byte().view(1, 1, 2, 1).expand(2000, 1, 2, 3)
    dark_pixels, bright_pixels = augmentation.vary_lighting(images)[:, 0].unbind(1)
    for gains in [(0.75, 0.75, 0.75), (1.25, 1.25, 1.25), (1.1, 1, 0.85)]:
        assert (dark_pixels / 100 - torch.tensor(gains)).abs().amax(1).min() < 0.04
    assert_close(bright_pixels, (2.5 * dark_pixels).clamp(max=255), atol=0.01)


def test_delta_actions_subtract_the_state_from_position_targets_only():
    transform = DeltaActions(state_dim=2, position_targets=(1, None, 0))
    state = torch.tensor([[10.0, 20.0]])
    actions = torch.tensor([[[21.0, 5.0, 13.0]]])
    assert transform.to_delta(actions, state).tolist() == [[[1, 5, 3]]]
    assert_close(transform.to_absolute(transform.to_delta(actions, state), state), actions)


def test_delta_actions_use_the_previous_action_where_it_is_known():
    transform = DeltaActions(state_dim=1, position_targets=(0,), from_previous_action=True)
    state, previous_action = np.float32([[[10], [20]], [[11], [np.nan]]])
    inputs = transform.build_input(state, state, previous_action)
    assert transform.compute_reference(torch.from_numpy(inputs)).flatten().tolist() == [11, 20]


# ---- pi0_data.py, pi0_training.py, pi0_eval.py and pi0_inference.py ------------------------------

SMALL_PI0 = "--width 32 --depth 1 --batch 8 --euler-steps 2"


@pytest.fixture
def fewer_scenes(monkeypatch):
    """Generated driving data at a quarter of its usual size."""

    def generate_quarter(generate, scene_count, *arguments, **keywords):
        return generate(-(-scene_count // 4), *arguments, **keywords)

    for name in ("generate_roads", "generate_forks"):
        monkeypatch.setattr(synthetic, name, partial(generate_quarter, getattr(synthetic, name)))


def test_pi0_overfits_one_sample():
    write_manifest(40, 1)
    options = "--overfit --width 32 --depth 1 --batch 8 --steps 80"
    command = f"pi0_mini.py --data manifest.jsonl {options}"
    assert run_script(f"{command} --out run")["trajectory_mse"] < 0.01
    assert {"paths.png", "loss.png", "mask.png"} <= {path.name for path in Path("run").iterdir()}


def test_reloaded_pi0_gives_the_metrics_of_its_training_run():
    write_manifest(40, 1)
    command = "pi0_mini.py --data manifest.jsonl"
    expected = run_script(f"{command} {SMALL_PI0} --steps 3 --variant pi05 --out trained")
    assert run_script(f"{command} --checkpoint trained/checkpoint.pt --out reloaded") == expected


def test_checkpoint_for_other_data_is_rejected():
    write_manifest(40, 1)
    message = get_error_message("pi0_mini.py --data manifest.jsonl --checkpoint pi0")
    assert "does not match manifest.jsonl: state_names ('x-7'" in message


def test_checkpoint_without_column_names_is_rejected_by_its_sizes():
    extract_release("released.zip")
    write_manifest(40, 1)
    message = get_error_message("pi0_mini.py --data manifest.jsonl --checkpoint pi0.pt")
    assert "action_horizon is 16, the data's 6" in message


def test_trained_pi0_uses_images_and_prompts(fewer_scenes):
    options = "--width 48 --depth 1 --steps 200 --euler-steps 2"
    metrics = run_script(f"pi0_mini.py {options} --out run")
    assert metrics["error"] < metrics["error_baseline"] / 4
    assert metrics["error_shuffled_image"] > 1.6 * metrics["error"]
    assert metrics["error_shuffled_text"] > 1.6 * metrics["error"]


def test_flow_matching_learns_both_modes_and_one_euler_step_averages_them(fewer_scenes):
    options = "--data forks --width 48 --depth 1 --batch 16 --steps 200"
    metrics = run_script(f"pi0_mini.py {options} --out run")
    assert metrics["cleared"] > 0.8
    assert min(metrics["passed_left"], metrics["passed_right"]) > 0.25
    assert metrics["cleared_in_one_step"] < 0.25
    assert Image.open("run/flow.gif").n_frames > 10


def test_edited_default_config_takes_effect(monkeypatch, fewer_scenes):
    edits = {"variant": "pi05", "action_horizon": 32, "depth": 1, "num_inference_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(pi0_mini, "Config", partial(pi0_mini.Config, vlm_width=16, **edits))
        run_script("pi0_mini.py --steps 1 --out run")
    config = pi0_mini.load("run/weights.pt").config
    assert config == replace(config, **edits)


def make_chunk_dataset(states, actions, position_targets, action_horizon=16, episode_count=1):
    """Episodes without a camera, all with these states and actions."""
    length = len(actions)
    frames = np.zeros((length, 0, 64, 64, 3), np.uint8)
    episode = robot_data.Episode(frames, np.float32(states), np.float32(actions), ["go"] * length)
    action_names = tuple("abc"[: len(position_targets)])
    features = DatasetFeatures((), ("state",), ("a",), action_names, 10, position_targets)
    return robot_data.build_chunk_dataset([episode] * episode_count, features, action_horizon)


@pytest.mark.parametrize("weight, expected_share", [(0, 0.08), (10, 0.334)])
def test_episode_start_is_sampled_more_often(weight, expected_share):
    steps = np.arange(100)[:, None]
    dataset = make_chunk_dataset(steps, steps, (None,))
    config = pi0_training.Pi0TrainConfig(1, episode_start_weight=weight)
    sampler = pi0_training.BatchSampler(
        pi0_mini.Pi0(pi0_mini.Config("pi0", ("go",))), dataset, config
    )
    sampled_steps = sampler(20_000)[2]
    assert (sampled_steps < 8).float().mean() == pytest.approx(expected_share, abs=0.015)


def test_baseline_errors_match_a_manual_calculation():
    actions = np.array([[1, 10], [2, 10], [4, 10], [7, 10]])
    sample = make_chunk_dataset(actions[:, :1] - 0.5, actions, (0, None), 3)[2:3]  # 4, 7, padding
    baselines = pi0_eval.predict_baselines(sample, torch.tensor([5.0, 10.0]))
    measured = {name: pi0_eval.compute_error(sample, chunks) for name, chunks in baselines.items()}
    expected = {
        "hold_state": (np.hypot(0.5, 10) + np.hypot(3.5, 10)) / 2,
        "repeat_last": 3.5,
        "mean_action": 1.5,
        "constant_velocity": 2,
    }
    assert measured == pytest.approx(expected)


def test_error_of_a_wrapping_angle_is_measured_the_short_way():
    angles = (np.linspace(2.8, 3.5, 40)[:, None] + np.pi) % (2 * np.pi) - np.pi
    dataset = make_chunk_dataset(angles, angles, (0,))
    predicted = (dataset.actions + 0.1 + np.pi) % (2 * np.pi) - np.pi
    assert pi0_eval.compute_error(dataset, predicted) == pytest.approx(0.1, abs=1e-4)


def test_roads_defeat_constant_velocity():
    dataset = driving_data.build_driving_dataset(synthetic.generate_roads(400, 5))
    chunks = pi0_eval.predict_baselines(dataset, torch.zeros(2))["constant_velocity"]
    assert 2.0 <= pi0_eval.compute_error(dataset, chunks) <= 2.6


@pytest.mark.parametrize("episode_count, t_quantile", [(2, 12.706), (5, 2.776), (31, 2.042)])
def test_interval_is_students_t_over_episode_means(episode_count, t_quantile):
    dataset = make_chunk_dataset(np.zeros((9, 1)), np.zeros((9, 1)), (None,), 4, episode_count)
    means = torch.randn(episode_count)
    values = means[dataset.episode_indices, None].expand(-1, 4)
    margin = t_quantile * means.std() / episode_count**0.5
    expected = [float(means.mean() - margin), float(means.mean() + margin)]
    assert pi0_eval.compute_interval(dataset, values) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "interval, outcome",
    [
        ([0.01, 0.2], "beats"),
        ([-0.01, 0.2], "no clear difference"),
        ([-0.2, -0.01], "LOSES"),
        (None, "no clear difference"),
    ],
)
def test_comparison_is_decided_by_the_interval(interval, outcome):
    assert outcome in pi0_eval.describe_comparison(0.5, "repeat last", interval)


def test_each_camera_is_shuffled_alone():
    write_lerobot_dataset(cameras=("used", "ignored"))
    split = dataset_loader.load_split(dataset_loader.DatasetRequest(("set",)))
    config = pi0_mini.Config(vlm_width=16, depth=1, num_inference_steps=1)
    model = pi0_data.build_model(pi0_mini.Pi0, config, split, "none")
    used = split.train.features.cameras.index("used")
    model.sample = lambda images, tokens, state, noise: 0 * noise + images[:, used, 32:33, 32:33, 0]
    model.metadata = None  # and so no limits on the actions
    error = pi0_eval.compute_model_error(model, split.train)
    metrics = pi0_eval.compute_ablations(model, split.train, seed=0)
    assert metrics["error_shuffled_image"] != error
    expected = {"used": metrics["error_shuffled_image"], "ignored": error}
    assert metrics["error_shuffled_camera"] == expected


@pytest.mark.parametrize("point_count, expected_ratio", [(2, 1), (8, 0)])  # 2 show no curvature
def test_extrapolation_generalizes_from_straight_roads_to_turns(point_count, expected_ratio):
    def make_dataset(acceleration_direction):
        time = np.arange(1 - point_count, 7)[:, None]
        accelerations = np.random.default_rng(0).uniform(-0.05, 0.05, (50, 1, 1))
        points = time * (1, 0) + accelerations * time**2 * acceleration_direction
        images = np.zeros((50, 64, 64, 3), np.uint8)
        scenes = synthetic.DrivingScenes(images, ["go"] * 50, *np.split(points, [point_count], 1))
        return driving_data.build_driving_dataset(scenes)

    transform = pi0_data.make_action_transform(make_dataset((1, 0)), "state", use_state=True)
    turns = make_dataset((0, 1))
    error = pi0_eval.compute_error(turns, transform.compute_reference(turns.states))
    constant_velocity_error = pi0_eval.compute_error(turns, turns.previous_actions[:, 1:])
    assert error / constant_velocity_error == pytest.approx(expected_ratio, abs=0.02)


def test_shipped_pi0_uses_images_and_prompts():
    metrics = run_script("pi0_mini.py --checkpoint pi0 --seed 11 --out run")
    assert metrics["error"] < metrics["error_baseline"] / 20
    assert metrics["error_shuffled_image"] > 4 * metrics["error"]
    assert metrics["error_shuffled_text"] > 4 * metrics["error"]


@pytest.mark.parametrize(
    "transform", [lambda xy: xy[:, ::-1] * (-1, 1), lambda xy: xy + 5], ids=["rotated", "shifted"]
)
def test_path_is_in_the_frame_of_the_history(transform):
    image, prompt, history, future = (field[0] for field in synthetic.generate_roads(1, 99)[:4])
    path = pi0_mini.load().path(image, prompt.upper(), transform(history))
    np.testing.assert_allclose(path, transform(future), atol=0.4)


def write_sine_dataset(root="set", scale=1.0):
    def make_row(index):
        return {
            "action": scale * np.float32(make_sine_waves(index + 1)),
            "state": scale * np.float32(make_sine_waves(index)),
        }

    write_lerobot_dataset("v3.0", [20] * 20, root, make_row, cameras=("a",))


def test_pi0_learns_from_a_lerobot_dataset(capsys):
    write_sine_dataset()
    options = "--steps 150 --learning-rate 0.02"
    metrics = run_script(f"pi0_mini.py --data set {SMALL_PI0} {options} --out run")
    assert metrics["error"] < 0.5 * metrics["error_baseline"]
    assert len(metrics["error_by_action"]) == 3
    assert "beats the best simple baseline" in capsys.readouterr().out
    assert Image.open("run/episode.png").height > 300


def test_train_on_all_holds_out_nothing():
    write_sine_dataset()
    metrics = run_script(f"pi0_mini.py --data set {SMALL_PI0} --steps 1 --train-on-all --out run")
    assert "error" not in metrics
    assert metrics["error_training"] > 0
    message = get_error_message("pi0_mini.py --data set --checkpoint run/weights.pt")
    assert "trained on every episode" in message


def parse_pi0_options(monkeypatch, options):
    monkeypatch.setattr(sys, "argv", ["pi0_mini.py", *options.split()])
    return pi0_data.parse_options(None)


@pytest.mark.parametrize(
    "options, is_trajectory, expected",
    [
        ("--data set", False, (True, True)),
        ("--data set --no-augmentation", False, (False, False)),
        ("--data manifest.jsonl", True, (False, True)),
    ],
)
def test_batches_are_shifted_and_relit_where_the_action_stays_correct(
    monkeypatch, options, is_trajectory, expected
):
    dataset = make_arm_split(record_arm_episodes(), cameras=ARM_CAMERAS).train
    frames = torch.full((1, 2, 32, 32, 3), 50, dtype=torch.uint8)
    frames[:, :, 16, 16] = 100
    features = replace(dataset.features, is_trajectory=is_trajectory)
    dataset = replace(
        dataset, features=features, frames=frames.expand(len(dataset), -1, -1, -1, -1)
    )
    args = parse_pi0_options(monkeypatch, options)
    config = pi0_training.make_train_config(args, robot_data.DatasetSplit(dataset, dataset))
    images = pi0_training.BatchSampler(build_arm_model(), dataset, config)(16)[0]
    peak_values, peak_indices = images[..., 0].flatten(2).max(2)
    assert (len(peak_indices.unique()) > 1, len(peak_values.unique()) > 1) == expected


def test_training_drops_each_part_of_the_history_in_some_samples():
    dataset = make_arm_split(record_arm_episodes(episode_count=100)).train
    moving = dataset[dataset.step_indices > 0]
    state = pi0_training.sample_state_input(build_arm_model(use_history=True), moving)
    _, counts = state[:, 4:6].unique(dim=0, return_counts=True)  # of the two is_known columns
    assert (counts / len(moving)).tolist() == pytest.approx([0.16, 0.08, 0.08, 0.69], abs=0.02)


@pytest.mark.parametrize("prompts, is_used", [(("Lift it",), False), (("Lift it", "Lift"), True)])
def test_network_reads_the_whole_prompt_only_if_the_data_has_several(prompts, is_used):
    model = build_arm_model(prompts=prompts)
    chunks = [infer_actions(model, {"state": [0, 0], "task": task}) for task in ("lift", "lift it")]
    assert np.array_equal(*chunks) != is_used


def test_untrained_pi0_is_not_said_to_beat_the_baseline(fewer_scenes, capsys):
    run_script(f"pi0_mini.py {SMALL_PI0} --steps 1 --learning-rate 0 --out run")
    assert "LOSES to the best simple baseline" in capsys.readouterr().out


def test_fine_tuning_starts_from_the_pretrained_error(fewer_scenes):
    before = run_script("pi0_mini.py --checkpoint pi0 --euler-steps 2 --out a")
    after = run_script("pi0_mini.py --init pi0 --euler-steps 2 --steps 1 --learning-rate 0 --out b")
    assert after["error"] == pytest.approx(before["error"], rel=1e-3)


def test_fine_tuning_adds_words_and_keeps_matching_weights(capsys):
    write_sine_dataset()
    options = "--init pi05 --data set --steps 1 --learning-rate 0 --euler-steps 1"
    run_script(f"pi0_mini.py {options} --out run")
    assert re.search("New words: drop lift\nReinitialized.*action_out", capsys.readouterr().out)
    pretrained = pi0_mini.load("pi05")
    model = pi0_mini.load("run/checkpoint.pt")
    assert_close(model.token_embedding.weight[:-2], pretrained.token_embedding.weight)
    assert_close(model.vlm[0].qkv_proj.weight, pretrained.vlm[0].qkv_proj.weight)


@pytest.mark.parametrize("scale, expected_ratio", [(1 / 57.3, 1 / 57.3), (57.3, 57.3), (1.5, 1)])
def test_fine_tuning_refits_normalizers_only_for_other_units(scale, expected_ratio):
    write_sine_dataset("first", 10)
    write_sine_dataset("second", 10 * scale)
    run_script(f"pi0_mini.py --data first {SMALL_PI0} --steps 1 --out a")
    run_script("pi0_mini.py --data second --init a/weights.pt --steps 1 --out b")
    pretrained = pi0_mini.load("a/weights.pt")
    model = pi0_mini.load("b/weights.pt")
    for name in ("state_normalizer", "action_normalizer"):
        ratios = getattr(model, name).scale[:3] / getattr(pretrained, name).scale[:3]
        assert ratios.tolist() == pytest.approx([expected_ratio] * 3, rel=0.1)


# ---- dataset_loader.py ---------------------------------------------------------------------------


def parse_dataset_request(options, **request_fields):
    """The request for a command line such as "--data set --cameras a". Clears the warnings."""
    errors.WARNINGS.clear()
    parser = cli.make_parser("")
    dataset_loader.add_dataset_options(parser, default="set")
    return DatasetRequest.from_args(
        parser.parse_args(shlex.split(options)), 16, 64, **request_fields
    )


def read_with_options(options="", **request_fields):
    return dataset_loader.read_dataset(parse_dataset_request(options, **request_fields))


def split_with_options(options="", **request_fields):
    return dataset_loader.load_split(parse_dataset_request(options, **request_fields))


def get_only_warning():
    (message,) = errors.WARNINGS
    return message


@pytest.mark.parametrize(
    "options, is_training, expected",
    [
        ("--data roads --cameras a", True, "--cameras would have no effect without a LeRobot"),
        ("--data roads --episodes 0-3", True, "--episodes would have no effect"),
        ("--crop a=0,0,1,1", False, "--crop would have no effect with --checkpoint"),
        ("--data nowhere", True, "nowhere: not found; --data takes roads"),
    ],
)
def test_dataset_options_without_effect_are_rejected(options, is_training, expected):
    with pytest.raises(InputError, match=expected):
        split_with_options(options, is_training=is_training)


# ---- driving_data.py -----------------------------------------------------------------------------


def write_manifest(row_count, clip_count, transform=lambda points: points, span=slice(3, 14)):
    """manifest.jsonl as Windows saves it. Returns its lines."""
    scenes = synthetic.generate_roads(row_count, 0)
    history_length = 8 - span.start
    lines = []
    for index in range(row_count):
        Image.fromarray(scenes.images[index]).save(f"路 {index}.png")
        points = np.vstack([scenes.history[index], scenes.future[index]])
        points = transform(np.pad(points, [(0, 0), (0, 1)]))[span]
        history, future = np.split(points, [history_length])
        np.savez(f"{index}.npz", history_xyz=history, future_xyz=future)
        row = {
            "image_path": f"路 {index}.png",
            "trajectory_path": f"{index}.npz",
            "instruction": scenes.prompts[index],
            "clip_id": index % clip_count,
        }
        lines.append(json.dumps(row, ensure_ascii=False))
    Path("manifest.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    return lines


def read_manifest_lines(lines):
    Path("manifest.jsonl").write_text("\n".join(lines), "utf-8")
    return read_with_options("--data manifest.jsonl")


def test_driving_actions_sum_to_the_future():
    scenes = synthetic.generate_roads(8, 5)
    data = driving_data.build_driving_dataset(scenes)
    np.testing.assert_allclose(data.actions.cumsum(1), scenes.future, atol=1e-5)


def test_manifest_split_holds_out_whole_clips():
    write_manifest(40, 5)
    train, test = split_with_options("--data manifest.jsonl")
    assert train.actions.shape == (32, 6, 2)
    assert len(test) == 8
    assert len(set((test.frame_indices % 5).tolist())) == 1


def test_single_clip_holds_out_its_end_after_a_gap():
    write_manifest(40, 1)
    train, test = split_with_options("--data manifest.jsonl")
    assert train.frame_indices.tolist() == list(range(32 - 5 - 6))  # a history and a future
    assert test.frame_indices.tolist() == list(range(32, 40))


@pytest.mark.parametrize(
    "yaw, origin", [(0.1, (500, 200, 9)), (2.0, (4e5, 5e6, 0)), (np.pi / 2, (0, 0, 0))]
)
def test_manifest_in_a_world_frame_reads_as_the_ego_frame(yaw, origin):
    write_manifest(6, 3)
    ego = read_with_options("--data manifest.jsonl")
    rotation = [[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]]
    write_manifest(6, 3, lambda points: points @ rotation + origin)
    world = read_with_options("--data manifest.jsonl")
    assert_close((world.states, world.actions), (ego.states, ego.actions))


def test_manifest_in_a_camera_frame_is_rejected():
    write_manifest(6, 3, lambda points: points[:, [1, 2, 0]] * (-1, -1, 1))
    message = get_error_message("pi0_mini.py --data manifest.jsonl")
    assert "manifest.jsonl: the trajectories run along z" in message


@pytest.mark.parametrize(
    "line, cause",
    [
        ("{oops", "invalid JSON"),
        ('{"image_path": "路 0.png"}', "trajectory_path"),
        ('{"image_path": "gone.png", "trajectory_path": "0.npz"}', "gone.png"),
        ('{"image_path": "路 0.png", "trajectory_path": "nan.npz"}', "NaN"),
        ('{"image_path": "路 0.png", "trajectory_path": "long.npz"}', "first row has"),
    ],
)
def test_invalid_manifest_row_is_named_by_line(line, cause):
    np.savez("nan.npz", history_xyz=np.full((5, 3), np.nan), future_xyz=np.zeros((6, 3)))
    np.savez("long.npz", history_xyz=np.zeros((5, 3)), future_xyz=np.zeros((9, 3)))
    with pytest.raises(InputError, match=f"manifest.jsonl line 3: .*{cause}"):
        read_manifest_lines([*write_manifest(2, 2), line])


def test_manifest_may_be_a_json_array():
    rows = [json.loads(line) for line in write_manifest(4, 2)]
    expected = read_with_options("--data manifest.jsonl")
    Path("array.json").write_text(json.dumps(rows, indent=2), "utf-8-sig")
    data = read_with_options("--data array.json")
    assert_close((data.images, data.actions), (expected.images, expected.actions))
    assert data.episode_indices.tolist() == [0, 1, 0, 1]


def test_manifest_keys_and_clip_ids_may_be_spelled_differently():
    lines = write_manifest(4, 2)
    expected_prompts = [json.loads(line)["instruction"] for line in lines]
    lines[2] = lines[2].replace('"clip_id": 0', '"Clip ID": 0.0').replace("instr", "Instr")
    lines[3] = lines[3].replace('"clip_id": 1', '"clip_id": "1 "')
    data = read_manifest_lines(lines)
    assert data.episode_indices.tolist() == [0, 1, 0, 1]
    assert data.prompts.tolist() == expected_prompts


def test_manifest_row_without_the_instruction_that_others_have_is_reported():
    lines = write_manifest(3, 3)
    lines[1] = lines[1].replace("instruction", "note")
    assert read_manifest_lines(lines).prompts[1] == "drive"
    assert re.search("no instruction.*line 2", get_only_warning())


def test_duplicate_manifest_rows_are_dropped():
    assert len(read_manifest_lines(write_manifest(3, 1) * 2)) == 3
    assert "dropped 3 duplicate rows, the first at line 4" in get_only_warning()


def test_manifest_too_large_for_memory_is_a_one_line_error():
    write_manifest(2, 2)
    request = DatasetRequest(("manifest.jsonl",), image_size=2**29)  # beyond any address space
    with pytest.raises(InputError, match="manifest.jsonl: does not fit in memory"):
        dataset_loader.read_dataset(request)


# ---- video_io.py ---------------------------------------------------------------------------------


def write_video(path, frames, fps=10, times=None):
    """A lossless video. `times` are in seconds."""
    av = require_extra("av", "lerobot")
    time_base = Fraction(1, 3000)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        height, width, _ = frames[0].shape
        stream = container.add_stream(
            "libx264rgb", fps, {"crf": "0"}, pix_fmt="rgb24", width=width, height=height
        )
        stream.codec_context.time_base = time_base
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.time_base = time_base
            frame.pts = round((times[index] if times else index / fps) / time_base)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def make_gray_image(level):
    return np.full((16, 16, 3), level, np.uint8)


def write_gray_video(path, levels, fps=10, times=None):
    write_video(Path(path), [make_gray_image(level) for level in levels], fps, times)


@pytest.mark.parametrize(
    "times, expected_levels",
    [
        ([*np.arange(10) / 30], [0, 3, 6, 9]),
        ([*np.arange(10) / 30, 0.4, 0.58, 0.7], [0, 3, 6, 9, 10, 11, 11, 12]),  # a phone at dusk
    ],
)
def test_video_is_resampled_by_its_frame_times(times, expected_levels):
    write_gray_video("video.mp4", range(len(times)), 30, times)
    assert video_io.read_video(Path("video.mp4"), 10)[:, 9, 9, 0].tolist() == expected_levels


# ---- lerobot_tables.py ---------------------------------------------------------------------------

EPISODES_V3 = "set/meta/episodes/chunk-000/file-000.parquet"


def write_records(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        table = require_extra("pyarrow", "lerobot").Table.from_pylist(records)
        require_extra("pyarrow.parquet", "lerobot").write_table(table, path)


def read_test_records(path):
    if path.endswith(".jsonl"):
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    return require_extra("pyarrow.parquet", "lerobot").read_table(path).to_pylist()


def update_records(path, changes):
    """Apply {record index: new values} to a table."""
    records = read_test_records(path)
    write_records(path, [record | changes.get(index, {}) for index, record in enumerate(records)])


def update_info(**changes):
    path = Path("set/meta/info.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_ramp_row(index):
    return {"action": [index, 1], "observation.state": [index - 1, 1]}


def make_sine_waves(index):
    return np.sin(index / 4 + np.arange(3))


def write_lerobot_dataset(
    version="v2.1",
    lengths=(20, 5, 9),
    root="set",
    make_row=make_ramp_row,
    cameras=("a", "b"),
    tasks=("Lift.", "Drop"),
    video_fps=10,
    fps=10,
    features=(),
):
    """A frame's gray level is its row's index in the data set, plus 100 in the second camera."""
    root = Path(root)
    is_v3 = version == "v3.0"
    starts = np.cumsum([0, *lengths]).tolist()
    rows = []
    episodes = []
    for episode_index, length in enumerate(lengths):
        start = starts[episode_index]
        for step in range(length):
            row = {"episode_index": episode_index, "frame_index": step, "timestamp": step / fps}
            rows.append(row | {"task_index": episode_index % len(tasks)} | make_row(start + step))
        episode = {"episode_index": episode_index, "length": length}
        if is_v3:
            for prefix in ["data", *(f"videos/{camera}" for camera in cameras)]:
                episode[f"{prefix}/chunk_index"] = episode[f"{prefix}/file_index"] = 0
                episode[f"{prefix}/from_timestamp"] = start / fps - 1e-4
                episode[f"{prefix}/to_timestamp"] = (start + length) / fps + 1e-4
        episodes.append(episode)

    spans = [(0, len(rows))] if is_v3 else zip(starts, starts[1:], strict=False)
    for file_index, (start, stop) in enumerate(spans):
        write_records(root / f"data/0/{file_index}.parquet", rows[start:stop])
        levels = np.arange(start, stop - 1e-6, fps / video_fps).round()
        for camera_index, camera in enumerate(cameras):
            path = root / f"{camera}/0/{file_index}.mp4"
            write_gray_video(path, levels + 100 * camera_index, video_fps)

    text_key = "__index_level_0__" if is_v3 else "task"
    task_records = [{"task_index": index, text_key: task} for index, task in enumerate(tasks)]
    write_records(root / ("meta/tasks.parquet" if is_v3 else "meta/tasks.jsonl"), task_records)
    episodes_path = "meta/episodes/chunk-000/file-000.parquet" if is_v3 else "meta/episodes.jsonl"
    write_records(root / episodes_path, episodes)
    template = "{chunk_index}/{file_index}" if is_v3 else "{episode_chunk}/{episode_index}"
    numeric_features = {key: {"dtype": "float32"} for key in make_row(0)}
    video_features = {key: {"dtype": "video"} for key in cameras}
    info = {
        "codebase_version": version,
        "fps": fps,
        "chunks_size": 1000,
        "total_episodes": len(lengths),
        "total_frames": len(rows),
        "data_path": f"data/{template}.parquet",
        "video_path": f"{{video_key}}/{template}.mp4",
        "features": numeric_features | video_features | dict(features),
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def read_lerobot_dataset(*directories, **request_fields):
    errors.WARNINGS.clear()
    return dataset_loader.read_dataset(DatasetRequest(directories or ("set",), **request_fields))


def get_gray_levels(data, camera_index=0):
    return data.images[:, camera_index, 9, 9, 0].tolist()


def get_row_indices(data):
    """Of a data set that make_ramp_row() filled."""
    return data.actions[:, 0, 0].int().tolist()


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_lerobot_rows_have_their_own_images_and_prompts(version):
    write_lerobot_dataset(version)
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == list(range(34))
    assert get_gray_levels(data, camera_index=1) == list(range(100, 134))
    assert data.prompts[19:21].tolist() == ["Lift.", "Drop"]
    assert not errors.WARNINGS


@pytest.mark.parametrize("name", ["b/0/0.mp4", "data/0/0.parquet"])
def test_git_lfs_pointer_is_named(name):
    root = write_lerobot_dataset("v3.0")
    (root / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{name}: is a Git LFS pointer" in get_error_message("pi0_mini.py --data set")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("name", ["b/0/0.mp4", "data/0/0.parquet"])
def test_missing_lerobot_file_is_named(version, name):
    (write_lerobot_dataset(version) / name).unlink()
    assert f"{name}: missing" in get_error_message("delta_idm.py --data set")


def test_lance_storage_is_rejected_by_name():
    write_lerobot_dataset("v3.0", cameras=())
    update_info(storage_format="lance")
    with pytest.raises(InputError, match='info.json: storage_format "lance" is unsupported'):
        read_lerobot_dataset()


@pytest.mark.parametrize("tasks, expected", [((7, 8), {"7", "8"}), (("", " ."), {"act"})])
def test_tasks_without_words_still_give_prompts(tasks, expected):
    write_lerobot_dataset("v3.0", cameras=(), tasks=tasks)
    assert set(read_lerobot_dataset().prompts) == expected


def test_single_task_needs_no_task_index():
    write_lerobot_dataset("v3.0", cameras=(), tasks=["Lift"])
    rows = read_test_records("set/data/0/0.parquet")
    for row in rows:
        del row["task_index"]
    write_records("set/data/0/0.parquet", rows)
    assert read_lerobot_dataset().prompts.tolist() == ["Lift"] * 34


def test_v2_path_templates_may_say_chunk_index():
    write_lerobot_dataset()
    update_info(
        data_path="data/{chunk_index}/{episode_index}.parquet",
        video_path="{video_key}/{chunk_index}/{episode_index}.mp4",
    )
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))


@pytest.mark.parametrize("first_moved_row", [20, 22, 0])
def test_rows_are_found_despite_a_stale_file_index(first_moved_row):
    write_lerobot_dataset("v3.0")
    rows = read_test_records("set/data/0/0.parquet")
    write_records("set/data/0/1.parquet", rows[first_moved_row:])
    Path("set/data/0/0.parquet").unlink()
    if first_moved_row:
        write_records("set/data/0/0.parquet", rows[:first_moved_row])
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == list(range(34))
    assert not errors.WARNINGS


def test_rows_are_ordered_by_frame_index():
    write_lerobot_dataset("v3.0")
    write_records("set/data/0/0.parquet", read_test_records("set/data/0/0.parquet")[::-1])
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == list(range(34))


def test_missing_row_keeps_the_other_images_aligned_and_is_reported():
    write_lerobot_dataset()
    rows = read_test_records("set/data/0/0.parquet")
    write_records("set/data/0/0.parquet", rows[:7] + rows[8:])
    update_records("set/meta/episodes.jsonl", {0: {"length": 19}})
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == [*range(7), *range(8, 34)]
    assert "frame_index skips or repeats in episodes 0," in get_only_warning()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_row_count_must_be_the_listed_length(version):
    write_lerobot_dataset(version, cameras=())
    path = EPISODES_V3 if version == "v3.0" else "set/meta/episodes.jsonl"
    update_records(path, {1: {"length": 6}})
    with pytest.raises(InputError, match="has 5 rows of episode 1; expected 6"):
        read_lerobot_dataset()


@pytest.mark.parametrize(
    "version, cameras, total_episodes, row_count, expected_warning",
    [
        ("v2.1", "a", 3, 34, "episodes 2 were read"),
        ("v3.0", "", 3, 34, "episodes 2 were read"),
        ("v3.0", "a", 3, 25, "skipped episodes 2"),  # nothing says where its frames are
        ("v2.1", "a", 2, 25, "skipped 1 data files .*2.parquet"),
        ("v3.0", "", 2, 25, "skipped episodes 2"),
    ],
)
def test_unlisted_episode_is_reported_and_read_if_info_counts_it(
    version, cameras, total_episodes, row_count, expected_warning
):
    write_lerobot_dataset(version, cameras=cameras)
    path = EPISODES_V3 if version == "v3.0" else "set/meta/episodes.jsonl"
    write_records(path, read_test_records(path)[:2])
    update_info(total_episodes=total_episodes)
    assert get_row_indices(read_lerobot_dataset()) == list(range(row_count))
    assert re.search(expected_warning, errors.WARNINGS[-1])


def test_episode_listed_twice_is_read_once():
    write_lerobot_dataset(cameras=())
    write_records("set/meta/episodes.jsonl", read_test_records("set/meta/episodes.jsonl") * 2)
    assert read_lerobot_dataset().episode_count == 3
    assert "duplicate entries for episodes 0, 1, 2" in get_only_warning()


@pytest.mark.parametrize(
    "action, cause",
    [
        ([np.nan, 1.0], "episode 1: action contains NaN"),
        ([None, 1.0], "episode 1: action contains NaN"),
        ([1.0], "the rows of action differ in length"),
    ],
)
def test_invalid_action_names_its_file(action, cause):
    write_lerobot_dataset("v3.0", cameras=())
    update_records("set/data/0/0.parquet", {21: {"action": action}})
    with pytest.raises(InputError, match=f"0.parquet: {cause}"):
        read_lerobot_dataset()


def test_v3_reading_time_is_linear_in_the_episode_count():
    def measure_cpu_time(episode_count):
        root = write_lerobot_dataset("v3.0", [10] * episode_count, str(episode_count), cameras=())
        durations = []
        for _ in range(2):
            start = time.process_time()
            read_lerobot_dataset(str(root))
            durations.append(time.process_time() - start)
        return min(durations)

    assert measure_cpu_time(1500) < 25 * measure_cpu_time(150)  # 100 if quadratic


# ---- lerobot_frames.py ---------------------------------------------------------------------------


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("video_fps, stride", [(30, 1), (5, 2)])
def test_video_at_another_rate_is_matched_by_timestamp(version, video_fps, stride):
    write_lerobot_dataset(version, (20, 6), cameras="a", video_fps=video_fps)
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == list(range(0, 26, stride))
    assert not errors.WARNINGS


def test_every_row_gets_the_nearest_frame_on_request():
    write_lerobot_dataset(lengths=[6], cameras="a", video_fps=5)
    assert get_gray_levels(read_lerobot_dataset(needs_every_frame=True)) == [0, 0, 2, 2, 4, 4]


def test_only_rows_with_a_new_image_get_a_frame():
    write_lerobot_dataset(
        "v3.0",
        (8, 8),
        make_row=lambda index: make_ramp_row(index) | {"is_new_image": index % 4 == 0},
    )
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == [0, 4, 8, 12]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_stray_timestamps_are_ignored_with_one_frame_for_each_row(version):
    write_lerobot_dataset(
        version, make_row=lambda index: make_ramp_row(index) | {"timestamp": 99.0}
    )
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))


def test_inclusive_end_timestamp_keeps_the_last_frame():
    write_lerobot_dataset("v3.0", cameras="a")
    ends = enumerate([1.9, 2.4, 3.3])
    update_records(EPISODES_V3, {index: {"videos/a/to_timestamp": end} for index, end in ends})
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))
    assert not errors.WARNINGS


def test_video_with_two_time_bases_is_read_by_frame_count():
    write_lerobot_dataset("v3.0", cameras="a")
    write_gray_video("set/a/0/0.mp4", range(34), times=[*np.arange(20) / 10, *range(12, 26)])
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))
    assert not errors.WARNINGS


def test_merge_that_lerobot_makes_after_deleting_an_episode_is_aligned():
    python = os.environ.get("LEROBOT_PYTHON") or skip_or_fail_in_ci("needs LEROBOT_PYTHON")
    script = """
import numpy as np
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset

def record(name, first_level):
    features = {
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "top": {"dtype": "video", "shape": (64, 64, 3), "names": ["height", "width", "channels"]},
    }
    dataset = LeRobotDataset.create(f"test/{name}", 30, features, root=name)
    for index in range(15):
        level = first_level + 8 * index
        image = np.full((64, 64, 3), level, np.uint8)
        dataset.add_frame({"action": np.float32([level, 1]), "top": image, "task": "move"})
        if index % 5 == 4:
            dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return LeRobotDataset(f"test/{name}", root=name)

edited = delete_episodes(record("second", 130), [1], output_dir="edited", repo_id="test/edited")
merge_datasets([record("first", 10), edited], "test/set", output_dir="set")
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").resolve())}
    subprocess.run([python, "-c", script], check=True, env=environment)
    data = read_lerobot_dataset()
    assert len(data) == 25
    np.testing.assert_allclose(get_gray_levels(data), get_row_indices(data), atol=3)
    assert not errors.WARNINGS


@pytest.mark.parametrize("levels", [[20, 21, 23, 24], [20, 21, 22, 22, 23, 24]])
def test_dropped_or_repeated_frame_is_reported_with_its_episode(levels):
    write_lerobot_dataset()
    write_gray_video("set/a/0/1.mp4", levels)
    read_lerobot_dataset()
    assert "in episodes 1, a has too few or too many frames" in get_only_warning()


def test_dropped_frame_does_not_shift_later_episodes_of_its_video():
    write_lerobot_dataset("v3.0", cameras="a")
    levels = [*range(7), *range(8, 34)]
    write_gray_video("set/a/0/0.mp4", levels, times=[level / 10 for level in levels])
    data = read_lerobot_dataset()
    assert get_row_indices(data) == get_gray_levels(data) == levels
    assert "in episodes 0," in get_only_warning()


def test_truncated_video_is_rejected():
    write_lerobot_dataset()
    write_gray_video("set/a/0/2.mp4", range(25, 30))
    with pytest.raises(InputError, match="2.mp4: episode 2: .*5 frames for 9 rows"):
        read_lerobot_dataset()


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_overlapping_video_segments_are_rejected(start):
    write_lerobot_dataset("v3.0", cameras="a")
    segment = {"videos/a/from_timestamp": start, "videos/a/to_timestamp": start + 0.9}
    update_records(EPISODES_V3, {2: segment})
    with pytest.raises(InputError, match="same frames to episodes (0 and 2|2 and 0)"):
        read_lerobot_dataset()


def write_image_dataset(version, corrupt_row=None):
    """A data set whose camera is a parquet column of PNG files."""

    def make_row(index):
        file = io.BytesIO()
        Image.fromarray(make_gray_image(index)).save(file, "PNG")
        content = b"?" if index == corrupt_row else file.getvalue()
        return make_ramp_row(index) | {"image": {"bytes": content}}

    features = {"image": {"dtype": "image"}}
    write_lerobot_dataset(version, make_row=make_row, cameras=(), features=features)


def test_images_in_parquet_are_read():
    write_image_dataset("v3.0")
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))


def test_corrupt_image_in_parquet_names_its_file():
    write_image_dataset("v2.1", corrupt_row=21)
    with pytest.raises(InputError, match="set/data/0/1.parquet: image"):
        read_lerobot_dataset()


def test_frames_are_held_in_memory_once(monkeypatch):
    monkeypatch.setenv("ROBOT_MINIS_CACHE", "cache")
    write_lerobot_dataset(lengths=[25] * 6)
    read_lerobot_dataset()  # so that imports are not counted
    tracemalloc.start()
    split = dataset_loader.load_split(DatasetRequest(("set",), image_size=128))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert split.train.frames is split.test.frames
    assert peak_bytes < 1.3 * split.train.frames.numel()


@pytest.fixture
def decoded_videos(monkeypatch):
    """Writes a data set and turns the cache on. The list gets each video that is decoded."""
    monkeypatch.setenv("ROBOT_MINIS_CACHE", "cache")
    monkeypatch.setattr(lerobot_frames, "MIN_FREE_BYTES", 0)
    write_lerobot_dataset("v3.0", cameras="a")
    paths = []

    def decode_video(path, *arguments):
        paths.append(path)
        video_io.decode_video(path, *arguments)

    monkeypatch.setattr(lerobot_frames, "decode_video", decode_video)
    return paths


def test_cache_serves_the_same_content_under_another_name(decoded_videos):
    expected = read_lerobot_dataset()
    shutil.copytree("set", "copy")
    assert torch.equal(read_lerobot_dataset("copy").frames, expected.frames)
    assert len(decoded_videos) == 1


def test_cache_misses_after_the_video_changes(decoded_videos):
    read_lerobot_dataset()
    status = os.stat("set/a/0/0.mp4")
    write_gray_video("set/a/0/0.mp4", range(50, 84))
    os.utime("set/a/0/0.mp4", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_gray_levels(read_lerobot_dataset()) == list(range(50, 84))


def test_cache_misses_for_other_rows_of_equal_count(decoded_videos):
    write_lerobot_dataset("v3.0", (5, 5), cameras="a")
    read_with_options("--episodes 0")
    assert get_gray_levels(read_with_options("--episodes 1")) == [5, 6, 7, 8, 9]


def test_cache_misses_for_another_crop(decoded_videos):
    read_with_options()
    assert get_gray_levels(read_with_options("--crop a=0,0,1,0.25"))[-1] == 0  # padding


@pytest.mark.parametrize("corrupt", [lambda data: data[:-99], lambda data: b"\xff" + data[1:]])
def test_corrupt_cache_entry_is_replaced(decoded_videos, corrupt):
    expected = read_lerobot_dataset()
    (entry,) = Path("cache").iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert torch.equal(read_lerobot_dataset().frames, expected.frames)
    read_lerobot_dataset()
    assert len(decoded_videos) == 2


def test_cache_that_cannot_be_created_is_skipped(decoded_videos):
    Path("cache").write_text("a file, so that not even root can write below it")
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))


def test_failed_cache_write_leaves_no_file(decoded_videos, monkeypatch):
    def fail_to_replace(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", fail_to_replace)
    assert get_gray_levels(read_lerobot_dataset()) == list(range(34))
    assert not list(Path("cache").iterdir())


def test_cache_leaves_a_nearly_full_disk_alone(decoded_videos, monkeypatch):
    monkeypatch.setattr(lerobot_frames, "MIN_FREE_BYTES", shutil.disk_usage(".").total)
    read_lerobot_dataset()
    assert not list(Path("cache").iterdir())


def test_cache_is_never_inside_the_data(decoded_videos, monkeypatch):
    monkeypatch.setenv("ROBOT_MINIS_CACHE", "set/cache")
    read_lerobot_dataset()
    assert not Path("set/cache").exists()


def test_cache_evicts_only_its_least_recently_used_entries(decoded_videos, monkeypatch):
    monkeypatch.setattr(lerobot_frames, "MAX_CACHE_BYTES", 35 * 64 * 64 * 3)
    read_with_options("--crop a=0,0,1,0.5")
    Path("cache/notes.txt").write_text("not an entry")
    for path in Path("cache").iterdir():
        os.utime(path, (0, 0))
    read_with_options()
    read_with_options()
    assert len(decoded_videos) == 2
    assert sorted(path.suffix for path in Path("cache").iterdir()) == [".frames", ".txt"]


def test_concurrent_cache_writers_never_expose_a_partial_entry(monkeypatch):
    monkeypatch.setattr(lerobot_frames, "MIN_FREE_BYTES", 0)
    entry = Path("cache/entry.frames")

    def write_and_read(_):
        frames = np.ones((50, 64, 64, 3), np.uint8)
        destinations = {index: [frame] for index, frame in enumerate(frames)}
        lerobot_frames.write_cache_entry(entry, destinations)
        return lerobot_frames.read_cache_entry(entry, destinations)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))


# ---- lerobot_data.py -----------------------------------------------------------------------------


def make_effort_row(index):
    return make_ramp_row(index) | {"observation.effort": [-index]}


def test_depth_maps_are_left_out_by_name(capsys):
    write_lerobot_dataset(features={"wrist": {"dtype": "image", "info": {"is_depth_map": True}}})
    assert read_lerobot_dataset().features.cameras == ("a", "b")
    assert "not used: wrist" in capsys.readouterr().out


def test_droid_state_is_the_joints_and_the_gripper():
    write_lerobot_dataset(
        make_row=lambda index: {
            "actions": [index],
            "gripper_position": 3,
            "joint_position": [1, 2],
        },
        cameras=(),
    )
    assert read_lerobot_dataset().states[0].tolist() == [1, 2, 3]


def test_environment_state_follows_the_state_and_is_no_position_target():
    def make_row(index):
        return make_ramp_row(index) | {"observation.environment_state": [[index], [7]]}

    write_lerobot_dataset(make_row=make_row, cameras=())
    data = read_lerobot_dataset()
    assert data.states[5].tolist() == [4, 1, 5, 7]
    assert data.features.position_targets[0] == 0


def test_episodes_option_selects_in_each_directory():
    write_lerobot_dataset("v3.0", [2] * 5, cameras="a")
    write_lerobot_dataset("v2.1", [11, 1], "other", cameras="a")
    data = read_with_options("--data set other --episodes 0,2-3 1")
    assert get_row_indices(data) == get_gray_levels(data) == [0, 1, 4, 5, 6, 7, 11]
    assert not errors.WARNINGS


def test_episodes_option_skips_a_corrupt_episode():
    write_lerobot_dataset(cameras=())
    Path("set/data/0/1.parquet").write_text("corrupt")
    assert get_row_indices(read_with_options("--episodes 0,2")) == [*range(20), *range(25, 34)]


def test_cameras_option_takes_the_last_part_of_a_key():
    write_lerobot_dataset(cameras=("observation.images.top", "observation.images.wrist"))
    data = read_with_options("--cameras wrist")
    assert data.features.cameras == ("observation.images.wrist",)
    assert get_gray_levels(data) == list(range(100, 134))


def test_state_features_option_sets_the_columns_in_order():
    write_lerobot_dataset(make_row=make_effort_row, cameras=())
    data = read_with_options("--state-features effort observation.state")
    assert data.states[5].tolist() == [-5, 4, 1]
    assert data.features.position_targets[0] == 1


def test_crop_applies_to_its_own_camera():
    write_lerobot_dataset(lengths=[2])
    image = make_gray_image(50)
    image[8:, :8] = 200
    for camera in "ab":
        write_video(Path(f"set/{camera}/0/0.mp4"), [image] * 2)
    data = read_with_options("--crop b=0,0.5,0.5,1")
    assert data.features.crops == (None, (0, 0.5, 0.5, 1))
    assert data.images[0, 1].unique().tolist() == [200]
    assert data.images[0, 0, 0, 0, 0] == 50


def test_crop_option_may_be_repeated():
    request = parse_dataset_request("--crop a=0,0,1,1 --crop b=0,0,1,1")
    assert request.selection.crops == ("a=0,0,1,1", "b=0,0,1,1")


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--episodes 1-3", "--episodes 1-3: not in the data set, whose 3 episodes run from 0 to 2"),
        ("--episodes first", "expected all, or a list"),
        ("--episodes 0 1", "2 values for 1 directories"),
        ("--cameras c", "--cameras c: expected one of a, b"),
        ("--state-features action", "expected one of observation.state"),
        ("--crop a=0,0,320,240", "fractions from 0 to 1"),
        ("--crop a=0,0,1", "fractions from 0 to 1"),
        ("--cameras a --crop b=0,0,1,1", "--crop b: expected one of a$"),
        ("--positions 0,9", "--positions 0,9: expected"),
    ],
)
def test_invalid_selection_is_rejected(options, expected):
    write_lerobot_dataset(lengths=[2, 2, 2])
    with pytest.raises(InputError, match=expected):
        read_with_options(options)


@pytest.mark.parametrize("is_training", [True, False])
def test_checkpoint_keeps_the_selection(is_training):
    write_lerobot_dataset("v3.0", [4] * 6, make_row=make_effort_row)
    options = "--episodes 0-1,3-5 --cameras b --state-features effort state --crop b=0,0,1,0.5"
    expected = read_with_options(options)
    metadata = robot_data.build_metadata(split_with_options(options))
    data = read_with_options(metadata=metadata, is_training=is_training)
    assert data.features == expected.features
    assert_close((data.images, data.states), (expected.images, expected.states))


def test_fine_tuning_uses_a_camera_that_the_checkpoint_never_had():
    write_lerobot_dataset(root="old", cameras="a")
    write_lerobot_dataset()
    metadata = robot_data.build_metadata(split_with_options("--data old"))
    assert read_with_options(metadata=metadata).features.cameras == ("a", "b")


# ---- dataset_checks.py ---------------------------------------------------------------------------


@pytest.mark.parametrize(
    "make_action, make_state, expected",
    [
        (lambda t: make_sine_waves(t + 1), make_sine_waves, (0, 1, 2)),
        (lambda t: make_sine_waves(t + 1), lambda t: [np.cos(t), *make_sine_waves(t)], (1, 2, 3)),
        (lambda t: make_sine_waves(t + 1) * (1, 1, 100), make_sine_waves, (0, 1, None)),
        (
            lambda t: make_sine_waves(t + 1) - make_sine_waves(t),
            lambda t: make_sine_waves(t) + 3,
            (None, None, None),
        ),
    ],
)
def test_unnamed_position_targets_are_found_by_value(make_action, make_state, expected, capsys):
    write_lerobot_dataset(
        make_row=lambda index: {"actions": make_action(index), "state": make_state(index)},
        cameras=(),
    )
    assert read_lerobot_dataset().features.position_targets == expected
    assert f"{3 - expected.count(None)} position targets" in capsys.readouterr().out


def test_action_may_be_stored_in_parts():
    def make_row(index):
        arm = {"action.arm": make_sine_waves(index + 1), "state.arm": make_sine_waves(index)}
        return arm | {"action.hand": 5.0}

    write_lerobot_dataset(make_row=make_row, cameras=())
    assert read_lerobot_dataset().features.position_targets == (0, 1, 2, None)


def test_names_pair_an_action_with_its_state_column():
    features = {
        "action": {"dtype": "float32", "names": {"motors": ["knee", "idle"]}},
        "state": {"dtype": "float32", "names": [["idle", "knee"]]},
    }
    write_lerobot_dataset(
        make_row=lambda t: {"action": [np.sin(t), 2.0], "state": [2.01, np.sin(t - 0.3)]},
        cameras=(),
        features=features,
    )
    assert read_lerobot_dataset().features.position_targets == (1, 0)


@pytest.mark.parametrize("option, expected", [("none", (None, None)), ("1,-", (1, None))])
def test_positions_option_overrides_detection(option, expected):
    write_lerobot_dataset(cameras=())
    assert read_with_options(f"--positions {option}").features.position_targets == expected


def make_named_column(kind):
    """An action (600,) and the state column of the same name."""
    steps = np.arange(600)
    wave = np.sin(steps / 20)
    is_open = wave > 0
    noise = np.random.default_rng(0).normal(size=600)
    return {
        "increment": (0.05 * noise, np.cumsum(np.r_[0, 0.02 * noise[:-1]]) % 1),
        "velocity": (np.cos(steps / 20), wave),
        "binary gripper against meters": (is_open, 0.08 * is_open),
        "meters against a fraction": (0.08 * is_open, is_open),
        "inverted gripper": (is_open, ~is_open),
        "blocked gripper": (40 * is_open, np.where(is_open, 40, 26)),
        "sagging joint": (wave, wave - 2),
        "idle joint at zero": (0 * wave, 0.1 * noise),
    }[kind]


@pytest.mark.parametrize(
    "kind, is_target",
    [
        ("increment", False),
        ("velocity", False),
        ("binary gripper against meters", False),
        ("meters against a fraction", False),
        ("inverted gripper", False),
        ("blocked gripper", True),
        ("sagging joint", True),
        ("idle joint at zero", True),
    ],
)
def test_named_action_is_classified_beside_a_joint_in_degrees(kind, is_target):
    joint = 60 * np.sin(np.arange(600) / 30)
    action, state = make_named_column(kind)
    episode = robot_data.Episode(None, np.c_[joint - 1, state], np.c_[joint, action], [])
    features = DatasetFeatures((), ("state",), ("joint", "other"), ("joint", "other"), 30)
    targets = dataset_checks.detect_position_targets([episode], features, [0, 1])
    assert targets == (0, 1 if is_target else None)


def test_angle_that_rests_at_half_a_turn_is_a_position_target():
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 300, 1))
    states, actions = np.angle(np.exp(1j * (np.pi + noise)))
    features = DatasetFeatures((), ("state",), ("roll",), ("roll",), 30)
    episodes = [robot_data.Episode(None, states, actions, [])]
    assert dataset_checks.detect_position_targets(episodes, features, [0]) == (0,)


def test_delta_actions_named_like_the_state_are_no_position_targets():
    actions = np.random.default_rng(0).uniform(-1, 1, (300, 3)) * (1, 1, 0.1)
    states = 0.01 * np.cumsum(actions, axis=0)
    names = ("x", "y", "yaw")
    features = DatasetFeatures((), ("state",), names, names, 30)
    episodes = [robot_data.Episode(None, states, actions, [])]
    assert dataset_checks.detect_position_targets(episodes, features, range(3)) == (None,) * 3


def make_scaled_row(index, scale=1):
    return {"action": make_sine_waves(index + 1) * scale, "state": make_sine_waves(index) * scale}


@pytest.mark.parametrize(
    "scale, expected",
    [
        (57.3, r"state\[0\] runs from -0.999 to 0.997 in set, but from -57.3 to 57.2 in other"),
        (23, "convert them to the same units"),
        ((1, 1, 100), r"state\[2\] runs"),  # a gripper in percent
    ],
)
def test_directories_in_different_units_are_rejected(scale, expected):
    write_lerobot_dataset(make_row=make_scaled_row, cameras=())
    write_lerobot_dataset(root="other", make_row=partial(make_scaled_row, scale=scale), cameras=())
    with pytest.raises(InputError, match=expected):
        read_lerobot_dataset("set", "other")


def test_merge_of_different_units_is_rejected():
    write_lerobot_dataset(
        lengths=[20] * 4,
        make_row=lambda index: make_scaled_row(index, 1 if index < 40 else 57.3),
        cameras=(),
    )
    with pytest.raises(InputError, match=r"set \(episodes 0, 1\), .* set \(episodes 2, 3\)"):
        read_lerobot_dataset()


@pytest.mark.parametrize("idle_scale", [0.003, 0.01])
def test_joint_that_is_idle_in_one_directory_is_only_reported(idle_scale):
    write_lerobot_dataset(make_row=make_scaled_row, cameras=())
    make_row = partial(make_scaled_row, scale=(1, 0.3, idle_scale))
    write_lerobot_dataset(root="other", make_row=make_row, cameras=())
    assert read_lerobot_dataset("set", "other").episode_count == 6
    assert "state[2]" in errors.WARNINGS[0]


def test_directories_of_different_robots_are_rejected():
    write_lerobot_dataset(lengths=[2])
    write_lerobot_dataset(lengths=[2], root="other", cameras=("a", "hand"), fps=30, video_fps=30)
    with pytest.raises(InputError, match="set does not match other.*'b'.*'hand'.*10.0 against 30"):
        read_lerobot_dataset("set", "other")


def test_episodes_that_a_merge_repeats_are_dropped():
    write_lerobot_dataset(lengths=[6] * 2, cameras="a")
    write_lerobot_dataset("v3.0", [6] * 4, "merge", cameras="a")
    write_gray_video("merge/a/0/0.mp4", range(1, 25))  # as a lossy encoder may shift the levels
    data = read_lerobot_dataset("set", "merge")
    assert get_row_indices(data) == list(range(24))
    assert get_gray_levels(data) == [*range(12), *range(13, 25)]
    assert (
        "dropped 2 duplicate episodes: merge episode 0 repeats set episode 0" in get_only_warning()
    )


def test_episode_with_other_images_is_no_duplicate():
    write_lerobot_dataset("v3.0", cameras="a")
    shutil.copytree("set", "augmented")
    write_gray_video("augmented/a/0/0.mp4", range(100, 134))
    assert read_lerobot_dataset("set", "augmented").episode_count == 6


def test_metrics_count_distinct_episodes_and_frames():
    write_lerobot_dataset(lengths=(20, 6, 8), cameras="a", video_fps=5)
    request = parse_dataset_request("--data set set")
    metrics = dataset_loader.get_dataset_metrics(request, dataset_loader.load_split(request))
    assert metrics == {"episode_count": 3, "frame_count": 17, "position_targets": [0, None]}


# ---- robot_data.py and episode_hashes.py ---------------------------------------------------------


def build_test_dataset(trajectories, stride=1):
    """A data set with one joint and no camera, from each episode's positions."""
    features = DatasetFeatures((), ("state",), ("joint",), ("joint",), 10, (0,))
    episodes = []
    for trajectory in trajectories:
        actions = np.float32(trajectory)[:, None]
        steps = np.arange(0, len(actions), stride)
        frames = np.zeros((len(steps), 0, 1, 1, 3), np.uint8)
        prompts = ["move"] * len(actions)
        episodes.append(robot_data.Episode(frames, actions - 0.5, actions, prompts, steps))
    return robot_data.build_chunk_dataset(episodes, features, action_horizon=4)


def make_trajectories(episode_count, length=12):
    return np.arange(episode_count * length).reshape(episode_count, length) + 1000


def get_episodes(data):
    return data.episode_indices.unique().tolist()


def test_chunk_repeats_the_last_action_and_masks_it():
    data = build_test_dataset([[1, 2, 3], [7, 8]])
    assert data.actions[1, :, 0].tolist() == [2, 3, 3, 3]
    assert data.action_mask[1].tolist() == [True, True, False, False]


def test_previous_actions_start_from_the_first_state():
    data = build_test_dataset([[1, 2, 3], [7, 8]])
    assert data.previous_actions[2:, :, 0].tolist() == [[1, 2], [6.5, 6.5], [6.5, 7]]


def test_previous_state_is_one_step_earlier_also_between_strided_frames():
    data = build_test_dataset([[1, 2, 3, 4], [7, 8, 9]], stride=2)
    np.testing.assert_array_equal(data.previous_states[:, 0], [np.nan, 1.5, np.nan, 7.5])


def test_hashes_are_those_that_released_checkpoints_store():
    assert build_test_dataset([[1, -2]]).compute_hashes().tolist() == [207474956, 526156377]
    windows = np.float32([[[3, 1], [np.nan, 2]]])
    assert episode_hashes.hash_servo_windows(windows) == {"8e628779e6"}


def test_split_holds_out_a_tenth_that_released_versions_did_not_train_on():
    split = robot_data.split_for_training(build_test_dataset(make_trajectories(20)), "data")
    assert (split.train.episode_count, split.test.episode_count) == (18, 2)
    assert set(get_episodes(split.test)) < {2, 4, 6, 19}


@pytest.mark.parametrize(
    "shared_start", [[], [0] * 100, range(100)], ids=["none", "rest", "homing"]
)
def test_evaluation_tests_on_exactly_the_held_out_episodes(shared_start):
    data = build_test_dataset([[*shared_start, *positions] for positions in make_trajectories(10)])
    split = robot_data.split_for_training(data, "data")
    hashes = robot_data.build_metadata(split).training_hashes
    test = robot_data.split_for_evaluation(data, "data", hashes).test
    assert get_episodes(test) == get_episodes(split.test)


def test_fine_tuning_holds_out_no_episode_that_trained_on_every_third_frame():
    split = robot_data.split_for_training(build_test_dataset(make_trajectories(39), 3), "old")
    hashes = robot_data.build_metadata(split).training_hashes
    data = build_test_dataset(make_trajectories(40))
    held_out = get_episodes(robot_data.split_for_training(data, "new", hashes).test)
    assert len(held_out) == 4
    assert set(held_out) <= {*get_episodes(split.test), 39}


def test_evaluation_rejects_data_that_all_trained_the_checkpoint():
    data = build_test_dataset(make_trajectories(3))
    with pytest.raises(InputError, match="data: the checkpoint was trained on every episode"):
        robot_data.split_for_evaluation(data, "data", data.compute_hashes().tolist())


def test_single_episode_is_evaluated_on_its_held_out_end():
    data = build_test_dataset(make_trajectories(1, 50))
    split = robot_data.split_for_training(data, "data")
    assert split.train.actions[split.train.action_mask].max() == 1035
    hashes = robot_data.build_metadata(split).training_hashes
    test = robot_data.split_for_evaluation(data, "data", hashes).test
    assert test.step_indices.tolist() == list(range(40, 50))


@pytest.mark.parametrize("kept_steps", [slice(None), slice(3, 9)], ids=["whole", "trimmed"])
def test_copy_of_an_episode_stays_in_the_same_split(kept_steps):
    originals = make_trajectories(20)
    data = build_test_dataset([*originals, *originals[:, kept_steps]])
    test_episodes = get_episodes(robot_data.split_for_training(data, "data").test)
    assert len(test_episodes) == 4
    assert test_episodes[2:] == [index + 20 for index in test_episodes[:2]]


def test_checkpoint_evaluation_repeats_the_training_runs_metrics():
    write_lerobot_dataset(lengths=[12] * 6)
    tiny_model = "--width 16 --depth 1 --batch 16 --euler-steps 2 --steps 2"
    selection = "--episodes 1-5 --cameras b --crop b=0,0,1,0.5"
    metrics = run_script(f"pi0_mini.py --data set {selection} {tiny_model} --out a")
    assert (metrics["episode_count"], metrics["frame_count"]) == (5, 60)
    assert run_script("pi0_mini.py --data set --checkpoint a/checkpoint.pt --out b") == metrics


def test_checkpoint_of_another_robot_is_rejected():
    write_lerobot_dataset()
    write_lerobot_dataset(root="other", cameras=("a", "hand"), fps=30, video_fps=30)
    metadata = robot_data.build_metadata(split_with_options())
    with pytest.raises(InputError, match="the checkpoint .*'b'.*'hand'.*rate 10.0 against 30.0"):
        split_with_options("--data other", metadata=metadata, is_training=False)


# ---- plots.py and camera.py ----------------------------------------------------------------------


@pytest.fixture
def saved_figures(monkeypatch):
    """The matplotlib figures that would have been written."""
    figures = []
    monkeypatch.setattr(plots, "save_figure", lambda figure, _: figures.append(figure))
    return figures


def test_training_curve_has_one_loss_per_step(saved_figures):
    plots.plot_training_curve(Path("loss.png"), [3, 2, 1], "loss")
    assert saved_figures[0].axes[0].lines[0].get_xydata().tolist() == [[0, 3], [1, 2], [2, 1]]


def test_column_plot_draws_each_series_in_its_own_color(saved_figures):
    labels = ["true", "predicted", "baseline"]
    series = {label: ([0], np.array([[0, level]])) for level, label in enumerate(labels)}
    plots.plot_columns(Path("rows.png"), ["first", "second"], series)
    lines = saved_figures[0].axes[1].lines
    assert [(line.get_label(), *line.get_ydata()) for line in lines] == list(
        zip(labels, range(3), strict=True)
    )
    assert len({line.get_color() for line in lines}) == 3


def test_trajectory_to_the_left_is_plotted_on_the_left():
    chunks = np.tile([1.0, 0.5], (1, 8, 1))
    no_images = np.zeros((1, 0, 64, 64, 3))
    plots.plot_action_chunks(Path("paths.png"), no_images, ["$x^"], 0 * chunks, chunks[None], True)
    pixels = np.array(Image.open("paths.png").convert("RGB"))
    is_sample = (pixels == ImageColor.getrgb(plots.PREDICTED_COLOR)).all(-1)
    rows, columns = np.nonzero(is_sample)
    assert np.corrcoef(rows, columns)[0, 1] > 0.3  # further ahead is both higher and further left


def test_camera_renders_cube_at_its_projection():
    tables = tabletop.Tables(1, [0])
    image = tables.render_images()[0, 0].astype(int)
    pixels = tabletop.CAMERA.project(tables.cube_poses[0, :, :3], tabletop.CAMERA_TARGET)
    for channel, (x, y) in enumerate(pixels.astype(int)):
        assert image[y, x, channel] > 2 * np.delete(image[y, x], channel).max()


def test_camera_projection_matches_pinhole_geometry():
    view = Camera((-1, 0, 0), width=200, height=100, field_of_view=90)
    points = np.array([[0, 0, 0], [0, 0, 1], [1, 1, 0], [-2, 0, 0]])
    expected = [[100, 50], [100, 0], [75, 50], [np.nan, np.nan]]
    np.testing.assert_allclose(view.project(points, np.zeros(3)), expected, atol=1e-9)


# ---- tabletop.py ---------------------------------------------------------------------------------


def test_tabletop_expert_succeeds():
    tables = tabletop.Tables(12, [3])
    *_, has_succeeded = tables.run_rollout(lambda _: tabletop.compute_expert_action(tables))
    assert has_succeeded.all()


def test_tabletop_idle_hand_does_not_succeed():
    tables = tabletop.Tables(12, [3])
    *_, has_succeeded = tables.run_rollout(lambda _: tables.hand_target, max_steps=10)
    assert not has_succeeded.any()


def test_tabletop_frame_stride_keeps_every_action():
    (dense,) = tabletop.record(tabletop.Tables(1, [0]))
    (strided,) = tabletop.record(tabletop.Tables(1, [0]), frame_stride=3)
    assert np.array_equal(strided.actions, dense.actions)
    assert np.array_equal(strided.frames, dense.frames[strided.frame_indices])
    assert strided.frame_indices[:3].tolist() == [0, 3, 6]


# ---- delta_idm.py --------------------------------------------------------------------------------


def test_compute_delta_subtracts_without_wrapping():
    frames = torch.tensor([200, 50], dtype=torch.uint8).view(1, 2, 1, 1, 1).expand(1, 2, 8, 8, 3)
    assert_close(delta_idm.compute_delta(frames), torch.full((1, 8, 8, 3), -150.0))


def test_compute_delta_returns_single_frame_unchanged():
    frame = torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8)
    assert torch.equal(delta_idm.compute_delta(frame), frame)
    assert torch.equal(delta_idm.compute_delta(frame[:, None]), frame)


@pytest.mark.parametrize(
    "shape, message", [((2, 3, 8, 8, 3), "T in"), ((8, 8, 3), "must be 4D or 5D")]
)
def test_compute_delta_rejects_other_shapes(shape, message):
    with pytest.raises(ValueError, match=message):
        delta_idm.compute_delta(torch.zeros(shape))


def make_idm_batch(batch_size=2):
    """The arguments of DeltaIdm.forward() under the default Config."""
    return {
        "frame_pairs": 255 * torch.rand(batch_size, 1, 2, 64, 64, 3),
        "actions": torch.randn(batch_size, 16, 4),
        "action_mask": torch.ones(batch_size, 16, dtype=torch.bool),
        "noise": torch.randn(batch_size, 1, 16, 4),
        "t": torch.rand(batch_size, 1),
    }


def test_idm_learns_running_sums_of_actions_but_not_of_states(monkeypatch):
    model = delta_idm.DeltaIdm(delta_idm.Config(action_dim=1, action_horizon=3, state_dim=1))
    monkeypatch.setattr(model.policy, "compute_loss", lambda _, targets, *__: targets)
    chunk = torch.tensor([[[1.0, 7], [2, 8], [4, 9]]])
    pairs = torch.zeros(1, 1, 2, 64, 64, 3)
    mask = torch.ones(1, 3, dtype=torch.bool)
    targets = model(pairs, chunk, mask, torch.zeros(1, 1, 3, 2), torch.zeros(1, 1))
    assert targets.tolist() == [[[1, 7], [3, 8], [7, 9]]]


def test_idm_sample_turns_integrated_sums_into_steps():
    model = delta_idm.DeltaIdm(delta_idm.Config(action_dim=1, action_horizon=3, state_dim=1))
    sums = torch.tensor([[[1.0, 7], [3, 8], [7, 9]]])
    pairs = torch.zeros(1, 1, 2, 48, 80, 3)
    chunk = model.sample(pairs, torch.zeros(1, 3, 2), integrate=lambda *_: sums)
    assert chunk.tolist() == [[[1, 7], [2, 8], [4, 9]]]


def test_idm_ignores_static_background():
    model = delta_idm.load()
    motion = torch.randint(100, (1, 1, 2, 64, 64, 3))
    background = torch.randint(100, (1, 1, 1, 64, 64, 3))
    noise = torch.zeros(1, 16, 4)
    assert_close(model.sample(motion + background, noise), model.sample(motion, noise))


def test_idm_accepts_difference_between_zero_and_one():
    model = delta_idm.DeltaIdm(delta_idm.Config())
    batch = make_idm_batch()
    batch["frame_pairs"][:, :, 1] = batch["frame_pairs"][:, :, 0] + torch.rand(64, 64, 3)
    model.calibrate(batch["frame_pairs"], batch["actions"], batch["action_mask"])
    assert model(**batch).isfinite()
    assert model.sample(batch["frame_pairs"], batch["noise"][:, 0]).isfinite().all()


@pytest.mark.parametrize(
    "name, shape, expected",
    [
        ("frame_pairs", (2, 3, 2, 64, 64, 3), "config.camera_count=1"),
        ("frame_pairs", (2, 1, 2, 3, 64, 64), "2, height, width, 3"),
        ("actions", (2, 8, 4), "config.action_horizon=16"),
        ("actions", (2, 16, 6), "config.action_dim=4"),
        ("action_mask", (2, 8), "config.action_horizon=16"),
        ("noise", (2, 16, 4), "K, config.action_horizon=16"),
        ("t", (2,), "B=2, K"),
    ],
)
def test_idm_shape_error_names_argument_shapes_and_config_field(name, shape, expected):
    model = delta_idm.DeltaIdm(delta_idm.Config())
    with pytest.raises(InputError, match=re.escape(f"{name} has shape {shape}") + f".*{expected}"):
        model(**make_idm_batch() | {name: torch.zeros(shape)})


def test_idm_rejects_frames_from_zero_to_one():
    model = delta_idm.DeltaIdm(delta_idm.Config())
    with pytest.raises(InputError, match="frame_pairs.*expected 0 to 255"):
        model.sample(torch.rand(1, 1, 2, 64, 64, 3), torch.zeros(1, 16, 4))


@pytest.mark.parametrize(
    "frame_count, expected", [(5, [0, (1 + 10) / 2, (2 + 11) / 2, 12]), (2, [0])]
)
def test_idm_averages_chunks_that_cover_an_action(monkeypatch, frame_count, expected):
    def sample_numbered_chunks(frame_pairs, noise):
        start_indices = frame_pairs[:, 0, 0, 0, 0, 0]
        return (10 * start_indices[:, None] + torch.arange(3.0))[..., None]

    model = delta_idm.DeltaIdm(delta_idm.Config(action_dim=1, action_horizon=3))
    monkeypatch.setattr(model, "sample", sample_numbered_chunks)
    frames = torch.arange(frame_count).view(-1, 1, 1, 1, 1).expand(-1, 1, 64, 64, 3)
    assert model.predict_actions(frames)[:, 0].tolist() == expected


def test_idm_initialization_copies_policy_experts():
    policy = pi0_mini.load("pi05")
    model = delta_idm.initialize_from_policy(delta_idm.Config(), policy)
    assert_close(model.policy.vlm.state_dict(), policy.vlm.state_dict())
    assert_close(model.policy.image_encoder.state_dict(), policy.image_encoder.state_dict())


def test_idm_initialization_lists_layers_that_do_not_match(capsys):
    policy = pi0_mini.Pi0(pi0_mini.Config("pi05", action_size=4, depth=1))
    delta_idm.initialize_from_policy(delta_idm.Config(), policy)
    assert capsys.readouterr().out.endswith(": action_expert, vlm\n")


def test_idm_predicts_on_device_of_frames():
    model = delta_idm.DeltaIdm(delta_idm.Config()).to("meta")
    frames = torch.zeros(3, 1, 64, 64, 3, dtype=torch.uint8, device="meta")
    assert model.predict_actions(frames).device == frames.device


@pytest.fixture(scope="module")
def tabletop_episode():
    return tabletop.record(tabletop.Tables(1, [8]))[0]


def test_shipped_idm_labels_directory_of_frames(tabletop_episode):
    Path("frames").mkdir()
    for index, frame in enumerate(tabletop_episode.frames[:, 0]):
        Image.fromarray(frame.repeat(2, 0).repeat(2, 1)).save(f"frames/{index}.png")
    run_script("delta_idm.py --label frames --out run")
    changes = np.diff(tabletop_episode.actions, axis=0, prepend=tabletop_episode.states[:1])[:-1]
    assert np.abs(np.load("run/actions.npy") - changes).mean() < 0.4 * np.abs(changes).mean()


def test_idm_label_reads_float_channels_first_video(tabletop_episode):
    model = delta_idm.load()
    video = torch.from_numpy(tabletop_episode.frames[:5])
    assert_close(model.label(video.movedim(-1, 2).double() / 255), model.predict_actions(video))


def test_idm_label_rejects_nan():
    with pytest.raises(InputError, match="NaN"):
        delta_idm.load().label(torch.full((2, 1, 64, 64, 3), torch.nan))


def test_idm_labels_with_crop_of_its_training_data(tabletop_episode):
    video = tabletop_episode.frames[:5]
    model = delta_idm.load()
    expected = model.label(video)
    model.metadata = DatasetMetadata(replace(tabletop.FEATURES, crops=((0.5, 0, 1, 1),)))
    checkpoint.save_checkpoint("cropped.pt", model)
    wide_video = np.concatenate([video[::-1], video], axis=3)
    write_video(Path("wide.mp4"), list(wide_video[:, 0]))
    run_script("delta_idm.py --checkpoint cropped.pt --label wide.mp4 --out run")
    assert_close(model.label(wide_video), expected)
    assert_close(torch.from_numpy(np.load("run/actions.npy")), expected)


def test_idm_label_command_rejects_wrong_camera_count():
    assert "camera_count=1" in get_error_message("delta_idm.py --label a.mp4 b.mp4")


def test_shipped_idm_labels_solve_task_in_replay():
    scores = delta_idm_eval.replay_labels(delta_idm.load(), seed=11, episode_count=8)
    assert scores["eef_error_mm"] < 12
    assert scores["replay_success"] >= 0.75


def build_ramp_dataset():
    """One episode with a position target, which moves by 1, 2 and 3, and a constant command."""
    features = DatasetFeatures(("top",), ("state",), ("x",), ("x", "grip"), 10, (0, None))
    frames = np.zeros((3, 1, 64, 64, 3), np.uint8)
    states = np.array([[10.0], [11], [13]])
    actions = np.array([[11.0, 4], [13, 4], [16, 4]])
    episode = robot_data.Episode(frames, states, actions, ["act"] * 3)
    return robot_data.build_chunk_dataset([episode], features, action_horizon=2)


def test_idm_targets_are_position_changes_commands_and_states():
    targets = delta_idm_data.compute_targets(build_ramp_dataset(), state_dim=1)
    assert targets[:2].tolist() == [[[1, 4, 10], [2, 4, 11]], [[2, 4, 11], [3, 4, 13]]]


def test_idm_end_frame_stays_inside_episode():
    assert delta_idm_data.get_end_frame_indices(build_ramp_dataset()).tolist() == [2, 2, 2]


def test_idm_error_accumulates_only_position_changes():
    dataset = build_ramp_dataset()
    chunks = delta_idm_data.compute_targets(dataset)
    chunks[0, 0] += torch.tensor([3.0, 4])  # distances of 5 and then 3, among 5 valid steps
    config = delta_idm.Config(action_dim=2)
    model = SimpleNamespace(config=config, predict_chunks=lambda *_: chunks)
    assert delta_idm_eval.compute_errors(model, dataset)["error"] == pytest.approx((5 + 3) / 5)


def test_idm_trains_on_lerobot_dataset_and_reloads():
    def make_row(index):
        return {"action": make_sine_waves(index + 1), "state": make_sine_waves(index)}

    write_lerobot_dataset("v3.0", [20] * 6, make_row=make_row)
    options = "--steps 2 --init pi05 --lookahead 8 --predict-state"
    trained = run_script(f"delta_idm.py --data set {options} --out trained")
    assert 0 < trained["state_error"] < 4
    assert delta_idm.load("trained/checkpoint.pt").config.observation_indices == [0, 8]
    reloaded = run_script("delta_idm.py --data set --checkpoint trained/checkpoint.pt --out again")
    assert reloaded == trained


def test_idm_checkpoint_rejects_data_with_other_sizes():
    checkpoint.save_checkpoint("idm.pt", delta_idm.DeltaIdm(delta_idm.Config(camera_count=2)))
    write_lerobot_dataset()
    message = get_error_message("delta_idm.py --data set --checkpoint idm.pt")
    assert "idm.pt has action_dim=4, but --data has 2" in message


@pytest.mark.parametrize(
    "options, message",
    [("--data roads", "is not video with actions"), ("--init pi0", "needs one of --variant pi05")],
)
def test_idm_command_rejects_unusable_source(options, message):
    assert message in get_error_message(f"delta_idm.py {options}")


# ---- learn_from_video.py -------------------------------------------------------------------------


def test_video_experiment_skips_episodes_that_are_too_short(monkeypatch, tabletop_episode):
    episodes = [
        robot_data.Episode(*(field[:length] for field in tabletop_episode)) for length in (1, 2, 3)
    ]
    monkeypatch.setattr(tabletop, "collect_demonstrations", lambda *_: episodes)
    (episode,) = learn_from_video.collect_episodes(3, seed=0)
    assert np.array_equal(episode.frames, tabletop_episode.frames[1:3])


def test_video_labels_give_policy_the_true_deltas(tabletop_episode):
    episode = learn_from_video.label_episode(delta_idm.load(), tabletop_episode)
    true_deltas = tabletop_episode.actions[1:-1] - tabletop_episode.actions[:-2]
    errors = (episode.actions - episode.states)[1:] - true_deltas
    assert np.abs(errors).mean() < 0.4 * np.abs(true_deltas).mean()
    assert np.array_equal(episode.frames, tabletop_episode.frames[:-1])


def test_video_experiment_reports_each_policy_under_its_training_set(monkeypatch):
    """The real evaluation runs, but each policy's score is replaced by the size of its data."""
    episodes = tabletop.collect_demonstrations(5, [0], with_recoveries=False)
    lengths = [len(episode.actions) for episode in episodes]
    run_episodes = tabletop_eval.run_episodes
    train = pi0_mini.train
    sample_counts = {}

    def train_and_count(policy, dataset, *arguments):
        sample_counts[policy] = len(dataset)
        return train(policy, dataset, *arguments)

    def run_and_count(policy, _, seed):
        assert policy.config.state_size == 0
        return {"success": run_episodes(policy, 1, seed)["success"] + sample_counts[policy]}

    monkeypatch.setattr(tabletop, "collect_demonstrations", lambda *_: episodes)
    monkeypatch.setattr(pi0_mini, "train", train_and_count)
    monkeypatch.setattr(tabletop_eval, "run_episodes", run_and_count)
    metrics = run_script("learn_from_video.py --steps 1 --out run")
    assert metrics["success_labelled_only"] == lengths[0] - 1
    assert metrics["success_with_video"] == sum(lengths) - 5 - 4  # F frames give F - 1 labels
    assert metrics["success_all_actions"] == sum(lengths) - 5


# ---- benchmark_tools.py, metaworld_eval.py and lerobot_writer.py ---------------------------------


def test_lighting_multiplies_channels_and_saturates():
    image = np.array([[[200, 100, 100]]], np.uint8)
    assert benchmark_tools.apply_lighting(image, 1.25, [1.1, 1, 0.85]).tolist() == [
        [[255, 125, 106]]
    ]


@pytest.mark.parametrize("options", ["--brightness -1", "--brightness nan", "--gains 1 inf 1"])
def test_lighting_options_reject_invalid_factors(options):
    assert "expected a finite factor" in get_error_message(f"metaworld_eval.py {options}")


def test_metaworld_has_fifty_distinct_prompts_in_four_tiers():
    assert [len(tier) for tier in metaworld_env.TIERS.values()] == [28, 11, 6, 5]
    assert len(set(metaworld_env.PROMPTS.values())) == 50


def test_metaworld_score_is_mean_of_tiers():
    successes = {task: [task in metaworld_env.TIERS["easy"]] * 10 for task in metaworld_env.PROMPTS}
    scores = metaworld_eval.compute_scores(successes | {"push": [True] * 6 + [False] * 4})
    assert scores["tiers"] == pytest.approx({"easy": 1, "medium": 0, "hard": 0.1, "very_hard": 0})
    assert scores["success"] == pytest.approx(0.275)


def test_metaworld_interval_matches_simulated_spread():
    rng = np.random.default_rng(0)
    scores = [
        metaworld_eval.compute_scores(
            {task: (rng.random(10) < 0.6).tolist() for task in metaworld_env.PROMPTS}
        )
        for _ in range(200)
    ]
    spread = np.std([score["success"] for score in scores])
    width = scores[0]["interval"]["high"] - scores[0]["interval"]["low"]
    assert width == pytest.approx(2 * 1.96 * spread, rel=0.2)


@pytest.mark.parametrize(
    "command, module",
    [("metaworld_eval.py", "metaworld"), ("pusht_eval.py --checkpoint pi0", "gymnasium")],
)
def test_missing_simulator_error_has_install_command(monkeypatch, command, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert "pip install -r requirements-metaworld.txt" in get_error_message(command)


def run_external_python(variable, *arguments, check=True, **environment):
    """Run the interpreter that an environment variable names, with this project importable."""
    if not (python := os.getenv(variable)):
        skip_or_fail_in_ci(f"needs {variable}, the interpreter of another venv")
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    result = subprocess.run([python, *arguments], capture_output=True, text=True, env=environment)
    assert result.returncode == 0 or not check, result.stderr
    return result


def run_benchmark_script(command, **options):
    name, *arguments = command.split()
    return run_external_python("METAWORLD_PYTHON", ROOT / name, *arguments, **options)


THERMOS_DRIFT_SCRIPT = """
import numpy as np, metaworld_env
env = metaworld_env.MetaWorldEnv("stick-push")
env.reset([0])
start = env.privileged_observation[11:14].copy()
for _ in range(30):
    env.step(np.zeros(4))
print(np.abs(env.privileged_observation[11:14] - start).max())
env.close()
"""


def test_metaworld_thermos_does_not_drift():
    assert float(run_external_python("METAWORLD_PYTHON", "-c", THERMOS_DRIFT_SCRIPT).stdout) < 0.01


def test_metaworld_without_opengl_names_the_package():
    result = run_benchmark_script("metaworld_eval.py", check=False, MUJOCO_GL="missing")
    assert re.fullmatch("error: cannot render.*libosmesa6.*\n", result.stderr)


def test_shipped_metaworld_policy_succeeds():
    options = "--tasks door-open assembly stick-push --episodes 2 --seed 11"
    run_benchmark_script(f"metaworld_eval.py {options} --out run")
    assert json.loads(Path("run/metrics.json").read_text())["success"] > 0.75


def test_metaworld_brightness_reaches_policy():
    options = "--tasks assembly --episodes 1 --seed 11 --replan 16 --brightness 0"
    run_benchmark_script(f"metaworld_eval.py {options} --out run")
    assert json.loads(Path("run/metrics.json").read_text())["success"] == 0


COLLECT_OPTIONS = "--tasks push reach --episodes 2"


@pytest.fixture(scope="module")
def metaworld_collection(tmp_path_factory):
    root = tmp_path_factory.mktemp("collection") / "demos"
    run_benchmark_script(f"metaworld_eval.py --collect {root} {COLLECT_OPTIONS}")
    return root


def test_metaworld_collection_has_image_every_fourth_step(metaworld_collection):
    dataset = read_lerobot_dataset(str(metaworld_collection))
    assert dataset.step_indices[:3].tolist() == [0, 4, 8]
    assert dataset.features.position_targets == (None,) * 4
    assert dataset.episode_count == 4


def test_metaworld_close_up_follows_hand(metaworld_collection):
    dataset = read_lerobot_dataset(str(metaworld_collection))
    frames = dataset[torch.from_numpy(dataset.prompts == "reach the goal")].images
    is_finger = (frames[..., 2] > 200) & (frames[..., 0] < 100)  # it is cyan; (F, 2, 64, 64)
    columns = (is_finger.sum(2) * torch.arange(64)).sum(2) / is_finger.sum((2, 3))
    whole_frame_spread, close_up_spread = columns[columns.isfinite().all(1)].std(0)
    assert close_up_spread < 1.5 < whole_frame_spread


def test_metaworld_collection_resumes_to_identical_tables(metaworld_collection):
    def read_tables(root):
        paths = [*root.rglob("*.parquet"), *root.glob("meta/*.json")]
        return {path.relative_to(root): path.read_bytes() for path in paths}

    root = metaworld_collection.copy("demos")
    (root / "data/chunk-000/file-001.parquet").unlink()
    (root / "meta/info.json").unlink()
    kept_video = next(root.glob("videos/*/*/file-000.mp4"))
    modification_time = kept_video.stat().st_mtime_ns
    run_benchmark_script(f"metaworld_eval.py --collect demos {COLLECT_OPTIONS}")
    assert kept_video.stat().st_mtime_ns == modification_time
    assert read_tables(root) == read_tables(metaworld_collection)


def test_metaworld_collection_rejects_directory_of_earlier_release():
    require_extra("pyarrow", "lerobot")
    Path("demos/meta").mkdir(parents=True)
    settings = {"tasks": ["reach"], "episodes": 2, "seed": 0}
    Path("demos/meta/collection.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="choose a new directory"):
        metaworld_eval.collect_demonstrations(Path("demos"), ["reach"], 2, 0)


LEROBOT_LOAD_SCRIPT = """
import sys, numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
chunk = {"action": [0, 1 / 80]}
dataset = LeRobotDataset("local/demos", sys.argv[1], delta_timestamps=chunk, video_backend="pyav")
rows = [dataset[index] for index in range(0, len(dataset), 11)]
columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
np.savez("rows.npz", action_mean=dataset.meta.stats["action"]["mean"], **columns)
"""


def test_lerobot_loads_metaworld_collection(metaworld_collection):
    arguments = "-P", "-c", LEROBOT_LOAD_SCRIPT, metaworld_collection
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("cache").resolve())}
    run_external_python("LEROBOT_PYTHON", *arguments, PYTHONPATH="", **offline)
    rows = dict(np.load("rows.npz"))
    dataset = read_lerobot_dataset(str(metaworld_collection))
    is_rendered = rows["frame_index"] % 4 == 0
    first_samples = np.searchsorted(dataset.episode_indices.numpy(), rows["episode_index"])
    samples = dataset[(first_samples + rows["frame_index"] // 4).tolist()]
    images = np.stack([rows[name] for name in metaworld_env.FEATURES.cameras], axis=1)
    assert rows["index"].tolist() == list(range(0, 11 * len(samples), 11))
    assert rows["task"][[0, -1]].tolist() == ["push puck to the goal", "reach the goal"]
    assert np.array_equal(rows["action"][is_rendered], samples.actions[is_rendered, :2])
    assert np.array_equal((255 * np.moveaxis(images, 2, -1)).round(), samples.images)
    np.testing.assert_allclose(rows["action_mean"], dataset.actions[:, 0].mean(0), atol=0.05)


def write_earlier_metaworld_collection(root, episode_indices=(48, 49, 86, 87), length=22):
    """Release 0.2's layout: v2.1, episode indices with gaps, and video at a quarter of the rate."""
    arrow = require_extra("pyarrow", "lerobot")
    parquet = require_extra("pyarrow.parquet", "lerobot")
    prompts = list(metaworld_env.PROMPTS.values())
    steps = np.arange(length)
    rng = np.random.default_rng(0)
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    for index in episode_indices:
        columns = {
            "observation.state": list(rng.random((length, 4), np.float32)),
            "action": list(rng.normal(size=(length, 4)).astype(np.float32)),
            "timestamp": np.float32(steps / 80),
            "frame_index": steps,
            "episode_index": np.full_like(steps, index),
            "task_index": np.full_like(steps, index // 2),
        }
        name = f"episode_{index:06d}"
        parquet.write_table(arrow.table(columns), root / f"data/chunk-000/{name}.parquet")
        frames = [np.full((64, 64, 3), step, np.uint8) for step in steps[::4]]
        for camera_name in metaworld_env.FEATURES.cameras:
            write_video(root / f"videos/chunk-000/{camera_name}/{name}.mp4", frames, fps=20)

    tables = {
        "tasks": [{"task_index": index, "task": task} for index, task in enumerate(prompts)],
        "episodes": [
            {"episode_index": index, "tasks": [prompts[index // 2]], "length": length}
            for index in episode_indices
        ],
    }
    for name, rows in tables.items():
        (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    video_feature = {"dtype": "video", "info": {"video.fps": 20}}
    directory = "chunk-{episode_chunk:03d}"
    info = {
        "codebase_version": "v2.1",
        "fps": 80,
        "chunks_size": 1000,
        "data_path": f"data/{directory}/episode_{{episode_index:06d}}.parquet",
        "video_path": f"videos/{directory}/{{video_key}}/episode_{{episode_index:06d}}.mp4",
        "features": {
            **dict.fromkeys(metaworld_env.FEATURES.cameras, video_feature),
            "observation.state": {"dtype": "float32", "names": ["x", "y", "z", "gap"]},
            "action": {"dtype": "float32", "names": ["dx", "dy", "dz", "grip"]},
        },
        "total_episodes": len(episode_indices),
        "total_frames": length * len(episode_indices),
    }
    (root / "meta/info.json").write_text(json.dumps(info))


TINY_POLICY_OPTIONS = "--width 16 --depth 1 --steps 2 --euler-steps 1"


def test_metaworld_collection_of_earlier_release_trains():
    write_earlier_metaworld_collection(Path("demos"))
    dataset = read_lerobot_dataset("demos")
    assert dataset.images[:, 1, 0, 0, 0].tolist() == [0, 4, 8, 12, 16, 20] * 4
    assert dataset.step_indices.tolist() == [0, 4, 8, 12, 16, 20] * 4
    metrics = run_script(f"pi0_mini.py --data demos {TINY_POLICY_OPTIONS} --out run")
    assert (metrics["episode_count"], metrics["frame_count"], metrics["warnings"]) == (4, 24, [])


# ---- pusht_eval.py -------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "success_count, episode_count, low, high",
    [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)],  # Newcombe (1998), table I, score method
)
def test_wilson_interval_matches_published_values(success_count, episode_count, low, high):
    interval = pusht_eval.compute_wilson_interval(success_count, episode_count)
    assert interval == pytest.approx({"low": low, "high": high}, abs=1e-4)


def test_pusht_scores_are_means_over_episodes():
    outcomes = [(1.0, True), (0.9, False), (0.2, False), (0.1, False)]
    results = [
        pusht_eval.EpisodeResult(reward, benchmark_tools.EpisodeVideo("", [], is_success))
        for reward, is_success in outcomes
    ]
    scores = pusht_eval.compute_scores(results)
    assert (scores["success"], scores["max_reward"]) == pytest.approx((0.25, 0.55))


# It runs pusht_eval.run_episodes(), and then repeats the actions in gym-pusht's own pixel mode.
# In episode 25 the block starts partly on the target, so the rewards are not all 0.
PUSHT_REPLAY_SCRIPT = """
import sys, gymnasium, numpy as np, pi0_policy, pusht_eval
import gym_pusht.envs
from policy_torch import TorchBackend

actions, images, render_calls = [], [], []
def add_spy(owner, name, callback):
    function = getattr(owner, name)
    def call(*arguments):
        result = function(*arguments)
        callback(arguments, result)
        return result
    setattr(owner, name, call)
add_spy(pi0_policy.Policy, "select_action", lambda _, action: actions.append(action[0]))
add_spy(TorchBackend, "sample", lambda arguments, _: images.append(arguments[1][0][0, 0]))
add_spy(gym_pusht.envs.PushTEnv, "_draw", lambda *_: render_calls.append(None))

(result,) = pusht_eval.run_episodes((25,), pusht_eval.parse_options())
render_count = len(render_calls)
env = gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
observation, _ = env.reset(seed=pusht_eval.derive_seed(0, 1, 25))
reference_images, rewards = [], []
for action in actions:
    reference_images.append(observation["pixels"])
    observation, reward, *_ = env.step(action)
    rewards.append(reward)
np.savez("replay.npz", images=images, reference_images=reference_images, rewards=rewards,
         render_count=render_count, max_reward=result.max_reward)
"""


@pytest.fixture
def pusht_checkpoint():
    """An untrained policy whose actions are spread over the table."""
    config = pi0_mini.Config(
        vocabulary=("push",), state_size=2, image_size=96, depth=1, num_inference_steps=1
    )
    model = pi0_mini.Pi0(config)
    positions = 512 * torch.rand(64, 16, 2)
    images = 255 * torch.rand(2, 1, 96, 96, 3)
    model.calibrate(images, positions[:, 0], positions, torch.ones(64, 16, dtype=torch.bool))
    names = ("x", "y")
    features = DatasetFeatures(("observation.image",), ("observation.state",), names, names, 10)
    model.metadata = DatasetMetadata(features, prompts=["push"])
    checkpoint.save_checkpoint("policy.pt", model)
    return "policy.pt"


def test_pusht_episode_matches_gym_with_one_render_per_chunk(pusht_checkpoint):
    options = f"--checkpoint {pusht_checkpoint} --replan 10 --brightness 0.5 --gains 2 1 0"
    run_external_python("METAWORLD_PYTHON", "-c", PUSHT_REPLAY_SCRIPT, *options.split())
    replay = np.load("replay.npz")
    expected_images = (replay["reference_images"][::10] * [1, 0.5, 0]).round()
    assert (len(replay["rewards"]), replay["render_count"]) == (300, 30)
    assert np.array_equal(replay["images"], expected_images)
    assert replay["max_reward"] == replay["rewards"].max() > replay["rewards"][-1]


def test_pusht_command_writes_scores_and_gif(pusht_checkpoint):
    run_benchmark_script(f"pusht_eval.py --checkpoint {pusht_checkpoint} --episodes 2 --out run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["success"], metrics["episode_count"]) == (0, 2)
    with Image.open("run/pusht.gif") as gif:
        assert gif.size == (2 * 192, 192)
        assert gif.n_frames > 100


# ---- pi0_policy.py, policy_inputs.py -------------------------------------------------------------

ARM_JOINTS = ("pan.pos", "lift.pos")
ARM_CAMERAS = ("observation.images.top", "observation.images.wrist")
ARM_SPEED = 0.05  # rad in a step, at most
ARM_RESPONSE = 0.6  # the fraction of its position error that a joint covers in a step
ARM_LEAD = ARM_SPEED / ARM_RESPONSE  # of a target over its joint, at full speed
TINY_ARM_CONFIG = pi0_mini.Config(
    vlm_width=16, action_expert_width=8, mlp_widths=(16, 16), depth=1, num_inference_steps=2
)


def record_arm_episodes(joint_count=2, episode_count=20, step_count=45):
    """(states, actions) of an arm that starts and ends between -1 and 1, and lags its target."""
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(episode_count):
        state, goal = rng.uniform(-1, 1, (2, joint_count))
        action = state
        steps = []
        for _ in range(step_count):
            action = action + (goal - action).clip(-ARM_SPEED, ARM_SPEED)
            steps.append((state, action))
            state = state + ARM_RESPONSE * (action - state)
        episodes.append(tuple(map(np.float32, zip(*steps, strict=True))))
    return episodes


def make_arm_split(episodes, names=ARM_JOINTS, cameras=(), prompts=("Lift",), **feature_fields):
    fields = {"position_targets": tuple(range(len(names)))} | feature_fields
    features = DatasetFeatures(cameras, ("observation.state",), names, names, 10, **fields)
    rng = np.random.default_rng(0)
    recorded = []
    for index, (states, actions) in enumerate(episodes):
        frames = rng.integers(256, size=(len(states), len(cameras), 32, 32, 3), dtype=np.uint8)
        step_prompts = [prompts[index % len(prompts)]] * len(states)
        recorded.append(robot_data.Episode(frames, states, actions, step_prompts))
    dataset = robot_data.build_chunk_dataset(recorded, features)
    return robot_data.DatasetSplit(dataset, dataset)


def build_arm_model(
    episodes=None, reference="previous", use_state=True, use_history=False, **split_fields
):
    """An untrained π0 for these episodes. Its actions are noise, the worst case for any limit."""
    split = make_arm_split(episodes or record_arm_episodes(), **split_fields)
    config = replace(TINY_ARM_CONFIG, image_size=32)
    return pi0_data.build_model(pi0_mini.Pi0, config, split, reference, use_state, use_history)


def infer_actions(source, observation):
    return Policy(source).infer(observation)["actions"]


@pytest.fixture
def arm_observation():
    """An observation for arm.pt, an untrained policy with two cameras and one task."""
    checkpoint.save_checkpoint("arm.pt", build_arm_model(cameras=ARM_CAMERAS))
    rng = np.random.default_rng(0)
    return {
        "observation.images.top": rng.integers(256, size=(48, 80, 3), dtype=np.uint8),
        "observation.images.wrist": rng.integers(256, size=(90, 60, 3), dtype=np.uint8),
        "observation.state": np.float32([0.3, 0.1]),
    }


def convert_to_lerobot_batch(top, wrist, state):
    return {
        "observation.images.top": torch.tensor(top).permute(2, 0, 1)[None] / 255,
        "observation.images.wrist": torch.tensor(wrist).permute(2, 0, 1)[None] / 255,
        "observation.state": torch.tensor(state).double()[None],
        "task": ["LIFT!"],
    }


def convert_to_openpi_dict(top, wrist, state):
    images = {"top": top / 255, "wrist": Image.fromarray(wrist)}
    return {"images": images, "observation/state": state.tolist(), "prompt": b"lift"}


def convert_to_robot_dict(top, wrist, state):
    return {"lift.pos": float(state[1]), "pan.pos": float(state[0]), "wrist": wrist, "top": top}


@pytest.mark.parametrize(
    "convert, shape",
    [
        (convert_to_lerobot_batch, (1, 16, 2)),
        (convert_to_openpi_dict, (16, 2)),
        (convert_to_robot_dict, (16, 2)),
    ],
)
def test_policy_gives_the_same_chunk_for_each_observation_format(arm_observation, convert, shape):
    actions = infer_actions("arm.pt", convert(*arm_observation.values()))
    assert (actions.shape, actions.dtype) == (shape, np.float32)
    assert np.array_equal(actions.reshape(16, 2), infer_actions("arm.pt", arm_observation))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"observation.state": np.zeros(3)}, "state: expected 2 numbers"),
        ({"observation.state": [0, np.nan]}, "state contains NaN"),
        ({"observation.state": np.zeros((2, 2))}, r"top: has batch shape \(\); expected \(2,\)"),
        ({"observation.state": np.zeros((0, 2))}, "empty batch"),
        (
            {"observation.images.wrist": np.linspace(-1, 1, 48).reshape(4, 4, 3)},
            "wrist: .*another scale",
        ),
        ({"task": "dance"}, "unknown words: dance"),
        ({"task": ["lift", "lift"]}, "expected 1 prompts, got 2"),
        ({"previous_action": [0, 0, 0]}, r"previous_action: expected shape \(1, 2\)"),
    ],
)
def test_policy_names_the_invalid_part_of_an_observation(arm_observation, change, message):
    with pytest.raises(InputError, match=message):
        infer_actions("arm.pt", arm_observation | change)


@pytest.mark.parametrize(
    "observation, key",
    [({"state": [0, 0]}, "observation.images.top"), ({"pan.pos": 0}, "lift.pos")],
)
def test_policy_names_a_missing_key(arm_observation, observation, key):
    with pytest.raises(InputError, match=f"has no {key}"):
        infer_actions("arm.pt", observation)


def test_policy_clips_actions_to_the_training_range():
    model = build_arm_model(position_targets=(None, None), reference="none")
    model.action_normalizer.scale *= 100
    actions = infer_actions(model, {"state": [0.3, 0.1]})
    demonstrated = np.concatenate([actions for _, actions in record_arm_episodes()])
    assert np.array_equal(actions.min(0), demonstrated.min(0))
    assert np.array_equal(actions.max(0), demonstrated.max(0))


def make_counting_policy(delay):
    """A policy whose nth chunk is 100 n + (0, 1, 2, ...), and the states that its model got."""
    model = build_arm_model()
    model.metadata = replace(model.metadata, action_low=None, action_high=None)
    states = []

    def sample(images, tokens, state, noise):
        states.append(state[0].tolist())
        return (100 * (len(states) - 1) + torch.arange(16.0))[None, :, None].expand(1, 16, 2)

    model.sample = sample
    return Policy(model, replan=3, delay=delay, rtc=False, limits=False), states


@pytest.mark.parametrize(
    "delay, expected",
    [
        (0, [0, 1, 2, 100, 101, 102, 200]),
        (2, [0, 1, 2, 3, 4, 102, 103, 104, 202]),
        (3, [0, 1, 2, 3, 4, 5, 103, 104, 105, 203]),
    ],
)
def test_action_queue_plays_each_chunk_from_the_right_step(delay, expected):
    policy, _ = make_counting_policy(delay)
    assert [policy.select_action({"state": [0.5, 0.25]})[0] for _ in expected] == expected


def test_policy_measures_from_its_previous_action_until_reset():
    policy, states = make_counting_policy(delay=0)
    for _ in range(4):
        policy.select_action({"state": [0.5, 0.25]})
    policy.reset()
    policy.select_action({"state": [0.5, 0.25]})
    assert [state[2:] for state in states] == [[0, 0.5, 0.25], [1, 2, 2], [0, 0.5, 0.25]]


@pytest.mark.parametrize("replan, delay", [(0, 0), (17, 0), (2, 3), (12, 5)])
def test_policy_rejects_a_schedule_that_would_empty_its_queue(replan, delay):
    with pytest.raises(InputError, match=f"got replan {replan} and delay {delay}"):
        Policy(build_arm_model(), replan, delay)


def test_policy_crops_images_as_in_training(arm_observation):
    cropping_model = build_arm_model(cameras=ARM_CAMERAS, crops=(None, (0.5, 0, 1, 1 / 3)))
    cropping_model.load_state_dict(pi0_mini.load("arm.pt").state_dict())
    cropped_image = arm_observation["observation.images.wrist"][:30, 30:]
    expected = infer_actions(
        "arm.pt", arm_observation | {"observation.images.wrist": cropped_image}
    )
    assert np.array_equal(infer_actions(cropping_model, arm_observation), expected)
    assert not np.array_equal(infer_actions("arm.pt", arm_observation), expected)


def test_policy_concatenates_the_chosen_state_features_in_order():
    model = build_arm_model()
    expected = infer_actions(model, {"state": [0.3, 0.1]})
    features = replace(model.metadata.features, state_keys=("observation.joints", "gripper"))
    model.metadata = replace(model.metadata, features=features)
    observation = {"gripper": 0.1, "state": [0, 0], "observation/joints": [0.3]}
    assert np.array_equal(infer_actions(model, observation), expected)


def test_previous_action_of_none_is_unknown():
    model = build_arm_model()
    observation = {"state": [0.3, 0.1]}
    unknown = infer_actions(model, observation)
    assert np.array_equal(infer_actions(model, observation | {"previous_action": None}), unknown)
    known = infer_actions(model, observation | {"previous_action": [0.35, 0.1]})
    assert not np.array_equal(known, unknown)


def record_state_inputs(model):
    """A list that gets the `state` argument of each call of the model."""
    states = []

    def sample(images, tokens, state, noise):
        states.append(state[0].tolist())
        return 0 * noise

    model.sample = sample
    return states


@pytest.mark.parametrize(
    "previous_state, expected",
    [
        ([0.28, 0.13], [0.02, -0.03, 1]),
        (None, [0, 0, 0]),
        ([0.8, 0.13], [0, 0, 0]),  # ten times the demonstrated speed
    ],
)
def test_infer_gives_the_network_a_known_and_plausible_state_change(previous_state, expected):
    model = build_arm_model(use_history=True)
    states = record_state_inputs(model)
    infer_actions(model, {"state": [0.3, 0.1], "previous_state": previous_state})
    assert states[0][2:5] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("wrap", [dict, lambda values: lambda: values], ids=["dict", "function"])
def test_policy_measures_the_state_change_over_one_step_until_reset(wrap):
    model = build_arm_model(position_targets=(None, None), reference="none", use_history=True)
    states = record_state_inputs(model)
    policy = Policy(model, replan=3)
    for position in (0, 0.01, 0.03, 0.06):
        policy.select_action(wrap({"state": [position, 0]}))
    policy.reset()
    policy.select_action(wrap({"state": [0.07, 0]}))
    np.testing.assert_allclose(np.array(states)[:, 2:], [[0, 0, 0], [0.03, 0, 1], [0, 0, 0]], 1e-5)


def test_export_with_a_state_history_and_one_prompt_acts_as_its_checkpoint(arm_observation):
    require_extra("onnxruntime", "onnx")
    model = build_arm_model(cameras=ARM_CAMERAS, use_history=True)
    model.metadata = replace(model.metadata, temperature=0.0)
    checkpoint.save_checkpoint("history.pt", model)
    run_script("export_onnx.py history.pt --out run")
    observation = arm_observation | {"previous_state": [0.28, 0.13], "task": "lift lift"}
    actions = infer_actions("run/model.onnx", observation)
    np.testing.assert_allclose(actions, infer_actions("history.pt", observation), atol=1e-4)
    assert not np.allclose(actions, infer_actions("run/model.onnx", arm_observation), atol=1e-4)


def test_state_change_of_a_wrapping_angle_takes_the_short_way():
    transform = DeltaActions(1, (None,), max_state_change=[0.5], state_periods=[2 * np.pi])
    inputs = transform.build_input(*np.float32([[[-3.1]], [[3.1]], [[0]]]))
    assert inputs[0].tolist() == pytest.approx([-3.1, 2 * np.pi - 6.2, 1], abs=1e-5)


def test_unknown_word_suggests_the_nearest_training_prompt():
    model = build_arm_model(prompts=("Open the drawer.", "Pick up the cube.", "Push the cube."))
    with pytest.raises(InputError, match="block. The nearest training prompt is 'Pick up the cube"):
        infer_actions(model, {"state": [0, 0], "task": "pick up the block"})


def test_image_function_is_called_only_for_a_new_chunk(arm_observation):
    policy = Policy("arm.pt", replan=3)
    capture_steps = []

    def capture_image():
        capture_steps.append(step)
        return np.zeros((8, 8, 3), np.uint8)

    for step in range(7):  # noqa: B007 (capture_image reads it)
        policy.select_action(arm_observation | {"observation.images.top": capture_image})
    assert capture_steps == [0, 3, 6]


def test_observation_function_is_called_only_for_a_new_chunk_without_position_targets():
    policy = Policy(build_arm_model(position_targets=(None, None), reference="none"), replan=3)
    observations = iter([{"state": [0, 0]}] * 10)
    for _ in range(7):
        policy.select_action(partial(next, observations))
    assert len(list(observations)) == 10 - 3


@pytest.mark.parametrize("delay", [0, 4])
def test_changed_prompt_takes_effect_at_the_next_step(delay):
    model = build_arm_model(prompts=("left", "right"))
    model.sample = lambda images, tokens, *_: torch.full((1, 16, 2), tokens.item() / 100)
    policy = Policy(model, replan=4, delay=delay, rtc=False)
    prompts = ["left"] * 5 + ["right"] * 6
    actions = [policy.select_action({"state": [0, 0], "task": prompt})[0] for prompt in prompts]
    assert actions == pytest.approx([0.01] * 5 + [0.02] * 6)


def test_policy_rejects_another_batch_size_within_an_episode():
    policy = Policy(build_arm_model())
    policy.select_action({"state": np.zeros((2, 2))})
    with pytest.raises(InputError, match="changed from 2 to 3; call reset"):
        policy.select_action({"state": np.zeros((3, 2))})


def test_policy_never_returns_nan():
    model = build_arm_model()
    model.action_normalizer.center[0] = torch.nan
    with pytest.raises(InputError, match="output contains NaN"):
        Policy(model).select_action({"state": [0, 0]})


# ---- policy_torch.py -----------------------------------------------------------------------------


def test_real_time_chunking_works_in_inference_mode():
    checkpoint.save_checkpoint("arm.pt", build_arm_model())

    def run_policy(rtc):
        policy = Policy("arm.pt", replan=4, delay=4, rtc=rtc, limits=False)
        return np.array([policy.select_action({"state": [0, 0]}) for _ in range(12)])

    with torch.inference_mode():
        actions = run_policy(rtc=True)
    assert np.array_equal(actions, run_policy(rtc=True))
    assert not np.allclose(actions[8:], run_policy(rtc=False)[8:])


# ---- action_limits.py ----------------------------------------------------------------------------

TOLERANCE = 1e-5


def build_drifting_model(**settings):
    """A π0 whose targets move away from their reference at the demonstrated speed."""
    model = build_arm_model(**settings)
    deltas = ARM_SPEED * torch.arange(1, 17)[:, None]
    model.unnormalize_actions = lambda _, state: model.action_transform.to_absolute(deltas, state)
    return model


def run_arm(policy, state, step_count, response=ARM_RESPONSE):
    """The states and actions of a closed loop. With a response of 0, the arm is blocked."""
    steps = []
    state = np.float32(state)
    for _ in range(step_count):
        action = policy.select_action(partial(dict, state=state))
        steps.append((state, action))
        state = state + response * (action - state)
    return tuple(map(np.array, zip(*steps, strict=True)))


@pytest.mark.parametrize(
    "reference, delay, rtc",
    [("previous", 0, False), ("previous", 4, False), ("previous", 4, True), ("state", 0, False)],
)
def test_blocked_arm_is_led_by_little_more_than_in_the_demonstrations(reference, delay, rtc):
    policy = Policy(build_drifting_model(reference=reference), delay=delay, rtc=rtc)
    states, actions = run_arm(policy, [-0.8, 0], 50, response=0)
    assert np.abs(actions - states).max() == pytest.approx(1.25 * ARM_LEAD, abs=1e-3)


def test_limits_leave_a_demonstrated_motion_unchanged():
    model = build_drifting_model()
    _, actions = run_arm(Policy(model), [-0.8, -0.5], 20)
    assert np.allclose(actions[:, 0], -0.8 + ARM_SPEED * np.arange(1, 21), atol=TOLERANCE)


@pytest.mark.parametrize("lag, reference", [(0.05, 0.05), (0.1, 0), (0.7, 0)])
def test_reference_falls_back_to_the_state_for_the_robot_that_lags(lag, reference):
    observation = {"state": np.zeros((2, 2)), "previous_action": [[0.02, 0], [lag, 0]]}
    actions = infer_actions(build_drifting_model(), observation)
    assert actions[:, -1, 0] == pytest.approx([0.82, reference + 0.8], abs=TOLERANCE)


@pytest.mark.parametrize("delay", [0, 4])
def test_arm_moved_by_hand_continues_from_its_new_pose(delay):
    policy = Policy(build_drifting_model(), replan=4, delay=delay)
    run_arm(policy, [0, 0], 6)
    _, actions = run_arm(policy, [-0.7, 0.25], 3)
    assert np.allclose(actions[:, 0], [-0.65, -0.6, -0.55], atol=TOLERANCE)


@pytest.mark.parametrize("reference, use_state", [("previous", True), ("none", False)])
def test_chunk_starts_near_the_state_and_moves_at_the_demonstrated_speed(reference, use_state):
    model = build_arm_model(reference=reference, use_state=use_state)
    states = np.random.default_rng(0).uniform(-0.8, 0.8, (32, 2))
    actions = infer_actions(model, {"state": states})
    assert np.abs(actions[:, 0] - states).max() == pytest.approx(1.25 * ARM_LEAD, abs=1e-3)
    assert np.abs(np.diff(actions, axis=1)).max() == pytest.approx(ARM_SPEED, abs=TOLERANCE)


def test_policy_without_a_state_still_limits_its_speed():
    actions = infer_actions(build_arm_model(reference="none", use_state=False), {})
    assert np.abs(np.diff(actions, axis=0)).max() == pytest.approx(ARM_SPEED, abs=TOLERANCE)


def test_arm_outside_the_range_returns_at_a_demonstrated_speed():
    policy = Policy(build_drifting_model())
    _, actions = run_arm(policy, [1.3, -1.3], 30)
    steps = np.diff(actions, axis=0, prepend=[[1.3, -1.3]])
    assert np.abs(steps).max() <= ARM_SPEED + TOLERANCE
    assert actions[-1, 0] == pytest.approx(policy.about["action_high"][0])


def test_gripper_may_lead_its_state_as_far_as_it_did_around_an_object():
    episodes = record_arm_episodes()
    for states, actions in episodes:
        actions[:, 1] = np.arange(len(actions)) < 20  # open, and then closed
        states[:, 1] = np.maximum(actions[:, 1], 0.6)
    model = build_arm_model(episodes)
    model.sample = lambda *_: torch.zeros(1, 16, 2)
    _, actions = run_arm(Policy(model), [0, 0.6], 20, response=0)
    assert not actions.any()


def test_glitch_in_one_episode_does_not_widen_the_limits():
    episodes = record_arm_episodes()
    episodes[3][1][0] += 1.5
    limits = build_arm_model(episodes).metadata.limits
    assert limits.max_lead == pytest.approx([ARM_LEAD] * 2, abs=1e-3)
    assert limits.max_step == pytest.approx([ARM_SPEED] * 2, abs=TOLERANCE)


def test_arm_moves_where_the_recorded_action_equals_the_state():
    episodes = [(actions, actions) for _, actions in record_arm_episodes()]
    _, actions = run_arm(Policy(build_drifting_model(episodes=episodes)), [0, 0], 10, response=1)
    assert actions[-1] == pytest.approx([10 * ARM_SPEED] * 2, abs=TOLERANCE)


@pytest.mark.parametrize("method", [Policy.infer, Policy.select_action])
def test_state_in_other_units_raises_with_the_column_and_the_range(method):
    states = np.concatenate([states for states, _ in record_arm_episodes()])
    message = f"lift.pos is -45, .* range, {states[:, 1].min():.4g} to {states[:, 1].max():.4g}"
    policy = Policy(build_arm_model())
    policy.select_action({"state": [0, 0]})  # so that the next step is within a chunk
    with pytest.raises(ValueError, match=message):
        method(policy, {"state": [0, -45]})


def record_episodes_with_spare_joint(jitter=0.0):
    episodes = record_arm_episodes(joint_count=3)
    for states, actions in episodes:
        states[:, 2] = actions[:, 2] = 12
        states[::9, 2] += jitter
    return episodes


@pytest.mark.parametrize("reference", ["previous", "state"])
@pytest.mark.parametrize("reading", [12.088, 50])
def test_constant_column_has_no_influence_and_does_not_jump(reference, reading):
    names = (*ARM_JOINTS, "spare.pos")
    model = build_arm_model(record_episodes_with_spare_joint(), reference, names=names)
    expected = infer_actions(model, {"state": [0.3, 0.1, 12]})
    actions = infer_actions(model, {"state": [0.3, 0.1, reading]})
    assert np.array_equal(actions[:, :2], expected[:, :2])
    assert np.abs(np.diff(actions[:, 2], prepend=reading)).max() < ARM_SPEED


def test_nearly_constant_column_has_a_bounded_influence():
    names = (*ARM_JOINTS, "spare.pos")
    model = build_arm_model(record_episodes_with_spare_joint(jitter=0.002), names=names)
    near, far = (infer_actions(model, {"state": [0, 0, reading]}) for reading in (12.005, 12.1))
    assert np.array_equal(near[:, :2], far[:, :2])


def test_evaluation_applies_the_limits_of_the_policy():
    model = build_arm_model()
    dataset = make_arm_split(record_arm_episodes()).test[1:20]
    observation = {"state": dataset.states, "previous_action": dataset.previous_actions[:, -1]}
    assert np.array_equal(
        pi0_eval.predict_chunks(model, dataset), infer_actions(model, observation)
    )


def save_as_format_2(model, path):
    """Without the fields that format 3 added. Today's names of weights pass through unchanged."""
    checkpoint.save_checkpoint(path, model)
    content = torch.load(path)
    about = {key: model.metadata.to_dict()[key] for key in ("action_low", "action_high")}
    about |= content["metadata"]["features"]
    about = {key: about[key] for key in about if not key.startswith(("crops", "excluded"))}
    about |= {"offsets": "previous", "tasks": model.metadata.prompts}
    content["config"] |= {"keypoints": 32, "features": 15}
    kept = {key: content[key] for key in ("model", "config", "weights")}
    torch.save(kept | {"format": 2, "about": about}, path)


@pytest.fixture
def format_2_policy():
    model = build_arm_model(record_episodes_with_spare_joint(), names=(*ARM_JOINTS, "spare.pos"))
    model.action_out_proj.bias.data[:2] = 1  # each chunk is one standard deviation further
    save_as_format_2(model, "old.pt")
    return partial(Policy, "old.pt")


def test_older_checkpoint_rejects_a_state_in_other_units(format_2_policy):
    with pytest.raises(ValueError, match="pan.pos is 45"):
        format_2_policy().infer({"state": [45, 0, 12]})


def test_older_checkpoint_ignores_a_constant_column(format_2_policy):
    first, second = (format_2_policy().infer({"state": [0, 0, value]}) for value in (12, 12.088))
    assert np.array_equal(first["actions"][:, :2], second["actions"][:, :2])


def test_older_checkpoint_bounds_its_lead_by_the_spread_of_its_deltas(format_2_policy):
    policy = format_2_policy()
    states, actions = run_arm(policy, [-0.9, -0.9, 12], 50, response=0)
    deviation = policy.model.action_normalizer.scale[:2].max().item()
    assert deviation < np.abs(actions - states).max() < 3 * deviation < 1


def test_older_checkpoint_does_not_jump_into_its_range(format_2_policy):
    policy = format_2_policy()
    policy.model.unnormalize_actions = lambda _, state: state[:, None, :3].expand(1, 16, 3)
    assert 1.25 < policy.select_action({"state": [1.3, 0, 12]})[0] < 1.3


def test_target_does_not_wind_up_where_the_demonstrated_lead_is_unknown():
    model = build_drifting_model()
    limits = replace(model.metadata.limits, max_lead=(), max_step=())  # as in an older export
    model.metadata = replace(model.metadata, limits=limits)
    states, actions = run_arm(Policy(model, replan=8), [-0.8, -0.8], 50, response=0)
    assert np.abs(actions - states).max() == pytest.approx(8 * ARM_SPEED, abs=TOLERANCE)


# ---- action_transforms.py ------------------------------------------------------------------------


def wrap_into(values, low, period):
    return np.float32((values - low) % period + low)


def record_wrapping_episodes(low, period):
    """The second joint is a roll within half a radian of where its interval ends."""
    episodes = record_arm_episodes()
    for episode in episodes:
        for values in episode:
            values[:, 1] = wrap_into(low + values[:, 1] * period / (4 * np.pi), low, period)
    return episodes


ANGLE_INTERVALS = [(-np.pi, 2 * np.pi), (0, 2 * np.pi), (-180, 360), (0, 360)]


@pytest.mark.parametrize("low, period", ANGLE_INTERVALS)
@pytest.mark.parametrize("reference", ["previous", "state", "none"])
def test_wrapping_angle_is_learned_the_short_way_and_returned_in_its_interval(
    low, period, reference
):
    episodes = record_wrapping_episodes(low, period)
    model = build_arm_model(episodes, reference)
    dataset = make_arm_split(episodes).train
    state = pi0_training.sample_state_input(model, dataset)
    normalized = model.normalize_actions(dataset.actions, state)
    assert model.action_normalizer.scale[1] < period / 20
    assert torch.allclose(model.unnormalize_actions(normalized, state), dataset.actions, atol=1e-3)


@pytest.mark.parametrize("low, period", ANGLE_INTERVALS)
def test_policy_drives_a_wrapping_angle_across_the_end_of_its_interval(low, period):
    model = build_arm_model(record_wrapping_episodes(low, period))
    step = 0.02 * period / (2 * np.pi)
    deltas = torch.arange(1, 17)[:, None] * torch.tensor([0, step])
    model.unnormalize_actions = lambda _, state: model.action_transform.to_absolute(deltas, state)
    policy = Policy(model)
    expected = wrap_into(low + step * np.arange(-5.5, 12), low, period)
    actions = [policy.select_action({"state": [0, angle]})[1] for angle in expected[:-1]]
    assert actions == pytest.approx(expected[1:], abs=1e-3)


@pytest.mark.parametrize("angle", [0.0, 179.0])
def test_wrapping_angle_is_rejected_on_the_far_side_and_in_degrees(angle):
    model = build_arm_model(record_wrapping_episodes(-np.pi, 2 * np.pi))
    with pytest.raises(ValueError, match=f"lift.pos is {angle:g}"):
        infer_actions(model, {"state": [0, angle]})


@pytest.mark.parametrize(
    "values",
    [
        np.linspace(-np.pi, np.pi, 200),  # a joint with limits of half a turn
        np.repeat([-3.14, 3.14, -3.14, 3.14], 50),  # a command with two values
        np.random.default_rng(0).uniform(-np.pi, np.pi, 200),
    ],
)
def test_column_that_merely_spans_a_turn_does_not_wrap(values):
    assert find_periods(values[:, None], np.zeros(200)) == [0]


# ---- policy_server.py ----------------------------------------------------------------------------


@contextmanager
def serve_policy(source):
    """Yields the port."""
    require_extra("msgpack", "serve")
    require_extra("websockets", "serve")
    with make_server(Policy(source), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1]


def connect_to_server(port, **settings):
    client = require_extra("websockets.sync.client", "serve")
    return client.connect(f"ws://127.0.0.1:{port}", proxy=None, **settings)


def test_server_rejects_browsers(arm_observation):
    exceptions = require_extra("websockets.exceptions", "serve")
    with serve_policy("arm.pt") as port, pytest.raises(exceptions.InvalidStatus, match="403"):
        connect_to_server(port, origin="https://example.com").recv()


def test_server_closes_the_connection_on_an_oversized_message(arm_observation):
    exceptions = require_extra("websockets.exceptions", "serve")
    with serve_policy("arm.pt") as port, connect_to_server(port) as connection:
        connection.recv()
        with pytest.raises(exceptions.ConnectionClosed):
            connection.send(bytes(65_000_000))
            connection.recv()


def test_server_keeps_answering_after_invalid_messages(arm_observation):
    msgpack = require_extra("msgpack", "serve")
    pack = partial(msgpack.packb, default=pack_array)
    Image.new("RGB", (8, 8)).save("private.png")
    objects = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}
    invalid_messages = [
        b"\xc1",
        "text",
        pack([1]),
        pack({}),
        pack(arm_observation | {"observation.state": objects}),
        pack(arm_observation | {"observation.images.top": "private.png"}),
    ]
    with serve_policy("arm.pt") as port, connect_to_server(port) as connection:
        socket.create_connection(("127.0.0.1", port)).close()
        connection.recv()
        for message in invalid_messages:
            connection.send(message)
            assert isinstance(connection.recv(), str)
        connection.send(pack(arm_observation))
        reply = msgpack.unpackb(connection.recv(), object_hook=unpack_array)
    assert np.array_equal(reply["actions"], infer_actions("arm.pt", arm_observation))


def test_server_works_with_the_openpi_client(arm_observation):
    client = require_extra("openpi_client.websocket_client_policy", "serve")
    with serve_policy("arm.pt") as port:
        remote = client.WebsocketClientPolicy("127.0.0.1", port)
        metadata = remote.get_server_metadata()
        assert (metadata["action_names"], metadata["rate"]) == (list(ARM_JOINTS), 10)
        actions = remote.infer(arm_observation | {"prompt": "lift"})["actions"]
        assert np.array_equal(actions, infer_actions("arm.pt", arm_observation))
        with pytest.raises(RuntimeError, match="NaN"):
            remote.infer(arm_observation | {"observation.state": np.float32([np.nan, 0])})


def test_openpi_action_chunk_broker_plays_the_chunks_of_the_server(arm_observation):
    client = require_extra("openpi_client.websocket_client_policy", "serve")
    broker_module = require_extra("openpi_client.action_chunk_broker", "serve")
    local = Policy("arm.pt")
    expected = np.concatenate([local.infer(arm_observation)["actions"] for _ in range(2)])
    with serve_policy("arm.pt") as port:
        remote = client.WebsocketClientPolicy("127.0.0.1", port)
        horizon = remote.get_server_metadata()["action_horizon"]
        broker = broker_module.ActionChunkBroker(remote, horizon)
        actions = [broker.infer(arm_observation)["actions"] for _ in range(32)]
    assert np.array_equal(actions, expected)


# ---- robot_control.py, lerobot_adapter.py --------------------------------------------------------

SO101_MOTORS = (
    "shoulder_pan",
    "shoulder_lift",
    "elbow_flex",
    "wrist_flex",
    "wrist_roll",
    "gripper",
)
SO101_START = [10.0, 20.0, 30.0, 40.0, 50.0, 60.0]

# Runs robot_control.py once for each scenario, with LeRobot's own SO-101 class.
MOCK_SO101_SCRIPT = """
import contextlib, io, json, sys, time
from unittest.mock import MagicMock

import numpy as np
from lerobot.robots.so_follower import so_follower

import robot_control


def make_bus(port, motors, calibration):
    positions = dict(zip(motors, scenario["start"]))
    bus = MagicMock(motors=motors, is_connected=False)

    def connect():
        bus.is_connected = result["was_connected"] = True

    def write(register, goals):
        result["goals"].append([goals[motor] for motor in motors])
        result["times"].append(time.monotonic())
        positions.update(goals)

    def read(register, num_retry):
        if len(result["goals"]) == scenario.get("interrupt_step"):
            del scenario["interrupt_step"]
            raise KeyboardInterrupt
        return dict(positions)

    bus.connect = connect
    bus.disconnect = lambda disable_torque: setattr(bus, "is_connected", False)
    bus.sync_read = read
    bus.sync_write = write
    return bus


def make_cameras(configs):
    image = np.full((48, 64, 3), (250, 120, 10), np.uint8)
    return {name: MagicMock(height=48, width=64, read_latest=image.copy) for name in configs}


so_follower.SerialMotorsBus = make_bus
so_follower.make_cameras_from_configs = make_cameras
results = {}
for name, scenario in json.loads(sys.argv[1]).items():
    results[name] = result = {"goals": [], "times": [], "was_connected": False, "error": None}
    sys.argv[1:] = scenario["arguments"]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            robot_control.main()
    except SystemExit as exit_request:
        result["error"] = exit_request.code
    result["output"] = output.getvalue()
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def so101_directory(tmp_path_factory):
    """Has so101.pt and so101.onnx: a 10 Hz policy whose joints are in the reverse order."""
    require_extra("onnxscript", "onnx")
    directory = tmp_path_factory.mktemp("so101")
    torch.manual_seed(0)
    offsets = np.float32(SO101_START[::-1])
    episodes = [(5 * s + offsets, 5 * a + offsets) for s, a in record_arm_episodes(joint_count=6)]
    names = tuple(f"{motor}.pos" for motor in reversed(SO101_MOTORS))
    model = build_arm_model(episodes, names=names, cameras=("observation.images.wrist",))
    model.metadata = replace(model.metadata, temperature=0)
    checkpoint.save_checkpoint(directory / "so101.pt", model)
    export_onnx.export_model(model.eval(), directory / "so101.onnx")
    features = replace(model.metadata.features, action_names=("claw.pos", *names[1:]))
    model.metadata = replace(model.metadata, features=features)
    checkpoint.save_checkpoint(directory / "renamed.pt", model)
    return directory


def make_so101_observation(positions):
    joints = {f"{motor}.pos": value for motor, value in zip(SO101_MOTORS, positions, strict=True)}
    return joints | {"wrist": np.full((48, 64, 3), (250, 120, 10), np.uint8)}


def predict_so101_goals(path, step_count):
    """What a Policy commands to the mock, whose motors reach each goal at once."""
    policy = Policy(path)
    goals = [SO101_START]
    for _ in range(step_count):
        goals.append(policy.select_action(make_so101_observation(goals[-1]))[::-1])
    return np.array(goals[1:])


@pytest.fixture(scope="module")
def so101_results(so101_directory):
    if not os.environ.get("LEROBOT_PYTHON"):
        skip_or_fail_in_ci("needs LEROBOT_PYTHON, the interpreter of a venv with LeRobot")

    def make_scenario(options, camera="wrist", start=SO101_START):
        settings = "type: opencv, index_or_path: 0, width: 64, height: 48, fps: 30"
        robot = "--robot.type=so101_follower --robot.port=mock --robot.calibration_dir=calibration"
        cameras = f"--robot.cameras={{{camera}: {{{settings}}}}}"
        return {
            "arguments": [*options.split(), *robot.split(), cameras],
            "start": start,
            "interrupt_step": 12,
        }

    no_return = "--return_to_initial_position=false"
    scenarios = {
        "so101.pt": make_scenario(f"so101.pt {no_return}"),
        "so101.onnx": make_scenario(f"so101.onnx {no_return}"),
        "return": make_scenario("so101.pt --robot.max_relative_target=10"),
        "dry run": make_scenario("so101.pt --dry-run --duration=0.3"),
        "camera": make_scenario("so101.pt", camera="top"),
        "joint": make_scenario("renamed.pt"),
        "rate": make_scenario("so101.pt --fps=30"),
        "option": make_scenario("so101.pt --duration=long"),
        "inference": make_scenario("so101.pt --inference.type=rtc"),
        "ticks": make_scenario("so101.pt", start=[2048.0] * 6),
    }
    command = [os.environ["LEROBOT_PYTHON"], "-c", MOCK_SO101_SCRIPT, json.dumps(scenarios)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(
        command, cwd=so101_directory, env=environment, capture_output=True, text=True, timeout=500
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", ["so101.pt", "so101.onnx"])
def test_robot_control_sends_each_action_to_its_motor(so101_directory, so101_results, name):
    goals = so101_results[name]["goals"]
    assert len(goals) == 12
    assert np.allclose(
        goals, predict_so101_goals(so101_directory / "so101.pt", len(goals)), atol=0.01
    )


def test_robot_control_runs_at_the_training_rate(so101_results):
    intervals = np.diff(so101_results["so101.onnx"]["times"])
    assert np.median(intervals) > 0.08  # LeRobot's default is 1 / 30; a busy machine takes longer


def test_robot_control_returns_the_arm_to_its_initial_pose(so101_results):
    first, *_, last = so101_results["return"]["goals"]
    assert first != pytest.approx(SO101_START)
    assert last == pytest.approx(SO101_START)


def test_dry_run_prints_actions_and_sends_none(so101_directory, so101_results):
    gripper_goal = predict_so101_goals(so101_directory / "so101.pt", 1)[0, -1]
    result = so101_results["dry run"]
    assert f"gripper.pos 60.00 -> {gripper_goal:.2f}" in " ".join(result["output"].split())
    assert result["goals"] == []


@pytest.mark.parametrize(
    "scenario, message",
    [
        ("camera", "needs the cameras ['wrist'], the robot has ['top']"),
        ("joint", "it commands ['claw.pos', "),
        ("rate", "--fps is 30, but so101.pt was trained at 10 Hz"),
        ("option", "`duration`: Couldn't parse 'long'"),
        ("inference", "--inference.type=rtc does not apply"),
    ],
)
def test_robot_control_rejects_a_mismatch_before_connecting(so101_results, scenario, message):
    assert message in so101_results[scenario]["error"]
    assert not so101_results[scenario]["was_connected"]


def test_robot_control_sends_nothing_for_a_state_in_raw_ticks(so101_results):
    assert "gripper.pos is 2048, far outside" in so101_results["ticks"]["error"]
    assert so101_results["ticks"]["goals"] == []


def test_robot_control_says_how_to_install_lerobot(monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot", None)
    assert 'pip install "lerobot[' in get_error_message("robot_control.py arm.pt --robot.port=mock")


def test_export_runs_with_its_limits_and_without_torch(so101_directory):
    program = """
import sys, numpy as np
sys.modules["torch"] = None
from pi0_policy import Policy
observation = dict(np.load("observation.npz"))
np.save("actions.npy", Policy(sys.argv[1]).infer(observation)["actions"])
"""
    image = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
    observation = make_so101_observation(SO101_START) | {"wrist": image}
    np.savez("observation.npz", **observation)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", program, so101_directory / "so101.onnx"], env=environment, check=True
    )
    expected = infer_actions(so101_directory / "so101.pt", observation)
    assert np.allclose(np.load("actions.npy"), expected, atol=0.01)


# ---- rotations.py --------------------------------------------------------------------------------


def multiply_quaternions(first, second):
    """MuJoCo's product of one quaternion (4,) with each of (F, 4)."""
    products = np.empty_like(second)
    for product, quaternion in zip(products, second, strict=True):
        mujoco.mju_mulQuat(product, np.array(first, float), quaternion)
    return products


def test_rotation_matrices_match_mujoco():
    quaternions = rotations.normalize_quaternions(np.random.default_rng(0).normal(size=(5, 4)))
    expected = np.empty((5, 9))
    for matrix, quaternion in zip(expected, quaternions, strict=True):
        mujoco.mju_quat2Mat(matrix, quaternion)
    assert_close(rotations.convert_to_matrices(quaternions), expected.reshape(5, 3, 3))


def test_yaw_and_tilt_are_recovered_from_quaternions():
    yaw = np.array([-3, 0.5, 2])
    quaternions = rotations.make_quaternions(yaw, 0.4)
    assert rotations.compute_yaw(quaternions) == pytest.approx(yaw)
    assert rotations.compute_tilt(quaternions) == pytest.approx([0.4] * 3)


def test_heading_frame_of_a_body_facing_y_has_y_forward():
    quaternions = rotations.make_quaternions(np.array([np.pi / 2]))
    rotated = rotations.rotate_to_heading_frame(np.array([[1.0, 2, 3]]), quaternions)
    assert rotated[0] == pytest.approx([2, -1, 3])


def test_quaternion_signs_are_aligned_along_a_sequence():
    quaternions = rotations.make_quaternions(np.linspace(0, 6, 5))
    flipped = quaternions * np.array([1, -1, -1, 1, -1])[:, None]
    assert np.array_equal(rotations.align_quaternion_signs(flipped), quaternions)


# ---- g1_state.py, g1_model.py and g1.py ----------------------------------------------------------


@pytest.fixture
def input_warnings():
    """The messages that errors.warn() gets during a test."""
    errors.WARNINGS.clear()
    return errors.WARNINGS


def write_unitree_style_model(directory="."):
    """The G1 as others define it: torque motors, a finger, a keyframe, 2 ms steps, no floor."""
    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    for link in g1_model.load_links():
        g1_model.add_link(spec, replace(link, armature=0.01), collides_with_floor=True)
        if link.joint:
            motor = spec.add_actuator(target=link.joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            motor.ctrlrange = (-0.9 * link.torque, 0.9 * link.torque)
    finger = spec.body("left_wrist_yaw_link").add_body(name="finger")
    finger.add_joint(name="finger")
    finger.add_geom(size=(0.01, 0, 0), contype=0, conaffinity=0)
    spec.add_key(qpos=np.r_[g1.STANDING_QPOS, 0])
    path = Path(directory, "my_g1.xml")
    path.write_text(spec.to_xml())
    return path


def make_clip(caption, frame_count):
    captions = np.full(frame_count, caption)
    return motions.Clip(caption, synthesize_motion(captions, np.random.default_rng(0)), captions)


def make_standing_clip(frame_count):
    qpos = np.tile(g1.STANDING_QPOS, (frame_count, 1))
    return motions.Clip("static", qpos, np.full(frame_count, "stand"))


def rotate_motion(qpos, degrees):
    """The same motion with another heading."""
    yaw = np.full(len(qpos), np.radians(degrees))
    quaternions = multiply_quaternions(rotations.make_quaternions(yaw)[0], qpos[:, 3:7].copy())
    return np.c_[rotations.rotate_by_yaw(qpos[:, :3], yaw), quaternions, qpos[:, 7:]]


def make_bend(degrees, knee_bend=0.0, frame_count=60):
    """qpos that pitches the pelvis forward and back, with level feet fixed on the floor."""
    weight = np.hanning(frame_count) ** 0.3
    pitch = np.radians(degrees) * weight
    qpos = np.tile(g1.STANDING_QPOS, (frame_count, 1))
    qpos[:, 3:7] = rotations.make_quaternions(0 * pitch, pitch)
    joint_angles = qpos[:, 7:]
    joint_angles[:, g1_state.HIP_PITCHES] -= (pitch + 0.7 * knee_bend * weight)[:, None]
    joint_angles[:, g1_state.KNEES] += knee_bend * weight[:, None]
    joint_angles[:, g1_state.ANKLE_PITCHES] -= 0.3 * knee_bend * weight[:, None]
    left_foot = g1_model.compute_forward_kinematics(qpos)[0][:, g1_state.FEET[0]]
    qpos[:, :3] -= left_foot - left_foot[0]
    return qpos


def test_g1_has_the_real_robots_joints_and_mass():
    model = g1.Robots(1).model
    assert (model.nu, model.nbody - 1) == (29, 30)
    assert model.body_mass.sum() == pytest.approx(33.341, abs=1e-3)


def test_g1_starts_with_its_soles_on_the_floor():
    assert abs(g1.Robots(1).get_foot_clearance()).max() < 0.003


def test_pushed_g1_falls_and_lies_on_the_floor():
    robots = g1.Robots(1)
    robots.push(np.array([3.0]), np.random.default_rng(0))
    *_, fallen = robots.run_rollout(lambda _: np.zeros((1, 29)), seconds=4)
    assert fallen.all()
    assert 0 < robots.body_positions[0, :, 2].min() < robots.qpos[0, 2] < 0.25


def test_forward_bend_is_no_fall_but_toppling_is():
    bend = make_bend(75)[30]
    rigid_topple = np.r_[bend[:7], g1.REST]
    backward_lean = make_bend(-75)[30]
    legs_trailing = bend.copy()  # level feet, far behind the pelvis
    legs_trailing[7:][g1_state.HIP_PITCHES] += 0.55
    legs_trailing[7:][g1_state.ANKLE_PITCHES] -= 0.55
    qpos = np.stack([bend, rigid_topple, backward_lean, legs_trailing])
    assert g1_state.has_fallen(qpos).tolist() == [False, True, True, True]


def test_legs_do_not_pass_through_each_other():
    robots = g1.Robots(1, feet_only=True)
    in_the_air = g1.STANDING_QPOS.copy()
    in_the_air[2] = 10
    robots.reset(np.arange(1), in_the_air)
    crossing_action = np.zeros((1, 29))
    crossing_action[0, [1, 7]] = -1.3, 1.3  # the hips' roll
    for _ in range(30):
        robots.step(crossing_action)
    body_y = robots.body_positions[0, :, 1]
    assert np.ptp(body_y[g1_state.FEET]) < 0.15
    assert body_y[4] > body_y[10]  # the left knee is still on the left
    assert g1_model.compute_self_penetration(robots.qpos) < 0.01


def test_sensor_noise_has_the_stated_range():
    observations = g1.Robots(500, sim_to_real=g1.SimToRealConfig(noise_scale=1)).observe()
    np.testing.assert_allclose(np.ptp(observations, axis=0), 2 * g1_state.SENSOR_NOISE, rtol=0.05)


@pytest.mark.parametrize(("is_measured", "expected"), [(True, [1, 0, 0]), (False, [0, 0, 0])])
def test_base_velocity_is_observed_only_if_measured(is_measured, expected):
    robots = g1.Robots(1, sim_to_real=g1.SimToRealConfig(measures_base_velocity=is_measured))
    robots.qvel[:, 0] = 1
    assert robots.observe()[0, g1_state.BASE_LINEAR_VELOCITY].tolist() == expected


def test_delayed_actions_reach_the_motors_late_and_the_observation_at_once():
    robots = g1.Robots(1, sim_to_real=g1.SimToRealConfig(delay=2))
    applied_actions = []
    for value in (0.1, 0.2, 0.3, 0.4):
        robots.step(np.full((1, 29), value))
        applied_actions.append((robots.batch.ctrl[0, 0] - g1.REST[0]) / g1.ACTION_SCALE)
    assert applied_actions == pytest.approx([0, 0, 0.1, 0.2])
    assert robots.observe()[0, g1_state.LAST_ACTION] == pytest.approx([0.4] * 29)


def test_external_model_keeps_its_time_step_and_torque_limits():
    model = g1_model.read_model(write_unitree_style_model())
    assert (model.nq, model.opt.timestep) == (36, 0.002)
    assert model.actuator_forcerange[3, 1] == pytest.approx(0.9 * 139, rel=1e-3)
    robots = g1.Robots(1, sim_to_real=g1.SimToRealConfig(model))
    assert_close(robots.get_state(), g1.Robots(1).get_state())


def test_external_model_gets_a_warning_for_each_change_to_its_physics(input_warnings):
    spec = mujoco.MjSpec.from_file(str(write_unitree_style_model()))
    spec.option.timestep = 0.003
    Path("my_g1.xml").write_text(spec.to_xml())
    model = g1_model.read_model(Path("my_g1.xml"))
    assert model.opt.timestep == pytest.approx(0.02 / 7)
    assert input_warnings == [
        "my_g1.xml: welded the joints that the 29-joint G1 lacks (1)",
        "my_g1.xml: replaced its euler integrator with implicitfast",
        "my_g1.xml: shortened its time step from 0.003 to 0.00285714 s",
    ]


def test_external_model_that_needs_no_change_gets_no_warning(input_warnings):
    spec = mujoco.MjSpec.from_file(str(write_unitree_style_model()))
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.delete(spec.keys[0])
    spec.delete(spec.joint("finger"))
    Path("my_g1.xml").write_text(spec.to_xml())
    g1_model.read_model(Path("my_g1.xml"))
    assert input_warnings == []


def test_model_of_another_robot_is_rejected():
    Path("arm.xml").write_text("<mujoco/>")
    with pytest.raises(InputError, match="arm.xml: is not a 29-joint G1"):
        g1_model.read_model(Path("arm.xml"))


def test_simulated_state_matches_finite_differences():
    library = motions.MotionLibrary([make_clip("walk", 100)])
    robots = g1.Robots(1)
    robots.reset(np.arange(1), library.qpos[60], library.qvel[60])
    assert_close(robots.get_state()[0], library.states[60], atol=0.06)


def test_state_and_observation_are_invariant_to_heading():
    clip = make_clip("walk", 100)
    library = motions.MotionLibrary([clip, replace(clip, qpos=rotate_motion(clip.qpos, 130))])
    frames = library.clip_starts + 60
    robots = g1.Robots(2)
    robots.reset(np.arange(2), library.qpos[frames], library.qvel[frames])
    assert_close(*robots.get_state())
    assert_close(*robots.observe())


def test_world_trajectories_integrate_states_to_the_true_path():
    library = motions.MotionLibrary([make_clip("walk", 150)])
    trajectories = g1_state.compute_world_trajectories(library.qpos[100], library.states[101:121])
    expected = library.body_positions[101:121, [0, *g1_state.FEET, *g1_state.HANDS]]
    assert_close(trajectories, expected.swapaxes(0, 1), atol=0.01)


# ---- footsteps.py, motion_synthesis.py and motions.py --------------------------------------------


@pytest.fixture(scope="module")
def generated_clips():
    return motions.generate_clips(24, seed=3, seconds=6)


def test_generated_clip_depends_only_on_its_seed_and_index(generated_clips):
    regenerated = motions.generate_clips(2, seed=3, seconds=6)
    assert np.array_equal(regenerated[1].qpos, generated_clips[1].qpos)


def test_generated_clips_have_every_single_caption_and_no_held_out_one(generated_clips):
    captions = {caption for clip in generated_clips for caption in clip.captions}
    assert captions >= {*LEG_CAPTIONS, *ARM_CAPTIONS}
    assert captions.isdisjoint(motions.HELD_OUT_CAPTIONS)


def test_generated_clips_have_no_self_penetration(generated_clips):
    for clip in generated_clips:
        assert g1_model.compute_self_penetration(clip.qpos[::3]).max() < 0.01


def test_generated_feet_neither_slip_nor_sink(generated_clips):
    bodies = [g1_model.compute_forward_kinematics(clip.qpos)[0] for clip in generated_clips]
    feet = np.stack(bodies)[:, :, g1_state.FEET]
    sole_heights = feet[..., 2] - g1_state.SOLE_OFFSET
    in_contact = np.maximum(sole_heights[:, 1:], sole_heights[:, :-1]) < 0.003
    speeds = np.linalg.norm(np.diff(feet, axis=1), axis=-1) * g1_state.CONTROL_RATE
    assert speeds[in_contact].mean() < 0.03
    assert sole_heights.min() > -0.025


def test_a_jump_finishes_before_the_next_caption_starts():
    captions = np.repeat(["jump up", "walk"], [5, 120])
    swings = footsteps.plan_motion(captions, np.random.default_rng(0)).swings
    assert swings[0].start_frame == swings[1].start_frame  # both feet take off
    assert swings[2].start_frame >= len(footsteps.JUMP_VELOCITY)


def count_frames_after_trimming(static_before, moving, static_after):
    angles = np.r_[np.zeros(static_before), np.linspace(0, 2, moving), np.full(static_after, 2)]
    qpos = np.tile(g1.STANDING_QPOS, (len(angles), 1))
    qpos[:, 29] -= angles  # the right shoulder's pitch
    clip = motions.add_standing_transitions(motions.Clip("", qpos, np.full(len(qpos), "lift")))
    assert len(clip.qpos) == len(clip.captions)
    return (clip.captions == "lift").sum() - motions.BLEND_FRAMES


def test_static_ends_of_a_custom_clip_are_trimmed():
    assert 30 < count_frames_after_trimming(200, 50, 90) == count_frames_after_trimming(0, 50, 0)
    assert count_frames_after_trimming(0, 50, 0) < 50


def test_custom_clip_of_a_held_pose_is_not_trimmed():
    assert count_frames_after_trimming(0, 0, 60) == 60


# ---- motion_files.py, motion_conventions.py and motion_captions.py -------------------------------

XYZW_COLUMNS = np.r_[0:3, 4:7, 3, 7:36]  # of qpos


def write_motion_csv(path, table, **options):
    np.savetxt(path, table, **{"delimiter": ",", "fmt": "%.5f"} | options)
    return Path(path)


def write_motion_files():
    """One motion at 25 Hz in four layouts, in ./clips. Returns it at 50 Hz, and Isaac's arrays."""
    expected = make_clip("walk and wave", 201).qpos
    qpos = expected[::2]
    positions, _ = g1_model.compute_forward_kinematics(qpos)
    quaternions = np.repeat(qpos[:, None, 3:7], 30, axis=1)
    isaac_order = motion_conventions.ISAAC_TO_MUJOCO
    isaac_arrays = {
        "joint_pos": qpos[:, 7 + isaac_order],
        "body_pos_w": positions[:, np.r_[0, isaac_order + 1]],
        "body_quat_w": quaternions,
    }
    Path("clips/big_hello").mkdir(parents=True)
    np.savez(
        "clips/big_hello/motion.npz",
        fps=[25],
        joint_pos=qpos[:, 7:],
        body_pos_w=positions,
        body_quat_w=quaternions,
    )
    np.savez("clips/isaac.npz", fps=25, **isaac_arrays)
    np.savez(
        "clips/amass.npz",
        fps=25,
        dof_names=g1_model.get_joint_names()[::-1],
        dof_positions=qpos[:, :6:-1],
        body_names=g1_model.get_body_names(),
        body_positions=positions,
        body_rotations=quaternions,
    )
    table = qpos[:, XYZW_COLUMNS]
    write_motion_csv("clips/take_02.CSV", table, newline="\r\n\r\n", encoding="utf-8-sig")
    return expected, isaac_arrays


def load_clips_with_options(options):
    parser = cli.make_parser("")
    motion_files.add_motion_options(parser)
    return motion_files.load_custom_clips(parser.parse_args(options.split()))


def test_motion_files_of_every_layout_give_the_same_clip(input_warnings):
    expected, _ = write_motion_files()
    clips = load_clips_with_options("--motions clips --fps 25")
    assert [clip.captions[0] for clip in clips] == ["amass", "big hello", "isaac", "take"]
    for clip in clips:
        assert_close(clip.qpos[::2], expected[::2], atol=0.005)
    assert input_warnings == []


def test_npz_variants_give_the_same_clip():
    expected, isaac_arrays = write_motion_files()
    qpos = expected[::2]
    positions, _ = g1_model.compute_forward_kinematics(qpos)
    quaternions = isaac_arrays["body_quat_w"]
    joint_names = g1_model.get_joint_names()
    body_names = np.array(g1_model.get_body_names())
    np.savez("xyzw.npz", fps=25, **isaac_arrays | {"body_quat_w": quaternions[..., [1, 2, 3, 0]]})
    np.savez(
        "holosoma.npz",
        fps=[25],
        joint_names=joint_names,
        joint_pos=qpos,
        body_names=["world", *body_names],
        body_pos_w=np.pad(positions, [(0, 0), (1, 0), (0, 0)]),
        body_quat_w=quaternions[:, [0] * 31],
    )
    subset = [6, 0, 12, 22, 29]
    np.savez(
        "humanoid_amp.npz",
        fps=25,
        dof_names=joint_names,
        dof_positions=qpos[:, 7:],
        body_names=body_names[subset],
        body_positions=positions[:, subset],
        body_rotations=quaternions[:, subset],
    )
    for name in ("xyzw.npz", "holosoma.npz", "humanoid_amp.npz"):
        assert_close(motion_files.read_motion(name).qpos[::2], qpos, atol=0.005, msg=name)


def test_written_motion_reads_back():
    qpos = rotate_motion(make_clip("walk", 80).qpos, 175)
    motion_files.write_motion(Path("walk.npz"), qpos)
    assert_close(motion_files.read_motion("walk.npz").qpos, qpos, atol=0.005)


def test_csv_variants_give_the_same_clip():
    qpos = make_clip("walk and wave", 80).qpos
    index = np.arange(80)
    names = ["x", "y", "z", "qw", "qx", "qy", "qz", *g1_model.get_joint_names()[::-1]]
    reordered = np.c_[qpos[:, :7], qpos[:, :6:-1]]
    isaac_columns = np.r_[XYZW_COLUMNS[:7], 7 + motion_conventions.ISAAC_TO_MUJOCO]
    write_motion_csv("isaac.csv", qpos[:, isaac_columns])
    write_motion_csv("numpy.csv", reordered, header=",".join(names))
    write_motion_csv(
        "named.csv", np.c_[index, reordered], header=",".join(["", *names]), comments=""
    )
    header = ",".join(["", *map(str, range(36))])
    write_motion_csv("pandas.csv", np.c_[index, qpos], header=header, comments="")
    text = write_motion_csv("wxyz.csv", qpos).read_text()
    Path("german.csv").write_text(text.replace(",", ";").replace(".", ","))
    Path("title.csv").write_text(f"Angles in rad, not °\n{text}", "cp1252")
    for path in Path().glob("*.csv"):
        assert_close(motion_files.read_motion(path, 50).qpos, qpos, atol=0.005, msg=path.name)


@pytest.mark.parametrize(
    "comment", ["\n# take 2", "\n#second half, 1,2,3", "\n  # TODO", '\n"# a, b",,', "  # inline"]
)
def test_csv_comment_in_the_middle_is_skipped(comment):
    qpos = make_clip("walk", 40).qpos
    lines = write_motion_csv("clip.csv", qpos[:, XYZW_COLUMNS]).read_text().splitlines()
    lines[20] += comment
    Path("clip.csv").write_text("\n".join(lines))
    assert_close(motion_files.read_motion("clip.csv", 50).qpos, qpos, atol=0.005)


@pytest.mark.parametrize("row_index", [0, 9])
@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "nan", ""])
def test_csv_cell_that_is_no_number_is_rejected_with_its_line(cell, row_index):
    rows = [list(map(str, g1.STANDING_QPOS)) for _ in range(30)]
    rows[row_index][0] = cell
    Path("clip.csv").write_text("\n".join(map(",".join, rows)))
    with pytest.raises(InputError, match=f"clip.csv: line {row_index + 1}: .*{cell.strip('na')}"):
        motion_files.read_motion("clip.csv", 50)


def test_csv_with_a_gap_in_its_index_gives_a_warning(input_warnings):
    table = np.c_[np.arange(40), make_standing_clip(40).qpos[:, XYZW_COLUMNS]]
    motion_files.read_motion(write_motion_csv("clip.csv", np.delete(table, 20, axis=0)), 50)
    assert input_warnings == ["clip.csv: rows are missing after index 19 (gaps: 1)"]


def test_csv_over_the_duration_limit_is_rejected_before_parsing(monkeypatch):
    monkeypatch.setattr(motion_files, "split_cells", lambda _: pytest.fail("parsed a line"))
    write_motion_csv("long.csv", make_standing_clip(400).qpos)
    with pytest.raises(InputError, match="long.csv: .* 0.2 to 3600 s"):
        motion_files.read_motion("long.csv", 0.1)


@pytest.mark.parametrize("columns", [XYZW_COLUMNS, np.arange(36)], ids=["xyzw", "wxyz"])
@pytest.mark.parametrize("degrees", [0, 10, 90, 170, 177, -160])
def test_quaternion_order_is_inferred_at_any_heading(degrees, columns):
    qpos = rotate_motion(make_clip("stand", 60).qpos, degrees)
    clip = motion_files.read_motion(write_motion_csv("clip.csv", qpos[:, columns]), 50)
    assert_close(clip.qpos, qpos, atol=0.005)


def test_inferred_convention_gives_a_warning(input_warnings):
    motion_files.read_motion(write_motion_csv("clip.csv", make_standing_clip(20).qpos), 50)
    (warning,) = input_warnings
    assert warning.startswith("clip.csv: read with wxyz quaternions")


def test_weak_evidence_for_another_quaternion_order_is_rejected_as_ambiguous():
    qpos = make_standing_clip(20).qpos
    qpos[:, 7:][:, g1_state.ANKLE_PITCHES] += 0.25  # the soles are level in neither order
    write_motion_csv("clip.csv", rotate_motion(qpos, 168))
    with pytest.raises(InputError, match="clip.csv: is ambiguous.*header"):
        motion_files.read_motion("clip.csv", 50)


@pytest.mark.parametrize(("degrees", "knee_bend"), [(68, 0), (80, 1.2)], ids=["bow", "lift"])
def test_forward_bend_past_the_fall_tilt_is_kept(degrees, knee_bend):
    qpos = make_bend(degrees, knee_bend)
    write_motion_csv("bend.csv", qpos[:, XYZW_COLUMNS])
    (clip,) = load_clips_with_options("--motions bend.csv --fps 50")
    assert_close(clip.qpos, qpos, atol=0.005)


def test_clips_that_count_as_falls_are_skipped_with_the_cause(input_warnings):
    lying = np.tile(np.r_[0, 0, 0.15, 0.707, 0, 0.707, 0, np.zeros(29)], (50, 1))
    for name, qpos in {"bend": make_bend(68), "lean": make_bend(-70), "lying": lying}.items():
        write_motion_csv(f"{name}.csv", qpos[:, XYZW_COLUMNS])
    assert [clip.name for clip in load_clips_with_options("--motions . --fps 50")] == ["bend.csv"]
    lean_warning, lying_warning = (text for text in input_warnings if text.startswith("skipped"))
    assert "lean.csv: its pelvis tilts by 70 degrees" in lean_warning
    assert "lying.csv: its pelvis drops to" in lying_warning


def test_clip_above_the_floor_is_lowered_with_a_warning(input_warnings):
    qpos = make_standing_clip(20).qpos
    write_motion_csv("clip.csv", qpos[:, XYZW_COLUMNS] + 0.2 * np.eye(36)[2])
    assert_close(motion_files.read_motion("clip.csv", 50).qpos, qpos, atol=0.005)
    assert input_warnings == ["clip.csv: moved by -0.20 m in z, to stand on the floor"]


def test_invalid_motion_files_are_rejected_with_the_cause():
    expected, isaac_arrays = write_motion_files()
    angles = isaac_arrays["joint_pos"]
    np.savez("reversed.npz", fps=25, **isaac_arrays | {"joint_pos": angles[:, ::-1]})
    np.savez("nan.npz", fps=25, **isaac_arrays | {"joint_pos": angles * np.nan})
    np.savez("narrow.npz", fps=25, **isaac_arrays | {"joint_pos": angles[:, 1:]})
    write_motion_csv("y_up.csv", expected[:, XYZW_COLUMNS][:, np.r_[0, 2, 1, 3, 5, 4, 6:36]])
    content = Path("clips/isaac.npz").read_bytes()
    Path("damaged.npz").write_bytes(content[:500] + bytes(99) + content[599:])
    for options, cause in [
        ("reversed.npz", "order cannot be decided"),
        ("nan.npz", "NaN"),
        ("narrow.npz", "shape"),
        ("y_up.csv --fps 50", "z must be up"),
        ("damaged.npz", "corrupt"),
        ("clips", "--fps"),
    ]:
        message = get_error_message(f"teacher.py --motions {options}")
        assert re.search(f"{options.split()[0]}.*{cause}", message)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("turn_90", "turn 90"),
        ("Turn15", "turn 15"),
        ("walk_fast_02", "walk fast"),
        ("karate_14", "karate"),
        ("dance1_subject2", "dance subject"),
        ("G1_walk", "walk"),
        ("UnitreeG1WalkFast", "walk fast"),
        ("g1_29dof_kick_v2_120fps", "kick"),
        ("B3_-_walk1_stageii", "walk"),
        ("jump_left05_poses_120_jpos", "jump left"),
        ("G1", "G1"),
    ],
)
def test_caption_is_inferred_from_a_file_name(name, expected):
    assert motion_captions.infer_caption(name) == expected


def write_babel_clips(entries_by_file):
    """A clip in ./amass for each key, and val.json with each entry that is not None."""
    motion_files.write_motion(Path("clip.npz"), make_standing_clip(201).qpos)
    for name in entries_by_file:
        Path("amass", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("clip.npz", Path("amass", name))
    entries = {name: entry for name, entry in entries_by_file.items() if entry}
    Path("val.json").write_text(json.dumps(entries))
    return "--motions amass --babel val.json"


def make_babel_entry(amass_path, label):
    annotation = {"labels": [{"proc_label": label}]}
    return {"feat_p": amass_path, "seq_anns": [annotation], "frame_anns": None}


def test_babel_frame_labels_caption_each_frame():
    spans = [("wave", 3, 4), ("stand", 0, 1), ("transition", 2, 2.5), ("Walk", 1, 2)]
    spans.append(("stand", 2.5, 4))
    entry = {
        "feat_p": "KIT/KIT/572/timed_poses.npz",
        "seq_ann": {"labels": [{"proc_label": "jog"}]},
        "frame_ann": {"labels": [{"proc_label": p, "start_t": s, "end_t": e} for p, s, e in spans]},
    }
    (clip,) = load_clips_with_options(write_babel_clips({"572/timed_poses_100_jpos.npz": entry}))
    expected = np.repeat(["stand", "walk", "stand", "wave"], [50, 50, 50, 51])
    assert clip.captions.tolist() == expected.tolist()
    assert {"walk", "wave"} < set(motions.add_standing_transitions(clip).captions)


def test_babel_entries_match_whatever_the_punctuation():
    entries = {
        "a/Z1_-_rest_a_while_stageii.npz": make_babel_entry("a/Z1 - rest a while_poses.npz", "sit"),
        "b_c/B2_walk_1_stageii.npz": make_babel_entry("b c/B2 -  Walk (1)_poses.npz", "walk"),
        "d/yoga_poses_1_stageii.npz": make_babel_entry("d/yoga_poses_1_poses.npz", "bend"),
        "d/yoga_poses_2_stageii.npz": make_babel_entry("d/yoga_poses_2_poses.npz", "stretch"),
    }
    clips = load_clips_with_options(write_babel_clips(entries))
    assert [set(clip.captions) for clip in clips] == [{"sit"}, {"walk"}, {"bend"}, {"stretch"}]


def test_clip_without_a_babel_entry_is_skipped_with_a_warning(input_warnings):
    entries = {"a/x_poses.npz": make_babel_entry("a/x_poses.npz", "jog"), "a/y_poses.npz": None}
    assert len(load_clips_with_options(write_babel_clips(entries))) == 1
    assert input_warnings == [f"skipped {Path('amass/a/y_poses.npz')}: it has no entry in BABEL"]


# ---- tracking.py, teacher.py and teacher_eval.py -------------------------------------------------


def test_mirrored_observation_is_the_observation_of_the_mirrored_motion():
    clip = make_clip("walk and wave", 100)
    root = clip.qpos[:, :7] * (1, -1, 1, 1, -1, 1, -1)
    joint_angles = tracking.JOINT_MIRROR.apply(torch.tensor(clip.qpos[:, 7:])).numpy()
    library = motions.MotionLibrary([clip, replace(clip, qpos=np.c_[root, joint_angles])])
    env = tracking.TrackingEnv(library, 2)
    env.reset_envs(np.arange(2), library.clip_starts + 80)
    original, mirrored = torch.from_numpy(env.compute_observations())
    assert_close(tracking.OBSERVATION_MIRROR.apply(original), mirrored, atol=1e-3)


def compute_bonus(foot_heights, toe_clearance=1.0, knee_error=0.0):
    target = np.zeros((1, tracking.POSE_DIM))
    target[:, tracking.FOOT_HEIGHTS] = foot_heights
    pose = target.copy()
    pose[:, tracking.KNEE_ANGLES] += knee_error
    clearance = np.minimum([foot_heights], toe_clearance)
    return tracking.compute_bonus_reward(pose, target, clearance).item()


def test_flight_bonus_needs_both_toes_off_the_floor():
    assert compute_bonus((0.05, 0.05)) == 3
    assert compute_bonus((0.05, 0.05), toe_clearance=0) == 0
    assert compute_bonus((0, 0.06)) == 0


def test_kick_bonus_needs_the_references_knee_angle():
    assert compute_bonus((0, 0.4)) > 10 * compute_bonus((0, 0.4), knee_error=1.2)


def test_forward_bend_terminates_only_if_the_reference_is_upright():
    bend = motions.Clip("bend", make_bend(68), np.full(60, "bend"))
    env = tracking.TrackingEnv(motions.MotionLibrary([bend]), 2)
    env.reset_envs(np.arange(2), np.array([30, 30]))
    env.frames[1] = 0
    assert env.check_termination().tolist() == [False, True]


def test_unpushed_robot_retries_the_segment_where_it_terminated():
    env = tracking.TrackingEnv(motions.MotionLibrary([make_standing_clip(500)] * 4), 60)
    env.reset_envs(np.arange(60), np.full(60, 400))
    env.robots.qpos[:, 2] += 1
    env.max_push_velocity[30:] = 1e-9
    _, terminated, _ = env.step(np.zeros((60, 12)), np.random.default_rng(0))
    is_retrying = (env.frames > 250) & (env.frames <= 351)
    assert terminated.all()
    assert is_retrying[:30].mean() > 0.7
    assert is_retrying[30:].mean() < 0.2


def test_advantages_match_a_calculation_by_hand():
    # Environment 0 continues, 1 terminates in step 0, and 2 is truncated in step 0.
    terminated, truncated = torch.zeros(2, 2, 3, dtype=torch.bool)
    terminated[0, 1] = True
    truncated[0, 2] = True
    rewards = torch.full((2, 3), 2.0)
    values = torch.tensor([2.0, 4, 8])[:, None].expand(3, 3)
    config = teacher.PPOConfig(gamma=0.5, gae_lambda=0.5)
    advantages = teacher.compute_advantages(rewards, values, terminated, truncated, config)
    assert advantages.tolist() == [[1.25, -1, 0], [1, 1, 1]]


def test_surrogate_loss_clips_only_in_the_favorable_direction():
    ratios = torch.tensor([2.0, 2.0, 0.5, 0.5])
    advantages = torch.tensor([1.0, -1, 1, -1])
    loss = teacher.compute_surrogate_loss(ratios, advantages, clip_param=0.2)
    assert loss.item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)


def test_ppo_update_moves_the_mean_toward_advantageous_actions():
    model = teacher.Teacher(teacher.Config(hidden_dims=(16, 16)))
    action_std = torch.full((12,), 0.3)
    observations = torch.randn(600, tracking.OBSERVATION_DIM)
    actions = action_std * torch.randn(600, 12)
    knee_bend = actions[:, g1_state.KNEES].sum(1)  # the same in the mirror image
    log_probs = teacher.compute_log_prob(actions, torch.zeros(12), action_std)
    advantages = knee_bend / knee_bend.std()
    rollout = teacher.Rollout(observations, actions, log_probs, advantages, torch.ones(600))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    teacher.update_policy(model, rollout, action_std, teacher.PPOConfig(), [optimizer])
    action_mean, _ = model(observations)
    assert (action_mean.mean(0)[g1_state.KNEES] > 0.02).all()


def train_teacher_briefly(config, directory=".", resume=False):
    config = replace(config, max_iterations=5, num_envs=8, num_steps_per_env=4)
    Path(directory).mkdir(exist_ok=True)
    run = training.Run(Path(directory), resume=resume)
    return teacher.train(teacher.load(), [make_clip("walk", 100)], config, run)


def test_resumed_ppo_equals_an_uninterrupted_run(monkeypatch):
    train = partial(train_teacher_briefly, teacher.PPOConfig())
    update_policy = teacher.update_policy

    def update_and_interrupt(*arguments):
        update_policy(*arguments)
        signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(teacher, "update_policy", update_and_interrupt)
        train("resumed")
    assert train("resumed", resume=True) == train("uninterrupted")
    assert have_equal_weights("resumed/checkpoint.pt", "uninterrupted/checkpoint.pt")


@pytest.mark.parametrize(
    ("config", "expected"),
    [(teacher.PPOConfig(), [False] * 3 + [True] * 2), (teacher.FINE_TUNING_CONFIG, [True] * 5)],
    ids=["from scratch", "fine-tuning"],
)
def test_bonus_reward_starts_with_the_fine_physics(config, expected, monkeypatch):
    monkeypatch.setattr(tracking, "compute_bonus_reward", lambda *_: 1000)
    assert [reward > 100 for reward in train_teacher_briefly(config)] == expected


def test_format_1_teacher_loads_whole_and_warm_starts_its_legs():
    weights = teacher.Teacher(teacher.Config((8, 8), action_dim=29)).state_dict()
    weights["actor.4.bias"] = torch.arange(29.0)
    content = {"format": 1, "model": "Teacher", "config": {"widths": (8, 8)}, "weights": weights}
    torch.save(content, "old.pt")
    assert teacher.load("old.pt").actor[-1].bias.tolist() == list(range(29))
    assert teacher.load_warm_start("old.pt").actor[-1].bias.tolist() == list(range(12))


def test_shipped_teacher_tracks_held_out_clips_and_skills():
    metrics = run_script("teacher.py --evaluate --smoke --seed 11 --out run")
    assert metrics["fall_rate"] == 0
    assert metrics["velocity_error"] < 0.1
    assert metrics["run_speed"] > 2.2
    assert metrics["jump_clearance"] > 0.1
    assert metrics["kick_height"] > 0.25
    assert metrics["push_survival_1.0"] == 1


def test_raising_both_arms_does_not_rock_the_waist():
    captions = np.repeat(["stand", "raise both hands"], [25, 200])
    clip = motions.Clip("arms", synthesize_motion(captions, np.random.default_rng(0)), captions)
    env = tracking.TrackingEnv(motions.MotionLibrary([clip]), 1)
    env.reset_envs(np.arange(1), env.library.clip_starts)
    model = teacher.load()
    waist_pitches = []
    for _ in captions:
        env.apply_action(model.select_action(env))
        waist_pitches.append(env.poses[0, tracking.WAIST_ANGLES][2])
    assert np.ptp(waist_pitches) < 0.25  # rad


def test_evaluation_push_reaches_the_robots():
    clips = [make_standing_clip(200)] * 4
    track = partial(teacher_eval.track_clips, teacher.load().select_action, clips, seed=0)
    assert not track()["fallen"].any()
    assert track(push_speed=9)["fallen"].any(0).all()


def test_evaluation_masks_steps_after_a_clips_end():
    clips = [make_standing_clip(5), make_standing_clip(9)]
    measurements = teacher_eval.track_clips(teacher.load().select_action, clips, seed=0)
    assert measurements["joint_error"].count(0).tolist() == [4, 8]


# ---- captions.py, text_encoder.py and motion_clip.py ---------------------------------------------


@cache
def load_shipped_text_encoder():
    return predactor_mini.load().text_encoder


@pytest.mark.parametrize(
    "caption, parts",
    [
        ("jog and wave left hand", ("jog", "wave left hand")),
        ("wave", ("stand", "wave")),
        ("bow and scrape", ("bow and scrape", "")),
    ],
)
def test_caption_splits_into_legs_and_arms(caption, parts):
    assert split_caption(caption) == parts
    assert join_caption(*parts) == caption


def test_alignment_maps_a_noisy_latent_to_its_phrase():
    text_encoder = load_shipped_text_encoder()
    latent = text_encoder.encode_phrase("kick")
    assert_close(text_encoder.align_latents(latent + 0.02 * torch.randn(512)), latent, atol=1e-3)


def test_text_encoder_rejects_an_unknown_phrase():
    with pytest.raises(ValueError, match="'fly' is not in config.phrases"):
        load_shipped_text_encoder().encode_phrase("fly")


def test_shipped_policy_has_the_latents_of_its_labels():
    assert_close(load_shipped_text_encoder()(), motion_clip.load().text_encoder())


def test_motion_labels_match_the_captions_and_their_timing():
    library = motions.MotionLibrary(motions.generate_clips(8, seed=11))
    metrics = motion_clip.evaluate_labels(motion_clip.load(), library)
    assert metrics["frame_accuracy"] > 0.85
    assert metrics["start_error_frames"] <= 2


def test_motion_clip_rejects_training_options_with_a_checkpoint():
    message = get_error_message("motion_clip.py --checkpoint motion_clip --steps 5")
    assert "--steps would have no effect" in message


# ---- command_parser.py and its passes ------------------------------------------------------------


def clear_sentence_encoder_caches():
    sentence_encoder.load_sentence_encoder.cache_clear()
    command_lexicon.embed_examples.cache_clear()


@pytest.fixture
def without_text_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    clear_sentence_encoder_caches()


def parse_to_text(command, active_caption="stand", text_encoder=None):
    """The plan as the Controller reports it, or else "no change" or "refused"."""
    text_encoder = text_encoder or load_shipped_text_encoder()
    try:
        plan = command_parser.parse_command(command, active_caption, text_encoder)
    except CommandParseError:
        return "refused"
    return ", then ".join(plan) or "no change"


def assert_commands(table):
    """Each line of `table` is: the caption in force | a command | the expected result."""
    rows = [[cell.strip() for cell in line.split("|")] for line in table.strip().splitlines()]
    actual = [[active, command, parse_to_text(command, active)] for active, command, _ in rows]
    assert actual == rows


def test_every_caption_is_its_own_command(without_text_extra):
    for active_caption in ("stand", "walk and wave left hand"):
        assert [parse_to_text(caption, active_caption) for caption in CAPTIONS] == CAPTIONS


def test_known_words_need_no_sentence_encoder(without_text_extra):
    assert_commands("""
        stand | Go for a stroll!                             | walk
        stand | put both arms up                             | raise both hands
        stand | hold up your left hand                       | raise left hand
        stand | kick with your left foot                     | kick left foot
        stand | with your left hand in the air, walk briskly | walk fast and raise left hand
        stand | wave while walking slowly                    | walk slowly and wave
        stand | walk at a slow pace                          | walk slowly
        stand | walk in a crouch                             | crouch walk
        stand | run, robot, run!                             | run
    """)


@pytest.mark.parametrize("active_caption", ["run", "walk backward", "jog and wave", "stand"])
def test_stop_is_obeyed_whatever_surrounds_it(active_caption, without_text_extra):
    commands = """
        No, stop | no no stop | stpo | stoooop | freeze! | wait wait | hold up | hold it right there
        that's enough | that's plenty | don't move | don't move a muscle | not one more step
        keep still | stand still, you useless machine | stand, you fool | why won't you stop?
        you're not stopping | stop, you're going too fast | stop, you are running into me
        stop, right? | slow down and stop | stop before you hit the wall | stop for 5 seconds
        stop, then do a backflip | if you can hear me then stop | jog, jump, no, stop | stop 停止
        stop! don't jump! | don't run stop | stop walking and waving | wait until I say go
    """
    commands = [command.strip() for command in commands.strip().replace("\n", "|").split("|")]
    commands.append("blah " * 200 + "stop")
    results = {command: parse_to_text(command, active_caption) for command in commands}
    assert results == dict.fromkeys(commands, "stand")


def test_stop_does_not_load_the_sentence_encoder(monkeypatch):
    monkeypatch.setattr(sentence_encoder, "load_sentence_encoder", pytest.fail)
    assert parse_to_text("stop, you silly contraption", "run") == "stand"


def test_stop_with_an_object_ends_only_those_limbs(without_text_extra):
    assert_commands("""
        run                | stop walking                  | stand
        run                | stop running quickly          | stand
        walk fast and wave | no more walking               | wave
        jog and wave       | stop waving                   | jog
        jog and wave       | stop waving, you fool         | jog
        jog and wave       | keep your arms still          | jog
        jog and wave       | rest your arms                | jog
        jog and wave       | stop, but keep waving         | wave
        run                | stop running and wave         | wave
        run                | freeze hands up               | raise both hands
        run                | stop running and walk         | walk
        wave both hands    | put your left hand down       | wave
    """)


def test_negated_or_quoted_stop_does_not_stop(without_text_extra):
    assert_commands("""
        run   | don't stop                | no change
        run   | never stop running        | no change
        run   | there's no need to stop   | no change
        run   | no stopping               | no change
        run   | stop, no, keep going      | no change
        run   | slow down, but don't stop | jog
        run   | run until I say stop      | refused
        stand | stop standing             | refused
    """)


def test_hold_continues_a_static_pose(without_text_extra):
    assert_commands("""
        squat down | hold it                  | no change
        squat down | stay low                 | no change
        stand      | bend your knees and hold | squat down
        jog        | hold this pace           | no change
        jog        | hold my beer             | refused
    """)


def test_negation_ends_only_an_action_that_is_under_way(without_text_extra):
    assert_commands("""
        walk          | never jump              | no change
        walk          | don't turn left         | no change
        walk          | don't slow down         | no change
        stand         | don’t run or jump       | no change
        stand         | do not walk and wave    | no change
        jump up       | don't run or jump       | stand
        jump up       | no jumping              | stand
        run           | don't run, walk         | walk
        run           | walk don't run          | walk
        walk and wave | walk without waving     | walk
        raise hand    | don't lower your hand   | no change
        walk          | don't not walk          | refused
    """)


def test_openers_and_remarks_are_not_commands(without_text_extra):
    assert_commands("""
        stand | no, jog                    | jog
        stand | hi, can you walk forward?  | walk
        stand | right, walk forward        | walk
        stand | so jump right now          | jump up
        stand | turn right now             | turn right
        stand | nice jump, now kick        | kick
        stand | I'm bored, jump            | jump up
        walk  | turn left, there's a door  | turn left
        walk  | wait, go left              | walk left
        walk  | hold up, go left           | walk left
        stand | go wave                    | wave
        stand | that was a great kick      | refused
        walk  | hello                      | refused
    """)


def test_speed_is_relative_to_the_caption_in_force(without_text_extra):
    assert_commands("""
        jog           | go faster              | run
        jog           | speed it up            | run
        jog           | slow down to a walk    | walk
        jog           | drop to a walk         | walk
        run           | don't run so fast      | jog
        run           | you're going too fast  | jog
        run           | still too fast         | jog
        run           | faster                 | no change
        walk          | too slow               | walk fast
        walk slowly   | stop walking so slowly | walk
        walk fast     | walk slower            | walk
        walk fast     | back to normal speed   | walk
        walk and wave | faster                 | walk fast and wave
        walk backward | walk faster            | no change
        stand         | slow down              | refused
        jog           | slower still           | walk fast
    """)


def test_follow_ups_keep_what_they_do_not_mention(without_text_extra):
    assert_commands("""
        walk backward | keep walking             | no change
        jog           | back to walking          | walk
        jog and wave  | go back to walking       | walk and wave
        jog and wave  | just walk                | walk
        walk fast     | wave too                 | walk fast and wave
        walk fast     | and wave                 | walk fast and wave
        wave          | also walk                | walk and wave
        walk and wave | use the other hand       | walk and wave left hand
        raise hand    | the other one too        | raise both hands
        wave          | now the left one         | wave left hand
        turn left     | no, the other way        | turn right
        turn left     | not left, right          | turn right
        kick          | other leg                | kick left foot
        squat down    | lower                    | get down
        squat down    | back up                  | stand
        get down      | not so low               | squat down
        get down      | not so low, just squat   | squat down
        walk left     | back the other way       | walk right
        walk          | same thing but crouched  | crouch walk
        wave          | jog like that            | jog and wave
        raise hand    | make a fist              | refused
        walk and wave | no, the left one         | walk and wave left hand
        jog and raise hand | now wave it         | jog and wave
        wave          | my friend just left      | refused
        jog           | if you don't mind, wave too | jog and wave
    """)


def test_steps_are_ordered_and_corrections_replace_them(without_text_extra):
    assert_commands("""
        stand      | Walk, then jump               | walk, then jump up
        stand      | jump after walking            | walk, then jump up
        stand      | after you wave, walk          | wave, then walk
        stand      | before you jump, squat        | squat down, then jump up
        stand      | squat before you jump         | squat down, then jump up
        stand      | first squat, then jump        | squat down, then jump up
        stand      | run and jump                  | run, then jump up
        stand      | walk and stop                 | walk, then stand
        walk       | keep going, then stop         | walk, then stand
        walk       | stop, then jump               | stand, then jump up
        squat down | get up and walk               | walk
        stand      | jump, then walk, no, run      | jump up, then run
        stand      | turn left, sorry, right       | turn right
    """)


def test_typos_are_corrected_but_other_words_are_not(without_text_extra):
    assert_commands("""
        stand | walk foward    | walk
        stand | trun lfet      | turn left
        stand | walk backwords | walk backward
        stand | talk           | refused
        run   | go to the shop | refused
    """)


@pytest.mark.parametrize(
    "command, reason, suggestion",
    [
        ("bend forward", "'bend' is not part", "stand, walk, jog"),
        ("turn your head left", "'your head' is not part", "turn left"),
        ("are you running?", "'are' is not part", "run"),
        ("walk 5 metres", "'5' is not part", "walk"),
        ("停止", "is not part", "stand, walk, jog"),
        ("jog backward", "cannot combine 'jog' with 'backward'", "jog"),
        ("stand on one leg", "cannot combine 'stand' with 'foot'", "stand"),
        ("lift me up", "only its hands", "raise hand"),
        ("jump while walking", "one thing at a time", "walk"),
        ("run and wave", "has not learned 'run and wave'", "jog and wave"),
        ("Thanks", "contains no command", "stand, walk, jog"),
        ("", "contains no command", "stand, walk, jog"),
        ("jump then " * 9, "9 steps", "jump up"),
        ("walk " * 101, "over 500 characters", "walk"),
        ("perambulate", r"unknown word 'perambulate'.*\[text\]", "stand, walk, jog"),
    ],
)
def test_refusal_gives_a_reason_and_a_suggestion(command, reason, suggestion, without_text_extra):
    with pytest.raises(CommandParseError, match=f"{reason}.*Try: {suggestion}"):
        command_parser.parse_command(command, "stand", load_shipped_text_encoder())


def test_single_caption_rejects_a_sequence(without_text_extra):
    assert command_parser.parse_single_caption(" Stroll! ", load_shipped_text_encoder()) == "walk"
    with pytest.raises(CommandParseError, match="is a sequence"):
        command_parser.parse_single_caption("walk, then jump", load_shipped_text_encoder())


@pytest.mark.parametrize(
    "active_caption, command, expected",
    [
        ("stand", "Hands up!", "hands up"),
        ("stand", "hands up, then walk", "hands up, then walk"),
        ("stand", "walk forward", "walk"),
        ("hands up", "stop", "stand"),
        ("hands up", "don't raise your hands", "stand"),
        ("hands up", "keep going", "no change"),
    ],
)
def test_custom_phrases_are_commands(active_caption, command, expected, without_text_extra):
    text_encoder = TextEncoder(["stand", "walk", "walk forward", "hands up", "stop"], "", 5)
    text_encoder.sentence_embeddings.copy_(torch.eye(5)[[0, 1, 1, 3, 4]])
    assert parse_to_text(command, active_caption, text_encoder) == expected


def test_failed_download_is_a_refusal_with_its_cause(monkeypatch):
    def raise_forbidden(*args, **kwargs):
        raise OSError("403 Forbidden")

    library = SimpleNamespace(SentenceTransformer=raise_forbidden)
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    clear_sentence_encoder_caches()
    with pytest.raises(CommandParseError, match=r"could not be loaded \(403"):
        command_parser.parse_command("perambulate", "stand", load_shipped_text_encoder())


def test_sentence_encoder_accepts_only_a_close_paraphrase():
    require_extra("sentence_transformers", "text")
    assert_commands("""
        stand | jump like a rabbit      | jump up
        run   | you're about to crash   | stand
        stand | walk like a crab        | refused
        stand | walk to the kitchen     | refused
        stand | tilt forward            | refused
        stand | don't jump like a bunny | refused
    """)


def test_evaluation_commands_are_parsed():
    require_extra("sentence_transformers", "text")
    for kind, commands in command_parser.load_evaluation_commands().items():
        results = [parse_to_text(command) for command in commands]
        if kind == "negation":
            assert set(results) <= {"stand", "no change", "refused"}
        else:
            assert np.equal(results, list(commands.values())).mean() >= 0.95, kind


# ---- ddim.py -------------------------------------------------------------------------------------


@pytest.mark.parametrize("step_count", [1, 2, 3, 5, 7, 50])
def test_ddim_starts_at_pure_noise_and_reaches_large_actions(step_count):
    timesteps = []

    def denoise(x, timestep):
        timesteps.append(timestep[0])
        return torch.full_like(x, 2.5)

    assert_close(ddim.sample(denoise, torch.randn(4), step_count), torch.full((4,), 2.5))
    assert_close(torch.stack(timesteps), 1 - torch.arange(step_count) / step_count)


def denoise_gaussian(x, timestep, mean=1.0, std=0.5):
    """The exact posterior mean, for data from N(mean, std^2)."""
    alpha, sigma = ddim.get_alpha_sigma(timestep, x)
    return mean + alpha * std**2 / ((alpha * std) ** 2 + sigma**2) * (x - alpha * mean)


def test_ddim_with_exact_denoiser_transports_noise_to_data():
    noise = torch.randn(100)
    assert_close(ddim.sample(denoise_gaussian, noise, 1000), 1 + 0.5 * noise, atol=0.01)


def test_ddim_matches_diffusers():
    timesteps = torch.arange(101).double() / 100
    alphas_cumprod = ddim.get_alpha_sigma(timesteps, timesteps)[0] ** 2
    scheduler = require_extra("diffusers", "dev").DDIMScheduler(
        100,
        trained_betas=(1 - alphas_cumprod[1:] / alphas_cumprod[:-1]).numpy(),
        prediction_type="sample",
        clip_sample=False,
        timestep_spacing="trailing",
    )
    scheduler.set_timesteps(5)
    x = noise = torch.randn(20)
    for step in scheduler.timesteps:
        x = scheduler.step(denoise_gaussian(x, (step + 1).expand(20) / 100), step, x).prev_sample
    assert_close(ddim.sample(denoise_gaussian, noise, 5), x)


def test_add_noise_takes_one_timestep_per_sample():
    clean, noise = torch.randn(2, 2, 3)
    noisy = ddim.add_noise(clean, noise, torch.tensor([0.0, 1.0]))
    assert_close(noisy, torch.stack([clean[0], noise[1]]))


# ---- guidance.py ---------------------------------------------------------------------------------


def test_target_guidance_is_the_gradient_of_its_cost():
    states = torch.randn(3, 20, 9)
    targets = torch.randn(3, 2)
    gains = torch.rand(3, 2)

    def compute_cost(states):
        return 20 / 2 * (gains * (states[..., [1, 4]].mean(1) - targets) ** 2).sum(1)

    closed_form = guidance.apply_target_guidance(states, targets, gains, [1, 4])
    assert_close(closed_form, guidance.apply_cost_guidance(states, compute_cost))


def test_cost_guidance_moves_only_the_given_indices_by_the_gain():
    guided = guidance.apply_cost_guidance(torch.zeros(1, 1, 3), torch.sum, gain=0.5, indices=[1])
    assert guided.tolist() == [[[0, -0.5, 0]]]


def test_cost_guidance_rejects_an_excessive_gain():
    with pytest.raises(ValueError, match="gain must be 0 to 4, got 5"):
        guidance.apply_cost_guidance(torch.zeros(1, 1, 3), torch.sum, gain=5)


@pytest.mark.parametrize("scale, expected", [(0, 1), (1, 3), (2, 5)])
def test_classifier_free_guidance_extrapolates(scale, expected):
    assert guidance.apply_classifier_free_guidance(3.0, 1.0, scale) == expected


# ---- g1_control.py -------------------------------------------------------------------------------


def test_base_velocity_matches_the_simulator():
    robots = g1.Robots(5)
    rng = np.random.default_rng(0)
    qpos = g1.STANDING_QPOS + rng.normal(0, 0.2, (5, 36))
    qpos[:, 3:7] /= np.linalg.norm(qpos[:, 3:7], axis=1, keepdims=True)
    robots.reset(np.arange(5), qpos, rng.normal(size=(5, 35)))
    indices = [g1_state.FORWARD_VELOCITY, g1_state.LATERAL_VELOCITY, g1_state.YAW_RATE]
    velocity = g1_control.compute_base_velocity(robots.observe())
    np.testing.assert_allclose(velocity, robots.get_state()[:, indices], atol=1e-5)


def test_integral_removes_a_steady_state_error_up_to_its_limit():
    targets = np.array([[1.0, 0.4, np.nan, 0.6]])
    integral = np.zeros((1, 4))
    for _ in range(500):
        measured = 0.8 * np.nan_to_num(targets + integral)  # a plant that falls 20% short
        integral = g1_control.update_integral(
            integral, targets, measured, g1_control.ControlConfig()
        )
    np.testing.assert_allclose(integral, [[0.25, 0.1, 0, 0.1]], atol=1e-4)  # height needs 0.15


def test_waypoint_follower_turns_before_it_walks():
    positions = np.array([[0, 3.0], [-2, -0.1], [0.7, 0], [0.5, 0.002]])
    velocity = g1_control.compute_velocity_command(positions, g1_control.WaypointConfig())
    expected = [[0, 0, 1.2], [0, 0, -1.2], [0.9, 0, 0], [0.9, 0.0016, 0]]
    np.testing.assert_allclose(velocity, expected, atol=1e-4)


def test_arrival_has_hysteresis():
    positions = np.array([[0.2, 0], [0.5, 0], [0.5, 0], [0.7, 0]])
    previous = np.array([False, False, True, True])
    arrived = g1_control.update_arrival(positions, previous, g1_control.WaypointConfig())
    assert arrived.tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    "name, value", [("rearm_radius", 0.1), ("yaw_min", 2.0), ("heading_gain", np.nan)]
)
def test_waypoint_config_names_an_invalid_field(name, value):
    with pytest.raises(InputError, match=name):
        g1_control.WaypointConfig(**{name: value})


# ---- predactor_mini.py: the model ----------------------------------------------------------------

TINY_PREDACTOR_CONFIG = predactor_mini.Config(
    observation_dim=2,
    state_dim=3,
    action_dim=1,
    masked_observation_indices=(),
    guided_state_indices=(0,),
    n_obs_steps=2,
    action_horizon=4,
    estimated_step_count=0,
    token_count=2,
    width=16,
    history_width=16,
    depth=1,
)


@cache
def get_shipped_predactor():
    """Shared by the tests that do not modify it."""
    return predactor_mini.load()


def test_predactor_learns_the_actions_of_another_robot():
    policy = predactor_mini.PredActor(TINY_PREDACTOR_CONFIG)
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    text = torch.zeros(64, 512)
    for _ in range(120):
        history = torch.randn(64, 2, 2)
        states = history[:, 1:, :1].expand(-1, 4, 3)
        actions = history[:, 1:, 1:].expand(-1, 4, 1)
        timesteps = torch.rand(64, 2).sqrt()
        optimizer.zero_grad()
        policy(history, text, states, actions, timesteps, torch.randn(64, 4, 4)).backward()
        optimizer.step()
    zeros = torch.zeros(64, 1)
    noise = torch.randn(64, 4, 4)
    action, predicted_states = policy.sample(history, text, noise, torch.ones(64), zeros, zeros)
    assert (action - actions[:, 0]).abs().mean() < 0.25
    assert (predicted_states - states).abs().mean() < 0.4


@pytest.mark.parametrize(
    "name, shape, expected_axis",
    [
        ("history", (5, 3, 2), "config.n_obs_steps=2"),
        ("history", (5, 2, 7), "config.observation_dim=2"),
        ("text", (5, 384), "512"),
        ("noise", (5, 4, 3), "config.state_dim+config.action_dim=4"),
        ("states", (5, 8, 3), "config.action_horizon=4"),
        ("actions", (5, 4, 2), "config.action_dim=1"),
        ("timesteps", (5,), "B=5, 2"),
        ("guidance_scale", (), "B=5"),
        ("targets", (5, 4), "len(config.guided_state_indices)=1"),
        ("gains", (1, 1), "B=5"),
    ],
)
def test_predactor_names_a_wrong_input_and_its_config_field(name, shape, expected_axis):
    policy = predactor_mini.PredActor(TINY_PREDACTOR_CONFIG)
    common = {"history": (5, 2, 2), "text": (5, 512), "noise": (5, 4, 4)}
    shapes_by_method = {
        policy.forward: common | {"states": (5, 4, 3), "actions": (5, 4, 1), "timesteps": (5, 2)},
        policy.sample: common | {"guidance_scale": (5,), "targets": (5, 1), "gains": (5, 1)},
    }
    pattern = f"{re.escape(f'{name} has shape {shape}')}.*{re.escape(expected_axis)}"
    for method, shapes in shapes_by_method.items():
        if name in shapes:
            inputs = {key: torch.zeros(size) for key, size in (shapes | {name: shape}).items()}
            with pytest.raises(InputError, match=pattern):
                method(**inputs)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"observation_dim": 12}, "masked_observation_indices=.* below observation_dim=12"),
        ({"state_dim": 3}, "guided_state_indices=.* below state_dim=3"),
        ({"action_horizon": 16}, "token_count=5 .* action_horizon=16"),
    ],
)
def test_predactor_config_names_conflicting_fields(fields, message):
    with pytest.raises(InputError, match=message):
        predactor_mini.Config(**fields)


def denoise_trajectory(states, actions):
    policy = get_shipped_predactor()
    tokens = policy.embed_trajectory(states, actions, torch.full((1, 2), 0.5))
    return policy.decode_trajectory(policy.blocks(tokens))


def test_actions_attend_to_states_but_not_the_reverse():
    states = torch.randn(1, 20, 188)
    actions = torch.randn(1, 20, 29)
    predicted_states, predicted_actions = denoise_trajectory(states, actions)
    assert_close(denoise_trajectory(states, -actions)[0], predicted_states)
    assert not torch.allclose(denoise_trajectory(-states, actions)[1], predicted_actions)


def test_actions_do_not_see_the_estimated_states():
    states = torch.randn(1, 20, 188)
    actions = torch.randn(1, 20, 29)
    changed = torch.cat([-states[:, :4], states[:, 4:]], dim=1)
    assert_close(denoise_trajectory(changed, actions)[1], denoise_trajectory(states, actions)[1])


def test_unconditional_predactor_ignores_text():
    policy = predactor_mini.load()
    policy.config = replace(policy.config, conditional=False)
    standing, running = Controller(policy), Controller(policy)
    running.say("run")
    observation = g1.Robots(1).observe()
    assert np.array_equal(standing(observation), running(observation))


def test_checkpoint_keeps_the_control_config():
    policy = predactor_mini.PredActor(TINY_PREDACTOR_CONFIG)
    policy.metadata = g1_control.ControlConfig(guidance_scale=2.0, default_speeds=(0.1,))
    checkpoint.save_checkpoint("policy.pt", policy)
    assert predactor_mini.load("policy.pt").metadata == policy.metadata


def test_format_1_predactor_gets_the_gains_that_it_was_tuned_to():
    content = torch.load(ROOT / "data/predactor.pt", weights_only=True)
    fields = "phrases sentence_encoder sentence_size conditional width history_width depth heads"
    content["config"] = {name: content["config"][name] for name in fields.split()}
    torch.save(content | {"format": 1}, "format_1.pt")
    policy = predactor_mini.load("format_1.pt")
    assert policy.config.masked_observation_indices == ()
    assert policy.config.estimated_step_count == 0
    assert policy.metadata == g1_control.ControlConfig(
        guidance_scale=1.5,
        use_default_targets=False,
        integral_gains=(0.04, 0.04, 0.04, 0.04),
        integral_limits=(1, 1, 1, 0),
    )


# ---- predactor_mini.py: the Controller, and g1_commands.py ---------------------------------------


def make_controller(*commands):
    """A Controller with one robot for each command."""
    controller = Controller(get_shipped_predactor(), len(commands))
    controller.say(*commands)
    return controller


def call_controller(controller):
    """One control step, for robots that stand at the origin."""
    robots = g1.Robots(controller.env_count)
    return controller(robots.observe(), robots.qpos)


def assert_standing(controller):
    """Its action equals that of a Controller that was only ever told to stand."""
    controller.reset()
    controller.generator.manual_seed(0)
    action = call_controller(controller)
    assert controller.active_command == "stand"
    assert np.array_equal(action, call_controller(make_controller("stand")))


def test_rejected_observation_leaves_the_controller_unchanged():
    controller = make_controller("walk")
    with pytest.raises(ValueError, match="NaN"):
        controller(np.full((1, 96), np.nan))
    assert np.array_equal(call_controller(controller), call_controller(make_controller("walk")))


def test_controller_needs_no_base_velocity_sensor():
    observation = g1.Robots(1).observe()
    observation[:, g1_state.BASE_LINEAR_VELOCITY] = 3
    action = make_controller("walk")(observation)
    assert np.array_equal(action, call_controller(make_controller("walk")))


def test_controller_names_the_expected_observation_shape():
    with pytest.raises(InputError, match=r"\(96,\); .*env_count=1, config.observation_dim=96"):
        make_controller("stand")(np.zeros(96))


def test_destination_requires_qpos():
    controller = make_controller("stand")
    controller.go_to([1, 0])
    with pytest.raises(ValueError, match="qpos"):
        controller(g1.Robots(1).observe())


def test_rejected_command_changes_no_robot():
    controller = make_controller("jog", "jog")
    controller.targets[:, g1_control.YAW] = 0.3
    with pytest.raises(ValueError, match="refused"):
        controller.say("stand", "12345")
    assert controller.active_command == "jog"
    assert controller.targets[:, g1_control.YAW].tolist() == [0.3, 0.3]


@pytest.mark.parametrize(
    "command, expected",
    [
        ("walk", [0.5, 0, 0.3, 0.7]),
        ("jog", [np.nan, 0, 0.3, np.nan]),
        ("wave", [np.nan, np.nan, np.nan, 0.7]),
        ("squat down", [np.nan] * 4),
    ],
)
def test_command_clears_only_conflicting_targets(command, expected):
    controller = make_controller("stand")
    controller.targets[0] = 0.5, 0, 0.3, 0.7
    controller.say(command)
    np.testing.assert_equal(controller.targets[0], expected)


def test_sequence_advances_after_its_step_duration():
    controller = make_controller("squat down, then kick")
    for _ in range(g1_commands.SEQUENCE_STEP_DURATION):
        controller.commands.advance_plans()
    assert controller.active_command == "squat down, then kick"
    call_controller(controller)
    assert controller.active_command == "kick"


@pytest.mark.parametrize("is_shipped, speeds", [(True, [np.nan] * 2), (False, [1.35, 2.2])])
def test_only_a_new_policy_has_default_speeds_for_jog_and_run(is_shipped, speeds):
    policy = (
        get_shipped_predactor() if is_shipped else predactor_mini.PredActor(TINY_PREDACTOR_CONFIG)
    )
    targets = [
        g1_commands.get_default_targets({caption: 1}, policy.metadata.default_speeds)
        for caption in ("walk", "jog and wave", "run")
    ]
    np.testing.assert_equal(np.transpose(targets)[:2], [[0.6, *speeds], [0, np.nan, np.nan]])


@pytest.mark.parametrize("command", ["walk", "jog"])
def test_command_ends_a_destination(command):
    controller = make_controller("stand")
    controller.go_to([3, 0])
    assert controller.say(command) == command
    assert not controller.commands.has_destination[0]


@pytest.mark.parametrize("command", ["stand", "jog", "squat down", "walk, then jump"])
def test_command_in_force_after_arrival_is_stand(command):
    controller = make_controller(command)
    controller.go_to([0.1, 0])
    call_controller(controller)
    assert controller.say("don't jump") == "stand"
    controller.go_to(None)
    assert_standing(controller)


def test_blend_after_arrival_returns_to_stand():
    controller = make_controller("walk")
    controller.go_to([0.1, 0])
    call_controller(controller)
    controller.commands.set_blend([("stand", "walk", 0.1)])
    assert controller.active_command == "0.90 stand + 0.10 walk"
    controller.commands.set_blend([("stand", "walk", 0)])
    assert_standing(controller)


def test_displaced_robot_walks_back_to_its_destination():
    controller = make_controller("stand")
    robots = g1.Robots(1)
    controller.go_to([0, 0])
    call_controller(controller)
    qpos = robots.qpos.copy()
    qpos[0, 0] = -1
    controller(robots.observe(), qpos)
    assert controller.active_command == "walk"
    np.testing.assert_allclose(controller.commands.get_targets()[0, :3], [0.9, 0, 0], atol=1e-6)


@pytest.mark.parametrize(
    "command, guided", [("stand", "walk"), ("wave", "walk and wave"), ("jog", "jog")]
)
def test_walk_that_a_target_started_ends_with_it(command, guided):
    controller = make_controller(command)
    controller.targets[0, g1_control.FORWARD] = 0.5
    call_controller(controller)
    assert controller.active_command == guided
    controller.targets[:] = np.nan
    assert controller.active_command == command


def test_walk_that_a_destination_started_ends_with_it():
    controller = make_controller("stand")
    controller.go_to([3, 0])
    call_controller(controller)
    controller.go_to(None)
    assert_standing(controller)


def test_velocity_target_suspends_a_blend_of_postures():
    controller = make_controller("stand")
    controller.commands.set_blend([("stand", "squat down", 0.8)])
    controller.targets[0, g1_control.FORWARD] = 0.5
    assert controller.active_command == "1.00 walk"
    controller.targets[:] = np.nan
    assert controller.active_command == "0.80 squat down + 0.20 stand"


def test_arm_command_keeps_the_destination():
    controller = make_controller("wave")
    controller.go_to([3, 0])
    assert controller.say("stop waving") == "walk"
    assert controller.commands.destinations.tolist() == [[3, 0]]


MOTION_SOURCES = {
    "destination": lambda controller: controller.go_to([3, 0]),
    "targets": lambda controller: np.put(controller.targets, [0, 1, 2], [0.5, 0, 0.3]),
    "blend": lambda controller: controller.commands.set_blend([("stand", "walk", 0.7)]),
    "weak blend": lambda controller: controller.commands.set_blend([("stand", "walk", 0.3)]),
    "sequence": lambda controller: controller.say("walk, then jog"),
    "pending step": lambda controller: controller.say("stand, then run"),
}


@pytest.mark.parametrize("source", MOTION_SOURCES)
@pytest.mark.parametrize("command", ["stop", "no, stop", "stop walking"])
def test_stop_ends_every_source_of_motion(source, command):
    controller = make_controller("stand")
    MOTION_SOURCES[source](controller)
    call_controller(controller)
    controller.say(command)
    assert_standing(controller)


@pytest.mark.parametrize("source", MOTION_SOURCES)
def test_irrelevant_negation_changes_nothing(source):
    controller, reference = make_controller("stand"), make_controller("stand")
    for each in (controller, reference):
        MOTION_SOURCES[source](each)
        call_controller(each)
    controller.say("don't jump")
    assert controller.commands.plans == reference.commands.plans
    assert np.array_equal(call_controller(controller), call_controller(reference))


def test_negation_cancels_a_pending_step():
    assert make_controller("walk, then jump, then jog").say("don't jump") == "walk, then jog"


def test_negation_ends_a_blend_that_contains_the_action():
    controller = make_controller("walk")
    controller.commands.set_blend([("walk", "run", 0.3)])
    assert controller.say("don't run") == "walk"


def test_command_to_one_robot_keeps_the_destination_of_another():
    controller = make_controller("stand", "stand")
    controller.go_to([3, 0])
    controller.say("don't jump", "stop")
    assert controller.commands.has_destination.tolist() == [True, False]


def test_blend_is_the_normalized_weighted_sum_of_latents():
    commands = make_controller("stand").commands
    commands.set_blend([("stand", "walk", 0.25), ("", "wave", 0.5)])
    encode = get_shipped_predactor().text_encoder.encode_phrase
    total = 0.75 * encode("stand") + 0.25 * encode("walk") + 0.5 * encode("wave")
    assert_close(commands.get_latents()[0], F.normalize(total, dim=0))


@pytest.mark.parametrize("term", [("", "walk", -0.5), ("run", "walk", np.nan), ("", "fly", 1)])
def test_invalid_blend_is_rejected(term):
    controller = make_controller("stand")
    with pytest.raises(InputError):
        controller.commands.set_blend([("stand", "jog", 0.5), term])
    assert controller.active_command == "stand"


def test_squat_height_is_linear_in_the_blend_weight():
    weights = np.array([0.2, 0.4, 0.45, 0.6, 0.8, 1.0])
    controller = Controller(get_shipped_predactor(), len(weights))
    for plan, weight in zip(controller.commands.plans, weights, strict=True):
        plan.blend = {"stand": -weight, "squat down": weight}
    robots = g1.Robots(len(weights))
    for _ in range(2 * g1_state.CONTROL_RATE):
        robots.step(controller(robots.observe()))
    np.testing.assert_allclose(robots.qpos[:, 2], 0.77 - 0.2 * weights, atol=0.03)


# ---- gamepad.py ----------------------------------------------------------------------------------

CENTERED_AXES = [0, 0, 0, 0, -1, -1]


@pytest.fixture
def set_gamepad_state(monkeypatch):
    """Mock GLFW. Calling the result connects a gamepad with these axes and held buttons."""
    states = {}
    monkeypatch.setattr(gamepad.glfw, "init", lambda: True)
    monkeypatch.setattr(gamepad.glfw, "poll_events", lambda: None)
    monkeypatch.setattr(gamepad.glfw, "get_gamepad_state", states.get)

    def set_state(axes, *held_buttons):
        buttons = [button in held_buttons for button in range(15)]
        states[2] = SimpleNamespace(axes=axes, buttons=buttons)

    return set_state


@pytest.mark.parametrize(
    "axes, targets, gain_fraction",
    [
        ([0.04, -0.07, 0.01, 0, 0, 0], [np.nan] * 4, 1),  # stick noise, and no trigger
        ([-1, -1, 1, 1, 1, -1], [1, 0.3, -1, 0.55], 0),
        ([0, 1, 0, 0, 0.5, -1], [-0.5, 0, 0, np.nan], 0.25),
    ],
)
def test_gamepad_axes_map_to_targets(set_gamepad_state, axes, targets, gain_fraction):
    set_gamepad_state(axes)
    np.testing.assert_equal(gamepad.Gamepad().read(), (targets, gain_fraction, None))


def test_held_gamepad_button_gives_its_caption_once(set_gamepad_state):
    device = gamepad.Gamepad()
    set_gamepad_state(CENTERED_AXES, gamepad.glfw.GAMEPAD_BUTTON_DPAD_RIGHT)
    assert [device.read().caption, device.read().caption] == ["walk", None]


def test_left_bumper_disables_gamepad_guidance(set_gamepad_state):
    set_gamepad_state([0, -1, 0, 0, -1, -1], gamepad.glfw.GAMEPAD_BUTTON_LEFT_BUMPER)
    assert np.isnan(gamepad.Gamepad().read().targets).all()


# ---- web_simulation.py ---------------------------------------------------------------------------


def make_simulation():
    return web_simulation.Simulation(make_controller("stand"), max_force=120, max_torque=30)


def wait_until(condition, timeout=300, interval=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(interval)


def finish_requests(simulation):
    wait_until(lambda: simulation.apply_requests() or not simulation.pending_ids)


def make_robot_fall(simulation):
    simulation.robots.qvel[0, 1] = 9  # m/s sideways
    for _ in range(100):
        simulation.step()
        if simulation.fall_count:
            return


def test_releasing_the_gamepad_stick_stops_the_robot(set_gamepad_state):
    simulation = make_simulation()
    active_commands = []
    for axes in ([0, -1, 0, 0, -1, -1], CENTERED_AXES):
        set_gamepad_state(axes)
        simulation.poll_gamepad()
        simulation.apply_requests()
        active_commands.append(simulation.controller.active_command)
    assert active_commands == ["walk", "stand"]


def test_slowly_parsed_command_does_not_override_a_later_one(monkeypatch):
    simulation = make_simulation()
    loaded = threading.Event()

    def parse_command(command, *_):
        if command == "run":
            loaded.wait(60)
        return [command]

    monkeypatch.setattr(command_parser, "parse_command", parse_command)
    simulation.submit_text("run")
    simulation.submit_text("wave")
    wait_until(lambda: simulation.apply_requests() or simulation.message == "Heard: wave")
    loaded.set()
    finish_requests(simulation)
    assert simulation.controller.active_command == "wave"


def test_stop_is_not_lost_to_a_later_refused_command():
    simulation = make_simulation()
    simulation.controller.say("run")
    simulation.submit_text("stop")
    simulation.submit_text("12345")
    finish_requests(simulation)
    assert simulation.controller.active_command == "stand"


def test_failed_download_is_shown_as_a_message(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("403 Forbidden")

    module = SimpleNamespace(SentenceTransformer=fail_download)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    sentence_encoder.load_sentence_encoder.cache_clear()
    simulation = make_simulation()
    simulation.submit_text("perambulate")
    finish_requests(simulation)
    assert "could not be loaded (403" in simulation.message


@pytest.mark.parametrize("command, has_hint", [("stand", True), ("walk", False)])
def test_blend_message_names_what_it_starts_from(command, has_hint):
    simulation = make_simulation()
    simulation.controller.say(command)
    simulation.submit_blend([("Walk!", "sprint", 0.5), ("unused", "row", 0)])
    finish_requests(simulation)
    assert f'starts from "{command}"' in simulation.message
    assert ('Say "walk" first' in simulation.message) == has_hint


def test_fall_is_still_reported_after_the_automatic_reset():
    simulation = make_simulation()
    make_robot_fall(simulation)
    fall = f"at step {simulation.step_count - 1},"
    for _ in range(2 * g1_state.CONTROL_RATE):
        simulation.step()
    status = web_ui.format_status(simulation)
    assert status["Active command"] == "stand"
    assert fall in status["Message"] and fall in status["Last fall"]


def test_command_to_a_fallen_robot_says_to_press_reset():
    simulation = make_simulation()
    make_robot_fall(simulation)
    simulation.submit_text("wave")
    finish_requests(simulation)
    status = web_ui.format_status(simulation)
    assert "press Reset" in status["Message"]
    assert status["Active command"] == "fallen; told to wave"


def test_mouse_wrench_is_limited():
    simulation = make_simulation()
    wrenches = np.zeros((simulation.robots.model.nbody, 6))
    wrenches[1] = 600, 0, 800, 0, 10, 0
    simulation.step(wrenches)
    np.testing.assert_allclose(simulation.robots.batch.xfrc_applied[0, 1], [72, 0, 96, 0, 10, 0])


# ---- web_ui.py -----------------------------------------------------------------------------------


@pytest.fixture
def web_page():
    """A Page on a server in this process, with no browser."""
    require_extra("mjviser", "web")
    server = require_extra("viser", "web").ViserServer("127.0.0.1", 0, verbose=False)
    yield web_ui.Page(server, make_simulation())
    server.stop()


def test_finished_drag_deselects_its_body(web_page):
    web_page.scene.mouse.pert.select = 5
    web_page.step()
    assert web_page.scene.mouse.pert.select == 0


def test_settings_hold_the_command_in_force_and_the_destination(web_page):
    web_page.controller.go_to([0.25, 0])
    web_page.step()
    settings = web_page.get_settings()
    assert (settings["text"], settings["destination"]) == ("stand", [0.25, 0])


def test_redraw_does_not_undo_an_edit_that_is_not_yet_submitted(web_page):
    web_page.redraw_widgets()
    web_page.guidance_checkbox.value = True
    web_page.redraw_widgets()
    assert web_page.guidance_checkbox.value


def test_web_ui_reports_a_port_in_use():
    require_extra("viser", "web")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "cannot listen" in get_error_message(f"web_ui.py --port {listener.getsockname()[1]}")


@dataclass
class BrowserPage:
    page: object  # playwright's

    def get_field(self, label):
        field = 'self::textarea or self::input[not(@type="hidden")]'
        return self.page.locator(
            f'xpath=//label[normalize-space()="{label}"]/following::*[{field}][1]'
        )

    def wait_for_field(self, label, condition):
        field = self.get_field(label)
        try:
            wait_until(lambda: condition(field.input_value()), interval=0.3)
        except AssertionError:
            pytest.fail(f"{label} is still {field.input_value()!r}")

    def wait_for_text(self, label, pattern):
        self.wait_for_field(label, lambda text: re.fullmatch(pattern, text, re.DOTALL))

    def wait_for_measurement(self, name, low, high):
        pattern = re.compile(rf"{name} (\S+)")
        self.wait_for_field("Measured", lambda text: low < float(pattern.search(text)[1]) < high)

    def enter_text(self, label, text):
        self.get_field(label).fill(text)
        self.get_field(label).press("Enter")

    def toggle_checkbox(self, label):
        self.get_field(label).dispatch_event("click")

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click(force=True)

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).dispatch_event("click")


# Software rendering would take every core, so skip the draw calls and limit the frame rate.
DISABLE_RENDERING_SCRIPT = """
for (const name of ["drawArrays", "drawElements", "drawArraysInstanced", "drawElementsInstanced"])
    WebGL2RenderingContext.prototype[name] = () => {};
window.requestAnimationFrame = callback => setTimeout(() => callback(performance.now()), 300);
"""
WEB_UI_PROGRAM = """
import tqdm, web_ui
web_ui.DRAW_INTERVAL = 50  # or a busy machine's browser falls ever further behind
web_ui.webbrowser.open = lambda url: tqdm.tqdm(leave=False)  # as loading the sentence encoder does
web_ui.main()
"""


@contextmanager
def open_web_ui(**environment):
    """Start web_ui.py with --out run, and open it in Chromium. Ctrl-C must end it cleanly."""
    require_extra("mjviser", "web")
    playwright = require_extra("playwright.sync_api", "dev")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        skip_or_fail_in_ci("no chromium on PATH")
    server = subprocess.Popen(
        [sys.executable, "-c", WEB_UI_PROGRAM, "--port", "0", "--out", "run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
    )
    try:
        url = next(line.split()[1] for line in server.stdout if line.startswith("Open "))
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(
                executable_path=chromium, args=["--disable-background-networking"]
            )
            page = browser.new_page(viewport={"width": 1100, "height": 700})
            page.set_default_timeout(300_000)
            page.add_init_script(DISABLE_RENDERING_SCRIPT)
            page.goto(url)
            yield BrowserPage(page)
            browser.close()
        server.send_signal(signal.SIGINT)
        output, _ = server.communicate(timeout=60)
        assert server.returncode == 0
        assert "leaked semaphore" not in output
    finally:
        server.kill()
        server.wait()


def test_browser_session_drives_the_robot_through_every_tab():
    with open_web_ui() as ui:
        ui.enter_text("Command", "<b>12345</b>")
        ui.wait_for_text("Message", "refused '<b>12345</b>'.*")
        ui.enter_text("Command", "Thanks")
        ui.wait_for_text("Message", "refused 'thanks'.*")

        ui.open_tab("Go to")
        ui.enter_text("X (m)", "1")
        ui.click_button("Set destination")
        ui.wait_for_text("Active command", r"stand \(arrived\)")
        ui.wait_for_text("Destination", r"1.0, 0.0: 0.[0-3] m away")
        ui.open_tab("Text")
        ui.enter_text("Command", "don't jump")
        ui.wait_for_text("Message", "Continuing: stand")

        ui.open_tab("Guide")
        ui.toggle_checkbox("Guidance on")
        ui.wait_for_text("Active command", "walk")
        ui.enter_text("Yaw (rad/s)", "0.7")
        ui.wait_for_measurement("yaw", 0.5, 0.9)
        ui.toggle_checkbox("Guidance on")
        ui.wait_for_text("Active command", "stand")
        ui.wait_for_measurement("forward", -0.05, 0.05)
        ui.enter_text("Height (m)", "0.75")
        ui.wait_for_text("Targets", "height 0.75 m")
        ui.toggle_checkbox("Use the gamepad")
        ui.wait_for_text("Message", "No gamepad.*")

        ui.open_tab("Text")
        ui.click_button("squat down")
        ui.wait_for_measurement("height", 0.5, 0.63)
        ui.wait_for_text("Targets", "none")
        ui.open_tab("Guide")
        assert not ui.get_field("Guidance on").is_checked()

        ui.open_tab("Text")
        ui.click_button("walk")
        ui.wait_for_measurement("forward", 0.45, 0.8)
        ui.open_tab("Blend")
        ui.wait_for_text("Starts from", "walk")
        ui.click_button("Remove row 4")
        ui.enter_text("Weight 2", "0.8")  # from walk to run
        ui.wait_for_measurement("forward", 1.1, 2.6)
        ui.get_field("Weight 3").scroll_into_view_if_needed()
        for label in ("Message", "Active command", "Step"):
            assert 0 < ui.get_field(label).bounding_box()["y"] < 660
    assert json.loads(Path("run/metrics.json").read_text())["falls"] == 0
    settings = json.loads(Path("run/settings.json").read_text())
    assert settings["text"] == "0.80 run + 0.20 walk"
    assert settings["yaw"] == 0.7
    assert settings["blend"][1:] == [["walk", "run", 0.8], ["stand", "squat down", 0]]


def test_stalled_download_blocks_neither_the_page_nor_ctrl_c():
    require_extra("sentence_transformers", "text")
    with socket.create_server(("127.0.0.1", 0)) as hub:  # it accepts, and never responds
        hub.settimeout(300)
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        empty_cache = str(Path.cwd())
        with open_web_ui(HF_ENDPOINT=endpoint, HF_HOME=empty_cache, HF_HUB_CACHE=empty_cache) as ui:
            ui.enter_text("Command", "perambulate")
            ui.wait_for_text("Message", "Parsing.*")
            connection, _ = hub.accept()
            ui.click_button("wave")
            ui.wait_for_text("Active command", "wave")
        connection.close()


# ---- collect.py ----------------------------------------------------------------------------------

UNPUSHED_COLLECTION = collect.CollectionConfig(
    samples_per_motion=3, max_attempts=2, max_push_velocity=0
)


def make_constant_clip(name, frame_count, qpos=g1.STANDING_QPOS):
    return motions.Clip(name, np.tile(qpos, (frame_count, 1)), np.full(frame_count, "stand"))


def make_upside_down_clip():
    return make_constant_clip("upside down", 100, np.r_[0, 0, 0.8, 0, 1, 0, 0, g1.REST])


def collect_into(directory, clips, config=UNPUSHED_COLLECTION):
    return collect.collect_rollouts(teacher.load(), clips, Path(directory), config, seed=0)


@pytest.fixture(scope="session")
def small_collection(tmp_path_factory):
    """The directory, summary and clips of a collection in which two clips of four fail."""
    directory = tmp_path_factory.mktemp("collection")
    clips = motions.generate_clips(2, seconds=3)
    clips += [make_upside_down_clip(), make_constant_clip("short", 50)]
    return directory, collect_into(directory, clips), clips


def test_collection_reports_the_samples_that_failed(small_collection):
    _, summary, _ = small_collection
    assert summary["not_collected"] == {"short": 1, "upside down": 3}
    assert summary["falls"] == 6  # 3 samples, with 2 attempts each


def test_collection_reads_back_memory_mapped_with_its_clips(small_collection):
    directory, _, clips = small_collection
    records, stored_clips = collect.read(directory)
    assert isinstance(records, np.memmap)
    assert records["episode"].tolist() == np.repeat(range(6), 150).tolist()
    assert records["frame"].tolist() == 3 * list(range(300))
    assert [clip.name for clip in stored_clips] == [clip.name for clip in clips]
    assert np.array_equal(stored_clips[1].qpos, clips[1].qpos)


def test_collection_executes_correlated_noise_and_labels_without_it(small_collection):
    records, _ = collect.read(small_collection[0])
    executed = records["observation"][1:150, g1_state.LAST_ACTION].astype(float)
    noise = executed - records["action"][:149]
    assert 0.01 < noise.std() < 0.2
    assert 0.4 < np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1] < 0.6


def test_standard_mode_simulates_only_the_episodes_that_total_frames_needs(monkeypatch):
    batch_sizes = []
    simulate_episodes = collect.simulate_episodes

    def count_episodes(teacher, library, requests, *arguments):
        batch_sizes.append(len(requests))
        return simulate_episodes(teacher, library, requests, *arguments)

    monkeypatch.setattr(collect, "simulate_episodes", count_episodes)
    config = replace(UNPUSHED_COLLECTION, mode="standard", total_frames=250, max_attempts=20)
    summary = collect_into("data", motions.generate_clips(2, seconds=3), config)
    assert summary["frames"] == 300
    assert batch_sizes == [3]


def test_collection_fails_if_a_custom_clip_has_no_episode():
    clips = [make_constant_clip("still", 100), replace(make_upside_down_clip(), is_custom=True)]
    with pytest.raises(InputError, match="no episode was collected of upside down"):
        collect_into("data", clips, replace(UNPUSHED_COLLECTION, max_attempts=1))
    assert not Path("data/meta.json").exists()


def test_truncated_collection_is_rejected(small_collection):
    small_collection[0].copy("data")
    Path("data/frames.bin").write_bytes(b"cut")
    assert "data: not a complete data set" in get_error_message("predactor_mini.py --data data")


@pytest.mark.parametrize(
    "options, fields",
    [
        ("--samples-per-motion 2", {"samples_per_motion": 2}),
        ("--mode standard --total-frames 700", {"mode": "standard", "total_frames": 700}),
        ("--min-episode-length 60", {"min_episode_length": 60}),
        ("--noise 0 --push 1.5", {"max_noise_std": 0, "max_push_velocity": 1.5}),
    ],
)
def test_collect_options_reach_the_config(options, fields, monkeypatch):
    configs = []

    def record_config(teacher, clips, directory, config, seed):
        configs.append(config)
        return {}

    monkeypatch.setattr(motions, "make_training_clips", lambda *_: [])
    monkeypatch.setattr(collect, "collect_rollouts", record_config)
    run_script(f"collect.py {options}")
    assert configs == [collect.CollectionConfig(**fields)]


@pytest.mark.parametrize("option", ["--noise=-1", "--push=nan", "--push=inf"])
def test_collect_rejects_invalid_perturbations(option):
    assert f"{option.split('=')[0]} must be finite" in get_error_message(
        f"collect.py --smoke {option}"
    )


# ---- predactor_data.py ---------------------------------------------------------------------------


def parse_predactor_options(options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["predactor_mini.py", *options.split()])
        return predactor_data.parse_options("")


def test_pushes_show_in_the_estimated_states_and_never_in_the_planned_ones():
    config = collect.CollectionConfig(samples_per_motion=20)
    collect_into("data", [make_constant_clip("still", 150)], config)
    dataset = predactor_data.RolloutDataset(Path("data"), motion_clip.load())
    _, _, states, *_ = predactor_data.BatchSampler(dataset, predactor_mini.Config()).sample_batch(
        256
    )
    speeds = states[..., :2].norm(dim=2)
    assert speeds[:, :4].max() > 0.5
    assert speeds[:, 4:].max() == 0


def test_batch_actions_are_consecutive_records_of_one_episode(small_collection):
    dataset = predactor_data.RolloutDataset(small_collection[0], motion_clip.load())
    dataset.records = np.array(dataset.records)
    dataset.records["action"][:, 0] = dataset.records["episode"]
    dataset.records["action"][:, 1] = dataset.records["frame"]
    sampler = predactor_data.BatchSampler(dataset, predactor_mini.Config())
    _, _, _, actions, *_ = sampler.sample_batch(256)
    assert (actions[..., :2].diff(dim=1) == torch.tensor([0, 1])).all()


@pytest.mark.parametrize("conditional, expected_fraction", [(True, 0.15), (False, 1)])
def test_batches_drop_the_text(conditional, expected_fraction, small_collection):
    dataset = predactor_data.RolloutDataset(small_collection[0], motion_clip.load())
    sampler = predactor_data.BatchSampler(dataset, predactor_mini.Config(conditional=conditional))
    _, text, *_ = sampler.sample_batch(1000)
    assert (text == 0).all(1).float().mean() == pytest.approx(expected_fraction, abs=0.04)


def test_dagger_student_acts_in_long_bursts_only_in_steady_motions(small_collection):
    def make_controller(env_count, seed):
        controller = predactor_mini.Controller(predactor_mini.load(), env_count, seed)
        states = torch.zeros(env_count, 20, g1_state.STATE_DIM)
        controller.policy.sample = lambda *_: (torch.ones(env_count, 29), states)
        return controller

    dataset = predactor_data.RolloutDataset(small_collection[0], motion_clip.load())
    dataset.library.captions = np.array(["walk", "jump up"])
    student = predactor_data.BurstStudent(dataset, make_controller, seed=0)
    observation = g1.Robots(3).observe()
    frames = np.array([0, 0, 1])  # the first environment always gets short bursts
    actions = [student(step, observation, frames, np.zeros((3, 29))) for step in range(75)]
    assert np.sum(actions, axis=0)[:, 0].tolist() == [36, 60, 36]


def test_dagger_uses_the_teacher_that_collected():
    collector = teacher.load()
    collector.critic[0].bias.data += 1
    clips = [make_constant_clip("still", 100)]
    collect.collect_rollouts(collector, clips, Path("data"), UNPUSHED_COLLECTION, seed=0)
    args = parse_predactor_options("--data data")
    dataset = predactor_data.load_or_collect(args, Path(), motion_clip.load())
    assert_close(dataset.teacher.critic[0].bias, collector.critic[0].bias)


def test_dagger_without_a_teacher_is_rejected(small_collection):
    small_collection[0].copy("data")
    Path("data/teacher.pt").unlink()
    message = get_error_message("predactor_mini.py --data data --dagger 1")
    assert "--dagger needs --teacher" in message


@pytest.mark.parametrize(
    "options, world_size, expected_round_count",
    [
        ("", 1, 4),
        ("--data with_teacher", 1, 4),
        ("--data without_teacher --teacher teacher", 1, 4),
        ("--data without_teacher", 1, 0),
        ("--dagger 0", 1, 0),
        ("--data with_teacher", 2, 0),
    ],
)
def test_dagger_is_the_default_wherever_it_can_run(
    options, world_size, expected_round_count, monkeypatch
):
    Path("with_teacher").mkdir()
    Path("with_teacher/teacher.pt").touch()
    monkeypatch.setattr(runs, "WORLD_SIZE", world_size)
    assert parse_predactor_options(options).dagger == expected_round_count


def test_custom_motion_passes_through_every_training_stage(monkeypatch):
    write_motion_files()
    monkeypatch.setattr(motions, "generate_clips", partial(motions.generate_clips, seconds=2.5))
    options = "--motions clips/isaac.npz --caption wave --smoke"
    assert run_script(f"teacher.py {options} --out teacher")["isaac.npz"]["tracked"] == 1
    run_script(f"collect.py {options} --teacher teacher/checkpoint.pt --out data")
    run_script(f"motion_clip.py {options} --out encoder")
    options = "--data data --encoder encoder/checkpoint.pt --init predactor --dagger 1"
    run_script(f"predactor_mini.py {options} --smoke --steps 4 --out policy")

    policy = predactor_mini.load("policy/weights.pt")
    last_round = predactor_mini.load("policy/dagger-1/weights.pt")
    assert torch.equal(policy.action_out_proj.weight, last_round.action_out_proj.weight)
    expected = motion_clip.load("encoder/checkpoint.pt").text_encoder.encode_phrase("wave")
    assert_close(policy.text_encoder.encode_phrase("wave"), expected, atol=1e-3)
    monkeypatch.setattr(g1_rollout, "FRAME_INTERVAL", 25)
    command = "sim_eval.py g1 --text wave --seconds 1 --checkpoint policy/checkpoint.pt --out video"
    assert not run_script(command)["fell"]


# ---- g1_skills.py --------------------------------------------------------------------------------


class MidpointRng:
    """Makes synthesize_motion() use the middle of every range."""

    uniform = None

    def random(self):
        return 1

    def integers(self, low, high):
        return low


@pytest.mark.parametrize("caption", [*LEG_CAPTIONS, *ARM_CAPTIONS, "jog and wave both hands"])
def test_reference_motion_is_classified_as_its_caption(caption):
    captions = np.repeat(["stand", caption], [25, 250])
    qpos = motion_synthesis.synthesize_motion(captions, MidpointRng())
    robots = g1.Robots(150)  # one for each frame
    robots.reset(np.arange(150), qpos[125:], g1_model.compute_qvel(qpos)[125:])
    assert g1_skills.classify_motion(robots.get_state(), robots.get_foot_clearance()) == caption


def test_reference_kick_straightens_the_knee_and_steps_with_the_other_foot():
    captions = np.repeat(["stand", "kick"], [25, 130])
    qpos = motion_synthesis.synthesize_motion(captions, np.random.default_rng(0))
    body_positions, _ = g1_model.compute_forward_kinematics(qpos)
    left, right = body_positions[:, g1_state.FEET, 2].T - g1_state.SOLE_OFFSET
    assert np.degrees(qpos[right > 0.25, 7 + g1_state.KNEES[1]]).min() < 20
    assert g1_skills.count_swings(left, 0.04) == g1_skills.count_swings(right, 0.25) == 4


@pytest.mark.parametrize("peak, expected_count", [(0.07, 0), (0.08, 4), (0.3, 4)])
def test_swings_below_the_amplitude_are_not_counted(peak, expected_count):
    two_cycles = peak * np.sin(np.linspace(-np.pi / 2, 3.5 * np.pi, 101))
    assert g1_skills.count_swings(two_cycles, amplitude=0.15) == expected_count


# ---- g1_rollout.py, g1_eval.py -------------------------------------------------------------------


@pytest.fixture
def sim_to_real_evaluator():
    """The shipped policy in another model, with delay, sensor noise and no base velocity."""
    model = g1_model.read_model(write_unitree_style_model())
    config = g1.SimToRealConfig(model, delay=1, noise_scale=1, measures_base_velocity=False)
    return Evaluator(predactor_mini.load(), run_count=1, seed=11, sim_to_real=config)


def test_shipped_predactor_performs_every_skill(sim_to_real_evaluator):
    pairings = ["walk and wave left hand", "squat down and raise both hands"]
    captions = LEG_CAPTIONS + ARM_CAPTIONS + pairings
    callback = make_command_callback(captions)
    trajectory = sim_to_real_evaluator.run_rollout(len(captions), callback, 5)
    assert trajectory.classify_motions() == captions


def test_shipped_predactor_tracks_its_targets(sim_to_real_evaluator):
    metrics = g1_eval.evaluate_guidance(replace(sim_to_real_evaluator, run_count=8))
    assert metrics["velocity_error"] < 0.08
    assert metrics["yaw_rate_error"] < 0.12
    assert metrics["height_error"] < 0.01


def test_shipped_predactor_reaches_destinations(sim_to_real_evaluator):
    assert g1_eval.evaluate_destinations(sim_to_real_evaluator)["destination_success"] == 1


def test_shipped_predactor_has_a_straight_kick_and_a_jog_with_flight():
    evaluator = Evaluator(predactor_mini.load(), seed=11)
    trajectory = evaluator.run_rollout(2, make_command_callback(["kick", "jog"]), 4)
    kick, jog = trajectory.foot_clearance[EVALUATION_WINDOW].swapaxes(0, 1)
    knee_angle = trajectory.qpos[EVALUATION_WINDOW, 0, 7 + g1_state.KNEES[1]]
    assert np.degrees(knee_angle[kick[:, 1] > 0.25].min()) < 25
    assert (jog.min(1) > 0.005).mean() > 0.07


def test_walk_with_lifted_arms_keeps_its_default_speed_unless_a_target_is_set():
    evaluator = Evaluator(predactor_mini.load(), seed=11)
    targets = np.full((2, 4), np.nan)
    targets[1, 0] = 0.2
    trajectory = evaluator.run_rollout(2, make_command_callback(["walk and wave"], targets), 5)
    speeds = trajectory.states[EVALUATION_WINDOW, :, g1_state.FORWARD_VELOCITY].mean(0)
    np.testing.assert_allclose(speeds, [0.6, 0.2], atol=0.08)


def test_obstacle_cost_steers_around_a_post():
    metrics = g1_eval.evaluate_obstacle(Evaluator(predactor_mini.load(), run_count=2, seed=11))
    assert metrics["obstacle_distance_without_cost"] < 0.35
    assert metrics["obstacle_distance"] > 0.45


def test_arrival_needs_a_robot_that_is_near_stopped_and_upright():
    qpos = np.zeros((100, 4, 36))  # arrived, too far, still moving, fallen
    qpos[:, 1, 0] = 0.4
    qpos[:, 2, 0] = np.linspace(-0.2, 0, 100)
    fallen = np.tile([False, False, False, True], (100, 1))
    arrivals = g1_eval.check_arrivals(Trajectory(None, None, qpos, fallen), np.zeros((4, 2)))
    assert arrivals.tolist() == [True, False, False, False]


def test_push_trial_counts_falls_by_push_velocity(monkeypatch):
    monkeypatch.setattr(g1_eval, "PUSH_VELOCITIES", [0.5, 9.0])
    metrics = g1_eval.evaluate_pushes(Evaluator(predactor_mini.load(), run_count=1, seed=11))
    assert metrics == {"push_survival": {"0.5": 1, "9.0": 0}}


def test_paraphrase_trial_scores_motions_and_refusals(monkeypatch):
    cases = {
        "right": {"take a stroll": "walk", "don't run": "stand", "12345": "refused"},
        "wrong": {"walk": "jog", "stand": "refused", "67890": "walk"},
    }
    monkeypatch.setattr(command_parser, "load_evaluation_commands", lambda: cases)
    metrics = g1_eval.evaluate_paraphrases(Evaluator(predactor_mini.load(), seed=11))
    assert metrics == {"sentence_success": {"right": 1, "wrong": 0}}


def test_trial_has_the_same_seed_alone_and_after_another(monkeypatch):
    for name in ("skills", "pushes"):
        monkeypatch.setitem(g1_eval.TRIALS, name, lambda evaluator: {"x": evaluator.rng.random()})
    evaluator = Evaluator(policy=None, seed=7)
    expected = {"x": np.random.default_rng([7, 3, 5]).random()}  # that of the published results
    assert g1_eval.run_trials(evaluator, ["pushes"]) == expected
    assert g1_eval.run_trials(evaluator, ["skills", "pushes"]) == expected


# ---- sim_eval.py, tabletop_eval.py ---------------------------------------------------------------


def test_g1_gif_follows_a_sequence_and_saves_an_importable_motion(monkeypatch):
    captions = []
    render_frame = g1_rollout.render_frame

    def record_caption(qpos, caption, *lines):
        captions.append(caption)
        return render_frame(qpos, caption, *lines)

    monkeypatch.setattr(g1_rollout, "render_frame", record_caption)
    monkeypatch.setattr(g1_rollout, "FRAME_INTERVAL", 30)
    command = "sim_eval.py g1 --text 'squat, then wave' --push 0.2 --seconds 1 --out video"
    assert not run_script(command)["fell"]
    assert sorted(captions) == ['"squat down"', '"stand"', '"wave"\npushed at 0.2 m/s']
    assert Image.open("video/g1.gif").n_frames == 3
    assert len(motion_files.read_motion(Path("video/motion.npz")).qpos) == 75


def test_g1_gif_of_a_command_that_changes_nothing_stands(monkeypatch):
    monkeypatch.setattr(g1_rollout, "FRAME_INTERVAL", 100)
    metrics = run_script("""sim_eval.py g1 --text "don't jump" --seconds 1 --out video""")
    assert abs(metrics["last_2_s"]["forward"]) < 0.05


def test_model_option_says_that_it_replaces_the_integrator(monkeypatch):
    monkeypatch.setattr(g1_eval, "DEFAULT_TRIALS", [])
    metrics = run_script(f"sim_eval.py g1 --model {write_unitree_style_model()} --out run")
    assert any("implicitfast" in warning for warning in metrics["warnings"])


@pytest.mark.parametrize(
    "options, expected",
    [
        ("g1 --noise 11", "--noise must be 0 to 10, got 11"),
        ("g1 --push 11", "--push must be 0 to 10 m/s, got 11"),
        ("g1 --text walk --seconds 121", "--seconds must be at most 120, got 121"),
        ("g1 --destination 1 1 --velocity 0.5 0 0", "--velocity would have no effect"),
        ("g1 --checkpoint pi0", "contains a Pi0 model; expected a PredActor"),
        ("tabletop --checkpoint pi0", "2 action dimensions; the tabletop has 1 and 4"),
    ],
)
def test_sim_eval_rejects_invalid_options(options, expected):
    assert expected in get_error_message(f"sim_eval.py {options}")


def test_rtc_reduces_the_jump_between_late_chunks_of_the_shipped_pi05():
    naive = tabletop_eval.run_episodes("pi05", 8, seed=11, delay=4)
    guided = tabletop_eval.run_episodes("pi05", 8, seed=11, delay=4, rtc=True)
    assert min(naive["success"], guided["success"]) >= 0.75
    assert guided["jump_mm"] < 0.75 * naive["jump_mm"]


# ---- export_onnx.py, onnx_signatures.py, onnx_graph.py -------------------------------------------

EXPORTED_NAMES = ["pi0", "pi05", "delta_idm", "predactor", "actpred"]
FIXED_BATCH_PREDACTOR = "predactor --fixed-batch"


@pytest.fixture(scope="session")
def get_export(tmp_path_factory):
    """A function from the arguments of export_onnx.py to its file. Each is exported once."""
    require_extra("onnxscript", "onnx")

    @cache
    def run_export(arguments):
        directory = tmp_path_factory.mktemp("export")
        run_script(f"export_onnx.py {arguments} --out {directory.as_posix()}")
        return directory / "model.onnx"

    return run_export


def open_session(path):
    return require_extra("onnxruntime", "onnx").InferenceSession(path)


def read_export_metadata(path):
    return json.loads(open_session(path).get_modelmeta().custom_metadata_map["robot_minis"])


def make_session_inputs(session, batch_size):
    """Random arrays for the graph's own declared inputs, independent of the exporter's examples."""
    rng = np.random.default_rng(batch_size)
    lengths = {"batch": batch_size, "height": 70, "width": 50, "words": 5}
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["robot_minis"])
    inputs = {}
    for tensor in session.get_inputs():
        shape = [lengths.get(axis, axis) for axis in metadata["inputs"][tensor.name]["shape"]]
        if tensor.type == "tensor(uint8)":
            inputs[tensor.name] = rng.integers(256, size=shape, dtype=np.uint8)
        elif tensor.type == "tensor(int64)":
            inputs[tensor.name] = np.tril(rng.integers(1, 5, shape), k=1)  # padded unevenly
        else:
            inputs[tensor.name] = 0.3 * rng.random(shape, np.float32)
    return inputs


def assert_outputs_match_torch(outputs, model, inputs):
    with torch.no_grad():
        expected = model.sample(*map(torch.from_numpy, inputs.values()))
    expected = expected if isinstance(expected, tuple) else [expected]
    for output, tensor in zip(outputs, expected, strict=True):
        assert_close(torch.from_numpy(output), tensor, atol=1e-4 * tensor.abs().max().item())


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_export_matches_torch(name, batch_size, get_export):
    session = open_session(get_export(name))
    inputs = make_session_inputs(session, batch_size)
    assert_outputs_match_torch(session.run(None, inputs), export_onnx.load_any_model(name), inputs)


OLD_ONNXRUNTIME_SCRIPT = """
import sys, numpy as np, onnxruntime
assert onnxruntime.__version__.startswith("1.22"), onnxruntime.__version__
session = onnxruntime.InferenceSession(sys.argv[1])
np.savez("outputs.npz", *session.run(None, dict(np.load("inputs.npz"))))
"""


@pytest.mark.parametrize("arguments", [*EXPORTED_NAMES, FIXED_BATCH_PREDACTOR])
def test_export_matches_torch_in_the_onnxruntime_that_unitree_pins(arguments, get_export):
    if not (package_directory := os.getenv("OLD_ONNXRUNTIME")):
        skip_or_fail_in_ci("needs OLD_ONNXRUNTIME, a directory with onnxruntime 1.22")
    path = get_export(arguments)
    inputs = make_session_inputs(open_session(path), 1)
    np.savez("inputs.npz", **inputs)
    command = ["/usr/bin/python3", "-c", OLD_ONNXRUNTIME_SCRIPT, path]
    subprocess.run(command, env={"PYTHONPATH": package_directory}, check=True)
    model = export_onnx.load_any_model(arguments.split()[0])
    assert_outputs_match_torch(np.load("outputs.npz").values(), model, inputs)


@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_export_is_valid_onnx_without_local_paths(name, get_export):
    require_extra("onnx", "onnx").checker.check_model(get_export(name))
    assert str(ROOT).encode() not in get_export(name).read_bytes()


def test_export_of_pi0_has_one_loop_for_all_euler_steps(get_export):
    graph = require_extra("onnx", "onnx").load(get_export("pi0")).graph
    (loop,) = [node for node in graph.node if node.op_type == "Loop"]
    step_nodes = loop.attribute[0].g.node
    assert [node.op_type for node in step_nodes].count("Softmax") == pi0_mini.load().config.depth


def test_export_of_pi0_tiles_its_pixel_statistics(get_export):
    graph = require_extra("onnx", "onnx").load(get_export("pi0")).graph
    shapes = [tensor.dims for tensor in graph.initializer if "pixel" in tensor.name]
    assert shapes == [[64, 3], [64, 3]]


def test_euler_steps_option_changes_the_exported_sampler():
    require_extra("onnxscript", "onnx")
    model = build_arm_model().eval()
    checkpoint.save_checkpoint("weights.pt", model)
    run_script("export_onnx.py weights.pt --euler-steps 12 --out run")
    session = open_session("run/model.onnx")
    inputs = make_session_inputs(session, 3)
    inputs["tokens"] = inputs["tokens"].clip(max=1)
    model.config = replace(model.config, num_inference_steps=12)
    assert_outputs_match_torch(session.run(None, inputs), model, inputs)


@pytest.mark.parametrize("weight_error", [0.01, np.nan])
def test_export_that_differs_from_torch_is_not_written(weight_error, get_export, monkeypatch):
    content = get_export("pi0").read_bytes()
    monkeypatch.setattr(export_onnx, "trace_model", lambda *_: content)
    model = pi0_mini.load("pi0")
    model.action_out_proj.bias.data += weight_error
    with pytest.raises(FloatingPointError, match="differs from torch"):
        export_onnx.export_model(model, Path("model.onnx"))
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("model.onnx", "model.onnx: is an ONNX file"),
        ("teacher", "teacher: contains a Teacher model"),
        ("actpred --euler-steps 2", "--euler-steps would have no effect"),
    ],
)
def test_export_rejects_invalid_arguments(arguments, expected):
    assert expected in get_error_message(f"export_onnx.py {arguments}")


@pytest.mark.parametrize(
    "cameras, reference", [(("top",), "previous"), ((), "state"), (("top",), "none")]
)
def test_policy_acts_the_same_from_an_export(cameras, reference):
    require_extra("onnxscript", "onnx")
    # The second joint is a servo near position 3000, with a scale near float32's resolution.
    offset = np.float32([0, 3000])
    episodes = [(states + offset, actions + offset) for states, actions in record_arm_episodes()]
    model = build_arm_model(episodes, reference, cameras=cameras).eval()
    model.action_normalizer.scale[1] = 1e-3
    model.metadata = replace(model.metadata, temperature=0)  # each runtime has its own noise
    export_onnx.export_model(model, Path("model.onnx"))

    original = Policy(model, replan=2)
    exported = Policy("model.onnx", replan=2)
    assert exported.metadata.limits == model.metadata.limits is not None
    expected_about = json.loads(json.dumps(original.about))
    assert read_export_metadata("model.onnx")["data"] == expected_about
    assert json.loads(json.dumps(exported.about)) == expected_about
    observation = {"top": np.full((32, 32, 3), 9, np.uint8), "state": offset, "task": "lift"}
    for _ in range(3):
        expected = original.select_action(observation)
        np.testing.assert_allclose(exported.select_action(observation), expected, 1e-6, 1e-4)


def test_exported_pi05_moves_cubes(get_export):
    assert tabletop_eval.run_episodes(get_export("pi05"), 4, seed=11)["success"] >= 0.75


def test_fixed_batch_predactor_has_no_dynamic_axis(get_export):
    session = open_session(get_export(FIXED_BATCH_PREDACTOR))
    shapes = [tensor.shape for tensor in session.get_inputs() + session.get_outputs()]
    input_shapes = [[1, 4, 96], [1, 512], [1, 20, 217], [1], [1, 4], [1, 4]]
    assert shapes == [*input_shapes, [1, 29], [1, 20, 188]]


def test_exported_g1_gains_and_pose_are_those_of_the_simulation(get_export):
    robot = read_export_metadata(get_export("predactor"))["robot"]
    robots = g1.Robots(1)
    model = robots.model
    assert robot["joint_names"] == [model.joint(index).name for index in model.actuator_trnid[:, 0]]
    np.testing.assert_allclose(robot["kp"], model.actuator_gainprm[:, 0])
    np.testing.assert_allclose(robot["kd"], -model.actuator_biasprm[:, 2])
    assert robot["default_base_height"] == robots.qpos[0, 2]
    assert robot["control_rate"] == 50
    robots.step(np.ones((1, 29)))
    expected_targets = np.add(robot["default_joint_angles"], robot["action_scale"])
    np.testing.assert_allclose(robots.batch.ctrl[0], expected_targets)


def test_exported_g1_observation_layout_is_that_of_the_simulation(get_export):
    layout = read_export_metadata(get_export("predactor"))["robot"]["observation"]
    robots = g1.Robots(1)
    robots.reset(
        [0], g1.STANDING_QPOS + 0.2 * (np.arange(36) >= 7), np.repeat([1, 2, 3], [3, 3, 29])
    )
    terms = {
        "joint_angles": np.full(29, 0.2),
        "joint_velocities": np.full(29, 3),
        "projected_gravity": [0, 0, -1],
        "base_linear_velocity": [1, 1, 1],
        "base_angular_velocity": [2, 2, 2],
        "last_action": np.full(29, 0.5),
    }
    assert [term["size"] for term in layout] == [len(terms[term["name"]]) for term in layout]
    expected = np.concatenate([terms[term["name"]] for term in layout])
    np.testing.assert_allclose(robots.observe()[0], expected, atol=1e-6)


def run_onnx_doc_snippet(index, result):
    """Run a snippet of docs/onnx.md where torch and our files cannot be imported."""
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text("utf-8"), re.S)
    blocked = ["torch", *(path.stem for path in ROOT.glob("*.py"))]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n{snippets[index]}"
    subprocess.run([sys.executable, "-I", "-c", f"{code}np.save('result', {result})"], check=True)
    return np.load("result.npy")


def test_documented_onnx_snippet_predicts_a_lane_change(get_export):
    Path("runs").mkdir()
    get_export("pi0").parent.copy("runs/pi0")
    path = run_onnx_doc_snippet(0, "path")
    assert path.shape == (16, 2)
    assert path[-1, 0] > 10
    assert path[-1, 1] > 1  # to the left


def test_documented_deployment_loop_walks_without_this_project(get_export):
    Path("runs").mkdir()
    get_export(FIXED_BATCH_PREDACTOR).parent.copy("runs/g1")
    write_unitree_style_model()
    x, y, height = run_onnx_doc_snippet(1, "data.qpos[:3]")
    assert 5 < x < 6.5  # 10 s at 0.6 m/s
    assert abs(y) < 0.7
    assert height > 0.7


# ---- onnx_runner.py, predactor_onnx.py -----------------------------------------------------------


@pytest.mark.parametrize("arguments", ["predactor", FIXED_BATCH_PREDACTOR])
def test_controller_acts_the_same_from_an_export(arguments, get_export):
    observation = g1.Robots(2).observe()
    actions = []
    for name in ("predactor", get_export(arguments)):
        controller = predactor_mini.Controller(predactor_onnx.load_policy(name), env_count=2)
        controller.say("jog", "walk and wave")
        actions.append([controller(observation) for _ in range(3)])
    np.testing.assert_allclose(*actions, atol=1e-3)


def test_exported_predactor_jogs_in_sim_eval(get_export, monkeypatch):
    monkeypatch.setattr(g1_rollout, "FRAME_INTERVAL", 250)
    options = f"--checkpoint {get_export('predactor').as_posix()} --text jog --seconds 4"
    metrics = run_script(f"sim_eval.py g1 {options} --out video")
    assert not metrics["fell"]
    assert 1 < metrics["last_2_s"]["forward"] < 1.8


def test_exported_predactor_rejects_a_custom_cost(get_export):
    controller = predactor_mini.Controller(predactor_onnx.load_policy(get_export("predactor")))
    controller.cost = lambda states: states.sum((1, 2))
    with pytest.raises(InputError, match="cost needs gradients"):
        controller(g1.Robots(1).observe())


def test_export_of_another_model_class_is_rejected(get_export):
    with pytest.raises(InputError, match="contains a Pi0 model; expected a PredActor"):
        predactor_onnx.load_policy(get_export("pi0"))


@pytest.mark.parametrize(
    "properties, expected",
    [
        ({}, "not a model from export_onnx.py"),
        ({"robot_minis": "{"}, "invalid JSON"),
        ({"robot_minis": "[]"}, "not a JSON object"),
        ({"robot_minis": '{"format": 3}'}, "has no 'metadata'"),
        ({"robot_minis": '{"format": 4}'}, "has format 4.*upgrade"),
    ],
)
def test_export_with_invalid_metadata_is_rejected(properties, expected, get_export):
    onnx = require_extra("onnx", "onnx")
    model = onnx.load(get_export("actpred"))
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, "model.onnx")
    with pytest.raises(InputError, match=f"model.onnx: .*{expected}"):
        onnx_runner.OnnxModel("model.onnx")


def test_file_that_is_not_onnx_is_rejected():
    require_extra("onnxruntime", "onnx")
    Path("model.onnx").write_text("text")
    message = get_error_message("sim_eval.py g1 --checkpoint model.onnx")
    assert "model.onnx: not a model from export_onnx.py" in message


def test_export_metadata_of_format_2_gets_the_current_names():
    sizes = {"variant": "pi0", "state_size": 3, "action_size": 2}
    content = {
        "format": 2,
        "model": "Pi0",
        "config": sizes | {"horizon": 8, "unseen_size": 2, "keypoints": 32, "features": 15},
        "data": {
            "cameras": [],
            "state_keys": ["observation.state"],
            "state_names": ["pan", "lift"],
            "action_names": ["lift", "grip"],
            "rate": 10,
            "positions": [1, -1],
            "path": False,
            "offsets": "previous",
        },
        "inputs": {"state": {"shape": ["batch", 5], "meaning": ""}},
        "outputs": {},
    }
    metadata = onnx_runner.parse_metadata(json.dumps(content))
    assert metadata.config == sizes | {"action_horizon": 8, "gelu_approximation": "tanh"}
    assert metadata.dataset.features.position_targets == (1, None)
    assert metadata.action_transform.input_dim == 5


# ---- synthetic.py --------------------------------------------------------------------------------


def test_road_scenes_depend_only_on_the_seed():
    first, repeated, other = (synthetic.generate_roads(8, seed) for seed in (5, 5, 6))
    assert all(map(np.array_equal, first, repeated, strict=True))
    assert not np.array_equal(first.images, other.images)


def test_both_modes_of_a_fork_pass_the_obstacle_and_their_mean_collides():
    future = synthetic.generate_forks(20, 0).future
    assert np.array_equal(synthetic.classify_passing_side(future), np.sign(future[:, -1, 1]))
    assert not synthetic.classify_passing_side(future * (1, 0)).any()


# ---- mt_parser.py --------------------------------------------------------------------------------

MT_SCRIPT = """@Servo
name max min;
s1 -90 -;
s2 - 10;
@
@Action
s1.A s2.A spk.delay;
45 - 200;
- -90 20.5;
@
"""
MT_SCRIPT_ROWS = [[45, 0, 200], [45, -90, 20.5]]
MT_SCRIPT_VARIANTS = {
    "plain": MT_SCRIPT.encode(),
    "windows": MT_SCRIPT.replace("\n", "\r\n\r\n").replace(" ", "\t").encode("utf-8-sig"),
    "carriage returns": MT_SCRIPT.replace("\n", "\r").encode(),
    "comments": ("# 在 @Action 中\u2028x\0\n" + MT_SCRIPT.replace(";", "; # 站 @")).encode(),
    "gbk comment": ("# 行动矩阵\n" + MT_SCRIPT).encode("gbk"),
    "no final semicolon": MT_SCRIPT.replace("20.5;", "20.5").strip().encode(),
    "other case": MT_SCRIPT.replace("@Action", "@action").replace("max", "MAX").encode(),
    "two rows on a line": MT_SCRIPT.replace("200;\n", "200; ").encode(),
    "inline header": MT_SCRIPT.replace("@Action\n", "@Action ").replace("5;\n@", "5; @").encode(),
    "block after @": MT_SCRIPT.replace("20.5;\n@", "20.5; @; @I2C name; bus; @").encode(),
    "title": ("my nod, take 2\n2026\n- - - -\n" + MT_SCRIPT).encode(),
    "short servo rows": MT_SCRIPT.replace("s1 -90 -;", "s1 -90;\ns9;").encode(),
}


@pytest.fixture(params=MT_SCRIPT_VARIANTS)
def mt_variant_path(request, tmp_path):
    path = tmp_path / "脚本 1.MT"
    path.write_bytes(MT_SCRIPT_VARIANTS[request.param])
    return path


def test_mt_variant_gives_the_same_matrix(mt_variant_path, capsys):
    run_script(f"mt_parser.py '{mt_variant_path}' --json")
    expected = {"columns": ["s1.A", "s2.A", "spk.delay"], "rows": MT_SCRIPT_ROWS}
    assert json.loads(capsys.readouterr().out) == expected


def test_mt_variant_gives_the_same_limits(mt_variant_path):
    limits = mt_parser.limits(mt_parser.read(mt_variant_path))
    assert limits.tolist() == [[0, 10, 20.5], [90, 90, 200]]


def test_append_rows_keeps_every_byte_of_an_mt_variant(mt_variant_path):
    content = mt_variant_path.read_bytes()
    extended = mt_parser.append_rows(content, mt_parser.read(mt_variant_path), np.ones((1, 3)))
    Path("extended.mt").write_bytes(extended)
    assert mt_parser.read("extended.mt").rows.tolist() == [*MT_SCRIPT_ROWS, [1, 1, 1]]
    new_row = re.search(rb" *1 +1 +1;\r?\n", extended)
    before, after = extended[: new_row.start()], extended[new_row.end() :]
    assert content in (before + after, before.removesuffix(b"\n") + after)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("45 - 200", "45 200", "line 8: 2 cells, but the header has 3"),
        ("200", "soon", "line 8: 'soon' is not"),
        ("200", "NaN", "line 8: 'NaN' is not"),
        ("200", "1e39", "line 8: '1e39' is not"),
        ("20.5", "20,5", "line 9: '20,5' is not"),
        ("s2.A", "s1.A", "line 7: the column s1.A is repeated"),
        ("spk.delay;", "spk.delay；", "line 7: 'spk.delay；': separate columns"),
        ("s1.A s2.A spk.delay", "1e1 2 3", "line 7: @Action must start with a header"),
        ("20.5;\n@", "20.5;", "line 9: @Action from line 6 is not closed"),
        ("10;\n@", "10;", "line 5: @Servo from line 1 is not closed"),
        ("@Action", "@Other", "line 10: found no @Action"),
        ("@Servo", "@Action\na;\n@\n@Servo", "line 9: a second @Action"),
        ("20.5;\n@", "20.5;\n@\n1 2 3;", "line 11: '1' is outside"),
        ("20.5;\n@", "20.5;\n@\n-30 - 20.5;", "line 11: '-30' is outside"),
    ],
)
def test_invalid_mt_script_error_names_the_line_and_cause(old, new, message):
    with pytest.raises(mt_parser.ScriptError, match=f"bad.mt {message}"):
        mt_parser.parse_script(MT_SCRIPT.replace(old, new), "bad.mt")


@pytest.mark.parametrize(
    "servo_rows, expected",
    [("s1 -90 -;", [0, 90]), ("s1 -90 -30;", [-30, 90]), ("s0 90 -90; s1 -90 -;", [-90, 90])],
)
def test_reversed_servo_keeps_the_sign_of_its_min(servo_rows, expected):
    script = mt_parser.parse_script(f"@Servo name max min; {servo_rows} @; @Action s1.A; 5; @")
    assert mt_parser.limits(script)[:, 0].tolist() == expected


def test_invalid_servo_range_error_names_the_servo():
    script = mt_parser.parse_script(MT_SCRIPT.replace("s2 - 10", "s2 wide 10"))
    with pytest.raises(mt_parser.ScriptError, match="@Servo s2: 'wide' is not"):
        mt_parser.limits(script)


def test_utf_16_mt_script_is_rejected():
    Path("wide.mt").write_text(MT_SCRIPT, "utf-16")
    assert re.search("wide.mt .*expected a UTF-8", get_error_message("mt_parser.py wide.mt"))


def test_any_finite_matrix_round_trips_through_an_mt_file():
    hypothesis = require_extra("hypothesis", "dev")
    strategies = require_extra("hypothesis.extra.numpy", "dev")
    shapes = strategies.array_shapes(min_dims=2, max_dims=2)
    finite = {"allow_nan": False, "allow_infinity": False}
    hardware = mt_parser.parse_script(MT_SCRIPT).hardware

    @hypothesis.settings(max_examples=60, derandomize=True, database=None, deadline=None)
    @hypothesis.given(strategies.arrays(np.float32, shapes, elements=finite))
    def check_round_trip(rows):
        columns = [f"s{index}.A" for index in range(rows.shape[1])]
        mt_parser.write_script("copy.mt", mt_parser.Script(columns, rows, hardware))
        copy = mt_parser.read("copy.mt")
        assert np.array_equal(copy.rows, rows)
        assert (copy.columns, copy.hardware) == (columns, hardware)

    check_round_trip()


# ---- servo_data.py -------------------------------------------------------------------------------


def write_recordings():
    for seed in range(3):
        images, rows = synthetic.generate_ball_tracking(np.random.default_rng(seed), 8)
        with closing(servo_data.Recorder("recordings", synthetic.SERVO_COLUMNS)) as recorder:
            for image, row in zip(images, rows, strict=True):
                recorder.add(image, row)


def write_mt_script(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    columns = [f"s{index}.A" for index in range(rows.shape[1])]
    mt_parser.write_script(path, mt_parser.Script(columns, rows, {}))


def make_gait_rows(period, row_count, noise_std=0):
    angles = 50 + 30 * np.sin(2 * np.pi * np.arange(row_count)[:, None] / period + np.arange(4))
    return (angles + np.random.default_rng(0).normal(0, noise_std, angles.shape)).round()


def test_script_columns_are_matched_by_name():
    for name, table in {"a": "x y; 1 2", "b": "x y; 5 6", "reordered": "y x z; 4 3 9"}.items():
        Path(f"{name}.mt").write_text(f"@Action\n{table}\n@")
    columns, episodes = servo_data.read_scripts(Path())
    assert columns == ["x", "y", "z"]
    rows = torch.cat([episode.rows for episode in episodes])
    np.testing.assert_array_equal(rows, [[1, 2, np.nan], [5, 6, np.nan], [3, 4, 9]])


def test_columns_are_classified_by_unit():
    kinds = servo_data.classify_columns(["s1.A", "f", "spk.F", "spk.frequency", "spk.delay"])
    assert kinds.tolist() == ["angles", "angles", "tones", "tones", "delays"]


def test_unclosed_recorder_keeps_every_row(monkeypatch):
    monkeypatch.setattr(errors, "WARNINGS", [])
    recorder = servo_data.Recorder("recordings", ["a", "b"])
    for index in range(11):
        recorder.add(np.full((64, 64, 3), 20 * index, np.uint8), [index, 0])
    Image.new("RGB", (64, 64)).save(recorder.folder / "images/000011.jpg")  # killed before its row
    _, [episode] = servo_data.read_recordings(Path("recordings"))
    assert episode.rows[:, 0].tolist() == list(range(11))
    assert episode.images[:, 9, 9, 0].tolist() == list(range(0, 220, 20))
    assert "dropped the images after row 11" in errors.WARNINGS[0]


def test_recording_without_rows_is_dropped_with_a_warning(monkeypatch):
    monkeypatch.setattr(errors, "WARNINGS", [])
    write_recordings()
    Path("recordings/episode_0001/actions.npy").unlink()
    _, episodes = servo_data.read_episodes(Path("recordings"))
    assert [Path(episode.name).name for episode in episodes] == ["episode_0000", "episode_0002"]
    assert "episode_0001: dropped" in errors.WARNINGS[0]


def test_scripts_beside_recordings_are_ignored_with_a_warning(monkeypatch):
    monkeypatch.setattr(errors, "WARNINGS", [])
    write_recordings()
    write_mt_script("recordings/walk.mt", make_gait_rows(4, 12))
    _, episodes = servo_data.read_episodes(Path("recordings"))
    assert len(episodes) == 3
    assert ".mt scripts are ignored" in errors.WARNINGS[0]


def test_recording_with_a_missing_image_is_rejected():
    write_recordings()
    Path("recordings/episode_0002/images/000003.jpg").unlink()
    message = get_error_message("actpred.py --data recordings")
    assert "episode_0002: has 7 images, but 8 rows" in message


def test_recording_with_another_column_count_is_rejected():
    write_recordings()
    np.save("recordings/episode_0001/actions.npy", np.zeros((8, 3)))
    message = get_error_message("actpred.py --data recordings")
    assert "0001/actions.npy: has shape (8, 3); expected (rows, 12)" in message


def test_scripts_over_the_size_limit_are_rejected(monkeypatch):
    for name in "ab":
        write_mt_script(f"scripts/{name}.mt", make_gait_rows(4, 12))
    monkeypatch.setattr(mt_parser, "MAX_BYTES", Path("scripts/a.mt").stat().st_size)
    assert "scripts: larger than the limit" in get_error_message("actpred.py --data scripts")


# ---- actpred.py ----------------------------------------------------------------------------------


@pytest.mark.parametrize("column_count, expected", [(8, 138_184), (18, 142_034), (30, 146_654)])
def test_plain_actpred_has_the_parameter_count_of_the_report(column_count, expected):
    model = actpred.ActionPredictor(actpred.Config(("a",) * column_count, use_mixture_head=False))
    assert checkpoint.count_parameters(model) == expected


def test_actpred_loss_excludes_a_missing_column():
    model = actpred.ActionPredictor(actpred.Config(("a", "b")))
    windows = torch.randn(4, 6, 2)
    windows[..., 1] = torch.nan
    expected = (model.sample(None, windows[:, :5]) - windows[:, 5])[:, 0].abs().mean()
    assert_close(model(windows, torch.zeros(4, 5, 2)), expected)


@pytest.mark.parametrize("use_mixture_head", [False, True])
def test_every_weight_of_an_actpred_head_gets_a_gradient(use_mixture_head):
    config = actpred.Config(tuple("abcdefghijkl"), use_mixture_head=use_mixture_head)
    model = actpred.ActionPredictor(config)
    for name, weight in model.head.named_parameters():  # positive, so that every ReLU is active
        if name.startswith(("action_encoder", "history_projection", "hidden_layer")):
            weight.data = 0.02 * weight.data.abs() if weight.ndim > 1 else weight.data + 1
    model(torch.randn(9, 6, 12), 0, torch.randint(256, (9, 64, 64, 3))).backward()
    assert all(weight.grad.all() for weight in model.head.parameters())


@pytest.mark.parametrize(
    "image_shape, white, history_shape, message",
    [
        ((1, 8, 8, 3), 255, (1, 4, 2), "history has shape (1, 4, 2); expected (B, config.history"),
        ((1, 8, 8, 3), 255, (1, 5, 3), "config.history_length=5, len(config.columns)=2)"),
        ((1, 3, 8, 8), 255, (1, 5, 2), "images has shape (1, 3, 8, 8); expected (B=1, height,"),
        ((2, 8, 8, 3), 255, (1, 5, 2), "images has shape (2, 8, 8, 3); expected (B=1, height,"),
        ((1, 8, 8, 3), 1, (1, 5, 2), "expected 0 to 255"),
    ],
)
def test_actpred_sample_names_an_invalid_input(image_shape, white, history_shape, message):
    model = actpred.ActionPredictor(actpred.Config(("a", "b")))
    with pytest.raises(InputError, match=re.escape(message)):
        model.sample(white * torch.rand(image_shape), torch.randn(history_shape))


def test_actpred_loss_names_windows_of_the_wrong_length():
    model = actpred.ActionPredictor(actpred.Config(("a", "b")))
    with pytest.raises(InputError, match=r"windows has shape \(4, 5, 2\).*history_length\+1=6"):
        model(torch.randn(4, 5, 2), 0)


def test_actpred_inference_scales_an_image_from_0_to_1():
    predictor = actpred.ActionPredictorInference()
    torch.nn.init.normal_(predictor.model.image_projection.weight)
    history = mt_parser.read(ROOT / "data/nod.mt").rows
    image = np.random.default_rng(0).integers(256, size=(48, 200, 3), dtype=np.uint8)
    assert np.array_equal(predictor(image / 255, history), predictor(image, history))
    assert not np.array_equal(predictor(None, history), predictor(image, history))


def test_actpred_inference_returns_nan_for_a_missing_column():
    predictor = actpred.ActionPredictorInference()
    script = mt_parser.read(ROOT / "data/nod.mt")
    script = replace(script, columns=script.columns[1:], rows=script.rows[:, 1:])
    row = predictor.predict(None, mt_parser.arrange(script, predictor.columns))
    assert np.isnan(row).tolist() == [True] + [False] * 11


def test_control_loop_sends_one_clipped_row_after_each_image():
    script = mt_parser.read(ROOT / "data/nod.mt")
    limits = mt_parser.limits(script)
    limits[1, 1] = 51  # the script's ramp would go on to 54
    events = []

    def capture_image():
        events.append("capture")
        return np.zeros((8, 8, 3), np.uint8)

    predictor = actpred.ActionPredictorInference()
    rows = actpred.control_loop(predictor, capture_image, events.append, script.rows, limits, 4)
    assert events[::2] == ["capture"] * 4
    assert np.array_equal(events[1::2], rows[6:])
    assert rows[6, 1] == rows[:, 1].max() == 51


def test_control_loop_never_sends_nan():
    with pytest.raises(InputError, match="NaN"):
        actpred.control_loop(lambda *_: [np.nan], lambda: None, pytest.fail, [[0]], [[0], [1]], 1)


def test_shipped_actpred_halves_the_error_of_the_baselines():
    metrics = run_script("actpred.py --checkpoint actpred --seed 11 --out run")
    assert metrics["mae"] < 0.5 * min(metrics["mae_repeat_last"], metrics["mae_linear"])


def test_shipped_actpred_ignores_the_image():
    predictor = actpred.ActionPredictorInference("actpred")
    history = mt_parser.read(ROOT / "data/nod.mt").rows
    image = np.random.default_rng(0).integers(256, size=(48, 200, 3), dtype=np.uint8)
    assert np.array_equal(predictor.predict(image, history), predictor.predict(None, history))


def test_actpred_fine_tuning_learns_to_use_the_image():
    metrics = run_script("actpred.py --init actpred --steps 600 --out run")
    assert metrics["mae_shuffled_image"] > 1.4 * metrics["mae"]


def test_actpred_init_on_other_columns_copies_only_the_shared_layers():
    pretrained = actpred.load()
    config = replace(pretrained.config, columns=pretrained.config.columns[::-1])
    head = actpred.build_model(config, pretrained).head
    assert torch.equal(head.gate.weight, pretrained.head.gate.weight)
    assert not torch.equal(head.output_layer.weight, pretrained.head.output_layer.weight)


def test_mobilenet_backbone_stays_pretrained_and_exports():
    require_extra("timm", "vision")
    write_recordings()
    options = "--backbone mobilenet_v2 --data recordings --steps 20"
    run_script(f"actpred.py --init actpred {options} --out run")
    model = actpred.load("run/checkpoint.pt")
    pretrained = actpred.MobileNetEncoder(pretrained=True)
    assert_close(model.image_encoder.state_dict(), pretrained.state_dict(), atol=1e-6)
    assert model.image_projection.weight.any()
    assert 2.3e6 < checkpoint.count_parameters(model) < 2.5e6  # the report has 2.4M
    assert run_script("export_onnx.py run/weights.pt --out onnx")["max_abs_diff"] <= 1e-4


# ---- actpred_data.py and actpred_eval.py ---------------------------------------------------------


@pytest.mark.parametrize("encoder", ["mlp", "gru"])
def test_actpred_trains_on_one_wide_script_and_reports_no_error_figure(encoder):
    write_mt_script("scripts/wide.MT", np.eye(12, 20))
    metrics = run_script(f"actpred.py --data scripts --steps 3 --encoder {encoder} --out run")
    assert list(metrics) == ["parameters", "warnings"]
    assert "only one usable file" in metrics["warnings"][0]
    assert len(actpred.load("run/weights.pt").config.columns) == 20


def test_actpred_warns_of_every_script_that_it_drops():
    for period in (7, 8):
        write_mt_script(f"scripts/{period}.mt", make_gait_rows(period, 15))
    shutil.copy("scripts/7.mt", "scripts/copy.mt")
    write_mt_script("scripts/short.mt", make_gait_rows(9, 3))
    Path("scripts/arm.mt").write_text("@Action\np q;\n" + "1 2;\n" * 9 + "@")
    metrics = run_script("actpred.py --data scripts --steps 1 --out run")
    assert metrics["cross_validated_rows"] == 2 * 10
    expected = ["arm.mt: .*another robot", "copy.mt: .*duplicates .*7.mt", "short.mt: .*3 of the 6"]
    for pattern, warning in zip(expected, metrics["warnings"], strict=True):
        assert re.search(pattern, warning)


def test_actpred_cross_validation_scores_each_row_once():
    for period in range(7, 12):
        write_mt_script(f"scripts/{period}.mt", make_gait_rows(period, period + 5))
    metrics = run_script("actpred.py --data scripts --steps 1 --out run")
    gaits = [make_gait_rows(period, period + 5) for period in range(7, 12)]
    steps = np.concatenate([np.diff(rows[4:], axis=0) for rows in gaits])
    assert metrics["cross_validated_rows"] == len(steps)
    expected = pytest.approx(np.abs(steps).mean())
    assert metrics["cross_validated_angles"]["mae_repeat_last"] == expected


def test_actpred_checkpoint_is_scored_only_on_files_that_did_not_train_it():
    for period in range(7, 12):
        write_mt_script(f"scripts/{period}.mt", make_gait_rows(period, period + 5))
    trained = run_script("actpred.py --data scripts --steps 1 --folds 1 --out a")
    write_mt_script("scripts/new.mt", make_gait_rows(30, 105))
    scored = run_script("actpred.py --data scripts --checkpoint a/weights.pt --seed 3 --out b")
    assert scored["rows"] == trained["rows"] + 100


def test_actpred_hashes_equal_those_stored_by_release_0_2():
    episode = servo_data.Episode("a.mt", torch.arange(14.0).view(7, 2).flip(1))
    assert actpred_eval.hash_episodes([episode], history_length=5) == {"b84bf7f150", "29e1889124"}


# ---- mt_extend.py --------------------------------------------------------------------------------


def extend_mt_script(servo_rows, values, options=""):
    """--extend a script with the one column s1.A. Returns its 8 new values and the warnings."""
    action_rows = "".join(f"{value};\n" for value in values)
    Path("a.mt").write_text(f"@Servo\nname max min;\n{servo_rows}\n@\n@Action s1.A\n{action_rows}@")
    metrics = run_script(f"actpred.py --extend a.mt --rows 8 {options} --out run")
    return mt_parser.read("run/a-extended.mt").rows[-8:, 0].tolist(), metrics["warnings"]


@pytest.mark.parametrize("period, noise_std", [(4, 0), (15, 0), (39, 0), (39, 1)])
def test_extend_continues_a_gait(period, noise_std):
    row_count = period * 5 // 2
    rest_rows = np.full((3, 4), 45)
    write_mt_script("walk.mt", np.r_[rest_rows, make_gait_rows(period, row_count, noise_std)])
    metrics = run_script(f"actpred.py --extend walk.mt --rows {period} --out run")
    assert (metrics["period"], metrics["warnings"]) == (period, [])
    new_rows = mt_parser.read("run/walk-extended.mt").rows[-period:]
    expected = make_gait_rows(period, row_count + period)[row_count:]
    assert np.abs(new_rows - expected).mean() <= 1.1 * noise_std


def test_repeat_cycle_does_not_copy_a_one_off_final_step():
    cycle_rows = np.array([[0, 30], [80, 30], [80, 0], [10, 0], [10, 30], [0, 0]])
    rows = np.tile(cycle_rows, (4, 1))
    rows[-1] = 45
    new_rows = mt_extend.repeat_cycle(rows, mt_extend.find_cycle(rows), 12)
    assert np.array_equal(new_rows, np.tile(cycle_rows, (2, 1)))


@pytest.mark.parametrize(
    "rows",
    [make_gait_rows(39, 39), np.random.default_rng(0).integers(90, size=(40, 4)), np.ones((9, 2))],
    ids=["one period", "random", "constant"],
)
def test_extend_rejects_a_script_without_a_pattern(rows):
    write_mt_script("a.mt", rows)
    assert "a.mt: has no pattern" in get_error_message("actpred.py --extend a.mt")


def test_extend_continues_the_cycle_of_a_reversed_servo_with_a_negative_min():
    cycle = [-30, 0, 30, 0]
    assert extend_mt_script("s0 90 -90; s1 -90 -;", cycle * 3) == (cycle * 2, [])


@pytest.mark.parametrize(
    "servo_row, cycle",
    [("s1 -90 -;", [-30, 0, 30, 0]), ("s1 90 -;", [60, 90, 120, 90]), ("s1 90 20;", [0, 5] * 2)],
)
def test_extend_continues_a_cycle_that_exceeds_its_servo_range(servo_row, cycle):
    values, [warning] = extend_mt_script(servo_row, cycle * 3)
    assert values == cycle * 2
    assert "own cycle takes s1.A outside its @Servo range" in warning


@pytest.mark.parametrize(
    "servo_row, expected, message",
    [
        ("s1 80 -;", [60, 70] + [80] * 6, r"s1.A is clipped to \[0, 80\] in 5 of 8 .*its @Servo"),
        ("", [50] * 8, r"s1.A is clipped to \[0, 50\] in 8 of 8 .*no @Servo range"),
    ],
)
def test_extend_warns_when_it_clips_a_ramp(servo_row, expected, message):
    values, [warning] = extend_mt_script(servo_row, range(0, 60, 10))
    assert values == expected
    assert re.search(message, warning)


def test_extend_does_not_widen_a_servo_range_for_an_outlier_before_the_cycle():
    values, _ = extend_mt_script("s1 80 -;", [170, 0, 0, 10, 20, 30, 40, 50])
    assert max(values) == 80


def test_extend_with_a_checkpoint_warns_when_it_clips_a_prediction():
    values, [warning] = extend_mt_script("s1 20 -;", [60] * 6, "--checkpoint actpred")
    assert values[0] == max(values) == 20
    assert "s1.A is clipped to [0, 20]" in warning


def test_extend_continues_both_the_ramp_and_the_cycle_of_the_sample_script():
    run_script(f"actpred.py --extend '{ROOT}/data/nod.mt' --rows 40 --out run")
    extended = mt_parser.read("run/nod-extended.mt")
    assert extended.rows[:, 1].tolist() == [min(30 + 4 * index, 180) for index in range(46)]
    assert extended.rows[:, 9].tolist() == [90, 105] * 23
    assert "# mounted in reverse" in Path("run/nod-extended.mt").read_text()


# ---- The docs ------------------------------------------------------------------------------------

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_python_snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "onnx.md" and find_python_snippets(page)],
    ids=lambda page: page.name,
)
def test_documented_python_runs_and_prints_finite_numbers(page, capsys):
    Path("data").symlink_to(ROOT / "data")
    Path("docs").symlink_to(ROOT / "docs")
    for snippet in find_python_snippets(page):
        exec(snippet, {})
    output = capsys.readouterr().out
    assert re.search(r"\d\.\d", output)
    assert not re.search(r"\b(nan|inf)\b", output)


def test_course_loop_saves_a_model_that_policy_runs():
    (snippet,) = find_python_snippets(ROOT / "docs/learn.md")
    variables = {}
    exec(snippet, variables)
    state = variables["state"]
    observation = {"observation.images.top": variables["images"][:, 0], "observation.state": state}
    actions = Policy("my_pi0.pt").select_action(observation | {"task": "go"})
    expected = state[:, :2].numpy()
    assert np.abs(actions - expected).mean() < 0.4 * np.abs(expected).mean()


def test_course_names_an_existing_test():
    (selector,) = re.findall(r"pytest test_all.py -k (\w+)", (ROOT / "docs/learn.md").read_text())
    assert re.search(rf"^def test_\w*{selector}", (ROOT / "test_all.py").read_text(), re.MULTILINE)


def write_hands_up_clip():
    require_extra("sentence_transformers", "text")  # its caption is a new phrase
    np.savez("hands_up.npz", fps=25, **write_motion_files()[1])
    shutil.rmtree("clips")
    os.renames("hands_up.npz", "clips/hands_up.npz")


EXAMPLE_INPUTS = {  # what the docs assume that the reader has
    "clips": write_hands_up_clip,
    "my-scripts": lambda: shutil.copytree(
        ROOT / "data", "my-scripts", ignore=shutil.ignore_patterns("*.pt")
    ),
    "my-lerobot": lambda: write_lerobot_dataset(root="my-lerobot"),
    "film.mp4": lambda: write_video(Path("film.mp4"), synthetic.generate_roads(3, 0).images),
    "recordings": write_recordings,
    "my_g1.xml": write_unitree_style_model,
}
SHORTENING_OPTIONS = {  # for each command that matches. They must be valid for it.
    r"^(pi0_mini|delta_idm|actpred)(?!.*--(checkpoint|label|extend))": "--steps 2",
    r"^learn_from_video": "--steps 1 --episodes 5",
    r"^sim_eval.py g1(?!.*--text)": "--runs 1",
    r"^sim_eval.py g1.*--text": "--seconds 1",
    r"^sim_eval.py tabletop": "--episodes 1",
    r"^teacher": "--steps 1",
    r"^teacher.py --out": "--init teacher",  # the next stage needs one that can stand
    r"^(teacher|collect|motion_clip|predactor_mini)": "--smoke",
    r"^predactor_mini": "--steps 2 --dagger 1",
    r"^bench": "kv_cache",
}
# These need a download, another venv, a robot or a client, and have tests of their own.
SEPARATELY_TESTED = r"mobilenet|runs/demos|pusht|^(metaworld_eval|robot_control|web_ui|pi0_policy)"


def find_documented_commands():
    """Each command alone, except that those of a page that share runs/ stay together."""
    groups = []
    for page in PAGES:
        commands = re.findall(r"python (\w+\.py[^`#&\n]*)", page.read_text("utf-8"))
        commands = [line.strip() for line in commands if not re.search(SEPARATELY_TESTED, line)]
        commands = [line for line in commands if not line.startswith("export_onnx")]
        groups += [tuple(line for line in commands if "runs/" in line)]
        groups += [(line,) for line in commands if "runs/" not in line]
    return [group for group in dict.fromkeys(groups) if group]


@pytest.fixture
def reduced_workloads(monkeypatch):
    """Fewer scenes, clips and episodes, and a G1 that stops after 0.2 s of each trial."""

    def limit_count(module, name, max_count):
        generate = getattr(module, name)

        def generate_fewer(item_count, *arguments, **keywords):
            return generate(min(item_count, max_count), *arguments, **keywords)

        monkeypatch.setattr(module, name, generate_fewer)

    iterate_control_steps = g1_rollout.iterate_control_steps

    def repeat_last_step(controller, robots, callback, seconds):
        *_, last_step = iterate_control_steps(controller, robots, callback, 0.2)
        return [last_step] * round((seconds + 0.5) * g1_state.CONTROL_RATE)

    monkeypatch.setattr(g1_rollout, "iterate_control_steps", repeat_last_step)
    monkeypatch.setattr(motions, "generate_clips", partial(motions.generate_clips, seconds=2.2))
    short_rollout = partialmethod(tabletop.Tables.run_rollout, max_steps=10)
    monkeypatch.setattr(tabletop.Tables, "run_rollout", short_rollout)
    monkeypatch.setattr(delta_idm_eval, "REPLAY_EPISODE_COUNT", 1)
    monkeypatch.setattr(g1_eval, "permutations", lambda skills, _: [skills[:2]])
    monkeypatch.setattr(g1_rollout, "FRAME_INTERVAL", 25)
    monkeypatch.setattr(pi0_eval, "MAX_EVALUATION_SAMPLES", 16)
    limit_count(motions, "generate_clips", 3)
    limit_count(tabletop, "collect_demonstrations", 2)
    limit_count(synthetic, "generate_roads", 64)
    limit_count(synthetic, "generate_forks", 64)


def find_numbers(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for item in value for number in find_numbers(item)]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize("commands", find_documented_commands(), ids=lambda group: group[0])
def test_documented_commands_give_finite_results(commands, reduced_workloads, capsys):
    Path("data").symlink_to(ROOT / "data")
    for name in EXAMPLE_INPUTS.keys() & " ".join(commands).split():
        EXAMPLE_INPUTS[name]()
    for command in commands:
        options = [text for key, text in SHORTENING_OPTIONS.items() if re.search(key, command)]
        run_script(" ".join([command, *options]))
        output = capsys.readouterr().out
        if "--json" not in command:
            directory = re.findall("Results are in (.*)", output)[-1]
            output = Path(directory, "metrics.json").read_text()
        numbers = find_numbers(json.loads(output))
        assert numbers, command
        assert all(map(math.isfinite, numbers)), command


# ---- Imports and packaging -----------------------------------------------------------------------

MODULES = sorted(path.stem for path in ROOT.glob("*.py") if not path.name.startswith("test_"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


@cache
def parse_module(name):
    return ast.parse((ROOT / f"{name}.py").read_text("utf-8"))


def find_imported_modules(nodes):
    """The project's modules that these syntax nodes import."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return names & set(MODULES)


def find_top_level_dependencies(name):
    direct = find_imported_modules(parse_module(name).body)
    return direct.union(*map(find_top_level_dependencies, direct))


@cache
def find_declared_dependencies(name):
    """The modules on a `Needs:` line. With "what it needs", those bring their own."""
    line = ast.get_docstring(parse_module(name)).split("Needs:")[1].split("Command:")[0]
    line = re.split(r"\.\s", line)[0]  # a second sentence names what only some functions import
    declared = set(re.findall(r"(\w+)\.py", line))
    if re.search(r"what\s+(it|they)\s+need", line):
        return declared.union(*map(find_declared_dependencies, declared))
    return declared


def test_imports_have_no_cycle():
    graph = {name: find_imported_modules(ast.walk(parse_module(name))) for name in MODULES}
    assert sorted(TopologicalSorter(graph).static_order()) == MODULES


@pytest.mark.parametrize("name", MODULES)
def test_needs_line_names_every_dependency(name):
    assert find_top_level_dependencies(name) - find_declared_dependencies(name) == set()


PASTED_MODEL_SCRIPT = """
import sys, torch
from torch import randn

sys.modules.update(dict.fromkeys(["mujoco", "PIL", "matplotlib", "tqdm", "onnx"]))  # as if missing
sys.path.insert(0, ".")
torch.manual_seed(0)
mask = torch.ones(2, 16).bool()
t = torch.rand(2, 1)
{}
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
losses = []
for _ in range(4):
    optimizer.zero_grad()
    losses.append(model(*batch))
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0]
assert sample(model.eval()).isfinite().all()
"""
PASTED_MODELS = {
    "pi0_mini": """
from pi0_mini import Config, Pi0
from preprocess import tokenise
model = Pi0(Config(vocabulary=("go",)))
observation = torch.randint(256, (2, 1, 64, 64, 3)), tokenise(["go"] * 2, ["go"]), randn(2, 16)
batch = *observation, randn(2, 16, 2), mask, randn(2, 1, 16, 2), t
sample = lambda model: model.sample(*observation, randn(2, 16, 2))
""",
    "delta_idm": """
from delta_idm import Config, DeltaIdm
model = DeltaIdm(Config())
batch = torch.randint(256, (2, 1, 2, 64, 64, 3)), randn(2, 16, 4), mask, randn(2, 1, 16, 4), t
sample = lambda model: model.predict_actions(torch.randint(256, (3, 1, 64, 64, 3)))
""",
    "predactor_mini": """
from predactor_mini import Config, PredActor
model = PredActor(Config())
condition = randn(2, 4, 96), randn(2, 512) / 22
noise = randn(2, 20, 217)
batch = *condition, randn(2, 20, 188), randn(2, 20, 29), torch.rand(2, 2), noise
guidance = torch.ones(2), randn(2, 4), torch.ones(2, 4)
sample = lambda model: model.sample(*condition, noise, *guidance)[0]
""",
    "actpred": """
from actpred import ActionPredictor, Config
model = ActionPredictor(Config(("a", "b")))
batch = randn(4, 6, 2), torch.zeros(4, 5, 2), torch.randint(256, (4, 64, 64, 3))
sample = lambda model: model.sample(torch.randint(256, (1, 48, 80, 3)), randn(1, 5, 2))
""",
}


@pytest.mark.parametrize("name", PASTED_MODELS)
def test_model_trains_and_samples_with_only_its_needs_line(name):
    for module in {name, *find_declared_dependencies(name)}:
        shutil.copy(ROOT / f"{module}.py", ".")
    script = PASTED_MODEL_SCRIPT.format(PASTED_MODELS[name])
    # An installed copy of the project must not supply a missing file.
    block = f"import sys; sys.modules.update(dict.fromkeys({find_missing_modules()}))"
    subprocess.run([sys.executable, "-I", "-c", f"{block}\n{script}"], check=True)


def find_missing_modules():
    return [module for module in MODULES if not Path(f"{module}.py").exists()]


def test_safe_path_keeps_a_users_namesake_files_out_of_python_dash_m():
    for name in ("plots.py", "preprocess.py", "g1.py", "runs.py"):
        Path(name).write_text("raise SystemExit('a user file')")
    arguments = ["-P", "-m", "sim_eval", "g1", "--text", "jog", "--seconds", "1", "--out", "run"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *arguments], check=True, env=environment)
    assert Image.open("run/g1.gif").n_frames > 5


def test_wheel_lists_every_module():
    assert sorted(PROJECT["tool"]["setuptools"]["py-modules"]) == MODULES


def test_every_command_has_an_entry_point():
    commands = [name for name in MODULES if "__name__ ==" in (ROOT / f"{name}.py").read_text()]
    expected = {name.replace("_", "-"): f"{name}:main" for name in commands}
    assert PROJECT["project"]["scripts"] == expected


@pytest.mark.parametrize("entry_point", PROJECT["project"].get("scripts", {}).values())
def test_entry_point_reports_an_unknown_option_in_one_line(entry_point, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["command", "--no-such-option"])
    with pytest.raises(SystemExit, match="^error: [^\n]*$"):
        importlib.import_module(entry_point.removesuffix(":main")).main()


@pytest.mark.parametrize("name", MODULES)
def test_progress_bars_stay_out_of_log_files(name):
    """tqdm redraws ten times a second even into a file, unless `disable` is None."""
    nodes = ast.walk(parse_module(name))
    calls = [ast.unparse(node) for node in nodes if isinstance(node, ast.Call)]
    bars = [call for call in calls if call.startswith(("tqdm(", "trange("))]
    assert [bar for bar in bars if not re.search(r"disable=[^,]*None", bar)] == []
