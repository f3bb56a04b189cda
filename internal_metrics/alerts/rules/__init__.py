"""The built-in rules: every function marked with `@rule` or `@check` in a file of this folder."""

import importlib
import pkgutil

from ..rule import Rule

# A record lists its alerts in this order of files, likely causes first. Other files follow by name.
_FIRST = ("nonfinite", "attention", "routing", "spikes", "gradients")
_FILES = dict.fromkeys([*_FIRST, *sorted(module.name for module in pkgutil.iter_modules(__path__))])

RULES = {
    value.kind: value
    for file in _FILES
    for value in vars(importlib.import_module(f".{file}", __name__)).values()
    if isinstance(value, Rule)
}
