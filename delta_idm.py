"""π0.5 as an inverse dynamics model (IDM): two frames' difference in, the actions between them out.

A policy predicts what to do next. An IDM is shown what happened, and infers the actions that caused
it, which is far easier. So it can learn from a little data with actions, and then label a lot of
video without any. The network is pi0_mini's, unchanged; only its input and its target differ:

             input                                 target
    π0.5     frame i, the state and a prompt       actions i to i + H - 1
    IDM      frame (i + H) minus frame i           the running sum of those actions

Here an action is the motion in one step. A difference does not show where anything rests, so the
command converts position targets to their changes per step, and that is what the labels are too.
The running sum is internal: forward() applies it, and sample() undoes it.

Run:     python delta_idm.py [--data tabletop|DIRECTORY] [--init pi05] [--predict-state]
         python delta_idm.py --label VIDEO_OR_DIRECTORY
Paper:   π0.5 (arXiv:2504.16054); labeling video this way follows VPT (arXiv:2206.11795).
Differs: no pretrained PaliGemma; the network predicts running sums, not the actions themselves.
Shapes:  B batch, F frames of a video, C cameras, H steps in a chunk, A action dimensions, S state
         dimensions (0 by default), K noise samples, N items.
Needs:   torch, numpy; pi0_mini.py and what it needs. label() also takes image_io.py.
Command: delta_idm_data.py, delta_idm_eval.py and what they need; data/delta_idm.pt.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flow
import pi0_mini
from errors import InputError
from preprocess import IMAGE_SIZE, check_pixel_range, check_shape, resize_with_pad

if TYPE_CHECKING:
    from argparse import Namespace

    from dataset_metadata import DatasetMetadata
    from robot_data import ChunkDataset, DatasetSplit
    from training import Run, TrainConfig

# A difference is mostly zeros. Divided by its tiny standard deviation, the rest would be huge.
MIN_PIXEL_SCALE = 40.0  # of 255
INFERENCE_BATCH_SIZE = 128  # bounds the memory that a long video needs


@dataclass(frozen=True)
class Config:
    action_dim: int = 4  # A; the command takes this and the next two from its data
    camera_count: int = 1  # C
    fps: float = 10.0  # video is resampled to this rate before it is labeled
    action_horizon: int = 16  # H: the steps between the two frames (--lookahead)
    state_dim: int = 0  # S; above 0, each action is followed by the absolute state before it
    use_both_frames: bool = False  # an ablation: the input is both frames, not their difference
    image_grid_size: int = 4  # these three are as in pi0_mini.Config
    mlp_widths: tuple[int, int] = pi0_mini.Config.mlp_widths
    gelu_approximation: str = pi0_mini.Config.gelu_approximation

    @property
    def output_dim(self) -> int:
        return self.action_dim + self.state_dim

    @property
    def observation_indices(self) -> list[int]:
        """The two frames' offsets, for an outside data loader that selects frames by offset."""
        return [0, self.action_horizon]


# ---- The input: a difference of frames -----------------------------------------------------------


def stack_frame_pairs(frames: Tensor, start_indices: Tensor, end_indices: Tensor) -> Tensor:
    """Pairs (B, C, 2, size, size, 3) from frames (F, C, size, size, 3) and two indices (B,)."""
    return torch.stack([frames[start_indices], frames[end_indices]], dim=2)


def compute_delta(frames: Tensor) -> Tensor:
    """The later of two frames (B, 2, height, width, 3) minus the earlier, from -255 to 255.

    Everything static cancels, such as the table and the background, so only the motion remains.
    As in the original, T = 1 frame on axis 1, or no such axis, is passed through, so that this can
    stand in front of an ordinary policy too. DeltaIdm always passes T = 2.
    """
    if frames.ndim == 4:
        return frames
    if frames.ndim != 5:
        raise InputError(f"frames must be 4D or 5D, got shape {tuple(frames.shape)}")
    if frames.shape[1] not in (1, 2):
        raise InputError(f"expected T in (1, 2) frames on axis 1, got shape {tuple(frames.shape)}")
    if frames.shape[1] == 1:
        return frames[:, 0]
    return frames[:, 1].float() - frames[:, 0].float()  # uint8 would wrap around


# ---- The target: a running sum of actions --------------------------------------------------------


