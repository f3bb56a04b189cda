"""The warnings of one run."""

import warnings


class Advice:
    """Call it to warn. Each topic gets one warning."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __call__(self, message: str, topic: str | None = None) -> None:
        """Without a `topic`, the message is its own."""
        if (topic or message) not in self._given:
            self._given[topic or message] = message
            warnings.warn(f"internal-metrics: {message}.", stacklevel=4)

    def has_given(self, reason: str) -> bool:
        """Whether a warning has stated one of `coverage()`'s reasons, in which "it" stands for a layer."""
        return any(reason.removeprefix("it ") in message for message in list(self._given.values()))
