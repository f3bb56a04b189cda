"""Rewrite the docs' tables of tags, presets and patches: `python -m tests.catalog_tables`."""

import re
from pathlib import Path

from internal_metrics.catalog import FLAGS
from internal_metrics.compat.patches import Patch
from internal_metrics.config import PRESETS

DOCS = Path(__file__).parent.parent / "docs"


def tags():
    yield from ("| Flag (preset) | Family | One value per | Worse | Definition |", "|---|---|---|---|---|")
    for flag in sorted(FLAGS, key=lambda flag: list(PRESETS).index(flag.preset)):
        label = f"`{flag.name}` ({flag.preset})"
        if not flag.families:
            yield f"| {label} | none | | | {flag.meaning} |"
        for place, family in enumerate(flag.families):
            worse = family.worse if family.axis == "layer" else ""
            yield f"| {'' if place else label} | `{family.name}` | {family.axis} | {worse} | {family.meaning} |"


def presets():
    yield from ("| Preset | Turns on |", "|---|---|")
    for preset in PRESETS:
        yield f"| `{preset}` | {', '.join(f'`{flag.name}`' for flag in FLAGS if flag.preset == preset)} |"


def patches():
    yield from ("| In | Function or table | When | If its probe fails |", "|---|---|---|---|")
    for patch in Patch:
        names = ", ".join(f"`{name}`" for name in patch.names.split())
        loss = patch.without[0].upper() + patch.without[1:]
        yield f"| `{patch.owner.replace(':', '.')}` | {names} | {patch.when} | {loss} |"


TABLES = {"architecture.md": patches, "metrics.md": tags, "configuration.md": presets}


def rewritten(page):
    """The page's text, with a current table between its two markers."""
    table = TABLES[page]
    before, _, after = re.split(rf"<!-- /?{table.__name__}\b.*-->", (DOCS / page).read_text(encoding="utf-8"))
    start = f"<!-- {table.__name__}: written by `python -m tests.catalog_tables` -->"
    return "\n".join([before + start, "", *table(), "", f"<!-- /{table.__name__} -->{after}"])


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(rewritten(page), encoding="utf-8")
