"""What `python pi0_mini.py` trains: its options, and a model sized for the data.

Shapes: N samples, H steps in a chunk, A action dimensions, S state dimensions.
Needs:  action_limits.py, dataset_loader.py, pi0_inference.py, pi0_training.py, cli.py and what they
        need.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

import action_limits
import checkpoint
import cli
import dataset_loader
import robot_data
from action_transforms import (
    DeltaActions,
    compute_circular_means,
    find_interval_centers,
    find_periods,
    wrap_angles,
)
from dataset_metadata import ActionReference, SafetyLimits
from errors import InputError
from pi0_inference import Pi0Config, Pi0Model, get_metadata, get_state_dim
from pi0_training import get_previous_actions, sample_state_input
from preprocess import MAX_NORMALIZED_VALUE, Normalizer
from robot_data import ChunkDataset, DatasetSplit
from tokenizer import build_vocabulary

NETWORK_OPTIONS = "--variant --width --depth --picture-size --no-state --no-history --offsets"
TRAINING_OPTIONS = (
    "--steps --resume --device --init --learning-rate --batch --starts --train-on-all "
    "--no-augmentation"
)
TEMPERATURE = 0.3  # samples stay near the typical chunk, with enough noise to escape a stall
STATE_CHANGE_MARGIN = 2  # times the data's largest; more means a pause, or an arm moved by hand
CALIBRATION_IMAGE_COUNT = 256
MAX_SCALE_RATIO = 10  # between pretraining and fine-tuning data; more suggests other units


# ---- Options -------------------------------------------------------------------------------------


def parse_options(doc: str | None) -> argparse.Namespace:
    parser = cli.make_parser(doc, trains=True)
    dataset_loader.add_dataset_options(parser, default="roads")
    add = parser.add_argument
    positive = cli.parse_positive_int
    add("--checkpoint", help="evaluate these weights instead of training")
    add("--init", help="fine-tune these weights")
    add("--overfit", action="store_true", help="memorize one sample")
    add("--variant", choices=["pi0", "pi05"])
    add("--width", type=positive, help="of the VLM; the other widths scale with it")
    add("--depth", type=positive, help="layers in each expert")
    add("--horizon", type=positive, help="steps in an action chunk")
    add("--picture-size", dest="image_size", type=positive, help="pixels a side, a multiple of 32")
    add("--no-state", action="store_true", help="do not give the state to the network")
    add("--no-history", action="store_true", help="give it the state, but not its latest change")
    add(
        "--offsets",
        dest="action_reference",
        choices=["previous", "state", "none"],
        help="what position targets are learned as deltas from",
    )
    add("--learning-rate", type=float, help="the peak of the schedule")
    add("--batch", dest="batch_size", type=positive, help="observations in a step")
    add(
        "--starts",
        dest="episode_start_weight",
        type=float,
        help="extra sampling weight of an episode's first steps",
    )
    add("--train-on-all", action="store_true", help="hold out no episodes, and report no error")
    add("--no-augmentation", action="store_true", help="neither shift images nor vary their light")
    add("--euler-steps", dest="num_inference_steps", type=positive, help="in sampling")
    add("--temperature", type=float, help="scales the sampling noise; 0 gives the typical chunk")

    args = parser.parse_args()
    if args.checkpoint:
        options = f"{NETWORK_OPTIONS} {TRAINING_OPTIONS} --horizon"
        cli.reject_unused_options(args, options, "with --checkpoint; --init fine-tunes")
    if args.overfit or args.data[0] in dataset_loader.GENERATED_DATASETS:
        cli.reject_unused_options(args, "--train-on-all --no-history", "without recorded episodes")
    if args.init:
        cli.reject_unused_options(args, NETWORK_OPTIONS, "with --init, which sets the network")
    if not 0 <= (args.temperature or 0) <= 2:
        raise InputError(f"--temperature must be 0 to 2, got {args.temperature}")
    if not 0 <= (args.episode_start_weight or 0) <= 1000:
        raise InputError(f"--starts must be 0 to 1000, got {args.episode_start_weight}")
    return args


def apply_options[Config: Pi0Config](config: Config, args: argparse.Namespace) -> Config:
    config = replace(
        config,
        variant=args.variant or config.variant,
        depth=args.depth or config.depth,
        action_horizon=args.horizon or config.action_horizon,
        image_size=args.image_size or config.image_size,
        num_inference_steps=args.num_inference_steps or config.num_inference_steps,
    )
    if not args.width:
        return config
    expert_width = 2 * max(args.width // 4, 2)  # half the VLM's, and even
    mlp_widths = 2 * args.width, 2 * expert_width
    return replace(
        config, vlm_width=args.width, action_expert_width=expert_width, mlp_widths=mlp_widths
    )


def make_request(
    args: argparse.Namespace, config: Pi0Config, pretrained: Pi0Model | None
) -> dataset_loader.DatasetRequest:
    return dataset_loader.DatasetRequest.from_args(
        args,
        config.action_horizon,
        config.image_size,
        metadata=get_metadata(pretrained) if pretrained else None,
        is_training=not args.checkpoint,
    )


def load_split(request: dataset_loader.DatasetRequest, args: argparse.Namespace) -> DatasetSplit:
    if args.overfit:
        return dataset_loader.load_overfit_split(request)
    if args.train_on_all:
        dataset = dataset_loader.read_dataset(request)
        return DatasetSplit(train=dataset, test=dataset[:0])
    return dataset_loader.load_split(request)


# ---- A model for the data ------------------------------------------------------------------------


def fit_extrapolation(dataset: ChunkDataset) -> Tensor:
    """(S, H 2): from a trajectory's history to its future steps, by ridge regression.

    Each step is the last one plus a linear function of the last 6 accelerations, shared by x and y.
    Unlike a network trained on a few drives, that generalizes to other turns and speeds.
    """

    def compute_accelerations(states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, 2)).mT.diff(n=2)[..., -6:].double()  # (N, 2, up to 6)

    inputs = compute_accelerations(dataset.states).flatten(0, 1)
    step_changes = dataset.actions - dataset.previous_actions[:, -1:]
    targets = step_changes.mT.flatten(0, 1).double()  # (N 2, H)
    ridge = 0.02 * inputs.square().sum(0).mean() + 1e-3
    gram = inputs.T @ inputs + ridge * torch.eye(inputs.shape[1])
    weights = torch.linalg.solve(gram, inputs.T @ targets)

    basis = torch.eye(dataset.states.shape[1])
    change_matrix = (compute_accelerations(basis) @ weights).mT.float()  # (S, H, 2)
    hold_matrix = torch.from_numpy(dataset.features.make_hold_matrix())
    return (hold_matrix[:, None] + change_matrix).flatten(1)


def find_angle_periods(dataset: ChunkDataset) -> tuple[np.ndarray, np.ndarray]:
    """The periods (S,) and (A,) of angles that wrap around. A joint shares its target's."""
    episode_indices = dataset.episode_indices.numpy()
    state_periods = find_periods(dataset.states.numpy(), episode_indices)
    action_periods = find_periods(dataset.actions[:, 0].numpy(), episode_indices)
    for action_index, state_index in enumerate(dataset.features.position_targets):
        if state_index is not None:
            period = max(state_periods[state_index], action_periods[action_index])
            state_periods[state_index] = action_periods[action_index] = period
    return state_periods, action_periods


