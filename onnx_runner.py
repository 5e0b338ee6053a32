"""Run a model from export_onnx.py on numpy arrays, with neither torch nor the model's own file.

Needs:  numpy, onnxruntime; action_transforms.py, dataset_metadata.py, errors.py, migrations.py.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import migrations
from action_transforms import DeltaActions
from dataset_metadata import DatasetMetadata
from errors import InputError, add_error_context, import_optional

METADATA_KEY = "robot_minis"  # of a JSON object, in the ONNX file's custom metadata
DATASET_MODELS = ("Pi0", "DeltaIdm")


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a graph."""

    shape: list[int | str]  # a dynamic axis has a name in place of a length
    meaning: str  # its content and units


@dataclass(frozen=True)
class ExportMetadata:
    """What an export records about its model, in the current format."""

    model_name: str  # the class that was exported, such as "Pi0"
    config: Mapping[str, Any]  # the fields of that class's Config, as JSON values
    model_metadata: Mapping[str, Any]  # likewise, those of its `.metadata`
    dataset: DatasetMetadata | None  # model_metadata with its type, for a model in DATASET_MODELS
    action_transform: DeltaActions | None  # the graph applies it; its build_input() makes `state`
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    text_weights: Mapping[str, list[list[float]]]  # the state dict of PredActor's text encoder


def is_onnx_path(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".onnx"


def parse_metadata(text: str) -> ExportMetadata:
    """Read the JSON of any format up to the current one."""
    content = json.loads(text)
    if not isinstance(content, dict):
        raise ValueError(f"its {METADATA_KEY} metadata is not a JSON object")
    if content.get("format", 1) > migrations.FORMAT:
        raise ValueError(
            f"has format {content['format']}, and this release reads 1 to {migrations.FORMAT}; "
            "upgrade"
        )
    content = migrations.migrate_export(content)
    has_dataset = content["metadata"] and content["model"] in DATASET_MODELS
    transform = content["action_transform"]
    return ExportMetadata(
        model_name=content["model"],
        config=content["config"],
        model_metadata=content["metadata"],
        dataset=DatasetMetadata.from_fields(content["metadata"]) if has_dataset else None,
        action_transform=DeltaActions(**transform) if transform else None,
        inputs={name: TensorSpec(**spec) for name, spec in content["inputs"].items()},
        outputs={name: TensorSpec(**spec) for name, spec in content["outputs"].items()},
        text_weights=content.get("text_weights", {}),
    )


class OnnxModel:
    """An onnxruntime session, from a file or its bytes. `model_name` is the class it must hold."""

    def __init__(self, source: str | Path | bytes, model_name: str | None = None) -> None:
        name = "the ONNX graph" if isinstance(source, bytes) else source
        onnxruntime = import_optional("onnxruntime", "onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # these operators are too small to gain from more
        try:
            self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no other base class
            raise InputError(f"{name}: not a model from export_onnx.py ({error})") from error

        properties = self.session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in properties:
            raise InputError(
                f"{name}: not a model from export_onnx.py (no {METADATA_KEY} metadata)"
            )
        with add_error_context(name):
            self.metadata = parse_metadata(properties[METADATA_KEY])
        if model_name not in (None, self.metadata.model_name):
            raise InputError(
                f"{name}: contains a {self.metadata.model_name} model; expected a {model_name}"
            )
        self.has_fixed_batch = all(spec.shape[0] == 1 for spec in self.metadata.inputs.values())

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs, by tensor name. A graph with a fixed batch of 1 runs once for each row."""
        if self.has_fixed_batch:
            rows = zip(*inputs.values(), strict=True)
            feeds = [{name: x[None] for name, x in zip(inputs, row, strict=True)} for row in rows]
            results = [self.session.run(None, feed) for feed in feeds]
            outputs = [np.concatenate(parts) for parts in zip(*results, strict=True)]
        else:
            outputs = self.session.run(None, inputs)
        return dict(zip(self.metadata.outputs, outputs, strict=True))
