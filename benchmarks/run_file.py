"""Time and memory of loading a long run and of each command that reads it, and of a run ten times as long.

    python benchmarks/run_file.py [--records 10000] [--tags 500] [--jobs summary diff ...] [--keep FOLDER]

Each measurement has a process of its own. The longer run has a million steps. It needs 6 GB of disk and, for
load_run, 4 GB of memory. `diff` compares two runs that differ by rounding, so it has to read both to their ends.
"""

import argparse
import contextlib
import io
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from internal_metrics.catalog import Catalog
from internal_metrics.cli import build_app
from internal_metrics.record import Columns, StepRecord
from internal_metrics.runfile.lines import header_lines, history_line, record_line
from internal_metrics.sinks import load_history, load_run

INTERVAL = 10
DISTINCT_RECORDS = 499
COMMANDS = {
    "report": ["a.jsonl", "-o", "output.html"],
    "summary": ["a.jsonl"],
    "diff": ["a.jsonl", "b.jsonl"],
    "export": ["a.jsonl", "-o", "output.csv"],
}
JOBS = ["load_history", "load_run", *COMMANDS]


def history(last: int) -> Columns:
    """The built-in columns of one record, with as many digits as real ones."""
    steps, draw = list(range(last - INTERVAL + 1, last + 1)), random.Random(last).random
    columns: Columns = {"step": steps, "tokens": [float(int(4e6 * draw())) for _ in steps]}
    columns["loss"] = [struct.unpack("f", struct.pack("f", 3 * draw()))[0] for _ in steps]
    scales = {"lr": 3e-5, "grad_norm": 1.0, "seconds": 1.0, "wait_seconds": 0.01}
    return columns | {name: [scale * draw() for _ in steps] for name, scale in scales.items()}


def history_bytes(path: Path) -> int:
    with path.open("rb") as file:
        return sum(len(line) for line in file if line.startswith(b'{"history":'))


def write(path: Path, records: int, tags: int, rounding: float = 0.0) -> None:
    """Formatting the numbers would take longer than any job, so the records' values repeat. No reader caches them."""
    families = [name for name, family in Catalog().families.items() if family.axis == "layer"]
    names = [f"summary/{family}" for family in families] + ["alerts/count"]
    names += [f"{family}/model.layers.{layer}" for layer in range(tags) for family in families]
    draw, noise, after_step = random.Random(0).random, random.Random(1).random, []
    for _ in range(DISTINCT_RECORDS):
        scalars = {name: draw() * (1 + rounding * noise()) for name in names[:tags]}
        after_step.append(record_line(StepRecord(step=0, scalars=scalars, vectors={}, alerts=[])).partition(b",")[2])
    with path.open("wb") as file:
        file.write(header_lines(None, Catalog(prefix="")))
        for step in range(INTERVAL, INTERVAL * records + 1, INTERVAL):
            file.write(history_line(history(step)) + b'{"step":%d,' % step + after_step[step % DISTINCT_RECORDS])


def measure(job: str, folder: Path, records: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and MB added to the process's peak."""
    app = build_app([job] if job in COMMANDS else [])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start, start_cpu = time.perf_counter(), time.process_time()
    if job == "load_run":
        assert len(load_run(folder / "a.jsonl")) == records
    elif job == "load_history":
        losses = load_history(folder / "a.jsonl")["loss"]
        assert (len(losses), losses[-INTERVAL:]) == (INTERVAL * records, history(INTERVAL * records)["loss"])
    else:
        arguments = [word if word.startswith("-") else str(folder / word) for word in COMMANDS[job]]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert not app([job, *arguments], standalone_mode=False), printed.getvalue()
        assert job == "export" or f"{INTERVAL * records:,}" in printed.getvalue(), "it did not reach the last step"
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, time.process_time() - start_cpu, peak / 1e6


def run_job(job: str, folder: Path, records: int, tags: int, keep: Path | None) -> None:
    if job == "diff":
        write(folder / "b.jsonl", records, tags, rounding=1e-6)
    with ProcessPoolExecutor(1) as pool:
        seconds, cpu, peak = pool.submit(measure, job, folder, records).result()
    output = next(folder.glob("output.*"), None)
    size = f"{output.stat().st_size / 1e6:,.1f}" if output else ""
    print(f"| {records:,} | {job} | {seconds:.1f} | {cpu:.1f} | {peak:,.0f} | {size} |", flush=True)
    if job == "report" and keep:
        keep.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "output.html", keep / f"{records}.html")
    for path in set(folder.iterdir()) - {folder / "a.jsonl"}:
        path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=10_000, help="of the shorter run")
    parser.add_argument("--tags", type=int, default=500)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--keep", type=Path, help="keep the pages in this folder")
    args = parser.parse_args()
    print("| Records | Job | Seconds | CPU seconds | Added peak memory (MB) | Output (MB) |\n|---|---|---|---|---|---|")
    for records in (args.records, 10 * args.records):
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "a.jsonl")
            write(file, records, args.tags)
            per_step, size = history_bytes(file) / records / INTERVAL, file.stat().st_size / 1e6
            print(f"| {records:,} | the file, with {per_step:.0f} bytes of history a step | | | | {size:,.1f} |")
            for job in args.jobs:
                run_job(job, file.parent, records, args.tags, args.keep)


if __name__ == "__main__":
    main()
