"""`internal-metrics check-cache`"""

from typing import Annotated

import typer

from ..diagnostics import check_cache
from ..extras import require
from .loading import AsJson, Device, Dtype, DtypeOption, ModelName, load_on, load_tokens, show


def command(
    model: ModelName,
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="The text to feed; repeat it for a left-padded batch.", show_default="a short passage"),
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Test a StaticCache, not the model's own.")] = False,
    chunk: Annotated[int, typer.Option(min=2, help="Tokens per call in the multi-token run.")] = 5,
    tolerance: Annotated[float | None, typer.Option(help="Relative error allowed.", show_default="by dtype")] = None,
    dtype: DtypeOption = Dtype.float32,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Compare cached decoding with a full forward pass. The exit status is 1 if they differ."""
    loaded = load_on(model, dtype, device)
    inputs = load_tokens(model, loaded, prompt, padding_side="left")
    input_ids, mask = inputs["input_ids"], inputs["attention_mask"]
    cache = None
    if static:
        if loaded.config.is_encoder_decoder:
            raise ValueError("--static is for decoder-only models. Leave it out to test this model's own cache.")
        cache = require("transformers", "transformers", "--static").StaticCache(loaded.config, input_ids.shape[1])
    report = check_cache(loaded, input_ids, attention_mask=mask, cache=cache, chunk=chunk, tolerance=tolerance)
    show(report, as_json)
    raise typer.Exit(0 if report.ok else 1)
