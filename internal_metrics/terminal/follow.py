"""Keep a summary up to date with a live run."""

import contextlib
import time
from pathlib import Path

from ..runfile.lines import RecordLine
from ..runfile.load import run_files
from ..runfile.locate import Located, locate
from ..runfile.reader import Restart
from ..runfile.verdict import Verdict
from .curve import Point
from .screen import Screen, number, print_json
from .source import Source
from .summary import Summary
from .summary_text import brief, print_summary, print_verdict

_POLL_SECONDS = 0.5
_RUNS_REMEMBERED = 4


class Follower:
    """Prints the summary of the run at a path, and then a line for whatever happens, or the JSON anew.

    Attributes:
        summary: Of the run that is being followed, or None while there is none.
    """

    def __init__(self, path: Path, screen: Screen, *, as_json: bool) -> None:
        self._path, self._screen, self._as_json = path.expanduser(), screen, as_json
        self.summary: Summary | None = None
        self._known: list[Summary] = []  # two runs may be writing to one folder in turn
        self._verdict: Verdict | None = None
        self._has_news = False

    def run(self) -> None:
        """Follow until Ctrl-C, and then print the summary as it stands."""
        if not self._path.is_dir() and locate(self._path).log:  # raises if there is none, with what to give instead
            raise ValueError(f"--follow needs a run file, and {self._path} is another tool's log. Leave it out.")
        with contextlib.suppress(KeyboardInterrupt):
            self.poll()
            if self.summary is None and not self._as_json:
                self._screen.say(f"Waiting for a run in {self._path}. Ctrl-C stops.", "dim")
            while True:
                time.sleep(_POLL_SECONDS)
                self.poll()
        if self.summary and self._has_news:
            self._screen.say()
            with contextlib.suppress(FileNotFoundError):
                print_summary(self.summary, self._screen)

    def poll(self) -> None:
        """Read and print what is new. A file that has gone for the moment is looked for again the next time."""
        with contextlib.suppress(FileNotFoundError):
            located = self._locate()
            if located.file is None or not located.file.stat().st_size:
                return
            if self._path.is_dir():  # runs that appear beside this one's folder are not wanted
                self._path = located.file.parent
            known = next((one for one in self._known if one.source.reader.continues_in(located.file)), None)
            if known is None:
                self._begin(Summary(Source(located)))
                return
            has_moved = known is not self.summary or known.source.file != located.file
            known.source.located, known.source.reader.path, self.summary = located, located.file, known
            if has_moved and not self._as_json:
                known.source.print(self._screen, "Now following ")
            self._continue(known)

    def _locate(self) -> Located:
        if self.summary and not self._path.exists():  # renamed, and its writer may still have it open
            for file in run_files(self._path.parent):
                if self.summary.source.reader.continues_in(file):
                    return locate(file)
        return locate(self._path, with_logs=False)

    def _begin(self, summary: Summary) -> None:
        summary.catch_up()
        if self.summary and not self._as_json:
            self._screen.say()
            self._screen.say("Another run has begun.", "bold")
        self._known = [summary, *self._known][:_RUNS_REMEMBERED]
        self.summary, self._verdict, self._has_news = summary, summary.verdict(), False
        if self._as_json:
            print_json(summary.to_json())
        else:
            print_summary(summary, self._screen)
            self._screen.say()

    def _continue(self, summary: Summary) -> None:
        damaged, is_new, resumed_from = len(summary.source.reader.damaged), False, None
        step = summary.troubles.last_step
        seen = {name: curve.last for name, curve in summary.curves(summary.verdict()).items()}
        for entry in summary.read():
            is_new = True
            if self._as_json:
                continue
            if isinstance(entry, Restart) and entry.step != resumed_from and (entry.step or step):
                self._screen.say(f"Resumed from step {entry.step:,}.", "bold")
                resumed_from = entry.step
            elif isinstance(entry, RecordLine):
                for alert in entry.record["alerts"]:
                    self._screen.say(f"Alert: {alert['message']}", "red", hang=2)
                for note in entry.record["notes"]:
                    self._screen.say(f"Note: {brief(note)}", hang=2)
        is_new |= self._verdict is not None and summary.verdict().ending.state != self._verdict.ending.state
        is_damaged = len(summary.source.reader.damaged) > damaged
        if self._as_json and (is_new or is_damaged):
            self._verdict = summary.verdict()
            print_json(summary.to_json())
        elif is_new or is_damaged:
            if is_damaged:
                summary.source.print_damage(self._screen)
            self._print_progress(summary, step, seen)

    def _print_progress(self, summary: Summary, before_step: int, seen: dict[str, Point]) -> None:
        before, verdict = self._verdict, summary.verdict()
        self._verdict, self._has_news = verdict, True
        # The history may be ahead of the last sample, so each value goes under its own step.
        new = {name: curve.last for name, curve in summary.curves(verdict).items() if curve.last is not seen.get(name)}
        for step in sorted({point.step for point in new.values()} | ({summary.troubles.last_step} - {before_step})):
            parts = [f"step {step:,}", *(f"{name} {number(at.value)}" for name, at in new.items() if at.step == step)]
            while len("  ".join(parts)) > self._screen.width and len(parts) > 2:
                parts.pop()
            self._screen.say("  ".join(parts))
        if has_turned := bool(before and verdict.ending.state and verdict.ending.state != before.ending.state):
            self._screen.say(f"State: {verdict.ending.state}", "bold")
        if (
            not before
            or has_turned
            or verdict.status != before.status
            or (verdict.worst and verdict.text != before.text)
        ):
            print_verdict(verdict, self._screen)