def make_action_transform(
    dataset: ChunkDataset, reference: ActionReference, use_state: bool
) -> DeltaActions | None:
    features = dataset.features
    state_dim = len(features.state_names)
    if features.is_trajectory:
        if reference == "none":
            return None
        extrapolation = fit_extrapolation(dataset).tolist()
        return DeltaActions(state_dim, features.position_targets, extrapolation=extrapolation)

    transform = DeltaActions(state_dim, features.position_targets, reference == "previous")
    if reference == "none" or not transform.has_position_targets:
        absolute = (None,) * len(features.action_names)
        transform = DeltaActions(state_dim if use_state else 0, absolute)
    _, periods = find_angle_periods(dataset)
    if not periods.any():
        return transform if transform.has_position_targets else None
    actions = dataset.actions[:, 0].numpy()
    is_absolute = [index is None for index in transform.position_targets]
    delta_centers = np.where(is_absolute, compute_circular_means(actions, periods), 0)
    action_centers = find_interval_centers(actions.min(0), actions.max(0), periods)
    return replace(
        transform,
        periods=periods.tolist(),
        delta_centers=delta_centers.tolist(),
        action_centers=action_centers.tolist(),
    )


def add_state_history(transform: DeltaActions | None, dataset: ChunkDataset) -> DeltaActions | None:
    """Also give the network the state's latest change: an image does not show a velocity."""
    periods, _ = find_angle_periods(dataset)
    changes = wrap_angles((dataset.states - dataset.previous_states).numpy(), periods)
    max_change = STATE_CHANGE_MARGIN * np.nan_to_num(np.abs(changes)).max(0)
    if not max_change.any():
        return transform
    transform = transform or DeltaActions(len(periods), (None,) * dataset.actions.shape[2])
    return replace(transform, max_state_change=max_change.tolist(), state_periods=periods.tolist())


