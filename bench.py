"""Benchmarks: median and 95th percentile latency and peak memory, beside a baseline if any.

Each row runs in a new process, on a seed that nothing was tuned on. Leave the machine idle
meanwhile. The baseline of the three pi0_ rows is LeRobot's π0, in the same process. It needs its
own Python 3.14 venv: pip install ".[onnx]" "lerobot[pi]==0.7.1". Without it, they time only ours.

Run:    python bench.py [ROW ...] [--peer PYTHON]
Needs:  the [onnx], [serve] and [lerobot] extras; export_onnx.py, predactor_onnx.py, pi0_data.py,
        pi0_eval.py, pi0_policy.py, policy_server.py, video_io.py, sim_eval.py, g1.py and what they
        need; mt_parser.py.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, NotRequired, TypedDict
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import actpred
import cli
import dataset_loader
import errors
import export_onnx
import flow
import g1
import mt_parser
import pi0_data
import pi0_eval
import pi0_mini
import plots
import policy_server
import predactor_mini
import predactor_onnx
import runs
import synthetic
import training
import video_io
from checkpoint import count_parameters
from errors import InputError, import_optional
from file_io import write_atomically
from onnx_runner import OnnxModel
from pi0_mini import Observation, Pi0
from pi0_policy import Policy
from pi0_training import ROADS_TRAINING, Pi0TrainConfig
from preprocess import Normalizer, tokenise
from robot_data import ChunkDataset, DatasetSplit

SOURCE_DIRECTORY = Path(__file__).resolve().parent
SEED = 4242
VGA_SHAPE = (480, 640, 3)
ROUND_COUNT = 5  # a row and its baseline alternate, so that changing load affects both alike
TARGET_SPEEDUPS = {"pi0_sample": 12, "pi0_sample_torch": 2, "pi0_train": 4, "predactor_tick": 10}
TARGET_LATENCIES = {  # ms
    "select_action": 4,
    "actpred_vga": 0.3,
    "video_picture": 0.7,
    "extend": 15_000,
    "g1_film": 8_000,
    "g1_scores": 240_000,
}


class Result(TypedDict):
    """One row of metrics.json."""

    ms: float  # the median
    p95_ms: float
    baseline_ms: float | None
    peak_mb: NotRequired[float]
    parameters: NotRequired[int]
    baseline_parameters: NotRequired[int]
    error: NotRequired[float]
    baseline_runs: NotRequired[list[tuple[float, float]]]  # the time in ms and the error of each


def time_one_round(function: Callable[[], object], durations: list[float], seconds: float) -> None:
    """Append the durations of one round's calls. A function of over 3 * `seconds` runs once."""
    if sum(durations) >= 3 * seconds:
        return
    deadline = time.perf_counter() + seconds / ROUND_COUNT
    while (start_time := time.perf_counter()) < deadline:
        function()
        durations.append(time.perf_counter() - start_time)


@torch.inference_mode()
def time_calls(
    function: Callable[[], object],
    baseline: Callable[[], object] | None = None,
    seconds: float = 1.5,
) -> Result:
    """Call `function` and `baseline` for about `seconds` each."""
    durations: list[float] = []
    baseline_durations: list[float] = []
    for _ in range(ROUND_COUNT):
        time_one_round(function, durations, seconds)
        if baseline:
            time_one_round(baseline, baseline_durations, seconds)
    median, p95 = 1000 * np.percentile(durations, [50, 95])
    baseline_median = 1000 * float(np.median(baseline_durations)) if baseline else None
    return Result(ms=median, p95_ms=p95, baseline_ms=baseline_median)


def export_to_file(model: export_onnx.Model) -> Path:
    path = Path("model.onnx")
    export_onnx.export_model(model.eval(), path)
    return path


# ---- π0, against LeRobot's -----------------------------------------------------------------------

HAS_LEROBOT = importlib.util.find_spec("lerobot") is not None
LEROBOT_LEARNING_RATE = 6e-3  # the best of 1e-3, 3e-3, 6e-3 and 1.2e-2, on another seed
LEROBOT_HEAD_COUNT = 8  # which its training path assumes


