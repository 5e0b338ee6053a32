"""Checkpoints: one file with all that is needed to run a model, evaluate it or resume its training.

A model is an nn.Module built from one frozen dataclass, its `.config`. The vocabulary is part of
that config and the normalization statistics are buffers, so neither can be separated from the
weights. A model may have two more dataclasses: `.metadata` and `.action_transform`.

Needs:  torch; errors.py, file_io.py, migrations.py, and data/ for the shipped weights.
"""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

import migrations
from errors import InputError
from file_io import DATA_DIRECTORY, open_atomically
from migrations import FORMAT, Checkpoint

SHIPPED_NAMES = (
    "pi0",
    "pi05",
    "metaworld",
    "delta_idm",
    "predactor",
    "actpred",
    "teacher",
    "motion_clip",
)


def get_dataclass_fields(model: nn.Module, attribute: str) -> dict[str, object]:
    """One of a model's dataclasses as a dict, which is empty if the model has none."""
    value = getattr(model, attribute, None)
    return {} if value is None else asdict(value)


def save_checkpoint(
    path: str | Path,
    model: nn.Module,
    training_state: Mapping[str, object] | None = None,
    half: bool = False,
) -> None:
    """`training_state` is what --resume needs. `half` stores the matrices as float16."""
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if half and weight.ndim > 1:
            weights[name] = weights[name].half()
    content = {
        "format": FORMAT,
        "model": type(model).__name__,
        "config": get_dataclass_fields(model, "config"),
        "metadata": get_dataclass_fields(model, "metadata"),
        "action_transform": get_dataclass_fields(model, "action_transform"),
        "weights": weights,
        "training": training_state,
    }
    with open_atomically(Path(path)) as file:
        torch.save(content, file)


def read_checkpoint(name: str | Path, model_name: str | None = None) -> Checkpoint:
    """A file or shipped weights, in the current format. `model_name` is the class it must hold."""
    path = DATA_DIRECTORY / f"{name}.pt" if name in SHIPPED_NAMES else Path(name)
    if not path.is_file():
        names = ", ".join(SHIPPED_NAMES)
        raise InputError(f"{path}: no such checkpoint; expected a file or one of {names}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: truncated, or not a checkpoint")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch has no single error type for a file that it rejects
        raise InputError(f"{path}: corrupt, or contains pickled code, which never runs") from error
    if not isinstance(content, dict) or {"format", "model", "config", "weights"} - content.keys():
        raise InputError(f"{path}: not a robot-minis checkpoint")
    if content["format"] not in range(1, FORMAT + 1):
        raise InputError(
            f"{path}: has format {content['format']}, and this release reads 1 to {FORMAT}; upgrade"
        )
    if model_name not in (None, content["model"]):
        raise InputError(f"{name}: contains a {content['model']} model; expected a {model_name}")

    saved = Checkpoint(
        source=str(name),
        model_name=content["model"],
        config=content["config"],
        metadata=content.get("metadata", {}),
        action_transform=content.get("action_transform", {}),
        weights=content["weights"],
        training_state=content.get("training") or {},
    )
    try:
        migrations.migrate_checkpoint(saved, content)
    except (TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{path}: invalid for format {content['format']} ({error!r})") from error
    return saved


def restore_model[Config, Model: nn.Module](
    saved: Checkpoint, model_type: Callable[[Config], Model], config_type: type[Config]
) -> Model:
    """Build a checkpoint's model, in evaluation mode on the CPU."""
    try:
        model = model_type(config_type(**saved.config))
        migrations.restore_retired_layers(model, saved.weights)
        model.load_state_dict(saved.weights)
    except (TypeError, RuntimeError) as error:
        message = f"its config and weights do not match {saved.model_name} ({error})"
        raise InputError(f"{saved.source}: {message}") from error
    return model.eval()


def load_model[Config, Model: nn.Module](
    name: str | Path, model_type: type[Model], config_type: type[Config]
) -> Model:
    """Read and build a model that has no metadata."""
    return restore_model(read_checkpoint(name, model_type.__name__), model_type, config_type)


def copy_matching_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> set[str]:
    """Copy each of `weights` that has the same shape in `model`, and return their keys.

    A key that the model lacks is a KeyError, so that a renamed layer is never silently skipped.
    """
    state_dict = model.state_dict()
    keys = {key for key, weight in weights.items() if weight.shape == state_dict[key].shape}
    model.load_state_dict({key: weights[key] for key in keys}, strict=False)
    return keys


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())
