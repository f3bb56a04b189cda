"""The note that gives the whole range of unusual data."""

from collections.abc import Iterator

from ..finding import DiagnosisNote, Finding
from ..rule import rule
from ..sample import BuiltinSample


@rule(every_step=True)
def data_change(sample: BuiltinSample) -> Iterator[Finding]:
    """Go back to {checkpoint}, and skip or shuffle those batches.

    Notes where a stretch of unusual data has ended, if it explains an alert.
    """
    if stretch := sample.changes.batches.take_blamed_stretch(sample.step, is_end=sample.is_end):
        first, last = stretch.first, stretch.last
        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        steps += ", and perhaps later ones," if stretch.may_go_on else ""
        text = f"the data changed: the batches of {steps} are unlike those before"
        yield DiagnosisNote(
            None, last - first + 1, 0, text, step=last, since=first, cause="data", advice=data_change.advice
        )