def build_lerobot_network(sizes: pi0_mini.Config) -> Any:
    """LeRobot's PI0Pytorch with our experts' sizes, and one SigLIP layer that gives 16 tokens."""
    from lerobot.policies.pi0 import modeling_pi0

    def get_gemma_config(variant: str) -> object:
        is_vlm = variant == "gemma_2b"
        return modeling_pi0.GemmaConfig(
            width=sizes.vlm_width if is_vlm else sizes.action_expert_width,
            depth=sizes.depth,
            mlp_dim=sizes.mlp_widths[0 if is_vlm else 1],
            num_heads=LEROBOT_HEAD_COUNT,
            num_kv_heads=1,
            head_dim=sizes.head_count * sizes.head_dim // LEROBOT_HEAD_COUNT,
        )

    paligemma_type = modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma

    def build_paligemma(config: Any) -> nn.Module:
        vision_config = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "projection_dim": sizes.vlm_width,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "patch_size": 16,
        }
        config.vision_config.update(vision_config)
        config.text_config.vocab_size = len(sizes.vocabulary) + 1
        paligemma = paligemma_type(config)
        paligemma.lm_head = None  # π0 generates no text
        return paligemma

    lerobot_config = modeling_pi0.PI0Config(
        max_state_dim=sizes.state_size,
        max_action_dim=sizes.action_size,
        chunk_size=sizes.action_horizon,
        n_action_steps=sizes.action_horizon,
        image_resolution=(sizes.image_size, sizes.image_size),
        device="cpu",
    )
    with patch.multiple(  # it has no options for these sizes
        modeling_pi0,
        get_gemma_config=get_gemma_config,
        PaliGemmaForConditionalGenerationWithPiGemma=build_paligemma,
    ):
        network = modeling_pi0.PI0Pytorch(lerobot_config)
    network.paligemma_with_expert.gemma_expert.lm_head = None
    return network


class LeRobotPi0(Pi0):
    """Pi0's normalizers and interface, around LeRobot's network in place of ours."""

    def __init__(self, config: pi0_mini.Config) -> None:
        super().__init__(config)
        for name, module in list(self.named_children()):
            if not isinstance(module, Normalizer):
                delattr(self, name)
        del self.image_position_embedding
        self.network = build_lerobot_network(config)

    def convert_observation(self, observation: Observation) -> tuple[object, ...]:
        images, tokens, state = observation
        image = images[:, 0].permute(0, 3, 1, 2)
        image_mask = torch.ones(len(image), dtype=torch.bool)
        return [image], [image_mask], tokens, tokens > 0, state

    def compute_loss(
        self,
        observation: Observation,
        actions: Tensor,
        action_mask: Tensor,
        noise: Tensor,
        t: Tensor,
    ) -> Tensor:
        inputs = self.convert_observation(observation)
        return self.network(*inputs, actions, noise[:, 0], 1 - t[:, 0]).mean()  # its time is 1 - t

    def sample_actions(
        self, observation: Observation, noise: Tensor, integrate: object = None
    ) -> Tensor:
        return self.network.sample_actions(*self.convert_observation(observation), noise)


def load_roads(is_training: bool) -> DatasetSplit:
    request = dataset_loader.DatasetRequest(("roads",), SEED, is_training=is_training)
    return dataset_loader.load_split(request)


def build_roads_model(model_type: type[Pi0], split: DatasetSplit) -> Pi0:
    torch.manual_seed(SEED)
    return pi0_data.build_model(model_type, pi0_mini.Config(), split, "none").eval()


