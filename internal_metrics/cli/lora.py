"""Load a PEFT checkpoint, which holds only an adapter and the name of its base model."""

import json
from pathlib import Path
from types import ModuleType
from typing import Any

from ..files import read_text

_LANGUAGE_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")


def base_of_adapter(transformers: ModuleType, name: str, **hub: Any) -> str | None:
    """The base model of the adapter that is saved under `name`. None if that is no adapter."""
    try:
        found = transformers.utils.find_adapter_config_file(name, **hub)
    except (OSError, ValueError):  # loading it as a whole model gives the better message
        return None
    if found is None:
        return None
    try:
        settings = dict(json.loads(read_text(Path(found))))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{found} is not an adapter's config: {error}. Save it again.") from error
    if settings.get("task_type") not in _LANGUAGE_TASKS:
        raise ValueError(f"{name!r} is an adapter for {settings['task_type']}, not for a language model.")
    if settings.get("num_virtual_tokens"):
        raise ValueError(f"{name!r} is a learned prompt, which the commands cannot load. Use the Python functions.")
    if any(Path(name).glob("model*.safetensors")):  # the base model was saved beside it
        return name
    base = settings.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{name!r} is an adapter that names no base model. Set base_model_name_or_path in {found}.")
    # A relative path is relative to where the training ran, which is usually a folder above the checkpoint.
    above = Path(name).resolve().parents if Path(name).is_dir() else ()
    folders = (Path(base), *(parent / base for parent in above))
    return next((str(folder) for folder in folders if (folder / "config.json").is_file()), base)


def add_adapter(model: Any, name: str, **hub: Any) -> Any:
    """The model with the adapter's layers in it. They are not merged, which would round a small update away."""
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{name!r} is a PEFT adapter, and peft did not import ({error}): pip install peft") from error
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    weights = peft.load_peft_weights(name, device="cpu", **hub)
    saved = (weights.get(f"base_model.model.{path}.{key}") for key in ("weight", "base_layer.weight"))
    rows = next((len(tensor) for tensor in saved if tensor is not None), embedding.num_embeddings)
    if rows != embedding.num_embeddings:  # tokens were added for the fine-tuning
        model.resize_token_embeddings(rows, mean_resizing=False)
    try:
        return peft.PeftModel.from_pretrained(model, name, torch_device="cpu", **hub).get_base_model()
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise ValueError(f"The adapter {name!r} does not fit the base model that it names: {reason}") from error
