"""The one way to tell the user something once."""

import contextlib
import sys
import warnings

from .guard import Guard


def beside_progress_bars() -> contextlib.AbstractContextManager[object]:
    """What is printed inside gets a line of its own, and tqdm draws its bars again below."""
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return tqdm.external_write_mode(sys.stderr) if getattr(tqdm, "_instances", None) else contextlib.nullcontext()  # type: ignore[union-attr]


class Notices:
    """Call it with a sentence, from any thread. It never raises: where warnings are errors, it prints instead."""

    def __init__(self, *, as_warnings: bool = True) -> None:
        self._as_warnings = as_warnings
        self._said: dict[object, list[str]] = {}

    def __call__(self, message: str, topic: object = None) -> None:
        """Each topic is said once. Without one, the message is its own."""
        entry = [message]
        if self._said.setdefault(topic or message, entry) is not entry:  # one operation, so no two threads both say it
            return
        text = f"internal-metrics: {message.rstrip('.')}."
        with Guard(lambda _: _print_instead(text)), beside_progress_bars():
            if self._as_warnings:
                warnings.warn(text, stacklevel=2)
            else:
                print(text, file=sys.stderr)

    def has_said(self, topic: object) -> bool:
        """Whether a topic has had its turn."""
        return topic in self._said

    def has_mentioned(self, words: str) -> bool:
        """Whether any message so far has these words."""
        return any(words in message for (message,) in list(self._said.values()))


def _print_instead(text: str) -> None:
    print(text, file=sys.stderr)
