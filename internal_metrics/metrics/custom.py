"""`Metric`, the class that users extend, and what runs one as a built-in metric is run."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from ..catalog import Catalog, Family
from ..hooks.batch import Batch
from ..hooks.events import AttentionEvent, BlockEvent, RouterEvent
from ..hooks.types import Unreadable, Wanted
from ..signals.signal import Reduce, Signal
from .activations import check_whole_vocabulary, per_token
from .attention import heads_are_divided
from .base import BaseMetric, Context, Totals, Values

_COUNT = "count"
_CHUNK_ELEMENTS = 2**24  # bounds the memory of `update`, also on the output logits


class Metric:
    """A number of your own for each layer, logged as `<name>/<layer>` and as `summary/<name>` for the worst layer.

    Declare the sums and maxima that it needs. `update` gives each token's contribution to them, and the monitor
    merges those over the real tokens of all micro-batches and ranks. `compute` turns the totals into the value. Keep
    nothing else between calls. An error in either method warns once and disables the metric.

    Attributes:
        name: The first part of its tags.
        reads: What a row of `update`'s input is. "blocks": one token of the output of an embedding, a repeated layer
            or the output head. "routers": one token's router logits. "attention": one query's log-sum-exp in each head.
        sums: The names of the statistics that are added up.
        maxima: The names of those whose largest value is kept.
        worse: "high" or "low": which end `summary/<name>` keeps.
        section: Its heading in TensorBoard's Custom Scalars and in the report.

    Example:
        >>> class Sparsity(Metric):
        ...     name, sums = "act_sparsity", ("small",)
        ...
        ...     def update(self, values):
        ...         return {"small": (values.abs() < 1e-3).float().mean(1)}
        ...
        ...     def compute(self, totals):
        ...         return totals["small"] / totals["count"]
        >>> monitor = Monitor(model, metrics=[Sparsity()])
    """

    name: str
    reads: Literal["blocks", "routers", "attention"] = "blocks"
    sums: Sequence[str] = ()
    maxima: Sequence[str] = ()
    worse: Literal["high", "low"] = "high"
    section: str = "Custom"

    def update(self, values: Tensor) -> Mapping[str, Tensor]:
        """Each token's contribution. It runs on sampled steps, eagerly and without gradients, also in compiled models.

        Args:
            values: [tokens, features]: a copy in at least float32, on the model's device. Treat each row by itself.
                Some may be padding, which is dropped afterwards, and a batch may come in several parts. Avoid
                `.item()` and boolean indexing, which wait for the device.

        Returns:
            A tensor of shape [tokens] for each name in `sums` and `maxima`.
        """
        raise NotImplementedError

    def compute(self, totals: Mapping[str, float]) -> float | None:
        """One layer's value. It runs off the training thread, so must draw no random number.

        Args:
            totals: Each name in `sums` and `maxima` over the whole step, and "count", the number of real tokens.

        Returns:
            The value, or None to log nothing for this layer.
        """
        raise NotImplementedError


def check_metrics(metrics: Iterable[Metric]) -> list[Metric]:
    """`metrics` as a list, or an error that says what is wrong with one."""
    if isinstance(metrics, str | Mapping) or not isinstance(metrics, Iterable):
        raise TypeError(f"metrics takes a list, not {type(metrics).__name__}: for example metrics=[Kurtosis()].")
    metrics = list(metrics)
    for metric in metrics:
        _check(metric)
    catalog_of(metrics)
    return metrics


def catalog_of(metrics: Iterable[Metric], prefix: str | None = None) -> Catalog:
    """The built-in families and these metrics'. A name that is taken raises ValueError."""
    meanings = [(metric, inspect.cleandoc(type(metric).__doc__ or "").partition("\n")[0]) for metric in metrics]
    return Catalog([Family(m.name, meaning, "layer", m.worse, m.section) for m, meaning in meanings], prefix)


def wrap_metric(context: Context, metric: Metric) -> BaseMetric:
    """A user's metric as the collector runs it."""
    return _READERS[metric.reads](context, metric)


def _check(metric: object) -> None:
    if isinstance(metric, type):
        raise TypeError(f"metrics got the class {metric.__name__}. Pass an instance: {metric.__name__}().")
    if not isinstance(metric, Metric):
        raise TypeError(
            f"{metric!r} is not an internal_metrics.Metric. Extend that class; a built-in metric is turned on by its "
            "flag instead, as in attn_entropy=True."
        )
    cls = type(metric).__name__
    if missing := [name for name in ("update", "compute") if getattr(type(metric), name) is getattr(Metric, name)]:
        raise TypeError(f"{cls} needs a method {missing[0]}(). See help(internal_metrics.Metric).")
    for method, argument in (("update", "values"), ("compute", "totals")):
        try:
            inspect.signature(getattr(metric, method)).bind(None)
        except TypeError:
            raise TypeError(f"{cls}.{method} must take one argument: def {method}(self, {argument}).") from None
    for attribute, example in (("name", "act_kurtosis"), ("section", "Activations")):
        if not isinstance(getattr(metric, attribute, None), str) or not getattr(metric, attribute):
            raise ValueError(f"{cls} needs a {attribute}, such as {attribute} = {example!r}.")
    for attribute, choices in (("reads", list(_READERS)), ("worse", ["high", "low"])):
        if getattr(metric, attribute) not in choices:
            raise ValueError(f"{cls}.{attribute} cannot be {getattr(metric, attribute)!r}. Choose from {choices}.")
    for names in (metric.sums, metric.maxima):
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{cls}.sums and .maxima each take a tuple of names, such as ('squares',), not {names!r}.")
    names = [_COUNT, *metric.sums, *metric.maxima]
    if len(names) == 1 or len(set(names)) < len(names):
        raise ValueError(f"{cls} needs at least one name in sums or maxima, each once. {_COUNT!r} is always there.")


