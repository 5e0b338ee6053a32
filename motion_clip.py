"""Motions and text in one latent space: label reference frames, and give captions their latents.

A small transformer encodes 2 s of motion. A frozen sentence encoder under a learned projection
encodes text. A window is trained to match only the caption of its center frame, so the label
changes when the command does, and is not averaged over the window.

The embedding of a caption for legs and arms is the sum of its two parts. So "jog and wave" lies
between "jog" and "wave", and a policy can be given a combination that no clip showed.

Run:     python motion_clip.py [--motions DIR]
Paper:   MotionCLIP (Tevet et al., 2022), as PredActor uses it.
Differs: MiniLM in place of CLIP's text encoder; no motion decoder; 2 layers, not 8.
Shapes:  B windows, F frames of a window, T tokens, W width, N frames at 50 Hz, K phrases.
Needs:   cli.py, command_parser.py, motion_files.py, preprocess.py, training.py and what they need;
         data/motion_clip.pt.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import checkpoint
import cli
import command_parser
import g1_state
import motion_files
import motions
import runs
import training
from captions import ARM_CAPTIONS, CAPTIONS, COMBINABLE_LEG_CAPTIONS, join_caption
from motions import Clip, MotionLibrary
from preprocess import Normalizer
from sentence_encoder import embed_sentences
from text_encoder import DEFAULT_SENTENCE_ENCODER, LATENT_DIM, TextEncoder

# A window is 60 frames at 30 Hz, as in the paper: offsets from its center frame, at 50 Hz.
WINDOW_OFFSETS = (np.arange(-30, 30) * g1_state.CONTROL_RATE / 30).round().astype(int)
PATCH_LENGTH = 4  # frames in a token
TOKEN_COUNT = len(WINDOW_OFFSETS) // PATCH_LENGTH
BASE_VELOCITY_INDICES = [g1_state.FORWARD_VELOCITY, g1_state.LATERAL_VELOCITY, g1_state.YAW_RATE]
POSITION_DIM = 3 * g1_state.BODY_COUNT
FEATURE_DIM = POSITION_DIM + len(BASE_VELOCITY_INDICES)  # 93

LOGIT_SCALE = 12  # the inverse temperature of the contrastive loss
LABEL_BATCH_SIZE = 256  # bounds the memory of label_frames()
TEXT_CONFIG_FIELDS = ("phrases", "sentence_encoder", "sentence_dim")  # copied to a policy's config


@dataclass(frozen=True)
class Config:
    phrases: tuple[str, ...]
    sentence_encoder: str = DEFAULT_SENTENCE_ENCODER
    sentence_dim: int = 384
    width: int = 96
    depth: int = 2


def extract_features(states: np.ndarray) -> Tensor:
    """The body positions and the base velocity (..., 93) of whole-body states."""
    parts = [states[..., g1_state.BODY_POSITIONS], states[..., BASE_VELOCITY_INDICES]]
    return torch.from_numpy(np.concatenate(parts, axis=-1, dtype=np.float32))


class MotionClip(nn.Module):
    """A motion encoder and a text encoder, trained so that a window is nearest to its caption."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.text_encoder = TextEncoder(
            config.phrases, config.sentence_encoder, config.sentence_dim
        )
        self.normalizer = Normalizer(FEATURE_DIM)
        self.patch_embedding = nn.Linear(PATCH_LENGTH * FEATURE_DIM, config.width)
        self.position_embedding = nn.Parameter(0.3 * torch.randn(TOKEN_COUNT, config.width))
        layer = nn.TransformerEncoderLayer(
            d_model=config.width,
            nhead=4,
            dim_feedforward=2 * config.width,
            dropout=0.0,
            activation="gelu",
            batch_first=True,
            norm_first=True,
        )
        self.transformer = nn.TransformerEncoder(layer, config.depth, enable_nested_tensor=False)
        self.out_proj = nn.Linear(config.width, LATENT_DIM)

    def get_hidden_matrices(self) -> list[Tensor]:
        return [weight for weight in self.transformer.parameters() if weight.ndim == 2]

    def encode_motion(self, windows: Tensor) -> Tensor:
        """Unit latents (B, 512) of windows (B, F, 93), from the center token."""
        patches = self.normalizer(windows).reshape(len(windows), TOKEN_COUNT, -1)
        tokens = self.patch_embedding(patches) + self.position_embedding  # (B, T, W)
        center_token = self.transformer(tokens)[:, TOKEN_COUNT // 2]
        return F.normalize(self.out_proj(center_token).float(), dim=-1)

    def forward(self, windows: Tensor, phrase_indices: Tensor) -> Tensor:
        """CLIP's motion-to-text cross-entropy, plus MotionCLIP's cosine distance to the caption."""
        similarity = (self.encode_motion(windows) @ self.text_encoder().T).float()  # (B, K)
        contrastive_loss = F.cross_entropy(LOGIT_SCALE * similarity, phrase_indices)
        cosine_distance = 1 - similarity.gather(1, phrase_indices[:, None])
        return contrastive_loss + cosine_distance.mean()

    @torch.no_grad()
    def classify_latents(self, latents: Tensor, captions: list[str]) -> np.ndarray:
        """The nearest of `captions` to each of the latents (..., 512)."""
        caption_latents = torch.stack([self.text_encoder.encode_phrase(c) for c in captions])
        return np.take(captions, (latents @ caption_latents.T).argmax(-1).numpy())

    @torch.no_grad()
    def label_frames(self, library: MotionLibrary) -> Tensor:
        """A text-aligned latent for each frame: (N, 512), float16."""
        features = extract_features(library.states)
        centers = np.arange(len(features))[:, None]
        window_frames = torch.tensor(library.offset_frames(centers, WINDOW_OFFSETS))  # (N, F)
        labels = torch.empty(len(features), LATENT_DIM, dtype=torch.half)
        for start in range(0, len(features), LABEL_BATCH_SIZE):
            rows = slice(start, start + LABEL_BATCH_SIZE)
            latents = self.encode_motion(features[window_frames[rows]])
            labels[rows] = self.text_encoder.align_latents(latents)
        return labels


# ---- Training and evaluation ---------------------------------------------------------------------

MIN_FEATURE_SCALE = 0.03  # m or m/s: a body that hardly moves must not amplify its noise
# Augmentation, about as large as the error with which a robot tracks its reference.
POSITION_NOISE_STD = 0.012  # m
VELOCITY_NOISE_STD = 0.05  # m/s and rad/s
TRANSITION_RADIUS = 8  # frames on either side of a change of caption, which are oversampled
ONSET_RADIUS = 15  # frames on either side of a skill's start, in which it is looked for


def load(name: str | Path = "motion_clip") -> MotionClip:
    return checkpoint.load_model(name, MotionClip, Config)


def build_model(clips: list[Clip], sentence_encoder: str) -> MotionClip:
    """An untrained model, whose phrases are CAPTIONS followed by the clips' other captions."""
    clip_captions = {str(caption) for clip in clips for caption in np.unique(clip.captions)}
    phrases = (*CAPTIONS, *sorted(clip_captions.difference(CAPTIONS)))
    embeddings: dict[str, Tensor] = {}
    if sentence_encoder == DEFAULT_SENTENCE_ENCODER:  # the shipped embeddings avoid a download
        shipped = load().text_encoder
        embeddings.update(zip(shipped.phrases, shipped.sentence_embeddings, strict=True))
    if missing := [phrase for phrase in phrases if phrase not in embeddings]:
        embeddings.update(zip(missing, embed_sentences(missing, sentence_encoder), strict=True))
    for legs in COMBINABLE_LEG_CAPTIONS:
        for arms in ARM_CAPTIONS:
            embeddings[join_caption(legs, arms)] = embeddings[legs] + embeddings[arms]

    sentence_embeddings = torch.stack([embeddings[phrase] for phrase in phrases])
    model = MotionClip(Config(phrases, sentence_encoder, sentence_embeddings.shape[1]))
    model.text_encoder.sentence_embeddings.copy_(sentence_embeddings)
    return model


def train(
    model: MotionClip, library: MotionLibrary, config: training.TrainConfig, run: training.Run
) -> list[float]:
    """Fit the normalizer and both encoders. Returns the loss of each step."""
    features = extract_features(library.states)  # (N, 93)
    model.normalizer.fit(features, min_scale=MIN_FEATURE_SCALE)
    captions, caption_indices = np.unique(library.captions, return_inverse=True)
    phrase_indices = torch.tensor([model.config.phrases.index(caption) for caption in captions])
    phrase_indices = phrase_indices[caption_indices]  # (N,)
    transitions = phrase_indices.diff().nonzero()[:, 0] + 1  # the first frame of each caption
    bias_std = torch.full((FEATURE_DIM,), VELOCITY_NOISE_STD)
    bias_std[:POSITION_DIM] = POSITION_NOISE_STD

    def sample_batch(batch_size: int) -> tuple[Tensor, ...]:
        # Half of the windows are centered near a transition, where the label must be sharp.
        half = batch_size // 2
        near_transition = transitions[torch.randint(len(transitions), (half,))]
        near_transition += torch.randint(-TRANSITION_RADIUS, TRANSITION_RADIUS, (half,))
        uniform = torch.randint(len(features), (batch_size - half,))
        centers = torch.cat([near_transition, uniform]).clamp(0, len(features) - 1)

        windows = features[library.offset_frames(centers.numpy()[:, None], WINDOW_OFFSETS)]
        windows += bias_std * torch.randn(batch_size, 1, FEATURE_DIM)  # constant in a window
        velocities = windows[..., POSITION_DIM:]
        velocities += VELOCITY_NOISE_STD * torch.randn(velocities.shape)
        return windows, phrase_indices[centers]

    return training.fit(model, sample_batch, config, run, [features, phrase_indices])


def evaluate_labels(model: MotionClip, library: MotionLibrary) -> dict[str, float]:
    """The fraction of frames with the right label, and the median error of a skill's start."""
    captions = [caption for caption in CAPTIONS if caption in model.config.phrases]
    predicted = model.classify_latents(model.label_frames(library).float(), captions)
    is_standing = library.captions == "stand"
    start_errors = []
    for frame in range(ONSET_RADIUS, len(predicted) - ONSET_RADIUS):
        if is_standing[frame - 1] and not is_standing[frame]:
            labels = predicted[frame - ONSET_RADIUS : frame + ONSET_RADIUS]
            start_errors.append(abs(np.count_nonzero(labels == "stand") - ONSET_RADIUS))
    return {
        "frame_accuracy": float(np.mean(predicted == library.captions)),
        "start_error_frames": float(np.median(start_errors)),
    }


def evaluate_paraphrases(text_encoder: TextEncoder) -> float:
    """The fraction of plain paraphrases that are parsed as the right caption."""
    paraphrases = command_parser.load_evaluation_commands()["plain"]
    correct_count = 0
    for command, caption in paraphrases.items():
        with suppress(command_parser.CommandParseError):
            if command_parser.parse_single_caption(command, text_encoder) == caption:
                correct_count += 1
    return correct_count / len(paraphrases)


@cli.handle_errors()
def main() -> None:
    parser = cli.make_parser(__doc__, trains=True, smoke=True)
    motion_files.add_motion_options(parser)
    add = parser.add_argument
    add("--sentence-encoder", default=DEFAULT_SENTENCE_ENCODER, help="a model name or a directory")
    add("--checkpoint", help="evaluate these weights instead of training")
    args = parser.parse_args()
    if args.checkpoint:
        training_options = "--steps --resume --device --motions --sentence-encoder"
        cli.reject_unused_options(args, training_options, "with --checkpoint")

    custom_clips = motion_files.load_custom_clips(args)
    run = training.Run.from_args(args, "motion_clip", parallel=not args.checkpoint)
    if not args.checkpoint:
        clips = motions.make_training_clips(custom_clips, args.smoke)
        torch.manual_seed(args.seed)
        model = build_model(clips, args.sentence_encoder)
        steps = args.steps or (10 if args.smoke else 2000)
        config = training.TrainConfig(steps, batch_size=128, weight_decay=0.05)
        run.finish(train(model, MotionLibrary(clips), config, run), "contrastive loss")

    model = load(args.checkpoint or run.output_directory / "checkpoint.pt")
    evaluation_seed = motions.EVALUATION_SEED_OFFSET + args.seed
    evaluation_clips = motions.generate_clips(4 if args.smoke else 72, seed=evaluation_seed)
    metrics = evaluate_labels(model, MotionLibrary(evaluation_clips))
    if not args.smoke:
        metrics["paraphrase_accuracy"] = evaluate_paraphrases(model.text_encoder)
    runs.report_metrics(run.output_directory, metrics)


if __name__ == "__main__":
    main()
