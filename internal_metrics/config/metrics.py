"""What to measure, how often, and what to do about an alert."""

import contextlib
import os
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import Field, TypeAdapter, ValidationError, create_model, field_validator

from .. import catalog
from ..record import Alert
from .file import read_config
from .settings import Count, Positive, Settings, Share, explain, nearest, with_args_section
from .thresholds import Thresholds

_PRESET_NAMES = get_args(catalog.Preset)
PRESETS = {
    preset: tuple(flag.name for included in _PRESET_NAMES[:count] for flag in catalog.FLAGS if flag.preset == included)
    for count, preset in enumerate(_PRESET_NAMES, 1)
}
FLAGS = PRESETS["full"]

if TYPE_CHECKING:

    class _Flags(Settings):
        def __getattr__(self, flag: str) -> bool: ...

else:
    _Flags = create_model(
        "_Flags",
        __base__=Settings,
        **{
            flag.name: (bool, Field(flag.name in PRESETS["standard"], description=f"{flag.meaning} ({flag.preset})."))
            for flag in catalog.FLAGS
        },
    )

_BOOL = TypeAdapter(bool)


@with_args_section
class MetricsConfig(_Flags):
    """The monitor's settings: the fields below, and a boolean for each flag in docs/reference.md.

    A flag that is not given follows the preset. A bad setting raises `ValueError`.

    Example:
        `MetricsConfig(interval=50, preset="light", gradients=True, exclude="model.vision_tower")`
    """

    interval: Count = 10
    """Optimizer steps between samples. Also sampled are the first of a run or a resume, and the last if it is known."""
    max_overhead: Share | None = None
    """Sample less often, in multiples of `interval`, to keep the monitor's own time within this share, such as 0.02."""
    preset: catalog.Preset = "standard"
    """Which flags are on. Each preset includes the one before it."""

    include: tuple[str, ...] = ()
    """Shell-style patterns of the layers to watch, with all that lies under them. Empty means every layer."""
    exclude: tuple[str, ...] = ()
    """Patterns of layers to leave out, even if included."""
    capacity_factor: Positive = 1.0
    """The expert capacity that `drop_ratio` assumes, as a multiple of the mean load."""
    tag_prefix: str = ""
    """Put before every tag, as in "internal/"."""
    mlflow_layers: bool = False
    """Send MLflow each layer's tags, and not only the summaries, the run's own tags and the history."""
    strict: bool = False
    """Raise when a hook, metric, rule or sink fails. The default is to warn once and disable it."""
    adjust_dynamo: bool = True
    """Change the few Dynamo settings that hooks need while `torch.compile` compiles them."""
    save_rows: bool = False
    """Write the token ids of a row that an alert or a note names beside the run file. They never reach a tracker."""
    peak_tflops: Positive | None = None
    """One device's peak TFLOPS, for MFU on hardware that is not in the built-in table."""
    objective: Literal["supervised", "rl"] | None = None
    """In RL the loss is no sign of progress, and is not judged. By default the trainer, or the first losses, tell."""
    thresholds: Thresholds = Thresholds()
    """When each alert fires."""
    mute: tuple[str, ...] = ()
    """Kinds of alert or note, built in or your own, that are neither reported nor acted on."""
    on_alert: Literal["warn", "save", "stop"] | Callable[[Alert], Any] = "warn"
    """What an alert does besides being logged: nothing, save a checkpoint, stop training, or call a function."""
    rescue: tuple[Literal["skip", "rewind", "qk_clip"], ...] = ()
    """True, or some of "skip", "rewind" and "qk_clip": save the run by acting on it. See docs/rescue.md."""
    rescue_folder: str | None = None
    """Keep the copies for "rewind" in this folder, and not in the host's memory."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise ValueError(explain(error)) from None

    def model_post_init(self, context: Any, /) -> None:
        # Not through the fields' setters: `model_fields_set` must keep telling given flags from the preset's.
        vars(self).update({flag: flag in PRESETS[self.preset] for flag in FLAGS if flag not in self.model_fields_set})
        if not self.alerts and "checks" not in self.model_fields_set:
            vars(self)["checks"] = False

    @classmethod
    def advice_for(cls, name: str) -> str:
        if name in Thresholds.model_fields and f"{name}s" not in FLAGS:
            return "It belongs under 'thresholds'."
        return super().advice_for(name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "MetricsConfig":
        """Load a config file.

        Args:
            path: A `.yaml`, `.yml`, `.toml` or `.json` file.
        """
        settings = read_config(path)
        try:
            return cls(**settings)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def watches(self, layer_name: str) -> bool:
        """Whether `include` and `exclude` let a layer through.

        Args:
            layer_name: The layer's name in `named_modules()` of the bare model.
        """
        parts = layer_name.split(".")
        lineage = [".".join(parts[: length + 1]) for length in range(len(parts))]

        def matches(patterns: tuple[str, ...]) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in patterns for name in lineage)

        return (not self.include or matches(self.include)) and not matches(self.exclude)

    @field_validator("preset", mode="before")
    @classmethod
    def _preset(cls, value: Any) -> Any:
        return _choice(value, list(PRESETS))

    @field_validator("on_alert", mode="before")
    @classmethod
    def _action(cls, value: Any) -> Any:
        return value if callable(value) else _choice(value, ["warn", "save", "stop"])

    @field_validator("rescue", mode="before")
    @classmethod
    def _remedies(cls, value: Any) -> Any:
        kinds = ["skip", "rewind", "qk_clip"]
        with contextlib.suppress(ValidationError):  # a YAML file gives "true" as it looks
            value = _BOOL.validate_python(value)
        given = kinds if value is True else [value] if isinstance(value, str) else value or ()
        if not isinstance(given, list | tuple | set | frozenset):
            raise ValueError(f"Give true, or a list of some of {', '.join(kinds)}.")
        return tuple(sorted({_choice(one, kinds) for one in given}, key=kinds.index))

    @field_validator("rescue_folder", mode="before")
    @classmethod
    def _folder(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _patterns(cls, value: Any) -> Any:
        patterns = (value,) if isinstance(value, str) and value else value or ()
        if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(p, str) for p in patterns):
            raise ValueError("Give a pattern of layer names or a list of them, such as ['model.layers.0', '*.mlp'].")
        if any("," in pattern for pattern in patterns):
            raise ValueError("Give several patterns as a list, such as ['model.layers.0', '*.mlp'].")
        return tuple(pattern.strip() for pattern in patterns)

    @field_validator("mute", mode="before")
    @classmethod
    def _kinds(cls, value: Any) -> Any:
        kinds = (value,) if isinstance(value, str) and value else () if value in (None, "") else value
        if not isinstance(kinds, list | tuple | set | frozenset) or not all(
            isinstance(kind, str) and "," not in kind for kind in kinds
        ):
            raise ValueError("Give a kind of alert or a list of them, such as ['slowdown', 'outlier_row'].")
        return tuple(sorted({kind.strip() for kind in kinds}))

    @field_validator("thresholds", "tag_prefix", mode="before")
    @classmethod
    def _left_empty(cls, value: Any, info: Any) -> Any:
        return cls.model_fields[info.field_name].default if value is None else value


def _choice(value: Any, choices: list[str]) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(nearest(word, choices))
    return word


def resolve_config(
    config: MetricsConfig | str | os.PathLike[str] | Mapping[str, Any] | None, fields: Mapping[str, Any]
) -> MetricsConfig:
    """A config, a file's or a mapping's, with `fields` overriding it. Thresholds in a mapping override one by one."""
    if isinstance(config, str) and config.lower() in PRESETS and not os.path.exists(config):
        raise ValueError(f"'{config}' is a preset, not a file. Pass preset='{config}'.")
    if isinstance(config, str | os.PathLike):
        config = MetricsConfig.from_file(config)
    elif config is None or isinstance(config, Mapping):
        config = MetricsConfig(**MetricsConfig.by_field_name(config or {}))
    elif not isinstance(config, MetricsConfig):
        raise ValueError(
            f"config takes a MetricsConfig, a mapping or a file's path, not {type(config).__name__}. "
            "Pass other arguments by keyword, as in interval=50 or optimizer=optimizer."
        )
    overrides = MetricsConfig.by_field_name(fields)
    if isinstance(overrides.get("thresholds"), Mapping):
        overrides["thresholds"] = config.thresholds.given() | Thresholds.by_field_name(overrides["thresholds"])
    return MetricsConfig(**config.given() | overrides) if overrides else config