def has_history(model: Pi0Model) -> bool:
    return bool(model.action_transform and model.action_transform.max_state_change)


def measure_limits(dataset: ChunkDataset) -> SafetyLimits:
    return action_limits.compute_limits(
        states=dataset.states.numpy(),
        actions=dataset.actions[:, 0].numpy(),
        previous_actions=get_previous_actions(dataset),
        episode_indices=dataset.episode_indices.numpy(),
        position_targets=dataset.features.position_targets or [None] * dataset.actions.shape[2],
        state_periods=find_angle_periods(dataset)[0],
    )


def build_model[Config: Pi0Config, Model: Pi0Model](
    model_type: Callable[[Config], Model],
    config: Config,
    split: DatasetSplit,
    reference: ActionReference,
    use_state: bool = True,
    use_history: bool = False,
) -> Model:
    """A calibrated model, with the data's dimensions and vocabulary."""
    dataset = split.train
    transform = make_action_transform(dataset, reference, use_state)
    if use_state and use_history:
        transform = add_state_history(transform, dataset)
    state_size = transform.network_state_dim if transform else len(dataset.features.state_names)
    prompts = [prompt for part in split for prompt in part.prompts]
    words = build_vocabulary(prompts)
    config = replace(
        config,
        vocabulary=tuple(dict.fromkeys(config.vocabulary + words)),  # old words keep their ids
        camera_count=len(dataset.features.cameras),
        # A prompt that never varies tells the network nothing, and each of its tokens costs time.
        max_prompt_length=1 if len(set(prompts)) == 1 else None,
        state_size=state_size if use_state else 0,
        action_size=len(dataset.features.action_names),
        action_horizon=dataset.actions.shape[1],
    )
    model = model_type(config)
    model.action_transform = transform
    # An extrapolated trajectory is meant for turns and speeds that the data lacks.
    limits = None if transform and transform.extrapolation else measure_limits(dataset)
    metadata = robot_data.build_metadata(split)
    model.metadata = replace(metadata, action_reference=reference, limits=limits)
    images = dataset.subsample(CALIBRATION_IMAGE_COUNT).images
    state = sample_state_input(model, dataset)
    model.calibrate(images, state, dataset.actions, dataset.action_mask)
    return model


def choose_action_reference(
    args: argparse.Namespace, dataset: ChunkDataset, use_state: bool, pretrained: Pi0Model | None
) -> ActionReference:
    has_position_targets = any(index is not None for index in dataset.features.position_targets)
    can_use_previous = use_state and has_position_targets
    if pretrained:
        reference = get_metadata(pretrained).action_reference
        return "state" if reference == "previous" and not can_use_previous else reference
    if args.action_reference == "previous" and not can_use_previous:
        raise InputError("--offsets previous needs position targets, and no --no-state")
    if args.action_reference:
        return args.action_reference
    if not use_state or args.overfit or args.data[0] in ("roads", "forks"):
        return "none"
    if can_use_previous and args.data != ["tabletop"]:  # whose state is its previous action
        return "previous"
    return "state"


def merge_normalizer(fitted: Normalizer, pretrained: Normalizer) -> bool:
    """Keep the pretrained statistics, on which the weights depend, where they suit the new data.

    Returns whether every column was kept.
    """
    if fitted.scale.shape != pretrained.scale.shape:
        return False
    ratio = fitted.scale / pretrained.scale
    is_kept = torch.maximum(ratio, 1 / ratio) < MAX_SCALE_RATIO
    is_kept &= pretrained(fitted.center).abs() < MAX_NORMALIZED_VALUE
    fitted.center[is_kept] = pretrained.center[is_kept]
    fitted.scale[is_kept] = pretrained.scale[is_kept]
    return bool(is_kept.all())


def get_extrapolation_shape(transform: DeltaActions | None) -> tuple[int, ...]:
    return np.shape(transform.extrapolation) if transform and transform.extrapolation else ()


