"""Errors and warnings about a user's input, as opposed to mistakes in the code.

Needs:  numpy; no sibling files.
"""

import importlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np

WARNINGS: list[str] = []  # of the current run, for its metrics.json


class InputError(ValueError):
    """Invalid data or an invalid option. A command prints it as one line, with no traceback."""


def warn(message: str) -> None:
    """Report input that was dropped, clipped or repaired."""
    if message not in WARNINGS:
        WARNINGS.append(message)
        print(f"warning: {message}", flush=True)


@contextmanager
def add_error_context(name: object) -> Iterator[None]:
    """Raise a reader's errors as InputError, prefixed with the name of a file, line or key."""
    try:
        yield
    except json.JSONDecodeError as error:
        excerpt = error.doc[max(error.pos - 10, 0) : error.pos + 10]
        raise InputError(f"{name}: invalid JSON ({error.msg}, near {excerpt!r})") from error
    except KeyError as error:
        raise InputError(f"{name}: has no {error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{name}: corrupt ({error})") from error
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise InputError(f"{name}: {error}") from error


def convert_to_numpy(values: object) -> np.ndarray:
    """A list, an array or a tensor as an array, without importing torch."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        values = tensor.float() if tensor.is_floating_point() else tensor  # numpy has no bfloat16
    return np.asarray(values)


def require_finite(name: str, values: object) -> np.ndarray:
    """`values` as a float32 array. Raises InputError unless all are finite numbers."""
    try:
        array = convert_to_numpy(values).astype(np.float32, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} contains NaN or infinity")
    return array


def import_optional(module: str, extra: str) -> ModuleType:
    """Import a module of an optional extra, or raise InputError with the install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f'{module} is not installed; in the clone, run: pip install ".[{extra}]"'
        raise InputError(message) from error