def accumulate_actions(chunk: Tensor, action_dim: int) -> Tensor:
    """Running sums over a chunk (B, H, A + S). State columns are left unchanged.

    Two frames show the total displacement, but not how it was divided among the steps. As a sum,
    the chunk's last row is that displacement, and the rows before it are the path there.
    """
    actions, states = chunk[..., :action_dim], chunk[..., action_dim:]
    return torch.cat([actions.cumsum(1), states], dim=-1)


def differentiate_actions(chunk: Tensor, action_dim: int) -> Tensor:
    """The inverse of accumulate_actions()."""
    sums, states = chunk[..., :action_dim], chunk[..., action_dim:]
    sums_from_zero = F.pad(sums, (0, 0, 1, 0))  # (B, 1 + H, A)
    return torch.cat([sums_from_zero.diff(dim=1), states], dim=-1)


# ---- The model -----------------------------------------------------------------------------------


class DeltaIdm(nn.Module):
    """calibrate() it, minimize what forward() returns, and then sample() or predict_actions()."""

    metadata: DatasetMetadata | None = None  # the command sets it; your own loop does not need to

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        images_per_camera = 2 if config.use_both_frames else 1
        policy_config = pi0_mini.Config(
            variant="pi05",
            vocabulary=(),  # no prompt
            state_size=0,  # and no state, since video has neither
            camera_count=images_per_camera * config.camera_count,
            action_size=config.output_dim,
            action_horizon=config.action_horizon,
            image_size=IMAGE_SIZE,
            image_grid_size=config.image_grid_size,
            mlp_widths=config.mlp_widths,
            gelu_approximation=config.gelu_approximation,
        )
        self.policy = pi0_mini.Pi0(policy_config)

    def make_images(self, frame_pairs: Tensor) -> Tensor:
        """What the policy gets in place of camera images: one difference for each camera."""
        check_pixel_range("frame_pairs", frame_pairs)
        # Resize and then subtract, as in training, whose frames are stored at this size.
        frame_pairs = resize_with_pad(frame_pairs.float(), IMAGE_SIZE)
        if self.config.use_both_frames:
            return frame_pairs.flatten(1, 2)  # as if from 2 C cameras
        deltas = compute_delta(frame_pairs.flatten(0, 1))  # (B C, size, size, 3)
        return deltas.unflatten(0, frame_pairs.shape[:2])

    def make_observation(self, frame_pairs: Tensor) -> pi0_mini.Observation:
        """The policy's normalized input, with an empty prompt and an empty state."""
        empty_input = frame_pairs.new_zeros(frame_pairs.shape[0], 0)
        images = self.make_images(frame_pairs)
        return self.policy.normalize_observation(images, empty_input.long(), empty_input.float())

    def calibrate(self, frame_pairs: Tensor, actions: Tensor, action_mask: Tensor) -> None:
        """Fit the normalizers to a sample of frame pairs, and to all chunks (N, H, A + S)."""
        self.check_shapes(frame_pairs=frame_pairs)
        self.check_shapes(actions=actions, action_mask=action_mask)
        self.policy.pixel_normalizer.fit(self.make_images(frame_pairs), min_scale=MIN_PIXEL_SCALE)
        sums = accumulate_actions(actions, self.config.action_dim)
        self.policy.action_normalizer.fit(sums[action_mask], quantiles=True)

    def forward(
        self,
        frame_pairs: Tensor,  # (B, C, 2, height, width, 3), from 0 to 255
        actions: Tensor,  # (B, H, A + S)
        action_mask: Tensor,  # (B, H): False past the end of an episode
        noise: Tensor,  # (B, K, H, A + S)
        t: Tensor,  # (B, K): flow times
    ) -> Tensor:
        """The flow matching loss."""
        self.check_shapes(
            frame_pairs=frame_pairs, actions=actions, action_mask=action_mask, noise=noise, t=t
        )
        observation = self.make_observation(frame_pairs)
        sums = accumulate_actions(actions, self.config.action_dim)
        targets = self.policy.action_normalizer(sums)
        return self.policy.compute_loss(observation, targets, action_mask, noise, t)

    def sample(
        self,
        frame_pairs: Tensor,  # (B, C, 2, height, width, 3), from 0 to 255
        noise: Tensor,  # (B, H, A + S)
        integrate: flow.Integrator = flow.integrate_euler,
    ) -> Tensor:
        """The chunks (B, H, A + S) that lead from each pair's first frame to its second."""
        self.check_shapes(frame_pairs=frame_pairs, noise=noise)
        observation = self.make_observation(frame_pairs)
        normalized_sums = self.policy.sample_actions(observation, noise, integrate)
        sums = self.policy.action_normalizer.unnormalize(normalized_sums)
        return differentiate_actions(sums, self.config.action_dim)

    @torch.no_grad()
    def predict_chunks(self, frames: Tensor, start_indices: Tensor, end_indices: Tensor) -> Tensor:
        """sample() for N pairs of `frames`, from zero noise, which gives the most typical chunk."""
        chunk_shape = self.config.action_horizon, self.config.output_dim
        chunks = []
        for rows in torch.arange(len(start_indices)).split(INFERENCE_BATCH_SIZE):
            frame_pairs = stack_frame_pairs(frames, start_indices[rows], end_indices[rows])
            noise = torch.zeros(len(rows), *chunk_shape, device=frames.device)
            chunks.append(self.sample(frame_pairs, noise))
        return torch.cat(chunks)

    def predict_actions(self, frames: Tensor) -> Tensor:
        """The actions (F - 1, A + S) between consecutive frames (F, C, height, width, 3).

        A chunk starts at every frame, so up to H chunks predict each action. Their mean is more
        accurate than any one of them. With F = 5 and H = 3:

            action     0  1  2  3
            chunk 0    x  x  x        from frames 0 and 3
            chunk 1       x  x  x     from frames 1 and 4
        """
        check_shape("frames", frames, "F camera_count height width 3", self.config)
        action_count = len(frames) - 1
        if action_count < 1:
            raise InputError(f"an action needs 2 frames, but the video has {len(frames)}")
        chunk_length = min(self.config.action_horizon, action_count)
        start_indices = torch.arange(len(frames) - chunk_length)
        chunks = self.predict_chunks(frames, start_indices, start_indices + chunk_length)

        totals = chunks.new_zeros(action_count, self.config.output_dim)
        counts = chunks.new_zeros(action_count, 1)
        for start, chunk in enumerate(chunks):
            totals[start : start + chunk_length] += chunk[:chunk_length]
            counts[start : start + chunk_length] += 1
        return totals / counts

    def check_shapes(self, **tensors: Tensor) -> None:
        """Raise InputError, naming the argument and the config field, for a wrong shape."""
        columns = "output_dim" if self.config.state_dim else "action_dim"
        noise_batch = "B K" if "t" in tensors else "B"
        axes = {
            "frame_pairs": "B camera_count 2 height width 3",
            "actions": f"B action_horizon {columns}",
            "action_mask": "B action_horizon",
            "noise": f"{noise_batch} action_horizon {columns}",
            "t": "B K",
        }
        batch_size = next(iter(tensors.values())).shape[0]
        for name, tensor in tensors.items():
            check_shape(name, tensor, axes[name], self.config, B=batch_size)

    def get_hidden_matrices(self) -> list[Tensor]:
        """The weights that Muon trains."""
        return self.policy.get_hidden_matrices()

    # ==== The model ends here. What follows imports more, but only when it is called. =============

    def label(self, video: np.ndarray | Tensor) -> Tensor:
        """predict_actions() for a video in any pixel format, such as floats with channels first."""
        import image_io

        camera_count = self.config.camera_count
        if video.ndim != 5 or video.shape[1] != camera_count:
            expected = f"(F, config.camera_count={camera_count}, height, width, 3)"
            raise InputError(f"video has shape {tuple(video.shape)}; expected {expected}")
        videos = []
        for index in range(camera_count):
            crop = self.metadata.get_crop(index) if self.metadata else None
            videos.append(image_io.read_images(video[:, index], IMAGE_SIZE, crop))
        frames = torch.from_numpy(np.stack(videos, axis=1))
        return self.predict_actions(frames.to(next(self.parameters()).device))