class _UserMetric(BaseMetric):
    fails_as_a_whole = True

    def __init__(self, context: Context, metric: Metric) -> None:
        super().__init__(context)
        self.metric, self.name = metric, f"the metric {metric.name}"
        self.families = list(catalog_of([metric]).own)
        # All ranks must lay them out alike. The signals' names let the check at set-up see that they do.
        self.sums, self.maxima = sorted(metric.sums), sorted(metric.maxima)
        self._sums_name, self._maxima_name = f"sums {self.sums}", f"maxima {self.maxima}"
        if not context.topology.from_all_stages(self.watched(self.layer_names())):
            raise ValueError(
                f"The metric {metric.name} reads {metric.reads!r}, and no such layer is found or watched. "
                "Change its `reads`, or the settings include and exclude."
            )

    def layer_names(self) -> Iterable[str]:
        raise NotImplementedError

    def signals(self) -> Iterator[Signal]:
        for layer in self.watched(self.layer_names()):
            yield Signal(self._sums_name, size=1 + len(self.metric.sums), layer=layer)
            if self.metric.maxima:
                yield Signal(self._maxima_name, Reduce.MAX, size=len(self.metric.maxima), layer=layer)

    def why_absent(self, tag: str, layer: str) -> str:
        return f"{super().why_absent(tag, layer)}, or its compute() returned None"

    def update(self, layer: str, batch: Batch, values: Tensor, real: Tensor | None) -> None:
        """Take [..., features] values. `real` broadcasts to their tokens."""
        if not values.numel():
            return
        metric, device, features = self.metric, self.context.stats.device, values.shape[-1]
        chunks = values.reshape(-1, features).split(max(1, _CHUNK_ELEMENTS // features))
        columns = torch.cat([self._contributions(chunk, device) for chunk in chunks], 1)
        sums, maxima = columns.split([1 + len(metric.sums), len(metric.maxima)])
        if real is not None:
            real = real.expand(values.shape[:-1]).flatten().to(device)
            sums, maxima = sums.where(real, 0), maxima.where(real, -math.inf)
        self.add(layer, self._sums_name, sums.sum(1) * self.context.token_share(batch, columns.shape[1]))
        if metric.maxima:
            self.keep_largest(layer, self._maxima_name, maxima.amax(1))

    def compute(self, totals: Totals) -> Values:
        metric = self.metric
        for layer, stats in totals.layers.items():
            count, *sums = stats[self._sums_name]
            named = dict(zip([*self.sums, *self.maxima], sums + stats.get(self._maxima_name, []), strict=True))
            value = metric.compute({_COUNT: round(count), **named}) if round(count) else None
            if isinstance(value, str | list | tuple | dict):
                raise TypeError(f"compute() must return one number or None, not {type(value).__name__}")
            if value is not None:
                yield f"{metric.name}/{layer}", float(value)

    def _contributions(self, chunk: Tensor, device: torch.device) -> Tensor:
        """float64 [1 + sums + maxima, tokens], with ones first. The user gets copies of values and random state."""
        names = [*self.sums, *self.maxima]
        accelerators = [] if chunk.is_cpu or chunk.is_meta else [chunk.device]
        with torch.random.fork_rng(accelerators, device_type=chunk.device.type if accelerators else "cuda"):
            result = self.metric.update(chunk.to(torch.promote_types(chunk.dtype, torch.float32), copy=True))
        if not isinstance(result, Mapping) or set(result) != set(names):
            got = list(result) if isinstance(result, Mapping) else type(result).__name__
            raise ValueError(f"update() must return a dict with the declared names {names}, not {got}")
        for name, value in result.items():
            if not isinstance(value, Tensor) or value.shape != chunk.shape[:1]:
                shape = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(
                    f"update() must give {name!r} one value for each token, a tensor of shape [{len(chunk)}], not "
                    f"{shape}. Reduce over dim=1 only, so that padding can be left out"
                )
        columns = [result[name].to(device).double() for name in names]
        return torch.stack([torch.ones_like(columns[0]), *columns])


class _OverBlocks(_UserMetric):
    def layer_names(self) -> Iterable[str]:
        return self.layers.blocks

    def on_block(self, event: BlockEvent) -> None:
        check_whole_vocabulary(self.layers, event)
        output = per_token(event.output, event.batch)
        self.update(event.layer, event.batch, output, event.batch.real_rows(output.shape[:-1]))


class _OverRouters(_UserMetric):
    def layer_names(self) -> Iterable[str]:
        return self.layers.routers

    def on_router(self, event: RouterEvent) -> None:
        logits = event.routing["logits"]
        self.update(event.layer, event.batch, logits, event.batch.real_rows(logits.shape[:-1]))


class _OverAttention(_UserMetric):
    wanted = Wanted(lse=True)

    def layer_names(self) -> Iterable[str]:
        return self.layers.attentions

    def on_attention(self, event: AttentionEvent) -> None:
        if heads_are_divided(self.context, event.layer, event.shape) or self.topology.context.size > 1:
            raise Unreadable("under tensor or context parallelism a rank has only some of a query's heads or keys")
        if "softmax_lse" in event.result:
            lse = event.result["softmax_lse"].transpose(1, 2)
            self.update(event.layer, Batch(True), lse, ~lse.isneginf().all(-1))


_READERS = {"blocks": _OverBlocks, "routers": _OverRouters, "attention": _OverAttention}
