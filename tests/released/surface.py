"""Describe the public surface of the package that is imported, as JSON values."""

import enum
import inspect
import json
import pkgutil
import typing

import typer.main
from typing_extensions import is_typeddict

from internal_metrics import MetricsConfig
from internal_metrics.checks.rules import ALL_RULES
from internal_metrics.cli import build_app


def plain(value):
    return json.loads(json.dumps(value, default=str))


def find(name):
    """The object behind `module:name` or `module:Class.method`."""
    return pkgutil.resolve_name(name)


def parameters(function):
    """Each as `[name, kind]`, or `[name, kind, default]`."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def describe(name):
    value = find(name)
    if is_typeddict(value):
        return {"required": sorted(value.__required_keys__), "optional": sorted(value.__optional_keys__)}
    if hasattr(value, "model_fields") or not callable(value):  # `settings` has the fields
        return {}
    return {"parameters": parameters(value)}


def settings():
    """Every field's value, by default and under each preset."""
    presets = {preset: MetricsConfig(preset=preset) for preset in ("light", "standard", "full")}
    return plain({name: config.model_dump() for name, config in {"default": MetricsConfig(), **presets}.items()})


def alert_kinds():
    return sorted(ALL_RULES)


def choices(hint):
    """From the annotation, since each version of Typer keeps them somewhere else."""
    if isinstance(hint, enum.EnumMeta):
        return [member.value for member in hint]
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for part in typing.get_args(hint) for choice in choices(part)]


def commands():
    """Each command's arguments in order, and its options under each of their spellings."""
    found = {}
    for name, command in typer.main.get_command(build_app()).commands.items():
        found[name] = {"arguments": [], "options": {}}
        hints = typing.get_type_hints(command.callback)
        for each in command.params:
            facts = {"required": each.required, "many": each.multiple or each.nargs == -1}
            facts |= {"choices": choices(hints[each.name])}
            facts |= {} if each.required else {"default": getattr(each.default, "value", each.default)}
            if each.param_type_name == "argument":
                found[name]["arguments"].append(facts)
            else:
                found[name]["options"] |= dict.fromkeys(each.opts, facts | {"flag": each.is_flag})
    return plain(found)


def results(diagnosed):
    """The public attributes of the diagnostics' results, and the keys of their `to_dict()`."""
    return {
        name: {
            "attributes": [attribute for attribute in dir(result) if not attribute.startswith("_")],
            "keys": sorted(result.to_dict()) if hasattr(result, "to_dict") else [],
        }
        for name, result in diagnosed.items()
    }
