"""actpred: predict the next row of a servo script from its last five rows and a camera image.

A hobby robot plays a .mt script: a table with a column for each servo and a row for each keyframe,
such as `45 30 90 50;` for three angles and a delay. The model follows actpred's test report, and
has three small networks. An image encoder and an action encoder each make a feature vector, and
FusionHead maps the two to the next row. This file adds MixtureHead, an alternative to FusionHead
that learns from the few hundred rows that such a robot's scripts have.

Run:     python actpred.py [--data DIRECTORY] [--plain]        pre-train on .mt scripts
         python actpred.py --init actpred [--data RECORDINGS]  fine-tune with images
         python actpred.py --extend SCRIPT.mt --rows 20        continue a script's cycle
Paper:   none. --plain has the layers and parameter counts of the report.
Differs: columns are normalized, and not padded to 18; the loss is L1; pre-training skips the image
         encoder.
Shapes:  B batch, F rows of history, A columns (the report's action_dim).
Needs:   torch, numpy; preprocess.py, errors.py. The MobileNetV2 backbone takes the [vision] extra.
Command: actpred_data.py, actpred_eval.py, mt_extend.py, training.py, image_io.py and what they
         need; data/actpred.pt.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from errors import InputError, import_optional, require_finite
from preprocess import IMAGE_SIZE, Normalizer, check_pixel_range, check_shape, resize_with_pad

if TYPE_CHECKING:
    from image_io import ImageSource
    from servo_data import Episode
    from training import Run

# The report's layer widths, which give its 142,034 parameters at 18 columns.
HIDDEN_WIDTH = 64
FUSION_WIDTH = 128


@dataclass(frozen=True)
class Config:
    columns: tuple[str, ...]  # their names, such as "s1.A"
    history_length: int = 5  # rows
    encoder: str = "mlp"  # the action encoder: "mlp" or "gru"
    backbone: str = "simple"  # the image encoder: "simple" or "mobilenet_v2"
    use_mixture_head: bool = True  # False is the report's model, with FusionHead

    def __post_init__(self) -> None:
        if self.encoder not in ("mlp", "gru"):
            raise InputError(f'encoder must be "mlp" or "gru", got {self.encoder!r}')
        if self.backbone not in ("simple", "mobilenet_v2"):
            raise InputError(f'backbone must be "simple" or "mobilenet_v2", got {self.backbone!r}')
        if self.history_length < 2:
            raise InputError(f"history_length must be 2 or more, got {self.history_length}")


@dataclass(frozen=True)
class Metadata:
    """What a checkpoint records about its training data."""

    training_hashes: tuple[str, ...]  # of its windows, so that evaluation can exclude their files


# ---- The report's model --------------------------------------------------------------------------


class SimpleCNN(nn.Sequential):
    """Four convolutions that each halve the resolution, and then global average pooling."""

    feature_dim = 128

    def __init__(self) -> None:
        super().__init__()
        for in_channels, out_channels in pairwise((3, 16, 32, 64, self.feature_dim)):
            self.append(nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1))
            self.append(nn.BatchNorm2d(out_channels))
            self.append(nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:  # (B, 3, 64, 64), from 0 to 255
        feature_map = super().forward(images * (2 / 255) - 1)  # (B, 128, 4, 4)
        return feature_map.mean((2, 3))


class MobileNetEncoder(nn.Module):
    """The report's other backbone: MobileNetV2, pretrained on ImageNet and frozen."""

    feature_dim = 1280

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        timm = import_optional("timm", "vision")
        network = timm.create_model("mobilenetv2_100.ra_in1k", pretrained, num_classes=0)
        self.network = network.requires_grad_(False)
        self.pixel_normalizer = Normalizer(3)
        self.pixel_normalizer.center[:] = 255 * torch.tensor(network.pretrained_cfg["mean"])
        self.pixel_normalizer.scale[:] = 255 * torch.tensor(network.pretrained_cfg["std"])

    def forward(self, images: Tensor) -> Tensor:  # (B, 3, 64, 64), from 0 to 255
        self.network.eval()  # in training too, so that BatchNorm keeps ImageNet's statistics
        normalized = self.pixel_normalizer(images.movedim(1, 3)).movedim(3, 1)
        return self.network(normalized)


