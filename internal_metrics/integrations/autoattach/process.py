"""Who monitors this process: at most one of our attachments, and none if the script monitors itself."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from .settings import Settings, withdraw_closing_message


class Process:
    """What the attachments of one process share."""

    def __init__(self) -> None:
        self.settings = Settings.from_environment()
        self.script_has_monitor = False
        self.has_trainer = False
        """Whether a trainer has begun to train, so that its optimizer is not taken for a plain loop's."""
        self.on_displaced: Callable[[], None] | None = None
        """Ends the latest attachment."""
        self._building = False
        self._said: set[str] = set()

    def trainer_begins(self) -> None:
        """From now on, only trainers are attached to."""
        if not self.has_trainer:
            self.has_trainer = True
            self.displace()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """A monitor that is built inside this block is ours."""
        before, self._building = self._building, True
        try:
            yield
        finally:
            self._building = before
        withdraw_closing_message()

    def monitor_is_being_built(self) -> None:
        """Give way if it is the script's."""
        if self._building or self.script_has_monitor:
            return
        self.script_has_monitor = True
        self.displace()
        withdraw_closing_message()
        if self.settings != Settings():
            self.say("the script has its own monitor, so --config and --out are not used")

    @contextlib.contextmanager
    def contained(self, doing: str, then: Callable[[], None] | None = None) -> Iterator[None]:
        """Report a failure of ours and call `then`, so that training goes on. Under `strict` it is raised."""
        try:
            yield
        except Exception as error:
            from ...config import resolve_config
            from ...hooks.faults import reraise_if_users

            reraise_if_users(error)
            if resolve_config(self.settings.config, {}).strict:
                raise
            withdraw_closing_message()
            self.say(f"{doing} failed, and the run goes on unwatched. {type(error).__name__}: {error}")
            if then is not None:
                with contextlib.suppress(Exception):
                    then()

    def say(self, message: str) -> None:
        """Print a line once. It is no warning, since a script's filters may hide that or make it an error."""
        if message not in self._said:
            self._said.add(message)
            with contextlib.suppress(OSError, ValueError):
                print(f"internal-metrics: {message.rstrip('.')}.", file=sys.stderr)

    def displace(self) -> None:
        """End the latest attachment."""
        detach, self.on_displaced = self.on_displaced, None
        if detach is not None:
            with self.contained("detaching"):
                detach()


PROCESS = Process()
