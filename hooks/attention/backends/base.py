"""What a backend is: it says whether a call is its own, and notes what is needed to read it."""

from typing import Any, NamedTuple

from ....compat.dispatch import call_under
from ...types import Wanted
from ..readings import Readable


class Call(NamedTuple):
    """A torch function or operator that an attention module is calling."""

    func: Any
    args: Any
    kwargs: dict[str, Any]
    wanted: Wanted
    rows: int | None = None
    """The batch size of the module's input, for kernels that fold it into the heads."""


class Backend:
    """A way to read some calls. Dynamo traces `spy` and `note`."""

    def matches(self, name: str) -> bool:
        """Whether it reads the function of this name, or this `namespace::operator`."""
        raise NotImplementedError

    def spy(self, call: Call) -> Any:
        """A dispatch mode that looks inside the call while it runs, if its arguments and result are not enough."""
        return None

    def run(self, call: Call) -> tuple[Any, Any]:
        """Make the model's call. Gives its result and the spy."""
        spy = self.spy(call)
        if spy is None:
            return call.func(*call.args, **call.kwargs), None
        return call_under(spy, call.func, call.args, call.kwargs), spy

    def note(self, call: Call, result: Any, spy: Any) -> Readable | None:
        """What is needed to read the call, as a message. None if there is nothing to read."""
        raise NotImplementedError
