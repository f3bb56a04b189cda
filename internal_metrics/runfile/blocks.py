"""Some steps' per-block values as JSON values, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..steps import NonFinite, Outlier, Step

_BY_NAME = ("history", "grad_norms", "act_rms")
_OUTLIERS = ("worst_predicted", "largest_gradient")


def steps_to_json(steps: Sequence[Step]) -> dict[str, Any]:
    """Steps as columns, rounded to 4 digits, for the run file or `JsonlSink.write_beside`.

    Args:
        steps: The steps, in order.

    Returns:
        A list for "step", for each outlier and for "nonfinite", and a list for each name under "history",
        "grad_norms" and "act_rms". An entry is None where the step has no value.
    """
    window: dict[str, Any] = {"step": [step.number for step in steps]}
    for field in _BY_NAME:
        rows = [step.history | step.logged if field == "history" else getattr(step, field) for step in steps]
        names = dict.fromkeys(name for row in rows for name in row)
        window[field] = {name: [_rounded(row.get(name)) for row in rows] for name in names}
    for field in (*_OUTLIERS, "nonfinite"):
        found = [getattr(step, field) for step in steps]
        window[field] = [one and {key: _rounded(value) for key, value in one._asdict().items()} for one in found]
    return window


def steps_from_json(window: Mapping[str, Any]) -> list[Step]:
    """The steps that `steps_to_json` was given, as rounded.

    Args:
        window: Its result, in which numbers that are not finite may be strings.
    """
    steps = [Step(int(number)) for number in window["step"]]
    for field in _BY_NAME:
        for name, column in window[field].items():
            for step, value in zip(steps, column, strict=True):
                if value is not None:
                    getattr(step, field)[name] = float(value)
    for field in _OUTLIERS:
        for step, found in zip(steps, window[field], strict=True):
            if found is not None:
                place = (found[key] for key in ("rank", "micro_batch", "row", "rows"))
                setattr(step, field, Outlier._make([*place, float(found["ratio"]), float(found["spread"])]))
    for step, found in zip(steps, window["nonfinite"], strict=True):
        step.nonfinite = found and NonFinite._make(found[key] for key in NonFinite._fields)
    return steps


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) and not value.is_integer() else value
