"""Read the alerts' state as release 0.2 saved it. Release 0.1 had none for every step."""

import dataclasses
import math
from typing import Any

from .anomalies.detector import Detector

_HOVERED = 0.1  # that release took a loss that began within this of 0 for a policy gradient's


def every_step_state(state: dict[str, Any]) -> dict[str, Any]:
    """Its recent values become the baselines, and its best level the foot. An incident that was open goes on."""
    old = state["tracker"]
    if "trend" not in old:
        return state
    loss, gradient = _detector(old["loss"]["recent"]), _detector([math.log(norm) for norm in old["gradient"]["recent"]])
    trend, start, incident = old["trend"], old["start"], old["incident"]
    if loss.level is not None and trend["limit"] is not None:
        loss.foot = loss.allowed = trend["best"]
        loss.highest = max(loss.level, start or loss.level)
    raised, drifted = ({"count": trend[name], "since": trend["since"]} for name in ("drift", "above"))
    watch = {"raised": raised, "drifted": drifted, "settled": trend["settled"] if trend["has_diverged"] else None}
    tracker = {
        "loss": {"detector": dataclasses.asdict(loss), "peak": trend["highest"], **watch},
        "gradient": {"detector": dataclasses.asdict(gradient)},
        "blocks": old["blocks"],
        "rows": old["rows"],
        "jumps": incident and {name: incident[name] for name in ("since", "calm", "move", "has_alerted")},
    }
    return state | {"tracker": tracker, "objective": {"is_rl": None if start is None else abs(start) < _HOVERED}}


def _detector(values: list[float]) -> Detector:
    detector = Detector()
    for value in values:
        detector.add(0, value, is_flagged=False)
    return detector
