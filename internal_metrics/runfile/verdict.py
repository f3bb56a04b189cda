"""A run in a few sentences: its worst trouble, since when, where, and the checkpoint to go back to."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..alerts.rule import Harm
from ..alerts.rules import RULES
from ..record import Alert
from .checkpoints import Checkpoint, last_checkpoint
from .troubles import Troubles


class Verdict(NamedTuple):
    """What the report and `summary` say first."""

    status: Literal["trouble", "healthy", "unchecked", "empty"]
    text: str
    worst: Alert | None = None
    alerts: Sequence[Alert] = ()
    """Those that `Troubles` kept, and one for a NaN that raised none."""
    checkpoint: Checkpoint | None = None
    """The last one before the worst trouble."""


NO_RECORD = Verdict("empty", "No record yet: the run has not finished a sampled step.")


def judge(troubles: Troubles, file: Path) -> Verdict:
    """The verdict on the run in `file`, as far as `troubles` has seen it."""
    if troubles.began is None:
        return NO_RECORD
    alerts, counts, death = troubles.alerts.kept(), troubles.alerts.counts(), None
    dead_from = troubles.nonfinite.dead_from()
    # A run may have recovered from one NaN long before it died of another.
    nans = [alert for alert in alerts if alert["kind"] == "nonfinite" and alert["step"] >= (dead_from or 0)]
    if not nans:
        is_explained = "no_labels" in counts or "nonfinite" in troubles.notes.counts()
        if death := troubles.nonfinite.death(trust_loss=not is_explained):
            alerts.append(death.alert)
            nans, counts["nonfinite"] = [death.alert], counts.get("nonfinite", 0) + 1
    if not alerts and troubles.is_checked:
        return Verdict("healthy", f"No alerts up to step {troubles.last_step:,}.")
    if not alerts:
        return Verdict("unchecked", "Not checked: alerts were off in this run. Use preset='standard' or alerts=True.")
    worst, is_dead = min(nans or alerts, key=by_harm), bool(nans) and dead_from is not None
    where = f" in {place(worst)}" if worst["layer"] else f" at {place(worst)}" if place(worst) else ""
    sentences = [f"{'Dead' if is_dead else 'Trouble'} since step {first_step(worst):,}: {worst['kind']}{where}."]
    checkpoint = None
    if harm(worst) > Harm.SPEED:
        last_good = death.last_good if death else first_step(worst) - 1
        checkpoint = last_checkpoint(troubles.checkpoints, file, troubles.began, last_good)
    if checkpoint:
        sentences.append(f"The last checkpoint before it is {checkpoint}.")
    return Verdict("trouble", " ".join([*sentences, *_others(worst, alerts, counts)]), worst, alerts, checkpoint)


def first_step(alert: Alert) -> int:
    """The first bad step."""
    return alert.get("since") or alert["step"]


def harm(alert: Alert) -> Harm:
    """A user's rule counts as most built-in ones do."""
    return RULES[alert["kind"]].harm if alert["kind"] in RULES else Harm.DRIFT


def by_harm(alert: Alert) -> tuple[int, int]:
    """Sorts the worst first, and of equally bad ones the earliest."""
    return -harm(alert), first_step(alert)


def index_name(alert: Alert) -> str:
    """What its index counts, such as "head". A run file has that only in the message."""
    if stated := re.search(rf", (\w+) {alert['index']}[,:]", alert["message"].partition(": ")[0] + ":"):
        return stated[1]
    return RULES[alert["kind"]].index_name if alert["kind"] in RULES else "index"


def place(alert: Alert) -> str:
    """As in "model.layers.3.self_attn, head 5, rank 1", or "" for the run as a whole."""
    numbers = {index_name(alert): alert["index"], "rank": alert.get("rank")}
    numbers |= {"micro-batch": alert.get("micro_batch"), "row": alert.get("row")}
    named = [f"{name} {number}" for name, number in numbers.items() if number is not None]
    return ", ".join([alert["layer"], *named] if alert["layer"] else named)


def _others(worst: Alert, alerts: list[Alert], counts: dict[str, int]) -> list[str]:
    """Each further kind once. What came before the worst may be its cause."""
    earlier: dict[str, str] = {}
    later: dict[str, str] = {}
    for alert in sorted((alert for alert in alerts if alert is not worst), key=first_step):
        kind, step = alert["kind"], first_step(alert)
        times = counts[kind] - (kind == worst["kind"])
        if kind not in earlier and kind not in later:
            text = f"{kind} since step {step:,}" + (f" ({times:,} times)" if times > 1 else "")
            (earlier if step < first_step(worst) else later)[kind] = text
    parts = {"Before it": earlier, "Then": later}
    return [f"{lead}: {', '.join(texts.values())}." for lead, texts in parts.items() if texts]
