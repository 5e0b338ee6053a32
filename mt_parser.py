"""Read and write .mt scripts: a hobby robot's keyframes, as a matrix with named columns.

    @Action                       A block opens with @Name and closes with a lone @.
    s1.A  s2.A  spk.delay;        Its first row is the header.
      45   -90        200;        Rows end in ";", and "#" starts a comment.
       -    10         20;        The placeholder "-" repeats the cell above; in row 1 it is 0.
    @

Run:    python mt_parser.py FILE [--json]
Shapes: F rows (keyframes), A columns.
Needs:  numpy; no sibling files.
"""

import argparse
import io
import json
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

PLACEHOLDER = "-"
MAX_BYTES = 200_000_000  # a few million rows
MAX_FLOAT32 = float(np.finfo(np.float32).max)

type Table = list[list[str]]  # a block's cells as they were written, the header first


class ScriptError(ValueError):
    """An invalid script. The message names the file, the line and the cause."""


class Position(NamedTuple):
    """Where a row is in a file. A line may hold several rows, separated by semicolons."""

    line_number: int  # from 1
    index_in_line: int  # from 0


@dataclass(frozen=True)
class Script:
    columns: list[str]
    rows: np.ndarray  # (F, A) float32: the @Action matrix
    hardware: dict[str, Table]  # every other block, by name
    action_end: Position | None = None  # of the @ that closes @Action, if the script was parsed


# ---- Parsing -------------------------------------------------------------------------------------


def split_rows(text: str) -> Iterator[tuple[Position, list[str]]]:
    """The position and cells of each row. A row ends at a semicolon or at the end of its line."""
    for line_number, line in enumerate(text.split("\n"), 1):
        without_comment = line.partition("#")[0]
        for index, row in enumerate(without_comment.split(";")):
            if cells := row.split():
                yield Position(line_number, index), cells


def is_number(cell: str) -> bool:
    """Whether a cell is a finite float32. float() alone would also take "nan" and "1_0"."""
    try:
        return "_" not in cell and abs(float(cell)) <= MAX_FLOAT32
    except ValueError:
        return False


def is_data_row(cells: list[str]) -> bool:
    return all(cell == PLACEHOLDER or is_number(cell) for cell in cells)


@lru_cache(10_000)  # scripts repeat a few hundred values
def parse_number(cell: str) -> float:
    if not is_number(cell):
        raise ScriptError(f"{cell[:30]!r} is not a finite number")
    return float(cell)


def forward_fill(cells: list[str], previous_row: Sequence[float]) -> list[float]:
    """A row's values, where each placeholder takes its column's value from `previous_row`."""
    if PLACEHOLDER not in cells:
        return list(map(parse_number, cells))
    pairs = zip(cells, previous_row, strict=True)
    return [previous if cell == PLACEHOLDER else parse_number(cell) for cell, previous in pairs]


def check_header(cells: list[str]) -> None:
    if is_data_row(cells):
        raise ScriptError("@Action must start with a header of column names")
    for column, count in Counter(cells).items():
        if count > 1:
            raise ScriptError(f"the column {column} is repeated")
        if "," in column or "；" in column:  # a full-width semicolon, from a Chinese keyboard
            raise ScriptError(f'{column[:30]!r}: separate columns with spaces, and end with ";"')


class ScriptParser:
    """A state machine that takes one row at a time. Its state is the block that is open."""

    def __init__(self) -> None:
        self.open_block: str | None = None
        self.opening_line_number = 0
        self.blocks: dict[str, Table] = {}
        self.columns: list[str] = []
        self.values = array("f")  # the @Action matrix, row after row
        self.action_end: Position | None = None

    def add_row(self, position: Position, cells: list[str]) -> None:
        if cells == ["@"] and self.open_block:
            if self.open_block == "Action":
                self.action_end = position
            self.open_block = None
        elif cells[0].startswith("@"):
            self.start_block(cells[0].removeprefix("@"), position.line_number)
            if header := cells[1:]:
                self.add_row(position, header)
        elif self.open_block == "Action":
            self.add_action_row(cells)
        elif self.open_block:
            self.blocks[self.open_block].append(cells)
        else:
            self.check_text_outside_blocks(cells)

    def check_text_outside_blocks(self, cells: list[str]) -> None:
        """A title is ignored, even a single number such as a year. A data row would be lost."""
        could_be_row = len(cells) > 1 or len(self.columns) == 1
        if could_be_row and is_data_row(cells) and any(map(is_number, cells)):
            raise ScriptError(f"{cells[0][:30]!r} is outside any block")

    def check_block_closed(self) -> None:
        if self.open_block:
            raise ScriptError(
                f"@{self.open_block} from line {self.opening_line_number} is not closed with a "
                "lone @"
            )

    def start_block(self, name: str, line_number: int) -> None:
        self.check_block_closed()
        if name.lower() == "action":
            name = "Action"
        if not name:
            raise ScriptError("@ closes no block")
        if name in self.blocks:
            raise ScriptError(f"a second @{name} block")
        self.blocks[name] = []
        self.open_block = name
        self.opening_line_number = line_number

    def add_action_row(self, cells: list[str]) -> None:
        column_count = len(self.columns)
        if column_count == 0:
            check_header(cells)
            self.columns = cells
        elif len(cells) != column_count:
            raise ScriptError(f"{len(cells)} cells, but the header has {column_count}")
        else:
            previous_row = self.values[-column_count:] or [0.0] * column_count
            self.values.extend(forward_fill(cells, previous_row))

    def build_script(self) -> Script:
        self.check_block_closed()
        if not self.columns:
            raise ScriptError("found no @Action block with a header; expected a UTF-8 .mt script")
        rows = np.array(self.values, np.float32).reshape(-1, len(self.columns))
        hardware = {name: table for name, table in self.blocks.items() if name != "Action"}
        return Script(self.columns, rows, hardware, self.action_end)


