"""What `summary` says of each run in some logs, and how long it takes.

    python benchmarks/real_logs.py LOG...
    python benchmarks/real_logs.py --steps 1000000

A CSV may hold many runs, under a column named run. With --steps, it makes up a log of that length.
"""

import argparse
import random
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

from internal_metrics.runfile.locate import locate_all
from internal_metrics.terminal.source import Source
from internal_metrics.terminal.summary import Summary


def judge(path: Path) -> None:
    counts, began = Counter(), time.perf_counter()
    for run in locate_all([path]):
        summary = Summary(Source(run))
        summary.catch_up()
        alerts = summary.verdict().alerts
        counts.update(
            {"runs": 1, "with an alert": bool(alerts), "notes": sum(summary.troubles.notes.counts().values())}
        )
        if alerts:
            print(f"{run.name}: " + ", ".join(f"{alert['kind']} since step {alert['since']:,}" for alert in alerts))
    counts.update(
        seconds=round(time.perf_counter() - began), MB=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    )
    print(f"{path.name}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--steps", type=int)
    args, draw = parser.parse_args(), random.Random(0).lognormvariate
    for path in args.logs:
        judge(path)
    if args.steps:
        with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
            print("step,loss,grad_norm,lr", file=file)
            for step in range(1, args.steps + 1):
                print(step, (2 + 9 / step**0.3) * draw(0, 0.02), draw(0, 0.2), 1e-3 / step**0.5, sep=",", file=file)
            file.flush()
            judge(Path(file.name))


if __name__ == "__main__":
    main()