class ActionEncoder(nn.Module):
    """Encodes a history (B, F, feature_count) as (B, 64), with an MLP or a GRU.

    `zero_indices` are entries of the flattened history that are always 0. The MLP omits them.
    """

    def __init__(
        self, config: Config, feature_count: int, zero_indices: tuple[int, ...] = ()
    ) -> None:
        super().__init__()
        entry_count = config.history_length * feature_count
        self.input_indices = [index for index in range(entry_count) if index not in zero_indices]
        self.layers: nn.Module
        if config.encoder == "gru":
            self.layers = nn.GRU(feature_count, HIDDEN_WIDTH, batch_first=True)
        else:
            self.layers = nn.Sequential(
                nn.Linear(len(self.input_indices), HIDDEN_WIDTH),
                nn.ReLU(),
                nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
                nn.ReLU(),
            )

    def forward(self, history: Tensor) -> Tensor:
        if isinstance(self.layers, nn.GRU):
            _, final_state = self.layers(history)  # (1, B, 64)
            return final_state[0]
        return self.layers(history.flatten(1)[:, self.input_indices])


class FusionHead(nn.Module):
    """Regresses the next row (B, A) from the history (B, F, A) and an image embedding (B, 128).

    The report concatenates the two encoders' outputs under one linear layer. That equals the sum
    of one projection for each, and in this form the image can be left out.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.action_encoder = ActionEncoder(config, feature_count=len(config.columns))
        self.history_projection = nn.Linear(HIDDEN_WIDTH, FUSION_WIDTH)
        self.hidden_layer = nn.Linear(FUSION_WIDTH, HIDDEN_WIDTH)
        self.output_layer = nn.Linear(HIDDEN_WIDTH, len(config.columns))

    def forward(self, history: Tensor, image_embedding: Tensor) -> Tensor:
        history_embedding = self.history_projection(self.action_encoder(history))
        fused = F.relu(history_embedding + image_embedding)
        return self.output_layer(F.relu(self.hidden_layer(fused)))


# ---- An addition, for small sets of real scripts -------------------------------------------------

COLUMN_FEATURE_COUNT = 6
# asinh is linear for differences below 1 / ASINH_INPUT_GAIN, and logarithmic above. So a gait of 2
# degrees and a jump of 90 both give features near unit size.
ASINH_INPUT_GAIN = 6
ASINH_OUTPUT_GAIN = 2
# A residual is scaled by how far its column moved within the history, so a still servo stays still.
RESIDUAL_GAIN = 0.075
MIN_RESIDUAL_SCALE = 0.009  # above 0, so that an image can still move that servo


def compute_column_features(history: Tensor, velocity: Tensor) -> Tensor:
    """Features (B, A, F, 6) of each column's history and velocity, both (B, A, F).

    0 to 2 are its velocity, its offset from the last row and its value. 3 to 5 are the mean
    magnitudes of those over all columns.
    """

    def compress_range(differences: Tensor) -> Tensor:
        return ASINH_OUTPUT_GAIN * (ASINH_INPUT_GAIN * differences).asinh()

    offset_from_last = history - history[..., -1:]
    features = torch.stack(
        [compress_range(velocity), compress_range(offset_from_last), history], dim=-1
    )
    # The mean offset is 0 where a whole row equals the last one, which reveals a cycle.
    pose_features = features.abs().mean(1, keepdim=True).expand_as(features)
    return torch.cat([features, pose_features], dim=-1)


class MixtureHead(nn.Module):
    """FusionHead's layers, shared by all columns, as a softmax gate over simple predictions.

    Sharing gives the weights A times as many examples. And since every candidate is a plausible
    value, even an undertrained gate predicts a plausible row.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        # Features 0 and 3 (velocity) are 0 in the first row, and 1 and 4 (offset) in the last.
        last_row_start = COLUMN_FEATURE_COUNT * (config.history_length - 1)
        zero_indices = (0, 3, last_row_start + 1, last_row_start + 4)
        self.action_encoder = ActionEncoder(config, COLUMN_FEATURE_COUNT, zero_indices)
        self.history_projection = nn.Linear(HIDDEN_WIDTH, FUSION_WIDTH)
        self.hidden_layer = nn.Linear(FUSION_WIDTH, HIDDEN_WIDTH)
        self.gate = nn.Linear(HIDDEN_WIDTH, config.history_length + 2)  # a logit for each candidate
        # Never called: forward() applies row i of its weight to column i alone.
        self.output_layer = nn.Linear(HIDDEN_WIDTH, len(config.columns))

    def forward(self, history: Tensor, image_embedding: Tensor) -> Tensor:
        history = history.mT  # (B, A, F)
        velocity = F.pad(history.diff(), (1, 0))
        features = compute_column_features(history, velocity)

        encoded = self.action_encoder(features.flatten(0, 1))  # each column is a sample: (B*A, 64)
        history_embedding = self.history_projection(encoded).unflatten(0, history.shape[:2])
        fused = F.relu(history_embedding + image_embedding[:, None])
        hidden = F.relu(self.hidden_layer(fused))  # (B, A, 64)

        # The candidates are each row of the history, the rest pose, and a linear extrapolation.
        last_row = history[..., -1:]
        rest_pose = torch.zeros_like(last_row)  # normalization centers the columns on it
        extrapolation = last_row + velocity[..., -1:]
        candidates = torch.cat([history, rest_pose, extrapolation], dim=-1)  # (B, A, F + 2)
        mixture = (self.gate(hidden).softmax(-1) * candidates).sum(-1)

        # Only this layer is not shared between the columns.
        residual = (hidden * self.output_layer.weight).sum(-1) + self.output_layer.bias
        residual_scale = RESIDUAL_GAIN * velocity.abs().sum(-1) + MIN_RESIDUAL_SCALE
        return mixture + residual * residual_scale


