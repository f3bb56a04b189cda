"""What `internal-metrics run` tells the processes under it, through the environment."""

import contextlib
import json
import os
from typing import Any, NamedTuple

# `boot/sitecustomize.py` spells these two again, since it cannot import them.
SETTINGS = "INTERNAL_METRICS_RUN"
PENDING = "INTERNAL_METRICS_PENDING"
"""`<the command's pid>:<a file>`. The file holds the message that nothing was watched, until something is."""


class Settings(NamedTuple):
    """The options of `internal-metrics run`."""

    config: dict[str, Any] | None = None
    """The config file's content, so that a later change to the file or the working directory does no harm."""
    out: str | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        """Those of the innermost `run` around this process."""
        return cls(**json.loads(os.environ.get(SETTINGS, "{}")))


def withdraw_closing_message() -> None:
    """Something is watched, so the message that nothing was must not come."""
    with contextlib.suppress(OSError):
        os.unlink(os.environ.get(PENDING, "").partition(":")[2])
