"""An optimizer that pickled its hooks while 0.1 or 0.2 watched it names `_Hook`, which does nothing."""

from ..hooks.site import Detached as _Hook

__all__ = ["_Hook"]
