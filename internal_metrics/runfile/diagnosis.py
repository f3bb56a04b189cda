"""A run's worst incident in plain sentences: the cause and its evidence, the symptoms, and one action."""

from collections.abc import Mapping, Sequence

from ..alerts.diagnosis import UNKNOWN
from ..alerts.incidents import with_checkpoint
from ..record import Alert
from .checkpoints import Checkpoint

_SEVERITIES = ("speed", "spike", "drift", "training", "nonfinite")
_MOST_SYMPTOMS = 3
_DATA_STEPS = 12  # by so many, unusual data may come before its first symptom


def first_step(alert: Alert) -> int:
    """The first bad step."""
    return alert.get("since") or alert["step"]


def by_harm(alert: Alert) -> tuple[int, int]:
    """Sorts the worst first, and of equally bad ones the earliest."""
    severity = alert["severity"] if alert["severity"] in _SEVERITIES else "drift"
    return -_SEVERITIES.index(severity), first_step(alert)


def place(alert: Alert) -> str:
    """As in "model.layers.3.self_attn, head 5, rank 1", or "" for the run as a whole."""
    numbers = {alert["axis"]: alert["index"], "rank": alert.get("rank")}
    numbers |= {"micro-batch": alert.get("micro_batch"), "row": alert.get("row")}
    named = [f"{name} {number}" for name, number in numbers.items() if number is not None]
    return ", ".join([alert["layer"], *named] if alert["layer"] else named)


class Explanation:
    """Of the incident that the `worst` alert belongs to. An older release's alerts are each one, without a cause."""

    def __init__(self, worst: Alert, alerts: Sequence[Alert], notes: Sequence[Alert]) -> None:
        self._worst, self._alerts = worst, alerts
        together = (one for one in alerts if "symptom" in one and one.get("incident") == worst.get("incident"))
        self._members = (
            sorted(together, key=lambda one: (one["step"], -by_harm(one)[0])) if "symptom" in worst else [worst]
        )
        self._lead = next((one for one in self._members if one.get("cause", UNKNOWN) != UNKNOWN), worst)
        self.cause, self._action = self._lead.get("cause"), self._lead.get("action", "")
        self.since, self._evidence = min(map(first_step, self._members)), self._lead.get("diagnosis", "")
        self.last_good = min(self.since, worst.get("incident", self.since)) - 1
        """Its cause may have come before its first symptom."""
        if self.cause in ("data", UNKNOWN) and self._lead.get("row") is None:  # more may have shown since the alert
            ranges = (note for note in reversed(notes) if note["kind"] == "data_change" and "diagnosis" in note)
            began = first_step(self._lead)
            own = next(
                (one for one in ranges if first_step(one) - _DATA_STEPS <= began <= one["step"] + _DATA_STEPS), None
            )
            if own is not None:
                self.cause, self._evidence, self._action = "data", own["diagnosis"], own.get("action", "")

    def sentences(self, *, is_dead: bool) -> list[str]:
        """The cause leads if it is known, unless the run is dead."""
        worst, cause = self._worst, f"{self._evidence[:1].upper()}{self._evidence[1:]}."
        how = "Dead" if is_dead else "Slow" if worst["severity"] == "speed" else "Trouble"
        lead = f"{how} since step {first_step(worst):,}"
        if is_dead or "diagnosis" not in worst:
            earlier = self._symptoms([one for one in self._members if one["kind"] != worst["kind"]])
            named = [f"{lead}: {worst['kind']}{_where(worst)}.", cause if self._evidence else ""]
            return [*named, earlier and f"From step {self.since:,}, {earlier}."]
        if "symptom" not in worst:
            return [f"{lead}{_where(worst)} ({worst['kind']}): {self._evidence}."]
        if self.cause == UNKNOWN:
            return [f"Trouble since step {self.since:,}: {self._symptoms(self._members)}.", cause]
        return [cause, f"From step {self.since:,}, {self._symptoms(self._members)}."]

    def action(self, checkpoint: Checkpoint | None) -> list[str]:
        """With the last checkpoint before the incident."""
        name = f"the checkpoint of step {checkpoint.step:,}" if checkpoint and not checkpoint.path else checkpoint
        named = with_checkpoint(self._action, self.last_good + 1, name)
        return [
            named,
            f"The last checkpoint before it is {checkpoint}." if checkpoint and named == self._action else "",
        ]

    def others(self, counts: Mapping[str, int]) -> list[str]:
        """Each kind outside the incident, once."""
        earlier: dict[str, str] = {}
        later: dict[str, str] = {}
        for alert in sorted(self._alerts, key=first_step):
            kind, step = alert["kind"], first_step(alert)
            if kind not in earlier and kind not in later and not any(alert is one for one in self._members):
                times = counts[kind] - sum(one["kind"] == kind for one in self._members)
                text = f"{kind} since step {step:,}" + (f" ({times:,} times)" if times > 1 else "")
                (earlier if step < self.since else later)[kind] = text
        parts = {"Before it": earlier, "Then": later}
        return [f"{lead}: {', '.join(texts.values())}." for lead, texts in parts.items() if texts]

    def _symptoms(self, alerts: list[Alert]) -> str:
        """The first ones and the worst, with the place of the first that has one."""
        firsts = [one for at, one in enumerate(alerts) if all(one["kind"] != old["kind"] for old in alerts[:at])]
        shown = sorted(firsts, key=lambda one: one["kind"] != self._worst["kind"])[:_MOST_SYMPTOMS]
        placed = next((one for one in firsts if place(one) and any(one is other for other in shown)), None)
        words = [
            one["symptom"] + (f" ({place(one)})" if one is placed else "")
            for one in firsts
            if any(one is other for other in shown)
        ]
        if len(words) > 1 and all(word.startswith("the loss ") for word in words[:2]):
            both = f"{words[0]} and {words[1].removeprefix('the loss ')}"
            return ", and ".join([both, *words[2:]])
        return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _where(alert: Alert) -> str:
    return f" in {place(alert)}" if alert["layer"] else f" at {place(alert)}" if place(alert) else ""
