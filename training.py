"""The training loop that all models share: a schedule, EMA, exact resume and torchrun.

Every step seeds torch from (seed, step). A resumed run therefore needs only the weights and the
optimizer state to equal an uninterrupted one, and all processes sample the same batch.

Needs:  torch, tqdm; checkpoint.py, muon.py, plots.py and what they need.
"""

import argparse
import copy
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, cast

import torch
import torch.foreach
from numpy.typing import ArrayLike
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from tqdm import tqdm

import checkpoint
import devices
import plots
import runs
from errors import InputError
from file_io import hash_arrays
from muon import Muon
from runs import RANK, WORLD_SIZE

SAVE_INTERVAL = 20.0  # s
LOG_INTERVAL = 30.0  # s between progress lines, when the output is not a terminal
# Every other option must be the same on --resume. The data is compared by content, not by path.
RESUME_EXEMPT_OPTIONS = {"resume", "output_directory", "device", "data", "passed_options"}


class Stateful(Protocol):
    """A module, an optimizer or an environment."""

    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


type TrainingState = Mapping[str, Tensor | Stateful]


@dataclass(frozen=True)
class TrainConfig:
    """How to train. Each model states its own."""

    steps: int
    batch_size: int = 32
    learning_rate: float = 3e-3  # at its peak; it then decays to 0
    weight_decay: float = 0.0
    warmup_steps: int = 20
    cosine_decay: bool = False  # otherwise the decay is linear
    max_grad_norm: float = 1.0
    use_muon: bool = True  # for the model's get_hidden_matrices(); AdamW trains the rest
    use_bf16: bool = True  # for matrix products, where the hardware supports it
    ema_decay: float = 0.0  # of the weights' exponential moving average; 0 keeps the latest

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "warmup_steps"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be 1 or more, got {getattr(self, name)}")
        if not 0 <= self.learning_rate < math.inf:
            raise InputError(f"learning_rate must be 0 or more, got {self.learning_rate}")
        if not 0 <= self.ema_decay < 1:
            raise InputError(f"ema_decay must be 0 or more and below 1, got {self.ema_decay}")

    def get_learning_rate(self, step: int) -> float:
        progress = step / self.steps
        decay = (1 + math.cos(math.pi * progress)) / 2 if self.cosine_decay else 1 - progress
        warmup = (step + 1) / self.warmup_steps
        return self.learning_rate * min(warmup, decay)


class HasHiddenMatrices(Protocol):
    def get_hidden_matrices(self) -> list[Tensor]: ...


@dataclass(frozen=True)
class Run:
    """Where a training runs, and where it writes its files."""

    output_directory: Path
    seed: int = 0
    device: str = "auto"
    resume: bool = False
    options: Mapping[str, str] = field(default_factory=dict)  # that --resume compares

    @staticmethod
    def from_args(args: argparse.Namespace, name: str, parallel: bool = False) -> Run:
        """Create the output directory. Only a `parallel` run may be started by torchrun."""
        devices.select_device(args.device)  # reject a missing one before any long work
        directory = runs.create_output_directory(args, name, parallel)
        options = {
            f"option {key}": str(value)
            for key, value in vars(args).items()
            if key not in RESUME_EXEMPT_OPTIONS
        }
        return Run(directory, args.seed, args.device, args.resume, options)

    def create_stage(self, name: str) -> Run:
        """A later training of the same command, in a subdirectory. It resumes if it had begun."""
        directory = self.output_directory / name
        directory.mkdir(exist_ok=True)
        has_begun = (directory / "checkpoint.pt").exists()
        return replace(self, output_directory=directory, resume=has_begun)

    def finish(self, losses: list[float], label: str) -> None:
        """Plot loss.png. Under torchrun, every process except rank 0 exits here."""
        if WORLD_SIZE > 1 and distributed.is_initialized():
            distributed.destroy_process_group()
        if RANK > 0:
            sys.exit(0)
        plots.plot_training_curve(self.output_directory / "loss.png", losses, label)


# ---- Saving and resuming -------------------------------------------------------------------------


