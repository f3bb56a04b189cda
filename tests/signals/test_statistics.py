"""Statistics merge to the same value in any split and order."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from internal_metrics.engines.topology import Topology
from internal_metrics.signals.exchange import Exchange
from internal_metrics.signals.reduction import Reducer
from internal_metrics.signals.signal import Key, Reduce
from internal_metrics.signals.statistics import Stats
from internal_metrics.signals.table import StepTable

from ..reference import mismatches
from ..support import build, measure, padded, values

CPU = torch.device("cpu")
SUM, MAX = Key("f", "", "sum", Reduce.SUM), Key("f", "", "max", Reduce.MAX)
NUMBERS = st.one_of(st.integers(-(2**20), 2**20).map(float), st.sampled_from([math.nan, math.inf, -math.inf]))


@settings(derandomize=True, deadline=None, database=None)
def reduced(stats):
    return Reducer(Topology(), {}).reduce(stats, StepTable([], CPU).pack(wait=False)).read(Exchange(), None)[0]


@given(st.lists(st.tuples(st.integers(0, 2), NUMBERS, st.booleans()), min_size=1))
def test_sums_and_maxima(items):
    stats = Stats(CPU)
    for place, value, on_host in items:
        for key in (SUM, MAX):
            stats.merge(key, value if on_host and place == 0 else torch.tensor([value]), place)
    found = reduced(stats)
    columns = [[value for place, value, _ in items if place == column] for column in range(max(items)[0] + 1)]
    largest = [math.nan if any(map(math.isnan, column)) else max(column, default=-math.inf) for column in columns]
    assert found[SUM] == pytest.approx([sum(column) for column in columns], nan_ok=True, abs=0, rel=0)
    assert found[MAX] == pytest.approx(largest, nan_ok=True, abs=0, rel=0)


def test_counts_stay_exact_beside_floats():
    stats = Stats(CPU)
    stats.merge(SUM, torch.tensor(2**40 + 1))
    stats.merge(SUM._replace(name="other"), torch.tensor(0.5))
    assert reduced(stats)[SUM] == [2**40 + 1]


@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(st.permutations(range(5)), st.sets(st.integers(1, 4)))
def test_any_split_into_micro_batches(order, cuts):
    model, batch = build("mixtral", num_hidden_layers=1, initializer_range=0.1), padded([9, 2, 6, 1, 7])
    parts = [
        {key: rows[index] for key, rows in batch.items()} for index in torch.tensor(order).tensor_split(sorted(cuts))
    ]
    whole = values(measure(model, batch, backward=False)[0])
    assert not mismatches(measure(model, *parts, backward=False)[0], whole)