# ---- The model -----------------------------------------------------------------------------------


class ActionPredictor(nn.Module):
    """Fit its `normalizer`, minimize the loss that forward() returns, and then call sample()."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.metadata: Metadata | None = None
        self.normalizer = Normalizer(len(config.columns))
        self.image_encoder = SimpleCNN() if config.backbone == "simple" else MobileNetEncoder()
        self.head = MixtureHead(config) if config.use_mixture_head else FusionHead(config)
        # Scripts have no images, so this stays zero until fine-tuning on recordings.
        self.image_projection = nn.Linear(self.image_encoder.feature_dim, FUSION_WIDTH, bias=False)
        nn.init.zeros_(self.image_projection.weight)

    def check_rows(self, name: str, rows: Tensor, row_axis: str, row_count: int) -> None:
        lengths = {row_axis: row_count, "len(config.columns)": len(self.config.columns)}
        check_shape(name, rows, f"B {row_axis} len(config.columns)", **lengths)

    def encode_image(self, images: Tensor) -> Tensor:
        """Features (B, feature_dim) of images (B, height, width, 3) of any size, from 0 to 255."""
        return self.image_encoder(resize_with_pad(images.float()).permute(0, 3, 1, 2))

    def embed_image(self, images: Tensor, batch_size: int) -> Tensor:
        """(B, 128), from images or from the features that a frozen encoder gave earlier."""
        if images.ndim == 2 and images.shape == (batch_size, self.image_encoder.feature_dim):
            return self.image_projection(images)
        check_shape("images", images, "B height width 3", B=batch_size)
        check_pixel_range("images", images)
        return self.image_projection(self.encode_image(images))

    def predict_normalized(self, images: Tensor | None, history: Tensor) -> Tensor:
        """The next row (B, A) after `history` (B, F, A). NaN marks a column that a script lacks."""
        history = torch.where(history.isnan(), 0, history)
        if images is None:  # the report feeds blank images, which collapse BatchNorm's statistics
            return self.head(history, history.new_zeros(1, FUSION_WIDTH))
        return self.head(history, self.embed_image(images, history.shape[0]))

    def forward(self, windows: Tensor, noise: Tensor, images: Tensor | None = None) -> Tensor:
        """The L1 loss on windows (B, F + 1, A), with `noise` added to the history.

        Unlike in sample(), the rows must be normalized already, since augmentation scales them.
        """
        window_length = self.config.history_length + 1
        self.check_rows("windows", windows, "config.history_length+1", window_length)
        history = windows[:, :-1]
        target = windows[:, -1]
        error = self.predict_normalized(images, history + noise) - target.nan_to_num()
        return error[~target.isnan()].abs().mean()

    def sample(self, image: Tensor | None, history: Tensor) -> Tensor:
        """The next row (B, A). It and `history` (B, F, A) are in the script's units."""
        self.check_rows("history", history, "config.history_length", self.config.history_length)
        prediction = self.predict_normalized(image, self.normalizer(history))
        return self.normalizer.unnormalize(prediction)


