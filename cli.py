"""The command line that all scripts share: common options, and one-line errors.

Needs:  runs.py and what it needs.
"""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import errors
import runs
from errors import InputError

SIGINT_EXIT_STATUS = 130


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of 1 or more, got {text}")
    return int(text)


def parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to {2**32 - 1}, got {text}")
    return int(text)


class StoreValue(argparse.Action):
    """argparse's "store" action, which also adds the option to `args.passed_options`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, self.const if self.nargs == 0 else values)
        namespace.passed_options |= set(self.option_strings)


class StoreTrue(StoreValue):
    """The same for "store_true"."""

    def __init__(self, default: bool = False, **settings: Any) -> None:
        super().__init__(nargs=0, const=True, default=default, **settings)


class ArgumentParser(argparse.ArgumentParser):
    """Prints a script's docstring unwrapped, and records which options were passed."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        self.register("action", None, StoreValue)
        self.register("action", "store_true", StoreTrue)
        self.set_defaults(passed_options=frozenset())

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help")


def make_parser(doc: str | None, trains: bool = False, smoke: bool = False) -> ArgumentParser:
    """A parser with --seed and --out, the options of a script that `trains`, and --smoke."""
    parser = ArgumentParser(description=doc)
    add = parser.add_argument
    add("--seed", type=parse_seed, default=0, help="seeds training, generated data and evaluation")
    add(
        "--out",
        dest="output_directory",
        type=Path,
        metavar="DIRECTORY",
        help="for the results (default: a new one under runs/)",
    )
    if trains:
        add("--steps", type=parse_positive_int, help="training steps")
        add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="auto is cpu")
        add("--resume", action="store_true", help="continue from the checkpoint in --out")
    if smoke:
        add("--smoke", action="store_true", help="a run of a few seconds, to check that it works")
    return parser


def reject_unused_options(args: argparse.Namespace, options: str, condition: str) -> None:
    """Raise if any was passed: reject_unused_options(args, "--steps --resume", "with --label")."""
    if unused := [option for option in options.split() if option in args.passed_options]:
        raise InputError(f"{' and '.join(unused)} would have no effect {condition}")


@contextmanager
def handle_errors() -> Iterator[None]:
    """Around a script's main(): invalid input exits with one line, and a bug with its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page has no π
        sys.stdout.reconfigure(errors="replace")
    errors.WARNINGS.clear()
    try:
        with runs.DIRECTORY_LOCKS:
            yield
    except (InputError, OSError, FloatingPointError) as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except MemoryError as error:
        sys.exit(f"error: out of memory ({error}); use less data or smaller images")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "interrupted", file=sys.stderr)
        sys.exit(SIGINT_EXIT_STATUS)
