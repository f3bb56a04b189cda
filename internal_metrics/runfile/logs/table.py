"""Read a CSV or TSV, as W&B, Lightning, TensorBoard or a spreadsheet saves it."""

import csv
import gzip
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import charset_normalizer

from .values import Log, Value, is_evaluation, role_of, words

_HEAD_BYTES, _HEAD_LINES = 1 << 16, 50
_STEPS = (
    r"(train(er)? )?global ?step",
    r"(train(ing)? )?(steps?|iter(ation)?s?|it|updates?|batch)",
)  # the better first
_RUN = r"run( name| id)?|name|experiment"
_EMPTY = {"", "na", "n/a", "#n/a", "null", "none", "-", "undefined"}
_GROUPED = re.compile(r"\d{1,3}([,. '\xa0\u202f]\d{3})+")


class _Column(NamedTuple):
    at: int
    run: str
    name: str


def read_table(log: Log) -> Iterator[Value]:
    """A cell that is no number is skipped, and the verdict says so."""
    path = log.path
    if path.suffix.lower().startswith(".xls"):
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            if (text := charset_normalizer.from_bytes(file.read(_HEAD_BYTES)).best()) is None:
                raise ValueError(f"{path} is not text. Save it as CSV.")
            file.seek(0)
            lines = io.TextIOWrapper(file, text.encoding, errors="replace", newline="")
            head = list(itertools.islice(lines, _HEAD_LINES))
            at, delimiter, names = _header(head, log)
            yield from _values(
                csv.reader(itertools.chain(head[at + 1 :], lines), delimiter=delimiter), names, at + 2, log
            )
    except (csv.Error, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged ({error}). Export it again.") from None


def _header(lines: Sequence[str], log: Log) -> tuple[int, str, list[str]]:
    """Of the lines that name a loss or a norm, the one with the most known names. Titles may stand above it."""
    found = []
    for (at, line), delimiter in itertools.product(enumerate(lines), ",;\t|"):
        names = [name.strip('\ufeff" \t') for name in next(csv.reader([line], delimiter=delimiter), [])]
        if list(map(words, names)) == ["wall time", "step", "value"]:  # TensorBoard has the tag only in the file's name
            names[2] = next((name for name in ("grad_norm", "loss") if name in log.path.name.lower()), "value")
            names[2] = f"eval_{names[2]}" if is_evaluation(log.path.name) else names[2]
        roles = [role_of(name.rpartition(" - ")[2]) for name in names]
        if set(roles) - {None, "lr"}:
            has_steps = any(re.fullmatch("|".join(_STEPS), words(name)) for name in names)
            found.append(((has_steps, len(list(filter(None, roles))), len(names), at), delimiter, names))
    if not found:
        first = next((line.strip() for line in lines if line.strip()), None)
        seen = f"It begins with {first[:200]!r}" if first else "It is empty"
        raise ValueError(
            f"{log.path} has no column for the training loss. {seen}. Name that column loss or train/loss."
        )
    (*_, at), delimiter, names = max(found)
    return at, delimiter, names


def _values(rows: Iterator[list[str]], names: list[str], first_line: int, log: Log) -> Iterator[Value]:
    """W&B names a column "<run> - <metric>"."""
    columns = [_Column(at, *name.rpartition(" - ")[::2]) for at, name in enumerate(names)]
    log.names.update(column.name for column in columns)
    read = [column for column in columns if role_of(column.name)]
    steps = [
        column.at
        for usual in _STEPS
        for column in columns
        if not column.run and re.fullmatch(usual, words(column.name))
    ]
    run_at = next((column.at for column in columns if re.fullmatch(_RUN, words(column.name))), None)
    evaluated = [column.at for column in columns if is_evaluation(column.name)]
    rates = [column.at for column in read if role_of(column.name) == "lr"]
    if not steps:
        log.remarks["steps"] = "the steps' numbers, which no column has, so the rows were counted"
    skipped, first_skipped = 0, 0
    for count, row in enumerate(rows, 1):
        row += [""] * (len(names) - len(row))
        step = _step(row, steps) if steps else count
        run = "" if run_at is None else row[run_at]
        for at, own_run, name in read:
            try:
                value = float(row[at])
            except ValueError:
                if row[at].strip().lower() in _EMPTY or row[at] == names[at]:
                    continue
                value = _number(row[at])  # type: ignore[assignment]
            if value is None or step is None or (len(row) > len(names) and any(row[len(names) :])):
                skipped, first_skipped = skipped + 1, first_skipped or first_line + count - 1
            elif not (math.isnan(value) and _nan_means_empty(row, evaluated, rates)):
                yield own_run or run, name, step, value
    if skipped:
        log.remarks["cells"] = f"{skipped:,} cell(s) without a number or a step, the first on line {first_skipped:,}"


def _step(row: list[str], places: list[int]) -> int | None:
    """From the best column. The others count something else where that one is empty."""
    cell = row[places[0]].strip()
    if cell.isdecimal():
        return int(cell)
    number = float(re.sub(r"\D", "", cell)) if _GROUPED.fullmatch(cell) else _number(cell)
    return int(number) if number is not None and number.is_integer() else None


def _number(cell: str) -> float | None:
    """Of a comma and a point, the later is the decimal sign."""
    cell = re.sub(r"[\s']", "", cell).replace("\u2212", "-")
    try:
        return float(
            cell.replace(".", "").replace(",", ".") if cell.rfind(",") > cell.rfind(".") else cell.replace(",", "")
        )
    except ValueError:
        return None


def _nan_means_empty(row: list[str], evaluated: list[int], rates: list[int]) -> bool:
    """Some tools fill empty cells with it. No learning rate is NaN, and a dead model has no finite evaluation."""
    no_rate = bool(rates) and all(row[at].strip().lower() == "nan" for at in rates)
    return no_rate or any(math.isfinite(_number(row[at]) or math.nan) for at in evaluated)