# ==================================================================================================
# The model ends here. Below are inference on a robot, and the command that trains it.
# ==================================================================================================

MAX_CONTROL_HISTORY = 100  # rows passed to predict(), so that a step's cost does not grow
PRETRAINING_STEPS = 1000
FINE_TUNING_STEPS = 2000  # more, since the image encoder starts untrained


class ActionPredictorInference:
    """A trained model with numpy input and output, in the script's units."""

    def __init__(self, path: str | Path = "actpred") -> None:
        self.model = load(path)
        self.columns = list(self.model.config.columns)
        self.history_length = self.model.config.history_length

    @torch.inference_mode()
    def predict(self, image: ImageSource | None, history: ArrayLike) -> np.ndarray:
        """The next row (A,), from an image or None and the latest rows. A NaN column stays NaN."""
        import image_io

        rows = np.array(history, np.float32)
        if rows.shape[1:] != (len(self.columns),) or len(rows) < self.history_length:
            raise InputError(
                f"history has shape {rows.shape}; expected {self.history_length} or more rows of "
                f"the {len(self.columns)} columns {' '.join(self.columns)}"
            )
        rows = rows[-self.history_length :]
        is_missing = np.isnan(rows).all(0)  # as mt_parser.arrange() marks a missing column
        require_finite("history", rows[:, ~is_missing])
        images = None
        if image is not None:
            images = torch.from_numpy(image_io.read_image(image, IMAGE_SIZE))[None]
        row = self.model.sample(images, torch.from_numpy(rows)[None])[0].numpy()
        return np.where(is_missing, np.nan, row)

    __call__ = predict


def control_loop(
    predict: Callable[[ImageSource | None, np.ndarray], np.ndarray],
    camera: Callable[[], ImageSource | None],
    send: Callable[[np.ndarray], object],
    history: ArrayLike,
    limits: ArrayLike,
    steps: int,
) -> np.ndarray:
    """Capture an image, predict a row and send it, `steps` times. Returns the extended history.

    send(row) must block until the robot has played the row. Each row is clipped to `limits` (2, A),
    the lowest and highest values, as from mt_parser.limits(). Every column needs a finite value.
    """
    rows = list(require_finite("history", history))
    low, high = require_finite("limits", limits)
    for _ in range(steps):
        prediction = predict(camera(), np.array(rows[-MAX_CONTROL_HISTORY:]))
        row = require_finite("the predicted row", prediction).clip(low, high)
        send(row.copy())
        rows.append(row)  # the clipped row, since that is what the robot played
    return np.array(rows)


def load(name: str | Path = "actpred") -> ActionPredictor:
    """A checkpoint file, or the shipped weights."""
    import checkpoint

    saved = checkpoint.read_checkpoint(name, "ActionPredictor")
    model = checkpoint.restore_model(saved, ActionPredictor, Config)
    if saved.metadata:
        model.metadata = Metadata(**saved.metadata)
    return model


