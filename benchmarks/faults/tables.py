"""The results as Markdown."""

import statistics
from collections import Counter
from collections.abc import Iterable

from .baselines import six_sigma, zclip
from .cases import CASES, SPIKE, Case
from .score import DEADLINE, LONG_DEADLINE, Verdict, fires_in_time, judge
from .trial import Outcome

Results = dict[str, list[Outcome]]
"""A case's name -> its outcome on each seed."""


def report(results: Results) -> str:
    faults = {name: outcomes for name, outcomes in results.items() if CASES[name].kinds}
    recipes = {name: outcomes for name, outcomes in results.items() if name not in faults}
    return "\n\n".join([_summary(faults, recipes), _faults(faults), _recipes(recipes)])


def _summary(faults: Results, recipes: Results) -> str:
    rows = [row for is_long in (False, True) for row in _shares(faults, recipes, is_long) if row[1]]
    return _table(("Default settings", "internal-metrics", "6σ loss rule", "ZClip"), rows)


def _shares(faults: Results, recipes: Results, is_long: bool) -> list[tuple[object, ...]]:
    faults, recipes = ({name: own[name] for name in own if CASES[name].is_long == is_long} for own in (faults, recipes))
    runs = [(CASES[name], outcome) for name in faults if not CASES[name].flags for outcome in faults[name]]
    verdicts = [judge(*run) for run in runs]
    healthy = [outcome for outcomes in recipes.values() for outcome in outcomes]

    def share(passed: Iterable[object]) -> str:
        passed = list(map(bool, passed))
        return f"{sum(passed)} of {len(passed)} ({statistics.fmean(passed):.0%})" if passed else ""

    in_time = share(verdict.in_time for verdict in verdicts)
    caught = [share(fires_in_time(case, _baselines(outcome)[rule]) for case, outcome in runs) for rule in (0, 1)]
    alarmed = [share(_baselines(outcome)[rule] for outcome in healthy) for rule in (0, 1)]
    which, deadline = (" in long runs", LONG_DEADLINE) if is_long else ("", DEADLINE)
    return [
        (f"Faults{which} with an alarm within {deadline} steps", in_time, *caught),
        ("With the right kind and place, too", share(verdict.hit for verdict in verdicts), "", ""),
        ("Whose verdict names the right cause", share(verdict.is_diagnosed for verdict in verdicts), "", ""),
        (f"Healthy{' long' * is_long} runs with an alarm", share(outcome.alerts for outcome in healthy), *alarmed),
    ]


def _faults(faults: Results) -> str:
    rows = []
    for name, outcomes in faults.items():
        case, verdicts = CASES[name], [judge(CASES[name], outcome) for outcome in outcomes]
        kinds = "a spike" if case.kinds == SPIKE else " or ".join(f"`{kind}`" for kind in case.kinds)
        kinds = "a symptom" if len(case.kinds) > len(SPIKE) else kinds
        kinds += f", from `{case.cause}`" if case.cause else ""
        kinds += "".join(f", with the flag `{flag}`" for flag in case.flags)
        counts = [
            sum(getattr(verdict, part) for verdict in verdicts) for part in ("found", "kind", "place", "is_diagnosed")
        ]
        delays = ", ".join(str(verdict.delay) if verdict.found else "–" for verdict in verdicts)
        baselines = [sum(fires_in_time(case, _baselines(outcome)[rule]) for outcome in outcomes) for rule in (0, 1)]
        misses = _counted(
            _miss(*pair) for pair in zip(verdicts, outcomes, strict=True) if not (pair[0].hit and pair[0].is_diagnosed)
        )
        rows.append((_title(case), case.onset, kinds, case.place, *counts, delays, *baselines, misses))
    names = "Fault", "Onset", "Expected", "In", "Found", "Kind", "Place", "Cause", "Delay", "6σ", "ZClip", "Misses"
    return _table(names, rows)


def _miss(verdict: Verdict, outcome: Outcome) -> str:
    if outcome.error:
        return "crashed"
    if verdict.early:
        return "an alert before the onset"
    if not verdict.found:
        return "no alert"
    if not verdict.kind:
        return f"`{verdict.first}` first"
    return f"blames `{verdict.diagnosis}`" if verdict.hit else "late" if verdict.place else "wrong place"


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
