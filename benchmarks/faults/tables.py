"""The results as Markdown."""

import statistics
from collections import Counter
from collections.abc import Iterable

from .baselines import six_sigma, zclip
from .cases import CASES, SPIKE, Case
from .score import DEADLINE, Verdict, fires_in_time, judge
from .trial import Outcome

Results = dict[str, list[Outcome]]
"""A case's name -> its outcome on each seed."""


def report(results: Results) -> str:
    faults = {name: outcomes for name, outcomes in results.items() if CASES[name].kinds}
    recipes = {name: outcomes for name, outcomes in results.items() if name not in faults}
    return "\n\n".join([_summary(faults, recipes), _faults(faults), _recipes(recipes)])


def _summary(faults: Results, recipes: Results) -> str:
    runs = [(CASES[name], outcome) for name in faults if not CASES[name].flags for outcome in faults[name]]
    verdicts = [judge(*run) for run in runs]
    healthy = [outcome for outcomes in recipes.values() for outcome in outcomes]

    def share(passed: Iterable[object]) -> str:
        passed = list(map(bool, passed))
        return f"{sum(passed)} of {len(passed)} ({statistics.fmean(passed):.0%})" if passed else ""

    in_time = share(verdict.found and verdict.delay <= DEADLINE for verdict in verdicts)
    caught = [share(fires_in_time(case, _baselines(outcome)[rule]) for case, outcome in runs) for rule in (0, 1)]
    alarmed = [share(_baselines(outcome)[rule] for outcome in healthy) for rule in (0, 1)]
    rows = [
        (f"Faults with an alarm within {DEADLINE} steps", in_time, *caught),
        ("With the right cause and place, too", share(verdict.hit for verdict in verdicts), "", ""),
        ("Healthy runs with an alarm", share(outcome.alerts for outcome in healthy), *alarmed),
    ]
    return _table(("Default settings", "internal-metrics", "6σ loss rule", "ZClip"), rows)


def _faults(faults: Results) -> str:
    rows = []
    for name, outcomes in faults.items():
        case, verdicts = CASES[name], [judge(CASES[name], outcome) for outcome in outcomes]
        kinds = "a spike" if case.kinds == SPIKE else " or ".join(f"`{kind}`" for kind in case.kinds)
        kinds += "".join(f", with the flag `{flag}`" for flag in case.flags)
        counts = [sum(getattr(verdict, part) for verdict in verdicts) for part in ("found", "cause", "place")]
        delays = ", ".join(str(verdict.delay) if verdict.found else "–" for verdict in verdicts)
        baselines = [sum(fires_in_time(case, _baselines(outcome)[rule]) for outcome in outcomes) for rule in (0, 1)]
        misses = _counted(_miss(*pair) for pair in zip(verdicts, outcomes, strict=True) if not pair[0].hit)
        rows.append((_title(case), case.onset, kinds, case.place, *counts, delays, *baselines, misses))
    names = "Fault", "Onset", "Expected", "In", "Found", "Cause", "Place", "Delay", "6σ", "ZClip", "Misses"
    return _table(names, rows)


def _miss(verdict: Verdict, outcome: Outcome) -> str:
    if outcome.error:
        return "crashed"
    if verdict.early:
        return "an alert before the onset"
    if not verdict.found:
        return "no alert"
    if not verdict.cause:
        return f"`{verdict.first}` first"
    return "late" if verdict.place else "wrong place"


def _recipes(recipes: Results) -> str:
    rows = []
    for name, outcomes in recipes.items():
        alerts = [f"`{alert['kind']}`" for outcome in outcomes for alert in outcome.alerts]
        alerts += ["crashed" for outcome in outcomes if outcome.error]
        notes = _counted(f"`{note['kind']}`" for outcome in outcomes for note in outcome.notes)
        steps = sum(len(outcome.history["loss"]) for outcome in outcomes)
        warnings = sum(len(outcome.warnings) for outcome in outcomes)
        baselines = [sum(len(_baselines(outcome)[rule]) for outcome in outcomes) for rule in (0, 1)]
        rows.append((_title(CASES[name]), steps, _counted(alerts) or 0, notes or 0, warnings, *baselines))
    return _table(("Healthy recipe", "Steps", "Alerts", "Notes", "Warnings", "6σ", "ZClip"), rows)


def _baselines(outcome: Outcome) -> tuple[list[int], list[int]]:
    return six_sigma(outcome.history["loss"]), zclip(outcome.history["grad_norm"])


def _title(case: Case) -> str:
    return f"`{case.name}`: {case.description}"


def _counted(words: Iterable[str]) -> str:
    return ", ".join(f"{count} × {word}" for word, count in Counter(words).items())


def _table(names: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (names, *rows)]
    return "\n".join([lines[0], "|---" * len(names) + "|", *lines[1:]])