def without_history(transform: DeltaActions | None) -> DeltaActions | None:
    return transform and replace(transform, max_state_change=(), state_periods=())


def load_pretrained(model: Pi0Model, pretrained: Pi0Model) -> None:
    """For fine-tuning: copy every weight of the same shape into a calibrated model."""
    model.image_encoder = pretrained.image_encoder  # whole, since no shape depends on the data
    weights = dict(pretrained.state_dict())
    old_rows = weights["token_embedding.weight"]
    new_rows = model.state_dict()["token_embedding.weight"][len(old_rows) :]
    weights["token_embedding.weight"] = torch.cat([old_rows, new_rows])
    excluded = ["state_normalizer", "action_normalizer"]
    if not model.config.state_size:
        excluded += ["state_proj", "state_position_embedding"]
    weights = {key: weights[key] for key in weights if key.partition(".")[0] not in excluded}
    copied_keys = checkpoint.copy_matching_weights(cast(nn.Module, model), weights)
    reinitialized = {key.partition(".")[0] for key in model.state_dict().keys() - copied_keys}

    old_transform = pretrained.action_transform
    shape = get_extrapolation_shape(model.action_transform)
    if shape and shape == get_extrapolation_shape(old_transform):
        model.action_transform = old_transform  # it was fitted, and the weights depend on it
    if merge_normalizer(model.state_normalizer, pretrained.state_normalizer):
        reinitialized.remove("state_normalizer")
    has_same_deltas = without_history(model.action_transform) == without_history(old_transform)
    if has_same_deltas and merge_normalizer(model.action_normalizer, pretrained.action_normalizer):
        reinitialized.remove("action_normalizer")

    new_words = model.config.vocabulary[len(pretrained.config.vocabulary) :]
    print(f"New words: {' '.join(new_words) or 'none'}")
    print(f"Reinitialized for this data: {', '.join(sorted(reinitialized)) or 'nothing'}")


def require_compatible_model(model: Pi0Model, dataset: ChunkDataset, name: str) -> None:
    """Raise InputError, with the differences, for a model that was made for other data."""
    config = model.config
    features = dataset.features
    sizes = {
        "camera_count": (config.camera_count, len(features.cameras)),
        "action_horizon": (config.action_horizon, dataset.actions.shape[1]),
        "action_size": (config.action_size, len(features.action_names)),
    }
    if model_features := get_metadata(model).features:
        model_features.require_compatible(features, name, "this --data")
    elif get_state_dim(model):
        sizes["state_size"] = get_state_dim(model), len(features.state_names)
    differences = [
        f"its {key} is {model_size}, the data's {data_size}"
        for key, (model_size, data_size) in sizes.items()
        if model_size != data_size
    ]
    if differences:
        raise InputError(f"{name} does not match this --data: {'; '.join(differences)}")


def prepare_model[Config: Pi0Config, Model: Pi0Model](
    model_type: Callable[[Config], Model],
    config: Config,
    split: DatasetSplit,
    args: argparse.Namespace,
    pretrained: Model | None,
) -> Model:
    """The model that the options ask to evaluate, fine-tune or train from scratch."""
    if pretrained and args.checkpoint:
        require_compatible_model(pretrained, split.test, args.checkpoint)
        model = model_type(config)  # --euler-steps may have changed the config
        model.image_encoder = pretrained.image_encoder
        checkpoint.copy_matching_weights(cast(nn.Module, model), pretrained.state_dict())
        model.action_transform = pretrained.action_transform
        metadata = get_metadata(pretrained)
    else:
        use_state = pretrained.config.state_size > 0 if pretrained else not args.no_state
        reference = choose_action_reference(args, split.train, use_state, pretrained)
        use_history = has_history(pretrained) if pretrained else not args.no_history
        use_history &= args.data[0] not in dataset_loader.GENERATED_DATASETS
        model = build_model(model_type, config, split, reference, use_state, use_history)
        metadata = replace(get_metadata(model), temperature=TEMPERATURE)
        if pretrained:
            load_pretrained(model, pretrained)
            previous = get_metadata(pretrained)
            hashes = robot_data.build_metadata(split, previous).training_hashes
            metadata = replace(metadata, training_hashes=hashes, temperature=previous.temperature)
    if args.temperature is not None:
        metadata = replace(metadata, temperature=args.temperature)
    model.metadata = metadata
    return model
