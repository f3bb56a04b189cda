"""Run files written line by line."""

from pathlib import Path

from internal_metrics.catalog import Catalog
from internal_metrics.runfile import lines as run_lines

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"


def header(resumed_from=None, prefix="", own=()):
    return run_lines.header_lines(resumed_from, Catalog(own, prefix))


def finding(kind, step, message="Look.", layer=None, **fields):
    fields = {"index": None, "value": 2.0, "threshold": 1.0, **fields}
    return {"kind": kind, "step": step, "layer": layer, "message": f"{kind} at step {step}: {message}", **fields}


def sample(step, tags=None, alerts=(), notes=(), prefix=""):
    """A record of a run with alerts on. A list among the tags is a vector."""
    tags = {prefix + tag: value for tag, value in {"alerts/count": len(alerts), **(tags or {})}.items()}
    vectors = {tag: tags.pop(tag) for tag in list(tags) if isinstance(tags[tag], list)}
    return run_lines.record_line({"step": step, "scalars": tags, "vectors": vectors, "alerts": alerts, "notes": notes})


def history(first, **columns):
    length = len(next(iter(columns.values())))
    return run_lines.history_line({"step": list(range(first, first + length)), **columns})


def append(file, *lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as handle:
        handle.writelines(lines)
    return file


def run(file, *lines):
    return append(file, header(), *lines)
