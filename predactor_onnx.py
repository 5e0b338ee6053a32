"""An exported PredActor behind the torch model's interface, so that a Controller runs either.

Needs:  predactor_mini.py, onnx_runner.py and what they need. An .onnx file takes the [onnx] extra.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

import guidance
import predactor_mini
from dataset_metadata import convert_lists
from errors import InputError
from g1_control import ControlConfig
from onnx_runner import OnnxModel, is_onnx_path
from text_encoder import TextEncoder


def build_dataclass[Instance](
    dataclass_type: Callable[..., Instance], fields: Mapping[str, object]
) -> Instance:
    """From JSON values, whose lists were tuples."""
    return dataclass_type(**{name: convert_lists(value) for name, value in fields.items()})


class OnnxPredActor:
    """A predactor_mini.SamplingPolicy whose sample() runs in onnxruntime."""

    def __init__(self, path: str | Path) -> None:
        self.graph = OnnxModel(path, "PredActor")
        stored = self.graph.metadata
        self.config = config = build_dataclass(predactor_mini.Config, stored.config)
        self.metadata = build_dataclass(ControlConfig, stored.model_metadata)
        self.text_encoder = TextEncoder(
            config.phrases, config.sentence_encoder, config.sentence_dim
        )
        weights = {name: torch.tensor(value) for name, value in stored.text_weights.items()}
        self.text_encoder.load_state_dict(weights)

    def sample(
        self,
        history: Tensor,
        text: Tensor,
        noise: Tensor,
        guidance_scale: Tensor,
        targets: Tensor,
        gains: Tensor,
        cost: guidance.Cost | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As PredActor.sample()."""
        if cost is not None:
            raise InputError("a custom cost needs gradients, so a checkpoint and not its export")
        tensors = [history, text, noise, guidance_scale, targets, gains]
        names = self.graph.metadata.inputs
        outputs = self.graph.run({name: x.numpy() for name, x in zip(names, tensors, strict=True)})
        return torch.from_numpy(outputs["action"]), torch.from_numpy(outputs["states"])


def load_policy(name: str | Path) -> predactor_mini.SamplingPolicy:
    """A PredActor from an .onnx file, a checkpoint or the name of shipped weights."""
    return OnnxPredActor(name) if is_onnx_path(name) else predactor_mini.load(name)
