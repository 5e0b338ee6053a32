"""A run's output directory: created empty, locked while in use, and given a metrics.json.

Needs:  errors.py, file_io.py.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import errors
from errors import InputError, add_error_context
from file_io import write_atomically

RANK = int(os.getenv("RANK", 0))  # set by torchrun; only rank 0 writes files
WORLD_SIZE = int(os.getenv("WORLD_SIZE", 1))
DEFAULT_PARENT = Path("runs")
DIRECTORY_LOCKS = ExitStack()  # cli.handle_errors() releases them

type Metrics = Mapping[str, object]  # numbers, lists, and dicts of numbers


def lock_directory(directory: Path) -> None:
    """Exclude other runs. The operating system releases the lock even if this process is killed."""
    from filelock import FileLock, Timeout  # a dependency of torch

    try:
        DIRECTORY_LOCKS.enter_context(FileLock(directory / ".lock", blocking=False))
    except Timeout:
        raise InputError(f"{directory} is in use by another run; choose another --out") from None


def require_empty_directory(directory: Path) -> None:
    if any(directory.glob("*.pt")):
        raise InputError(
            f"{directory} contains a checkpoint; choose another --out, or --resume its training"
        )
    if entry := next(directory.glob("[!.]*"), None):
        raise InputError(f"{directory} already contains {entry.name}; choose a new or empty --out")


def create_output_directory(args: argparse.Namespace, name: str, parallel: bool = False) -> Path:
    """Create and lock --out, or a new directory under runs/. Call it before any long work.

    Only a `parallel` command may be started by torchrun.
    """
    if WORLD_SIZE > 1 and not parallel:
        raise InputError("this command runs in one process; start it with python, not torchrun")
    directory = args.output_directory
    resume = getattr(args, "resume", False)
    if resume and not (directory and (directory / "checkpoint.pt").exists()):
        raise InputError("--resume needs --out with a directory that contains a checkpoint.pt")
    if RANK > 0:
        return directory or DEFAULT_PARENT

    with add_error_context(f"--out {directory or DEFAULT_PARENT}"):
        (directory or DEFAULT_PARENT).mkdir(parents=True, exist_ok=True)
        if directory is None:
            prefix = time.strftime(f"{name}-%m%d-%H%M%S-")
            directory = Path(tempfile.mkdtemp(prefix=prefix, dir=DEFAULT_PARENT))
    lock_directory(directory)
    if not resume:
        require_empty_directory(directory)
    return directory


def print_metrics(metrics: Metrics, prefix: str = "") -> None:
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            print_metrics(value, f"{prefix}{key} ")
        elif isinstance(value, float):
            print(f"{prefix + key:<39} {value:.4g}")
        else:
            print(f"{prefix + key:<39} {value}")


def report_metrics(directory: Path, metrics: Metrics) -> None:
    """Print the metrics as a table, and write them to metrics.json with the run's warnings."""
    content = json.dumps({**metrics, "warnings": errors.WARNINGS}, indent=2)
    write_atomically(directory / "metrics.json", f"{content}\n".encode())
    print_metrics(metrics)
    print(f"Results are in {directory}", flush=True)
