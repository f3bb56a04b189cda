"""Who monitors this process: at most one of our attachments, and none if the script monitors itself."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ...compat.patches import Patch
from ...compat.patching import Patches
from ...guard import Guard, described
from ...notices import Notices
from .settings import Settings, withdraw_closing_message


class Process:
    """What the attachments of one process share."""

    def __init__(self) -> None:
        self.settings = Settings.from_environment()
        self.script_has_monitor = False
        self.has_trainer = False
        """Whether a trainer is at work, so that its optimizer is not taken for a plain loop's."""
        self.on_displaced: Callable[[], None] | None = None
        """Ends the latest attachment."""
        self.on_trainer_end: Callable[[], object] = lambda: None
        self.loaded_files: deque[str] = deque(maxlen=64)
        """The latest that `torch.load` has read."""
        self.loaded_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._building = False
        self.say = Notices(as_warnings=False)
        """It prints, since a script that knows nothing of us may have filters that hide warnings."""
        self.patches = Patches(self.say)
        """For the life of the process."""

    def trainer_begins(self) -> None:
        """Until `trainer_ends`, only trainers are attached to."""
        if not self.has_trainer:
            self.has_trainer = True
            self.displace()

    def trainer_ends(self) -> None:
        """A plain loop may follow."""
        if self.has_trainer:
            self.has_trainer, self.on_displaced = False, None
            self.on_trainer_end()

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

    def contained(self, doing: str, then: Callable[[], None] | None = None) -> Guard:
        """The guard whose scope is our attachment: report a failure, and call `then`, so that training goes on."""

        def give_up(error: Exception) -> None:
            from ...config import resolve_config

            if resolve_config(self.settings.config, {}).strict:
                raise error
            withdraw_closing_message()
            self.say(f"{doing} failed, and the run goes on unwatched. {described(error)}")
            if then is not None:
                then()

        return Guard(give_up)

    def call_before(self, patch: Patch, callback: Callable[..., object], on: Any = None, name: str = "") -> None:
        """Make a function first call `callback` with the same arguments."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            callback(*args, **kwargs)
            return original(*args, **kwargs)

        self.patches.replace(patch, around, on, name)

    def call_after(self, patch: Patch, callback: Callable[..., object], on: Any = None, name: str = "") -> None:
        """Make a function call `callback` with the same arguments before it returns."""

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            callback(*args, **kwargs)
            return result

        self.patches.replace(patch, around, on, name)

    def displace(self) -> None:
        """End the latest attachment."""
        detach, self.on_displaced = self.on_displaced, None
        if detach is not None:
            with self.contained("detaching"):
                detach()


PROCESS = Process()
