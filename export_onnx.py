"""Export any of the policies to one ONNX graph, and verify it against torch.

The graph is traced from the model's own sample(): preprocessing, normalization, the whole sampler
and unnormalization. Its metadata has each tensor's shape and units, and the vocabulary. That of a
PredActor also has the G1's joint order, PD gains and observation layout.

Run:    python export_onnx.py pi0|pi05|metaworld|delta_idm|predactor|actpred|FILE [--fixed-batch]
Needs:  the [onnx] extra; onnx_signatures.py, onnx_graph.py, g1.py, checkpoint.py, cli.py and what
        they need.
"""

import json
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

import actpred
import checkpoint
import cli
import delta_idm
import flow
import g1
import g1_model
import g1_state
import migrations
import pi0_mini
import predactor_mini
import runs
from dataset_metadata import DatasetMetadata
from errors import InputError, import_optional
from file_io import write_atomically
from onnx_runner import METADATA_KEY, OnnxModel, TensorSpec, is_onnx_path
from onnx_signatures import Model, describe_tensor, get_output_normalizers, make_example_inputs
from text_encoder import TextEncoder

LOADERS: dict[str, Callable[[str], Model]] = {  # by a checkpoint's model_name
    "Pi0": pi0_mini.load,
    "DeltaIdm": delta_idm.load,
    "PredActor": predactor_mini.load,
    "ActionPredictor": actpred.load,
}
# onnxruntime 1.22, which Unitree's code pins, reads these versions.
OPSET_VERSION = 20
IR_VERSION = 10
TOLERANCE = 1e-4  # in normalized units
TRACE_BATCH_SIZE = 2  # tracing would make an axis of length 1 static
TRACE_IMAGE_SHAPE = (48, 80)  # not square, so that the padding is traced
VERIFICATION_SIZES = [(1, 64, 64), (3, 90, 160)]  # batch size, image height, image width

# ---- Metadata ------------------------------------------------------------------------------------

G1_OBSERVATION_TERMS = {  # in the order of g1.Robots.observe()
    "joint_angles": "minus default_joint_angles, in rad",
    "joint_velocities": "in rad/s",
    "projected_gravity": "the unit vector of gravity in the pelvis frame; (0, 0, -1) when upright",
    "base_linear_velocity": (
        "in the pelvis frame, in m/s; ignored if config.masked_observation_indices covers it"
    ),
    "base_angular_velocity": "in the pelvis frame, in rad/s",
    "last_action": "the previous `action` output; 0 at the start",
}


def round_values(values: Tensor) -> list[float]:
    """Nested lists with six decimals, which shortens their JSON."""
    return values.double().round(decimals=6).tolist()


def describe_text_encoder(encoder: TextEncoder) -> dict[str, object]:
    """Each phrase's latent, for a numpy program, and the weights, for a Controller."""
    latents = {phrase: round_values(encoder.encode_phrase(phrase)) for phrase in encoder.phrases}
    weights = {name: round_values(weight) for name, weight in encoder.state_dict().items()}
    return {"phrases": latents, "text_weights": weights}


def describe_g1() -> dict[str, object]:
    """What a control loop must know about the robot that a PredActor was trained on."""
    terms = zip(G1_OBSERVATION_TERMS.items(), g1_state.OBSERVATION_PART_DIMS, strict=True)
    return {
        "joint_names": g1_model.get_joint_names(),
        "default_joint_angles": g1.REST.tolist(),  # rad
        "default_base_height": g1.STANDING_QPOS[2],  # m
        "kp": g1_model.STIFFNESS.tolist(),  # N m/rad
        "kd": (g1_model.DAMPING_PER_STIFFNESS * g1_model.STIFFNESS).round(6).tolist(),  # N m s/rad
        "action_scale": g1.ACTION_SCALE,  # rad
        "control_rate": g1_state.CONTROL_RATE,  # Hz
        "observation": [
            {"name": name, "size": size, "meaning": meaning} for (name, meaning), size in terms
        ],
    }


def build_metadata(
    model: Model, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]
) -> dict[str, object]:
    """The JSON object that onnx_runner.parse_metadata() reads."""
    model_metadata = checkpoint.get_dataclass_fields(model, "metadata")
    model_metadata.pop("training_hashes", None)  # they are large, and only evaluation reads them
    metadata: dict[str, object] = {
        "format": migrations.FORMAT,
        "model": type(model).__name__,
        "config": asdict(model.config),
        "metadata": model_metadata,
        "action_transform": checkpoint.get_dataclass_fields(model, "action_transform"),
        "data": model.metadata.to_dict() if isinstance(model.metadata, DatasetMetadata) else {},
        "inputs": {name: asdict(spec) for name, spec in inputs.items()},
        "outputs": {name: asdict(spec) for name, spec in outputs.items()},
    }
    if isinstance(model, predactor_mini.PredActor):
        metadata |= describe_text_encoder(model.text_encoder)
        dims = model.config.observation_dim, model.config.action_dim
        if dims == (g1_state.OBSERVATION_DIM, g1_state.JOINT_COUNT):  # it may be another robot's
            metadata["robot"] = describe_g1()
    return metadata