def parse_script(text: str, name: str = "script") -> Script:
    """`name` is the file's name in error messages."""
    parser = ScriptParser()
    position = Position(1, 0)
    try:
        for position, cells in split_rows(text):
            parser.add_row(position, cells)
        return parser.build_script()
    except ScriptError as error:
        raise ScriptError(f"{name} line {position.line_number}: {error}") from None


def read(path: str | Path) -> Script:
    if Path(path).stat().st_size > MAX_BYTES:
        raise ScriptError(f"{path}: larger than the limit of {MAX_BYTES // 10**6} MB")
    text = Path(path).read_text("utf-8-sig", errors="replace")  # comments need not be UTF-8
    return parse_script(text, str(path))


# ---- Writing -------------------------------------------------------------------------------------


def format_cells(rows: np.ndarray) -> Table:
    """Each value in the fewest digits that parse to the same float32."""
    rows = rows.astype(np.float32)
    return [[np.format_float_positional(value, trim="-") for value in row] for row in rows]


def format_table(table: Table) -> str:
    """One line for each row, with right-aligned columns."""
    widths = [max(map(len, column)) for column in zip_longest(*table, fillvalue="")]
    return "".join("  ".join(map(str.rjust, row, widths, strict=False)) + ";\n" for row in table)


def write_script(path: str | Path, script: Script) -> None:
    blocks = script.hardware | {"Action": [script.columns, *format_cells(script.rows)]}
    text = "\n".join(f"@{name}\n{format_table(table)}@\n" for name, table in blocks.items())
    Path(path).write_text(text, "utf-8")


def append_rows(content: bytes, script: Script, rows: np.ndarray) -> bytes:
    """The `content` of the file that `script` was read from, with `rows` at the end of @Action.

    Every original byte is kept, and so are the comments and their encoding.
    """
    if script.action_end is None:
        raise ValueError("script must come from read() or parse_script()")
    line_number, index_in_line = script.action_end
    lines = content.splitlines(keepends=True)
    earlier_rows = lines[line_number - 1].split(b";")[:index_in_line]  # on the line of the @
    offset = sum(map(len, lines[: line_number - 1])) + sum(len(row) + 1 for row in earlier_rows)

    table = format_table([script.columns, *format_cells(rows)])  # aligned under the header
    new_lines = table.encode().splitlines()[1:]
    if earlier_rows:
        new_lines.insert(0, b"")
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    return content[:offset] + b"".join(line + newline for line in new_lines) + content[offset:]


# ---- Columns and their limits --------------------------------------------------------------------


def parse_servo_ranges(script: Script) -> dict[str, tuple[float, float]]:
    """The lowest and highest angle of each column that has a row in the @Servo block."""
    blocks = {name.lower(): table for name, table in script.hardware.items()}
    header, *rows = blocks.get("servo") or [[]]
    ranges = {}
    low = high = 0.0
    for cells in rows:
        servo = dict(zip(map(str.lower, header), cells, strict=False))  # a row may be shorter
        if "name" not in servo or "max" not in servo:
            continue
        try:
            low, high = forward_fill([servo.get("min", "0"), servo["max"]], [low, high])
        except ScriptError as error:
            raise ScriptError(f"@Servo {servo['name']}: {error}") from None
        # A negative max only marks a servo that is mounted in reverse: -90 still takes 0 to 90.
        angles = low, abs(high)
        name = servo["name"].lower()
        ranges[f"{name}.a"] = ranges[f"{name}.angle"] = (min(angles), max(angles))
    return {column: ranges[column.lower()] for column in script.columns if column.lower() in ranges}


def limits(script: Script) -> np.ndarray:
    """Each column's lowest and highest value (2, A): from @Servo, or else from the rows."""
    bounds = np.stack([script.rows.min(0), script.rows.max(0)])
    servo_ranges = parse_servo_ranges(script)
    for index, column in enumerate(script.columns):
        if column in servo_ranges:
            bounds[:, index] = servo_ranges[column]
        elif column.endswith(".delay"):
            bounds[:, index] = bounds[:, index].clip(min=0)
    return bounds


def arrange(script: Script, columns: Sequence[str]) -> np.ndarray:
    """The script's rows in the order of `columns`, matched by name. A missing column is NaN."""
    with_nan_column = np.pad(script.rows, [(0, 0), (0, 1)], constant_values=np.nan)
    indices = {name: index for index, name in enumerate(script.columns)}
    return with_nan_column[:, [indices.get(name, -1) for name in columns]]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=formatter, exit_on_error=False
    )
    parser.add_argument("file", type=Path, help="a .mt script")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    try:
        args = parser.parse_args()
        script = read(args.file)
    except (argparse.ArgumentError, ScriptError, OSError) as error:
        sys.exit(f"error: {error}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page lacks most characters
        sys.stdout.reconfigure(errors="replace")
    cells = format_cells(script.rows)
    if args.json:
        rows = [list(map(float, row)) for row in cells]
        print(json.dumps({"columns": script.columns, "rows": rows}))
    else:
        print(format_table([script.columns, *cells]), end="")


if __name__ == "__main__":
    main()
