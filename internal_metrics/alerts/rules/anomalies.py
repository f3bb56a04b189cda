"""The rules that put the detectors' anomalies into words."""

from collections.abc import Iterator

from ..anomalies import Anomaly
from ..finding import Finding, Note, Symptom
from ..rule import Harm, rule
from ..sample import BuiltinSample

_NAMES = {"loss": "the loss", "gradient": "the total gradient norm", "output": "the output's RMS"}
_LEAK = "Look for labels that are masked or can be seen in the input, and go back to {checkpoint}."
_WHY_GRADIENTS_VANISH = ("no_gradient", "grad_vanishing", "stalled_weights", "nonfinite")


@rule(harm=Harm.SPIKE, evidence="grad_norm", every_step=True, words_anomalies=True, symptom="the gradient norm jumped")
def grad_spike(sample: BuiltinSample) -> Iterator[Finding]:
    """If the loss has kept its level, training can go on. If not, go back to {checkpoint}, with a lower learning rate.

    Fires when the total gradient norm is far above its level.
    """
    for one in sample.anomalies_of("gradient", "jump", "drift"):
        level = "its recent level" if one.form == "jump" else f"its level at step {one.since}"
        yield worded(
            one, f"the total gradient norm is {one.value:.4g}, {one.value / one.level:.3g} times {level} {_limit(one)}"
        )


@rule(harm=Harm.SPIKE, every_step=True, words_anomalies=True, symptom="the loss jumped")
def loss_spike(sample: BuiltinSample) -> Iterator[Finding]:
    """If the loss does not come back, go back to {checkpoint}, with a lower learning rate.

    Fires when the loss stays far above its recent level for several steps in a row.
    """
    for one in sample.anomalies_of("loss", "jump"):
        yield worded(one, f"the loss is {one.value:.4g}, up from {one.level:.4g} {_limit(one)}")


@rule(harm=Harm.TRAINING, every_step=True, words_anomalies=True, symptom="the loss did not come back")
def divergence(sample: BuiltinSample) -> Iterator[Finding]:
    """Unless the loss was meant to change, go back to {checkpoint}, with a lower learning rate.

    Fires when the loss stays above its lowest level, whether it jumped there or climbed.
    """
    for one in sample.anomalies_of("loss", "drift"):
        lowest = f"{one.level:.4g} at its lowest (limit {one.limit:.4g})"
        yield worded(one, f"the loss has not come back. It was {lowest}, and is {one.value:.4g} at step {sample.step}")


@rule(
    harm=Harm.TRAINING,
    every_step=True,
    words_anomalies=True,
    symptom="a value fell to nothing",
    explained_by=_WHY_GRADIENTS_VANISH,
)
def collapse(sample: BuiltinSample) -> Iterator[Finding]:
    """Look for weights or activations that have died, and go back to {checkpoint}.

    Fires when the loss, the gradient norm or a block's output stays below a hundredth of what it was.
    """
    for one in (one for series in _NAMES for one in sample.anomalies_of(series, "collapse")):
        found = worded(one, f"{_NAMES[one.series]} has fallen from {one.level:.4g} to {one.value:.3g}, and stays there")
        yield Symptom(
            **vars(found),
            symptom=f"{_NAMES[one.series]} fell to nothing",
            advice=_LEAK if one.series == "loss" else None,
        )


@rule(every_step=True, words_anomalies=True)
def outlier_row(sample: BuiltinSample) -> Iterator[Finding]:
    """Look at the row; save_rows=True keeps its token ids.

    Notes a row that stands out from its batch, on a step whose loss and gradient norm are within their limits.
    """
    for one in sample.anomalies_of("row", "jump"):
        yield worded(one, "the loss and the gradient norm are within their limits")


def _limit(one: Anomaly) -> str:
    lasting = f", and stays above the limit for {one.steps} steps" if one.steps > 1 else ""
    return f"(limit {one.limit:.4g}){lasting}"


def worded(one: Anomaly, what: str) -> Finding:
    """A finding or a note that begins with `what`, and adds the block and the rows."""
    sentences, row = [what], one.row
    if one.move and one.move.text:
        sentences.append(f"This block moved first: {one.move.text}")
    if row and one.series == "row":
        sentences.append(f"One row stands out, and may be bad data or only unusual: {row.text}")
    elif row:
        sentences.append(f"One row stands out, which points to bad data: {row.text}")
    elif one.rows_known:
        sentences.append(
            "The whole batch was affected" if one.is_alert else "The whole batch was hard, and no row stands out"
        )
    return (Finding if one.is_alert else Note)(
        one.move.layer if one.move else None,
        one.value,
        one.limit,
        ". ".join(sentences),
        step=one.step,
        since=one.since,
        rank=row.rank if row else None,
        micro_batch=row.micro_batch if row else None,
        row=row.row if row else None,
    )