def build_model(config: Config, pretrained: ActionPredictor | None) -> ActionPredictor:
    """A model to train, with those weights of `pretrained` that apply to `config`."""
    import checkpoint

    model = ActionPredictor(config)
    has_new_backbone = pretrained is None or pretrained.config.backbone != config.backbone
    if has_new_backbone and config.backbone == "mobilenet_v2":
        model.image_encoder = MobileNetEncoder(pretrained=True)
    if pretrained:
        excluded: tuple[str, ...] = ()
        if has_new_backbone:
            excluded += ("image_encoder.", "image_projection.")
        if pretrained.config.columns != config.columns:
            excluded += ("normalizer.", "head.output_layer.")
        weights = pretrained.state_dict()
        weights = {key: weights[key] for key in weights if not key.startswith(excluded)}
        checkpoint.copy_matching_weights(model, weights)
    return model


def train(model: ActionPredictor, episodes: list[Episode], steps: int, run: Run) -> list[float]:
    """Fit the model to scripts or to recordings. Returns the loss of each step."""
    import actpred_data
    import training

    config = model.config
    actpred_data.fit_normalizer(model.normalizer, episodes, config.columns)
    windows, images = actpred_data.make_training_windows(episodes, config.history_length)
    windows = model.normalizer(windows)
    if images is None:
        sample_batch = actpred_data.make_script_sampler(windows, config.use_mixture_head, run.seed)
    else:
        if config.backbone == "mobilenet_v2":  # it is frozen, so encode each image only once
            images = torch.cat([model.encode_image(batch) for batch in images.split(256)])
        sample_batch = actpred_data.make_recording_sampler(windows, images)

    train_config = training.TrainConfig(
        steps,
        batch_size=48,
        learning_rate=5e-3,
        weight_decay=0.3,  # strong, since a few hundred rows are easy to overfit
        cosine_decay=True,
        use_muon=False,
        use_bf16=False,
    )
    return training.fit(model, sample_batch, train_config, run, [windows])


def train_or_evaluate(args: argparse.Namespace) -> None:
    """Train a model for each fold, or take that of --checkpoint, and report the held-out errors."""
    import actpred_data
    import actpred_eval
    import checkpoint
    import runs
    import training

    checkpoint_name = args.checkpoint or args.init
    pretrained = load(checkpoint_name) if checkpoint_name else None
    run = training.Run.from_args(args, "actpred", parallel=not args.checkpoint)
    config = pretrained.config if pretrained else Config((), use_mixture_head=not args.plain)
    columns, episodes = actpred_data.load_episodes(args, config.columns, config.history_length)
    config = replace(
        config,
        columns=columns,
        encoder=args.encoder or config.encoder,
        backbone=args.backbone or config.backbone,
    )
    earlier_hashes = None
    if pretrained and pretrained.metadata:
        earlier_hashes = set(pretrained.metadata.training_hashes)
    folds = actpred_eval.make_folds(episodes, config.history_length, earlier_hashes, args)

    def train_fold(fold: actpred_eval.Fold, run: Run) -> tuple[ActionPredictor, list[float]]:
        torch.manual_seed(args.seed)
        model = build_model(config, pretrained)
        hashes = actpred_eval.hash_episodes(fold.training, config.history_length)
        model.metadata = Metadata(tuple(sorted(hashes.union(earlier_hashes or ()))))
        default_steps = PRETRAINING_STEPS if episodes[0].images is None else FINE_TUNING_STEPS
        return model, train(model, fold.training, args.steps or default_steps, run)

    if pretrained and args.checkpoint:
        models = [pretrained]
    else:
        model, losses = train_fold(folds[0], run)  # this one is saved as weights.pt
        models = [model]
        for number, fold in enumerate(folds[1:], 2):
            model, _ = train_fold(fold, run.create_stage(f"fold-{number}"))
            models.append(model)
        run.finish(losses, "mean absolute error, normalized")
    metrics = actpred_eval.evaluate_models(models, config, folds, run.output_directory)
    parameter_count = checkpoint.count_parameters(models[0])
    runs.report_metrics(run.output_directory, {"parameters": parameter_count} | metrics)


def main() -> None:
    import actpred_data
    import cli
    import mt_extend

    with cli.handle_errors():
        args = actpred_data.parse_options(__doc__)
        if args.extend:
            predictor = ActionPredictorInference(args.checkpoint) if args.checkpoint else None
            mt_extend.extend_file(args, predictor)
        else:
            train_or_evaluate(args)


if __name__ == "__main__":
    main()
