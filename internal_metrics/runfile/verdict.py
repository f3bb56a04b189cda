"""A run in a few sentences: how it has ended, its worst trouble, the checkpoint before it, and what was not checked."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..alerts.rule import Harm
from ..alerts.rules import RULES
from ..record import Alert
from .attempts import Attempt
from .checkpoints import Checkpoint, last_checkpoint, overwritten
from .ending import Ending, ending_of
from .load import last_written
from .reader import RunReader
from .troubles import Troubles
from .unchecked import LOSS, MONITOR, unchecked

HANG = "hang"
"""The kind of the alert that rank 0 writes if it outlives a hang. The verdict has the same from the statuses."""


class Superseded(NamedTuple):
    """An earlier attempt that died, or went beyond the step from which the run resumed."""

    resumed_from: int
    last_step: int
    ending: Ending
    alerts: Sequence[Alert]
    """Those that no longer count."""

    @property
    def text(self) -> str:
        worst = sorted(self.alerts, key=by_harm)
        kinds = ", ".join(dict.fromkeys(f"{alert['kind']} at step {alert['step']:,}" for alert in worst[:3]))
        text = f"An attempt reached step {self.last_step:,}, and the run went on from step {self.resumed_from:,}."
        return " ".join(filter(None, [text, self.ending.text, kinds and f"It had raised {kinds}."]))

    def to_json(self) -> dict[str, Any]:
        steps = {"last_step": self.last_step, "resumed_from": self.resumed_from}
        return {"text": self.text, "state": self.ending.state, **steps, "alerts": list(self.alerts)}


class Verdict(NamedTuple):
    """What the report and `summary` say first."""

    status: Literal["trouble", "healthy", "unchecked", "empty"]
    text: str
    worst: Alert | None = None
    alerts: Sequence[Alert] = ()
    """Those that `Troubles` kept, and one for a NaN that raised none."""
    checkpoint: Checkpoint | None = None
    """The last one before the worst trouble."""
    ending: Ending = Ending(None)
    unchecked: Mapping[str, str] = {}
    superseded: Sequence[Superseded] = ()


NO_RECORD = Verdict("empty", "No record yet: the run has not finished a sampled step.")


def judge(troubles: Troubles, reader: RunReader) -> Verdict:
    """The verdict on the reader's run, as far as `troubles` has seen it."""
    attempt, file = reader.attempts[-1] if reader.attempts else Attempt(0), reader.path
    ranks = stated if isinstance(stated := reader.description.get("model", {}).get("ranks"), int) else 1
    ending = ending_of(attempt, file.parent, ranks, last_written(file))
    gaps = unchecked(attempt, reader.description.get("settings", {}), has_loss=troubles.has_loss)
    verdict = NO_RECORD if troubles.began is None else _by_alerts(troubles, file)
    sentences = [verdict.text, ending.text]
    if ending.is_dead:
        sentences = [ending.text, verdict.text if verdict.worst else ""]
        if not verdict.worst or harm(verdict.worst) is Harm.SPEED:
            checkpoint = last_checkpoint(troubles.checkpoints, file, troubles.began or math.inf, attempt.last_step)
            verdict = verdict._replace(checkpoint=checkpoint)
            sentences.append(f"The last checkpoint is {checkpoint}." if checkpoint else "")
        verdict = verdict._replace(status="trouble")
    elif verdict.status in ("healthy", "trouble") and gaps:
        sentences.append(f"Not checked: {'; '.join(gaps.values())}.")
        if verdict.status == "healthy" and (LOSS in gaps or MONITOR in gaps):
            verdict = verdict._replace(status="unchecked")
    if ending.state is None:
        gaps["state"] = "this file does not say how the run ended"
    text, superseded = " ".join(filter(None, sentences)), list(_superseded(reader, ranks))
    return verdict._replace(text=text, ending=ending, unchecked=gaps, superseded=superseded)


def _superseded(reader: RunReader, ranks: int) -> Iterator[Superseded]:
    for number, (attempt, kept, alerts) in enumerate(reader.attempts.earlier(), 1):
        went_on = attempt.id == reader.attempts[number].id and attempt.end is None  # the process loaded a state
        ending = Ending(None) if went_on else ending_of(attempt, reader.path.parent, ranks, 0.0, is_over=True)
        last_step = max(attempt.last_step, ending.status.step if ending.status else 0)
        if last_step > kept or alerts or ending.is_dead:
            yield Superseded(kept, last_step, ending, alerts)


def _by_alerts(troubles: Troubles, file: Path) -> Verdict:
    assert troubles.began is not None
    alerts, counts, death = troubles.alerts.kept(), troubles.alerts.counts(), None
    alerts = [alert for alert in alerts if alert["kind"] != HANG]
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
        if lost := overwritten(troubles.checkpoints, last_good, checkpoint):
            sentences.append(lost)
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
