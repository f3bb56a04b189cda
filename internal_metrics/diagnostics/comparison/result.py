"""The result of `compare`."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table

from ..tables import Result, table

_ROWS, _CHANNELS = 10, 6


@dataclass(frozen=True)
class LayerDrift:
    """One layer's signal-to-noise ratios (SNR) against the original, in dB. Lower is worse, and infinity is exact.

    Attributes:
        snr: The SNR of its output in the candidate's forward pass, from its own and inherited errors together. NaN if
            it got a different number of tokens than in the original, as an expert may.
        own_snr: The SNR of its output when it is given the original's input, and the original's choice of experts.
            For a router, the output is its logits, or its experts' weights if the logits are exact.
        inherited_snr: The SNR of its input in the candidate's forward pass.
        outlier_channels: The input channels whose largest magnitude in the original is over 6 times the median
            channel's, largest first.

    Example:
        >>> compare(original, quantized, inputs).layers["model.layers.0.mlp.down_proj"].own_snr
    """

    snr: float
    own_snr: float
    inherited_snr: float
    outlier_channels: list[int]


@dataclass(frozen=True, repr=False)
class Drift(Result):
    """The result of `compare`: how far a candidate model is from the original. Padding is excluded.

    Attributes:
        kl: KL(original ‖ candidate) of the output distributions, in nats per token.
        reverse_kl: KL(candidate ‖ original), in nats per token.
        top1_agreement: The fraction of tokens for which both models have the same most likely output.
        tokens: The number of tokens compared.
        layers: Each block and each layer with a weight matrix, by name, in the order in which they finish.
        skipped: The original's layers that could not be compared, each with the reason.
        topk_agreement: For each router by name, the fraction of the original's choices of experts that the candidate
            makes too, in its own forward pass.
        own_topk_agreement: The same fraction when the router is given the original's input.

    Example:
        >>> drift = compare(original, quantized, inputs)
        >>> if drift.worst_layer is not None:
        ...     print(drift.layers[drift.worst_layer].outlier_channels)
    """

    kl: float
    reverse_kl: float
    top1_agreement: float
    tokens: int
    layers: dict[str, LayerDrift]
    skipped: dict[str, str]
    topk_agreement: dict[str, float] = field(default_factory=dict)
    own_topk_agreement: dict[str, float] = field(default_factory=dict)

    @property
    def worst_layer(self) -> str | None:
        """The name of the layer with the lowest `own_snr`, where NaN is lowest; None if all layers are exact."""
        return next(iter(self._ranked()), None)

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to plain Python data.

        Returns:
            A dict with the attributes and `worst_layer`. Each of `layers` is a dict too. Ratios may be infinite or NaN.

        Example:
            >>> pandas.DataFrame(drift.to_dict()["layers"]).T
        """
        return {**asdict(self), "worst_layer": self.worst_layer}

    def _ranked(self) -> list[str]:
        own = {name: -math.inf if math.isnan(layer.own_snr) else layer.own_snr for name, layer in self.layers.items()}
        return sorted((name for name in own if own[name] < math.inf), key=own.__getitem__)

    def _parts(self) -> Iterator[Table | str]:
        yield f"KL(original ‖ candidate): {self.kl:.4g} nats; reverse: {self.reverse_kl:.4g}"
        yield f"Top-1 agreement: {self.top1_agreement:.1%} of {self.tokens} tokens"
        if ranked := self._ranked():
            columns = ("Worst layers (SNR, dB)", "Own", "Inherited", "Total", "Outlier input channels")
            yield table(columns, ([name, *_cells(self.layers[name])] for name in ranked[:_ROWS]), text_columns=(0, 4))
        else:
            yield f"None of the {len(self.layers)} compared layers has an error of its own."
        if own := self.own_topk_agreement:
            routers = sorted(own, key=lambda name: (own[name], self.topk_agreement[name]))[:_ROWS]
            rows = ([name, f"{own[name]:.1%}", f"{self.topk_agreement[name]:.1%}"] for name in routers)
            yield table(("Worst routers (top-k agreement)", "Own", "Total"), rows, text_columns=(0,))
        if self.skipped:
            name, reason = next(iter(self.skipped.items()))
            yield f"Layers skipped: {len(self.skipped)}, such as {name}: {reason}"


def _cells(layer: LayerDrift) -> list[str]:
    ratios = ["exact" if snr == math.inf else f"{snr:.1f}" for snr in (layer.own_snr, layer.inherited_snr, layer.snr)]
    more = len(layer.outlier_channels) - _CHANNELS
    return [
        *ratios,
        ", ".join(map(str, layer.outlier_channels[:_CHANNELS])) + (f" and {more} more" if more > 0 else ""),
    ]
