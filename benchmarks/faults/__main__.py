"""What the alerts find of planted faults, and what they say of healthy training.

    python -m benchmarks.faults [--seeds 1 2 3] [--only NAME_OR_KIND ...] [--json FILE]

The tables go to stdout, and the progress to stderr.
"""

import argparse
import dataclasses
import gc
import json
import sys
from pathlib import Path

import torch
import transformers

from .cases import CASES
from .launch import run_all
from .tables import report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="seed 0 is for work on the rules")
    parser.add_argument(
        "--only", nargs="+", default=[], help="cases, kinds of alert, 'planted', 'healthy', 'long' or 'short'"
    )
    parser.add_argument("--json", type=Path, help="write each run's alerts, notes, warnings and history to this file")
    args = parser.parse_args()
    words = {
        name: {name, *case.kinds, "planted" if case.kinds else "healthy", "long" if case.is_long else "short"}
        for name, case in CASES.items()
    }
    if unknown := set(args.only).difference(*words.values()):
        parser.error(f"no case or kind is called {', '.join(sorted(unknown))}. The cases are {', '.join(CASES)}.")
    names = [name for name in CASES if not args.only or words[name].intersection(args.only)]
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    gc.freeze()  # or each full collection walks all that was imported
    outcomes = run_all([(name, seed) for seed in args.seeds for name in names])
    if args.json:
        runs = [{"case": name, "seed": seed, **dataclasses.asdict(found)} for (name, seed), found in outcomes.items()]
        args.json.write_text(json.dumps(runs))
    print(report({name: [outcomes[name, seed] for seed in args.seeds] for name in names}))
    if any(outcome.error for outcome in outcomes.values()):
        sys.exit("Some cases crashed. Their tracebacks are above.")


if __name__ == "__main__":
    main()