def load(name: str | Path = "delta_idm") -> DeltaIdm:
    """A checkpoint file, or the shipped weights."""
    import checkpoint
    from dataset_metadata import DatasetMetadata

    saved = checkpoint.read_checkpoint(name, "DeltaIdm")
    model = checkpoint.restore_model(saved, DeltaIdm, Config)
    model.metadata = DatasetMetadata.from_fields(saved.metadata)
    return model


def initialize_from_policy(config: Config, policy: pi0_mini.Pi0) -> DeltaIdm:
    """A model with a π0.5 policy's image encoder and experts, where their shapes match."""
    import checkpoint

    config = replace(
        config,
        image_grid_size=policy.config.image_grid_size,
        mlp_widths=policy.config.mlp_widths,
        gelu_approximation=policy.config.gelu_approximation,
    )
    model = DeltaIdm(config)
    if policy.config.vlm_width == model.policy.config.vlm_width:
        model.policy.image_encoder = policy.image_encoder
    used_keys = model.policy.state_dict().keys()  # without the policy's state embedding
    weights = {key: weight for key, weight in policy.state_dict().items() if key in used_keys}
    copied_keys = checkpoint.copy_matching_weights(model.policy, weights)
    new_keys = dict(model.policy.named_parameters()).keys() - copied_keys
    new_layers = sorted({key.partition(".")[0] for key in new_keys})
    print(f"Reinitialized, in whole or in part: {', '.join(new_layers) or 'nothing'}")
    return model


