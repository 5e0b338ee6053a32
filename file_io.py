"""File access that all scripts share: the data directory, atomic writes and content hashes.

Needs:  numpy; no sibling files.
"""

import hashlib
import io
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import ArrayLike

DATA_DIRECTORY = Path(__file__).with_name("robot_minis_data")  # its name in a wheel
if not DATA_DIRECTORY.is_dir():
    DATA_DIRECTORY = Path(__file__).with_name("data")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old one intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"{path}: could not be written ({error.strerror})") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomically(path: Path) -> Iterator[io.BytesIO]:
    """A buffer for np.save() and the like, which is written atomically when the block ends."""
    buffer = io.BytesIO()
    yield buffer
    write_atomically(path, buffer.getvalue())


def open_npz(path: Path) -> NpzFile:
    """np.load() for an npz file. On other files its own error suggests enabling pickle."""
    if not zipfile.is_zipfile(path):
        raise ValueError("is missing, truncated, or not an npz file")
    return np.load(path)


def hash_arrays(arrays: Iterable[ArrayLike]) -> str:
    """The first 16 hex digits of the SHA-256 of the arrays' bytes."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
