"""Read the lines of formats 1 and 2 as lines of the present format.

Format 1 has only headers and records, which have not changed. Format 2 has no `end` line, but the window that it wrote
as a run closed says whether the run raised.
"""

import re

from .lines import EndLine
from .status import Status

_LAST_WINDOW = re.compile(rb'{"window":{"reason":"(end|error)","step":\[(?:\d+,)*(\d+)\]')


def implied_line(version: int, text: bytes) -> EndLine | None:
    """The line that the present format would have beside this one."""
    if version > 2 or not (window := _LAST_WINDOW.match(text)):
        return None
    return EndLine(Status(state="finished" if window[1] == b"end" else "crashed", step=int(window[2][:15])))