def build_model(split: DatasetSplit, args: Namespace, policy: pi0_mini.Pi0 | None) -> DeltaIdm:
    """An untrained model with the data's sizes."""
    import robot_data

    features = split.train.features
    config = Config(
        action_dim=len(features.action_names),
        camera_count=len(features.cameras),
        fps=features.rate or Config.fps,
        action_horizon=args.action_horizon,
        state_dim=len(features.state_names) if args.predict_state else 0,
        use_both_frames=args.use_both_frames,
    )
    model = initialize_from_policy(config, policy) if policy else DeltaIdm(config)
    model.metadata = robot_data.build_metadata(split, policy.metadata if policy else None)
    return model


def train(model: DeltaIdm, dataset: ChunkDataset, config: TrainConfig, run: Run) -> list[float]:
    """Calibrate and fit a model. `dataset` must have a frame for every step."""
    import delta_idm_data
    import training

    actions = delta_idm_data.compute_targets(dataset, model.config.state_dim)
    action_mask = dataset.action_mask
    end_indices = delta_idm_data.get_end_frame_indices(dataset)

    def get_frame_pairs(rows: Tensor) -> Tensor:
        return stack_frame_pairs(dataset.frames, dataset.frame_indices[rows], end_indices[rows])

    def sample_batch(batch_size: int) -> tuple[Tensor, ...]:
        rows = torch.randint(len(dataset), (batch_size,))
        noise = torch.randn(batch_size, 1, *actions.shape[1:])
        t = flow.sample_time(batch_size, 1)
        return get_frame_pairs(rows), actions[rows], action_mask[rows], noise, t

    calibration_pairs = get_frame_pairs(delta_idm_data.select_calibration_rows(dataset))
    model.calibrate(calibration_pairs, actions, action_mask)
    return training.fit(model, sample_batch, config, run, [calibration_pairs, actions])


def main() -> None:
    import cli
    import delta_idm_data
    import delta_idm_eval
    import runs
    import training

    with cli.handle_errors():
        args = delta_idm_data.parse_options(__doc__, Config())
        if args.label:
            delta_idm_data.label_files(load(args.checkpoint or "delta_idm"), args)
            return
        model = load(args.checkpoint) if args.checkpoint else None
        policy = pi0_mini.load(args.init) if args.init else None
        if policy and not policy.pi05:
            raise InputError(f"{args.init}: is a π0 policy; --init needs one of --variant pi05")
        run = training.Run.from_args(args, "delta_idm", parallel=not args.checkpoint)

        if model:
            split = delta_idm_data.load_split(args, model.config.action_horizon, model.metadata)
            delta_idm_data.require_matching_sizes(model.config, split.test, args.checkpoint)
        else:
            metadata = policy.metadata if policy else None
            split = delta_idm_data.load_split(args, args.action_horizon, metadata)
            torch.manual_seed(args.seed)
            model = build_model(split, args, policy)
            losses = train(model, split.train, delta_idm_data.make_train_config(args), run)
            run.finish(losses, "flow matching loss")
        metrics = delta_idm_eval.evaluate_model(model, split.test, args, run.output_directory)
        runs.report_metrics(run.output_directory, metrics)


if __name__ == "__main__":
    main()
