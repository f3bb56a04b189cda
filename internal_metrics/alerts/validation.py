"""Check a user's rules and alert settings before step 1, and what they keep in their memory."""

import inspect
from collections.abc import Container, Iterable, Mapping, Set
from typing import Any

from ..config import MetricsConfig
from ..config.settings import nearest
from .rule import RuleFunction

_DECIDING_FLAGS = ("alerts", "nonfinite", "gradients", "activations", "checks")
_FORM = "Write it as `def my_alert(sample): ...`, named after its kind of alert."


def check_rules(rules: Iterable[RuleFunction], built_in: Container[str]) -> list[RuleFunction]:
    """`rules` as a list with each function once, or an error that says what a rule is."""
    # A set would run in another order on each rank.
    if isinstance(rules, str | Mapping | Set) or not isinstance(rules, Iterable):
        raise TypeError(f"rules takes a list of functions, not {type(rules).__name__}: for example rules=[my_alert].")
    by_name: dict[str, RuleFunction] = {}
    for function in rules:
        name = _checked_name(function)
        if name in built_in:
            raise ValueError(f"The rule {name} has the name of a built-in alert. Rename it, for example to my_{name}.")
        if by_name.setdefault(name, function) != function:
            raise ValueError(f"Two rules are named {name}. Rename one: alerts and saved state go by the name.")
    return list(by_name.values())


def check_muted(muted: Iterable[str], kinds: list[str]) -> None:
    """Refuse a muted kind that is neither built in nor one of the user's rules."""
    for kind in muted:
        if kind not in kinds:
            raise ValueError(f"mute names {kind!r}, which is no kind of alert or note. {nearest(kind.lower(), kinds)}")


def idle_action(config: MetricsConfig) -> str | None:
    """A warning, if `on_alert` waits for alerts that the flags leave off. Flags that were given are meant."""
    off = [flag for flag in _DECIDING_FLAGS if not getattr(config, flag)]
    has_rules = config.alerts or config.nonfinite or config.checks
    if config.on_alert == "warn" or (has_rules and (config.preset != "light" or config.model_fields_set >= set(off))):
        return None
    action = "on_alert" if callable(config.on_alert) else f"on_alert={config.on_alert!r}"
    fix = ", ".join(f"{flag}=True" for flag in off) + (', or preset="standard"' if config.preset == "light" else "")
    return f"{action} {'misses some failures' if has_rules else 'can never act'} with these flags. Set {fix}."


def _checked_name(function: Any) -> str:
    if inspect.isgenerator(function):
        raise TypeError(f"rules got the result of calling {function.__name__}. Pass the function, without calling it.")
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"rules got {function!r}, which is not a function. {_FORM}")
    name = getattr(function, "__name__", None)
    if not isinstance(name, str) or not name.isidentifier():
        raise TypeError(f"A rule needs a name, which a lambda, a partial or a callable object lacks. {_FORM}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"The rule {name} is async. {_FORM}")
    signature = inspect.signature(function)
    try:
        signature.bind("sample")
    except TypeError:
        raise TypeError(
            f"The rule {name}{signature} must take one argument, the sample. Give other arguments defaults, and keep "
            "state in sample.memory."
        ) from None
    return name


def checked_memory(memory: Any) -> dict[str, Any]:
    """A copy of a rule's memory as a checkpoint would give it back, so that a resume changes nothing."""
    if not isinstance(memory, dict):
        raise TypeError(f"sample.memory must stay a dict, not {type(memory).__name__}")
    return _json_copy(memory)


def _json_copy(value: Any) -> Any:
    if isinstance(value, dict):
        if keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"sample.memory is saved as JSON, so its keys must be strings, not {keys[0]!r}")
        return {str(key): _json_copy(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_json_copy(part) for part in value]
    for plain in (bool, int, float, str):
        if isinstance(value, plain):
            return plain(value)
    if value is not None:
        raise TypeError(f"sample.memory is saved as JSON, so it cannot hold a {type(value).__name__}")
    return None
