"""What follows from the routers' loads: their sum over the run, and their spread over expert-parallel ranks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_KEY = "expert_load_total"


class ExpertLoads:
    """A part of `Routing`. It gets loads that are already summed over ranks, so it costs the device nothing."""

    def __init__(self, expert_ranks: int) -> None:
        self._ranks = expert_ranks
        self._totals: dict[str, list[float]] = {}

    def applies(self, tag: str) -> bool:
        """Whether this run can have the tag."""
        return self._ranks > 1 or not tag.startswith("expert_rank_imbalance/")

    def add(self, layer: str, load: Sequence[float]) -> Iterator[tuple[str, float | list[float]]]:
        """Take one sampled step's load, and give the tags."""
        before = self._totals.get(layer, ())
        before = before if len(before) == len(load) else [0.0] * len(load)  # the router was replaced, or is new
        self._totals[layer] = [old + new for old, new in zip(before, load, strict=True)]
        yield f"expert_load_total/{layer}", list(self._totals[layer])
        each, left_over = divmod(len(load), self._ranks)
        if self._ranks > 1 and not left_over:
            busiest = max(sum(load[start : start + each]) for start in range(0, len(load), each))
            yield f"expert_rank_imbalance/{layer}", busiest * self._ranks / sum(load)

    def state_dict(self) -> dict[str, Any]:
        """Its entry in the monitor's state."""
        return {_KEY: {layer: list(total) for layer, total in self._totals.items()}} if self._totals else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state without the entry starts the sums anew."""
        self._totals = {layer: list(total) for layer, total in state.get(_KEY, {}).items()}
