"""The result of `check_cache`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table

from ..tables import Result, table

NOT_WRITTEN = "cache not written"
NOT_READ = "cache not read"
POSITIONS = "positions off"
MASK = "mask misaligned"
STALE = "stale state"
EXCEPTION = "exception"
UNKNOWN = "unknown"

_FIXES = {
    NOT_WRITTEN: "Each attention layer must add its keys and values to the cache, and attend to what that returns.",
    NOT_READ: "Each layer must start from what the cache holds, also when it is given several tokens.",
    POSITIONS: "A row's new positions must start at its number of cached tokens, less padding, and increase by one.",
    MASK: (
        "Of n new tokens after m cached ones, token i must see keys 0 to m + i, except padding. "
        "SDPA's is_causal=True shows 0 to i."
    ),
    STALE: "Reset the cache between sequences, and make the reset clear every tensor and counter.",
    EXCEPTION: "The same tokens run without the cache, so look at the code that handles it.",
    UNKNOWN: "If the cache is lossy on purpose, as a quantized one is, pass a larger `tolerance`.",
}


@dataclass(frozen=True)
class CacheRun:
    """The result of one way of feeding the tokens, compared with the full forward pass.

    Attributes:
        ok: Whether the run agreed with the full forward pass.
        error: The largest relative error of a token's logits; None if the run raised.
        position: The index of the first wrong token; None if `ok`.
        layer: The name of the first layer that is wrong at that token; None if `ok` or unknown.
        cause: One of the values of `CacheReport.cause`; None if `ok`.
        evidence: A sentence that says what points to that cause; None if `ok`.
        exception: The type and message of the exception, if the run raised one.

    Example:
        >>> check_cache(model, input_ids).runs["token by token"].error
    """

    ok: bool
    error: float | None
    position: int | None = None
    layer: str | None = None
    cause: str | None = None
    evidence: str | None = None
    exception: str | None = None


@dataclass(frozen=True, repr=False)
class CacheReport(Result):
    """The result of `check_cache`. `position`, `layer` and `cause` describe the first run that failed.

    Attributes:
        runs: Each run by name: "prefill", "token by token", "<chunk> tokens a call", and where they apply,
            "after a reset" and "cache as given".
        tolerance: The relative error that was allowed, after any widening.
        unwritten_layers: The attention layers that did not write to the cache, if that is a run's cause.
        notes: Limits of this check, such as a skipped run or a widened tolerance.

    Example:
        >>> report = check_cache(model, input_ids)
        >>> assert report.ok, report
    """

    runs: dict[str, CacheRun]
    tolerance: float
    unwritten_layers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every run agreed with the full forward pass."""
        return self._first_failure.ok

    @property
    def position(self) -> int | None:
        """The index of the first wrong token; None if `ok`."""
        return self._first_failure.position

    @property
    def layer(self) -> str | None:
        """The name of the first layer that is wrong at that token; None if `ok` or unknown."""
        return self._first_failure.layer

    @property
    def cause(self) -> str | None:
        """The likely cause; None if `ok`.

        One of "cache not written", "cache not read", "positions off", "mask misaligned", "stale state", "exception" and
        "unknown".
        """
        return self._first_failure.cause

    @property
    def _first_failure(self) -> CacheRun:
        return next((run for run in self.runs.values() if not run.ok), CacheRun(True, None))

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to plain Python data.

        Returns:
            A dict with the attributes and properties. Each of `runs` is a dict too.

        Example:
            >>> report.to_dict()["runs"]["prefill"]["ok"]
        """
        return {"ok": self.ok, "position": self.position, "layer": self.layer, "cause": self.cause, **asdict(self)}

    def _parts(self) -> Iterator[Table | str]:
        columns = ("Run", "Result", "Error", "Position", "Layer")
        yield table(columns, ([name, *_cells(run)] for name, run in self.runs.items()), text_columns=(0, 1, 4))
        failure = self._first_failure
        if failure.cause is None:
            yield f"The cache is correct: every run is within {self.tolerance:.2g} of the full forward pass."
        else:
            yield f"Likely cause: {failure.cause}. {failure.evidence or ''}".rstrip()
            if failure.exception:
                yield f"The model raised {failure.exception}"
            if names := self.unwritten_layers:
                yield f"Did not write ({len(names)}): " + ", ".join(
                    names if len(names) < 6 else [*names[:3], "…", names[-1]]
                )
            yield _FIXES[failure.cause]
        yield from self.notes


def _cells(run: CacheRun) -> list[str]:
    error = "raised" if run.error is None else f"{run.error:.1e}"
    return [run.cause or "ok", error, "" if run.position is None else str(run.position), run.layer or ""]
