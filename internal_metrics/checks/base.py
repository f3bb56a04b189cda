"""What the metrics behind the flag `checks` share."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from ..metrics.base import BaseMetric


class Check(BaseMetric):
    """Measures for rules, and hands them facts with `Step.add_fact`. `coverage()` lists `checks/<kind>` for each."""

    flags: ClassVar[tuple[str, ...]] = ("checks",)

    def kinds(self) -> Iterable[str]:
        """The kinds of alert that it serves. It leaves out those whose fault this run cannot have."""
        return ()

    def why_unchecked(self, kind: str) -> str | None:
        """Why the last record could not be checked for this kind, or None if it was."""
        return None

    def tags(self) -> Iterator[tuple[str, str]]:
        yield from super().tags()
        yield from ((f"checks/{kind}", "") for kind in self.kinds() if self.config.checks)

    def why_absent(self, tag: str, layer: str) -> str | None:  # type: ignore[override,unused-ignore]
        family, _, kind = tag.partition("/")
        return self.why_unchecked(kind) if family == "checks" else super().why_absent(tag, layer)
