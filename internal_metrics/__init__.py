"""What happens inside a transformer while it trains and generates."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .alerts import Finding as Finding
    from .alerts import Sample as Sample
    from .config import MetricsConfig as MetricsConfig
    from .diagnostics import check_cache as check_cache
    from .diagnostics import compare as compare
    from .diagnostics import profile as profile
    from .diagnostics import scope as scope
    from .diagnostics import watch_compiles as watch_compiles
    from .hooks.attention.function import attention as attention
    from .hooks.discovery.layers import register_attention as register_attention
    from .hooks.discovery.layers import register_router as register_router
    from .hooks.stated_batch import register_batch as register_batch
    from .hooks.types import AttnOutput as AttnOutput
    from .hooks.types import RouterOutput as RouterOutput
    from .integrations.transformers import InternalMetricsCallback as InternalMetricsCallback
    from .metrics.custom import Metric as Metric
    from .monitor import Monitor as Monitor
    from .record import Alert as Alert
    from .record import StepRecord as StepRecord
    from .sinks import load_history as load_history
    from .sinks import load_run as load_run

# Names load on first use: the callback needs an extra, and reading a run file needs no torch.
_HOMES = {
    "Alert": "record",
    "AttnOutput": "hooks.types",
    "Finding": "alerts",
    "InternalMetricsCallback": "integrations.transformers",
    "Metric": "metrics.custom",
    "MetricsConfig": "config",
    "Monitor": "monitor",
    "RouterOutput": "hooks.types",
    "Sample": "alerts",
    "StepRecord": "record",
    "attention": "hooks.attention.function",
    "check_cache": "diagnostics",
    "compare": "diagnostics",
    "load_history": "sinks",
    "load_run": "sinks",
    "profile": "diagnostics",
    "register_attention": "hooks.discovery.layers",
    "register_batch": "hooks.stated_batch",
    "register_router": "hooks.discovery.layers",
    "scope": "diagnostics",
    "watch_compiles": "diagnostics",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