def make_inputs(model: Pi0, scenes: ChunkDataset) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of Pi0.sample()."""
    tokens = tokenise(scenes.prompts, model.config.vocabulary)
    return scenes.images, tokens, scenes.states, torch.randn_like(scenes.actions)


def measure_pi0_sampling(use_onnx: bool) -> Result:
    """One chunk, in 10 Euler steps with a KV cache."""
    split = load_roads(is_training=False)
    model = build_roads_model(Pi0, split)
    inputs = make_inputs(model, split.test[:1])
    sample: Callable[[], object] = partial(model.sample, *inputs)
    if use_onnx:
        graph = OnnxModel(export_to_file(model))
        arrays = [tensor.numpy() for tensor in inputs]
        sample = partial(graph.run, dict(zip(graph.metadata.inputs, arrays, strict=True)))
    if not HAS_LEROBOT:
        return time_calls(sample)
    baseline = build_roads_model(LeRobotPi0, split)
    result = time_calls(sample, partial(baseline.sample, *inputs))
    result["parameters"] = count_parameters(model)
    result["baseline_parameters"] = count_parameters(baseline)
    return result


def measure_pi0_training() -> Result:
    """Our training on roads, against LeRobot's model with AdamW until it has the same error."""
    split = load_roads(is_training=True)

    def time_training(model_type: type[Pi0], config: Pi0TrainConfig) -> tuple[float, float]:
        model = build_roads_model(model_type, split)
        start_time = time.perf_counter()
        pi0_mini.train(model, split.train, config, training.Run(Path(), SEED, "cpu"))
        duration_ms = 1000 * (time.perf_counter() - start_time)
        return duration_ms, pi0_eval.compute_model_error(model, split.test)

    duration_ms, error = time_training(Pi0, ROADS_TRAINING)
    result = Result(ms=duration_ms, p95_ms=duration_ms, baseline_ms=None, error=error)
    if not HAS_LEROBOT:
        return result
    baseline_runs = []
    for step_count in (600, 1800, 5400, 16200):
        config = replace(
            ROADS_TRAINING,
            steps=step_count,
            learning_rate=LEROBOT_LEARNING_RATE,
            use_muon=False,
            noise_sample_count=1,
        )
        baseline_duration_ms, baseline_error = time_training(LeRobotPi0, config)
        baseline_runs.append((baseline_duration_ms, baseline_error))
        if baseline_error <= error:
            break
    # Interpolate, on log-log axes, the time at which the baseline reaches our error.
    log_durations, log_errors = np.log(baseline_runs[::-1]).T
    result["baseline_ms"] = np.exp(np.interp(np.log(error), log_errors, log_durations))
    result["baseline_runs"] = baseline_runs
    return result


# ---- Against slower forms of the same work, or with no baseline ----------------------------------


def measure_kv_cache() -> Result:
    """Eager sampling with and without the KV cache. Also plots both against the Euler steps."""
    split = load_roads(is_training=False)
    model = build_roads_model(Pi0, split)
    images, tokens, state, noise = make_inputs(model, split.test[:8])
    observation = model.normalize_observation(images, tokens, state)
    prefix = model.embed_prefix(observation)

    def sample_with_cache(step_count: int) -> Tensor:
        kv_cache = model.compute_kv_cache(*prefix)
        velocity = partial(model.predict_velocity, observation, kv_cache=kv_cache)
        return flow.integrate_euler(velocity, noise, step_count)

    def predict_uncached_velocity(x_t: Tensor, t: Tensor) -> Tensor:
        return model.predict_velocity(observation, x_t, t, model.compute_kv_cache(*prefix))

    step_counts = [1, 2, 5, 10]
    results = []
    for step_count in step_counts:
        uncached = partial(flow.integrate_euler, predict_uncached_velocity, noise, step_count)
        results.append(time_calls(partial(sample_with_cache, step_count), uncached, seconds=0.7))
    lines = {
        "without a KV cache": np.array([result["baseline_ms"] for result in results]),
        "with a KV cache": np.array([result["ms"] for result in results]),
    }
    groups = {"Eight chunks": lines}
    plots.plot_line_groups(Path("kv_cache.png"), step_counts, groups, "Euler steps", "ms")
    return results[-1]


