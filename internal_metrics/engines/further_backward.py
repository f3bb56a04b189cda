"""Notice a backward pass that changes the gradients without passing through the model's output."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..compat.autograd import in_backward
from ..compat.patches import Patch
from ..compat.patching import Patches, never_compiled_alone
from ..compat.tree import version_of
from ..guard import Guard


class FurtherBackward:
    """Such a pass is that of a penalty on the weights, or of a part that is called by itself, as in a GAN.

    A pass of another model leaves our gradients alone, and they may have been clipped by then. So it is passed over.
    """

    def __init__(
        self,
        parameters: Callable[[], list[Tensor]],
        then: Callable[[], None],
        fail: Callable[[Exception], None],
        thread: int,
    ) -> None:
        self._parameters, self._then, self._fail = parameters, then, fail
        self._thread = thread
        self.was_seen = False
        """For the owner to set, if it has learnt of the running pass in another way."""

    def watch(self, patches: Patches) -> None:
        """Until the patches close, `then` is called after each such pass, and `fail` gets what goes wrong."""
        patches.intercept(Patch.BACKWARD, self._backward)

    @never_compiled_alone
    def _backward(self, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = None
        with Guard(self._fail):
            if not in_backward() and threading.get_ident() == self._thread:
                before, self.was_seen = self._marks(), False
        result = backward(*args, **kwargs)
        with Guard(self._fail):
            if before is not None and not self.was_seen and self._marks() != before:
                self._then()
        return result

    def _marks(self) -> list[int]:
        """Adding to a gradient either replaces it or changes it in place."""
        grads = (parameter.grad for parameter in self._parameters() if parameter.is_leaf)
        return [mark for grad in grads if grad is not None for mark in (id(grad), version_of(grad))]