# ---- Tracing and verification --------------------------------------------------------------------


class Sampler(nn.Module):
    """model.sample() as forward(), which is what torch traces. A model's own is its loss."""

    def __init__(self, model: Model, integrate: flow.Integrator = flow.integrate_euler) -> None:
        super().__init__()
        self.model = model
        self.has_flow_sampler = isinstance(model, pi0_mini.Pi0 | delta_idm.DeltaIdm)
        self.integrate = integrate

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        sample: Callable[..., Tensor | tuple[Tensor, ...]] = self.model.sample
        if self.has_flow_sampler:
            sample = partial(sample, integrate=self.integrate)
        outputs = sample(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def trace_model(model: Model, fixed_batch: bool) -> bytes:
    """The content of the .onnx file."""
    import_optional("onnxscript", "onnx")
    import onnx_graph

    batch_size = 1 if fixed_batch else TRACE_BATCH_SIZE
    examples = make_example_inputs(model, batch_size, *TRACE_IMAGE_SHAPE)
    results = zip(get_output_normalizers(model), Sampler(model)(*examples.values()), strict=True)
    inputs = {name: describe_tensor(name, tensor, fixed_batch) for name, tensor in examples.items()}
    outputs = {name: describe_tensor(name, tensor, fixed_batch) for name, tensor in results}
    dynamic_shapes = tuple(
        {axis: Dim.DYNAMIC for axis, length in enumerate(spec.shape) if isinstance(length, str)}
        for spec in inputs.values()
    )

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Sampler(model, onnx_graph.trace_euler_step).eval(),
            tuple(examples.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(dynamic_shapes,),  # forward() has one argument, *inputs
            opset_version=OPSET_VERSION,
            custom_translation_table=onnx_graph.TRANSLATIONS,
            verbose=False,
            optimize=False,  # its pattern search is slow, and onnxruntime does one anyway
        )
    assert program is not None
    onnx_graph.optimize_graph(program.model)
    program.model.ir_version = IR_VERSION
    program.model.metadata_props[METADATA_KEY] = json.dumps(build_metadata(model, inputs, outputs))
    return program.model_proto.SerializeToString()


def compute_max_difference(model: Model, exported: OnnxModel) -> float:
    """The largest difference of any output, in normalized units, on random inputs."""
    normalizers = get_output_normalizers(model)
    differences = []
    for size in VERIFICATION_SIZES:
        inputs = make_example_inputs(model, *size)
        actual = exported.run({name: tensor.numpy() for name, tensor in inputs.items()})
        for name, expected in zip(normalizers, Sampler(model)(*inputs.values()), strict=True):
            difference = (expected - torch.from_numpy(actual[name])).abs()
            # An idle servo at position 3000 has a scale near float32's resolution there.
            rounding_error = 2 * torch.finfo().eps * expected.abs()
            excess = (difference - rounding_error).clamp(min=0)
            differences.append((excess / normalizers[name].scale).max())
    return torch.stack(differences).max().item()


@torch.no_grad()
def export_model(model: Model, path: Path, fixed_batch: bool = False) -> float:
    """Write the graph if it agrees with torch to TOLERANCE. Returns their largest difference."""
    content = trace_model(model, fixed_batch)
    difference = compute_max_difference(model, OnnxModel(content))
    if not difference <= TOLERANCE:  # NaN fails too
        raise FloatingPointError(
            f"the graph differs from torch by {difference:.1e}, over the tolerance of "
            f"{TOLERANCE:.0e}; nothing was written"
        )
    write_atomically(path, content)
    return difference


def load_any_model(name: str) -> Model:
    """The policy in a checkpoint file, or the shipped one of that name."""
    if is_onnx_path(name):
        raise InputError(f"{name}: is an ONNX file; expected a checkpoint")
    model_name = checkpoint.read_checkpoint(name).model_name
    if model_name not in LOADERS:
        raise InputError(f"{name}: contains a {model_name} model; expected {', '.join(LOADERS)}")
    return LOADERS[model_name](name)


@cli.handle_errors()
def main() -> None:
    parser = cli.make_parser(__doc__)
    parser.add_argument("checkpoint", help="a file, or the name of shipped weights")
    parser.add_argument(
        "--euler-steps",
        dest="num_inference_steps",
        type=cli.parse_positive_int,
        metavar="N",
        help="for π0; fewer are faster (default: the checkpoint's)",
    )
    parser.add_argument(
        "--fixed-batch", action="store_true", help="a batch of 1, in place of a dynamic batch axis"
    )
    args = parser.parse_args()

    model = load_any_model(args.checkpoint)
    if not isinstance(model, pi0_mini.Pi0):
        cli.reject_unused_options(args, "--euler-steps", f"on a {type(model).__name__} model")
    elif args.num_inference_steps:
        model.config = replace(model.config, num_inference_steps=args.num_inference_steps)
    torch.manual_seed(args.seed)
    output_directory = runs.create_output_directory(args, "onnx")
    difference = export_model(model, output_directory / "model.onnx", args.fixed_batch)
    runs.report_metrics(output_directory, {"max_abs_diff": difference})


if __name__ == "__main__":
    main()