def measure_predactor_step() -> Result:
    """An exported control step with guidance, against five passes of the original's transformer."""
    policy = predactor_onnx.load_policy(export_to_file(predactor_mini.load()))
    controller = predactor_mini.Controller(policy)
    controller.say("walk")
    controller.targets[:] = 0.5, 0.1, 0.3, 0.7  # forward, lateral, yaw rate and height
    robots = g1.Robots(1)

    layer = nn.TransformerDecoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True, norm_first=True)
    original = nn.TransformerDecoder(layer, num_layers=2).eval()
    tokens = torch.randn(1, 40, 256)
    history = torch.randn(1, 5, 256)

    def run_original() -> None:
        for _ in range(5):
            original(tokens, history)

    return time_calls(lambda: controller(robots.observe()), run_original)


def build_arm_model() -> Pi0:
    """For a six-joint arm with two cameras."""
    return Pi0(pi0_mini.Config(vocabulary=("go",), camera_count=2, state_size=6, action_size=6))


def make_arm_observation(*batch_shape: int) -> dict[str, np.ndarray | str]:
    shape = (2, *batch_shape, *VGA_SHAPE)
    left, right = np.random.default_rng(SEED).integers(256, size=shape, dtype=np.uint8)
    state = np.zeros((*batch_shape, 6))
    return {"images.left": left, "images.right": right, "state": state, "task": "go"}


def measure_select_action() -> Result:
    """A call that computes a new chunk: the export, against the torch model."""
    model = build_arm_model()
    observation = make_arm_observation()
    exported = Policy(export_to_file(model), replan=1)
    eager = Policy(model, replan=1)
    return time_calls(
        partial(exported.select_action, observation), partial(eager.select_action, observation)
    )


def measure_server(robot_count: int) -> Result:
    """A request to an exported policy over a local websocket, including serialization."""
    msgpack = import_optional("msgpack", "serve")
    websockets_client = import_optional("websockets.sync.client", "serve")
    policy = Policy(export_to_file(build_arm_model()))
    observation = make_arm_observation(robot_count)
    with policy_server.make_server(policy, "127.0.0.1", 0) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        with websockets_client.connect(address, proxy=None) as connection:
            connection.recv()  # the server's metadata

            def request_chunk() -> None:
                connection.send(msgpack.packb(observation, default=policy_server.pack_array))
                if isinstance(reply := connection.recv(), str):
                    raise RuntimeError(f"the server replied with an error: {reply}")

            return time_calls(request_chunk)


def measure_actpred() -> Result:
    """A VGA image to a row, with numpy input and output: onnxruntime, against the torch model."""
    rng = np.random.default_rng(SEED)
    image = rng.integers(256, size=VGA_SHAPE, dtype=np.uint8)
    predictor = actpred.ActionPredictorInference()
    history = synthetic.generate_servo_script(rng)[: predictor.history_length]
    graph = OnnxModel(export_to_file(predictor.model))
    inputs = {"image": image[None], "history": history[None]}
    return time_calls(partial(graph.run, inputs), partial(predictor.predict, image, history))


