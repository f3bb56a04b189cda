"""Write a run as one tidy table."""

import functools
import os
import re
import secrets
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..record import NO_VALUE
from ..runfile.lines import FIRST_LINE_BYTES, FORMAT, HistoryLine, RecordLine
from ..runfile.reader import RunReader
from ..runfile.stream import read_unprefixed
from ..sinks.base import check_writable

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@]")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')  # some locales' spreadsheets split at a semicolon


def export(reader: RunReader, output: Path) -> int:
    """Write the CSV file, and give its number of rows. A file at `output` is replaced only by a complete one."""
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise ValueError(f"The table cannot be written to {output}. Give a file name that ends in .csv.")
    output = output.resolve()
    if output.is_file():
        with output.open("rb") as existing:
            if output.samefile(reader.path) or f'"{FORMAT}"'.encode() in existing.readline(FIRST_LINE_BYTES):
                raise ValueError(f"{output} is a run file, and the table would replace it. Give another name.")
    check_writable(output.parent, "The export")
    output.parent.mkdir(parents=True, exist_ok=True)
    partial, count = output.with_name(f".export-{secrets.token_hex(4)}.partial"), 0
    try:
        with partial.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write("step,family,layer,index,value\n")
            for rows in _rows(reader):
                file.write("".join(rows))
                count += len(rows)
        os.replace(partial, output)
    finally:
        partial.unlink(missing_ok=True)
    return count


def _rows(reader: RunReader) -> Iterator[list[str]]:
    """Batches of rows, in the order of their steps. Quoting each name once is much faster than `csv` on each row."""
    tag_cells, name_cell = functools.lru_cache(maxsize=1 << 16)(_tag_cells), functools.lru_cache(_cell)
    for entry in read_unprefixed(reader, "records", "history"):
        if isinstance(entry, HistoryLine):
            columns = [(name_cell(name), values) for name, values in entry.columns.items() if name != "step"]
            for row, step in enumerate(entry.columns["step"]):
                yield [f"{step},{name},,,{values[row]!r}\n" for name, values in columns if values[row] is not NO_VALUE]
        elif isinstance(entry, RecordLine):
            step = str(entry.record["step"])
            yield [f"{step},{tag_cells(tag)},,{value!r}\n" for tag, value in entry.record["scalars"].items()]
            for tag, values in entry.record["vectors"].items():
                cells = tag_cells(tag)
                yield [f"{step},{cells},{index},{value!r}\n" for index, value in enumerate(values)]


def _tag_cells(tag: str) -> str:
    family, _, layer = tag.partition("/")
    return f"{_cell(family)},{_cell(layer)}"


def _cell(name: str) -> str:
    """A spreadsheet takes what follows an apostrophe for text. NFKC finds the full-width signs too."""
    if _FORMULA.match(unicodedata.normalize("NFKC", name)):
        name = f"'{name}"
    return '"' + name.replace('"', '""') + '"' if _NEEDS_QUOTES.search(name) else name