def restore_training(
    path: Path, model: nn.Module, settings: Mapping[str, object], state: TrainingState
) -> int:
    """Load an interrupted run into `model` and `state`. Returns the index of the next step."""
    saved = checkpoint.read_checkpoint(path, type(model).__name__)
    progress = saved.training_state
    if missing := {"step", *state} - progress.keys():
        raise InputError(f"{path}: cannot resume without {', '.join(sorted(missing))}; use --init")
    changes = [
        f"{key} from {progress['settings'][key]!s:.40} to {value!s:.40}"
        for key, value in settings.items()
        if progress["settings"].get(key, value) != value
    ]
    if changes:
        raise InputError(f"{path}: cannot resume, because these changed: {', '.join(changes)}")

    model.load_state_dict(saved.weights)
    for key, component in state.items():
        if isinstance(component, Tensor):
            component.copy_(progress[key])
        else:
            component.load_state_dict(progress[key])
    return progress["step"]


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """SIGINT and SIGTERM only set an event, so that no step is saved half done."""
    stop_requested = threading.Event()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other may handle signals
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda *_: stop_requested.set())
    try:
        yield stop_requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def iterate_resumable_steps(
    run: Run, model: nn.Module, total: int, settings: Mapping[str, object], state: TrainingState
) -> Iterator[int]:
    """Yield step indices, seeding each. Save periodically, on SIGINT or SIGTERM, and at the end.

    `state` has everything besides the model that a step changes. `settings`, the model's config and
    the run's options must be the same on --resume.
    """
    path = run.output_directory / "checkpoint.pt"
    model_config = checkpoint.get_dataclass_fields(model, "config")
    settings = {**settings, **model_config, **run.options, "seed": run.seed}
    first_step = restore_training(path, model, settings, state) if run.resume else 0

    def save_progress(step: int) -> None:
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise FloatingPointError(f"weights are not finite at step {step}; {path} is unchanged")
        progress: dict[str, object] = {"step": step, "settings": settings}
        for key, component in state.items():
            progress[key] = component if isinstance(component, Tensor) else component.state_dict()
        if RANK == 0:
            checkpoint.save_checkpoint(path, model, progress)

    with defer_stop_signals() as stop_requested:
        last_save_time = time.monotonic()
        for step in range(first_step, total):
            torch.manual_seed(run.seed * 1_000_003 + step)
            yield step
            if stop_requested.is_set():
                save_progress(step + 1)
                advice = f"add --out {run.output_directory} --resume"
                raise KeyboardInterrupt(f"stopped after step {step + 1}; {advice}")
            if time.monotonic() - last_save_time > SAVE_INTERVAL:
                save_progress(step + 1)
                last_save_time = time.monotonic()
        save_progress(total)
        if RANK == 0:
            checkpoint.save_checkpoint(run.output_directory / "weights.pt", model, half=True)


class ProgressBar:
    """A tqdm bar on a terminal. Redirected to a file, it prints a line every LOG_INTERVAL."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.bar = tqdm(total=total, desc="training", disable=True if RANK else None)
        self.last_log_time = time.monotonic()

    def update(self, step: int, **values: float) -> None:
        """Show that the step with this index is done, with values such as its loss."""
        summary = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        if not self.bar.disable:
            self.bar.set_postfix_str(summary, refresh=False)
            self.bar.update(step + 1 - self.bar.n)
        elif RANK == 0 and time.monotonic() - self.last_log_time > LOG_INTERVAL:
            print(f"step {step + 1} of {self.total}: {summary}", flush=True)
            self.last_log_time = time.monotonic()

    def close(self) -> None:
        self.bar.close()


# ---- The loop ------------------------------------------------------------------------------------


def make_optimizers(model: nn.Module, config: TrainConfig) -> list[Optimizer]:
    """Muon for the model's get_hidden_matrices(), and AdamW for the other weights."""
    matrices = cast(HasHiddenMatrices, model).get_hidden_matrices() if config.use_muon else []
    muon_weights = set(matrices)
    others = [w for w in model.parameters() if w.requires_grad and w not in muon_weights]
    adamw = torch.optim.AdamW(
        others, betas=(0.9, 0.95), weight_decay=config.weight_decay, fused=True
    )
    return [adamw, Muon(matrices, config.weight_decay)] if matrices else [adamw]


def get_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


def fit(
    model: nn.Module,
    sample_batch: Callable[[int], tuple[Tensor, ...]],
    config: TrainConfig,
    run: Run,
    data: Iterable[ArrayLike],
) -> list[float]:
    """Minimize model(*sample_batch(batch_size)). `sample_batch` makes every random choice.

    The optimizer updates a copy, the online model. `model` gets its EMA. --resume compares the hash
    of `data`. Returns the loss of each step.
    """
    if config.batch_size % WORLD_SIZE:
        raise InputError(f"{WORLD_SIZE} processes cannot share a batch of {config.batch_size}")
    device = devices.select_device(run.device)
    devices.retain_freed_memory()
    online_model = copy.deepcopy(model.to(device)).train()
    compute_loss = devices.wrap_ddp(online_model, device)
    optimizers = make_optimizers(online_model, config)
    saved_weights = get_float_tensors(model)
    online_weights = get_float_tensors(online_model)

    losses = torch.full((config.steps,), torch.nan)
    settings = asdict(config) | {"data": hash_arrays(data)}
    state: TrainingState = {
        "online_model": online_model,
        "losses": losses,
        **{type(optimizer).__name__: optimizer for optimizer in optimizers},
    }

    with closing(ProgressBar(config.steps)) as progress_bar:
        for step in iterate_resumable_steps(run, model, config.steps, settings, state):
            # Every process samples the same batch, and takes its own shard.
            batch = sample_batch(config.batch_size)
            shard = [tensor.chunk(WORLD_SIZE)[RANK].to(device) for tensor in batch]
            with devices.enable_mixed_precision(device, config.use_bf16):
                loss = compute_loss(*shard)
            losses[step] = devices.all_reduce_mean(loss.item(), device)
            if not losses[step].isfinite():
                raise FloatingPointError(f"the loss is {losses[step]} at step {step}")

            online_model.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(online_model.parameters(), config.max_grad_norm)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = config.get_learning_rate(step)
                optimizer.step()

            decay = min(config.ema_decay, step / (step + 10))  # forget the initialization
            torch.foreach.lerp_(saved_weights, online_weights, 1 - decay)
            progress_bar.update(step, loss=losses[step].item())

    model.cpu().eval()
    return losses.tolist()