def measure_video_reading(frame_count: int) -> Result:
    """The time to decode and resize one frame of an H.264 VGA video, in which the camera pans."""
    av = import_optional("av", "lerobot")
    height, width, _ = VGA_SHAPE
    scenes = Image.fromarray(np.hstack(list(synthetic.generate_roads(8, SEED).images)))
    panorama = np.asarray(scenes.resize((8 * height, height)))
    path = Path("video.mp4")
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast"}
        stream = container.add_stream("libx264", 30, options, width=width, height=height)
        for index in range(frame_count):
            left = index % (panorama.shape[1] - width)
            frame = np.ascontiguousarray(panorama[:, left : left + width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    result = time_calls(partial(video_io.read_video, path, fps=30))
    result["ms"] /= frame_count
    result["p95_ms"] /= frame_count
    return result


def measure_command(command: str) -> Result:
    """A whole command, including start-up."""
    script, *arguments = command.split()
    arguments = [sys.executable, str(SOURCE_DIRECTORY / script), *arguments]
    return time_calls(partial(subprocess.run, arguments, check=True, capture_output=True))


def measure_extend(row_count: int) -> Result:
    """Doubling a script of `row_count` rows, which has a gait with a period of 39."""
    gait = 40 * np.sin(2 * np.pi * np.arange(row_count)[:, None] / 39 + np.arange(8))
    columns = [f"s{index}.A" for index in range(8)]
    mt_parser.write_script("gait.mt", mt_parser.Script(columns, gait.round(), hardware={}))
    return measure_command(f"actpred.py --extend gait.mt --rows {row_count}")


BENCHMARKS: dict[str, Callable[[], Result]] = {
    "pi0_sample": partial(measure_pi0_sampling, use_onnx=True),
    "pi0_sample_torch": partial(measure_pi0_sampling, use_onnx=False),
    "pi0_train": measure_pi0_training,
    "kv_cache": measure_kv_cache,
    "predactor_tick": measure_predactor_step,
    "select_action": measure_select_action,
    "server": partial(measure_server, robot_count=1),
    "server_x10": partial(measure_server, robot_count=10),
    "actpred_vga": measure_actpred,
    "video_picture": partial(measure_video_reading, frame_count=300),
    "video_picture_x10": partial(measure_video_reading, frame_count=3000),
    "extend": partial(measure_extend, row_count=100),
    "extend_x10": partial(measure_extend, row_count=1000),
    "g1_film": partial(measure_command, "sim_eval.py g1 --text jog"),
    "g1_scores": partial(measure_command, f"sim_eval.py g1 --seed {SEED}"),
}

# ---- Running them --------------------------------------------------------------------------------


def get_peak_memory_mb() -> float:
    """Of this process or its largest child. It is 0 on Windows, which has no resource module."""
    if sys.platform == "win32":
        return 0
    import resource

    own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    child_peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    units_per_mb = 1e6 if sys.platform == "darwin" else 1e3
    return max(own_peak, child_peak) / units_per_mb


def run_benchmark(name: str, output_directory: Path) -> Result:
    """Run one row in a temporary directory, and keep its plots."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        result = BENCHMARKS[name]()
        for plot_path in Path().glob("*.png"):
            shutil.copy(plot_path, output_directory)
    result["peak_mb"] = get_peak_memory_mb()
    return result


def run_benchmark_in_venv(name: str, python: str) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        arguments = [python, str(SOURCE_DIRECTORY / "bench.py"), name, "--out", directory]
        process = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            raise InputError(f"--peer {python}: {name} failed ({last_line}); see --help")
        return json.loads(Path(directory, "metrics.json").read_bytes())[name]


def format_result(name: str, result: Result) -> str:
    line = f"{name:<18}{result['ms']:>11.3f} ms  p95 {result['p95_ms']:>11.3f}"
    line += f"  {result['peak_mb']:>5.0f} MB"
    if baseline_ms := result["baseline_ms"]:
        line += f"  baseline {baseline_ms:.2f} ms, {baseline_ms / result['ms']:.1f}x"
    if name in TARGET_SPEEDUPS:
        line += f"  (target {TARGET_SPEEDUPS[name]}x)"
    if name in TARGET_LATENCIES:
        line += f"  (target {TARGET_LATENCIES[name]} ms)"
    return line


@cli.handle_errors()
def main() -> None:
    parser = cli.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(BENCHMARKS)}")
    add("--peer", type=os.path.abspath, metavar="PYTHON", help="of a venv with LeRobot")
    add("--out", dest="output_directory", type=Path, metavar="DIRECTORY", help="for the results")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in BENCHMARKS]:
        raise InputError(f"no such row: {', '.join(unknown)}; see --help")

    output_directory = runs.create_output_directory(args, "bench").resolve()
    metrics: dict[str, object] = {"warnings": errors.WARNINGS}
    for name in args.rows or BENCHMARKS:
        if args.peer and name.startswith("pi0_"):
            result = run_benchmark_in_venv(name, args.peer)
        else:
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
                result = executor.submit(run_benchmark, name, output_directory).result()
        print(format_result(name, result), flush=True)
        metrics[name] = result  # written after each row, since all of them take many minutes
        write_atomically(output_directory / "metrics.json", json.dumps(metrics, indent=2).encode())
    print(f"Results are in {output_directory}")


if __name__ == "__main__":
    main()
