"""Explain a `generate()` that is slow or wrong."""

from .cache.check import check_cache
from .comparison.compare import compare
from .compiles.watch import watch_compiles
from .profiling.profiler import profile
from .profiling.scopes import scope

__all__ = ["check_cache", "compare", "profile", "scope", "watch_compiles"]
