"""Shared by the commands that take a model: loading from a Hub name or a folder, options, and output."""

import json
import math
import sys
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import torch
import typer

from ..extras import require
from .lora import add_adapter, base_of_adapter

_MODEL_NAME_HINT = (
    "Give a Hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder written by save_pretrained()."
)
_DEFAULT_PROMPT = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote in his book that the"
)
_RANDOM_TOKENS = 24


class Dtype(str, Enum):
    """The dtypes that a command can load a model in."""

    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


ModelName = Annotated[
    str, typer.Argument(help="A Hub name or a local folder, of a model or a LoRA adapter.", show_default=False)
]
DtypeOption = Annotated[Dtype, typer.Option(help="The dtype of the weights.")]
Device = Annotated[str, typer.Option(help="Where to run, such as cpu or cuda:0.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")]


def load_model(name_or_folder: str | Path, **from_pretrained_kwargs: Any) -> Any:
    """The causal, seq2seq or masked language model saved under that name, in float32 unless `dtype` is given.

    A PEFT adapter is loaded on top of the base model that it names.
    """
    transformers, name = _transformers(), _resolve_name(name_or_folder)
    hub = {key: from_pretrained_kwargs[key] for key in ("revision", "token") if key in from_pretrained_kwargs}
    base = base_of_adapter(transformers, name, **hub)
    if base in (None, name):
        return _load_whole(transformers, name, from_pretrained_kwargs)
    options = {key: value for key, value in from_pretrained_kwargs.items() if key != "revision"}
    try:
        model = _load_whole(transformers, _resolve_name(str(base)), options)
    except ValueError as error:
        raise ValueError(
            f"{name!r} is an adapter whose base model does not load. {error} "
            "Put it in base_model_name_or_path, in the adapter_config.json."
        ) from error
    return add_adapter(model, name, **hub)


def _load_whole(transformers: ModuleType, name: str, from_pretrained_kwargs: dict[str, Any]) -> Any:
    hub = {key: from_pretrained_kwargs[key] for key in ("revision", "token") if key in from_pretrained_kwargs}
    remote = from_pretrained_kwargs.get("trust_remote_code", False)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=remote, **hub)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load a model from {name!r}: {_first_line(error)} {_MODEL_NAME_HINT}") from error
    options = {"dtype": torch.float32, "trust_remote_code": False, **from_pretrained_kwargs}
    return _auto_class(transformers, config, name).from_pretrained(name, **options)


def load_tokenizer(name: str | Path) -> Any:
    """The tokenizer saved under that name, or else with an adapter's base model.

    One without a padding token pads with its end-of-text token.
    """
    transformers, name = _transformers(), _resolve_name(name)
    try:
        return _load_own_tokenizer(transformers, name)
    except ValueError:
        if (base := base_of_adapter(transformers, name)) is None:
            raise
        return _load_own_tokenizer(transformers, _resolve_name(base))


def _load_own_tokenizer(transformers: ModuleType, name: str) -> Any:
    hint = "Give a Hub name, or save the tokenizer into the folder with tokenizer.save_pretrained()."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, ImportError) as error:
        raise ValueError(f"Cannot load a tokenizer from {name!r}: {_first_line(error)} {hint}") from error
    # From a folder with only a model in it, transformers 5 builds a tokenizer that has no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"{name!r} holds no tokenizer. {hint}")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def load_on(name: str, dtype: Dtype, device: str) -> Any:
    """Call `load_model` with a command's --dtype, and move the model to its --device."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use --device {device}: {_first_line(error)} Try --device cpu.") from error
    return load_model(name, dtype=getattr(torch, dtype.value)).to(device)


def load_tokens(name: str, model: Any, texts: list[str] | None, padding_side: str = "right") -> dict[str, torch.Tensor]:
    """Tokenize `texts`. Without texts, use a default prompt, or random tokens if there is no tokenizer."""
    try:
        tokenizer = load_tokenizer(name)
    except ValueError:
        if texts:
            raise
        print(f"{name} has no tokenizer that loads: using {_RANDOM_TOKENS} random tokens.", file=sys.stderr)
        size, generator = model.get_input_embeddings().num_embeddings, torch.Generator().manual_seed(0)
        input_ids = torch.randint(size, (1, _RANDOM_TOKENS), generator=generator).to(model.device)
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if not all(texts or ()):
        raise ValueError("--prompt is empty. Give some text, or leave the option out.")
    encoded = tokenizer(texts or [_DEFAULT_PROMPT], return_tensors="pt", padding=True, padding_side=padding_side)
    length, limit = encoded["input_ids"].shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit and 0 < limit < length:
        raise ValueError(f"The prompt has {length} tokens, and the model takes {limit}. Shorten it.")
    return {key: encoded[key].to(model.device) for key in ("input_ids", "attention_mask")}


def show(result: Any, as_json: bool) -> None:
    """Print a result as tables or as JSON, in which numbers that are not finite become "inf", "-inf" and "nan"."""
    print(json.dumps(_json_safe(result.to_dict()), indent=2) if as_json else result)


def _json_safe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_safe(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_json_safe(part) for part in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _transformers() -> ModuleType:
    transformers = require("transformers", "transformers", "Loading a model by name")
    transformers.utils.logging.disable_progress_bar()
    return transformers


def _resolve_name(name_or_folder: str | Path) -> str:
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return str(path)
    name = str(name_or_folder)
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ValueError(f"{name!r} is not a folder. {_MODEL_NAME_HINT}")
    return name


def _auto_class(transformers: ModuleType, config: Any, name: str) -> Any:
    """The Auto class for the head that was saved or, where the config names none, for the model type's usual head."""
    order = ["Seq2SeqLM"] if config.is_encoder_decoder else ["MaskedLM", "CausalLM"]
    tables = {"Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM", "MaskedLM": "MASKED_LM", "CausalLM": "CAUSAL_LM"}
    classes = {
        head: getattr(transformers.models.auto.modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type)
        for head, table in tables.items()
    }
    remote = getattr(config, "auto_map", None) or {}
    saved = [head for head, cls in classes.items() if cls in (config.architectures or ())]
    usual = [head for head in order if classes[head] or f"AutoModelFor{head}" in remote]
    if not saved + usual:
        raise ValueError(f"{name!r} is a {config.model_type} model, not a causal, seq2seq or masked language model.")
    return getattr(transformers, f"AutoModelFor{(saved + usual)[0]}")


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".: ") + "."
