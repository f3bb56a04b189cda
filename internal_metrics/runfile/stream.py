"""A run's entries without its tag prefix, so that runs with different ones can be compared."""

import functools
from collections.abc import Iterator

from ..catalog import Catalog
from .kinds import complete
from .lines import RecordLine
from .reader import Entry, Part, RunReader


def read_unprefixed(reader: RunReader, *parts: Part) -> Iterator[Entry]:
    """As `RunReader.read`. A tag that is not of the run's families, such as `train/loss`, stays as it is.

    Alerts get the fields that older formats lack.
    """
    for entry in reader.read(*parts):
        for alert in (*entry.record["alerts"], *entry.record["notes"]) if isinstance(entry, RecordLine) else ():
            complete(alert)
        if isinstance(entry, RecordLine) and entry.catalog.prefix != "":
            scalars, vectors = entry.record["scalars"], entry.record["vectors"]
            scalar_tags, vector_tags = _unprefixed(entry.catalog, tuple(scalars), tuple(vectors))
            record = entry.record.copy()
            record["scalars"] = dict(zip(scalar_tags, scalars.values(), strict=True))
            record["vectors"] = dict(zip(vector_tags, vectors.values(), strict=True))
            yield entry._replace(record=record)
        else:
            yield entry


@functools.lru_cache(maxsize=8)  # nearly every record has the tags of the one before
def _unprefixed(catalog: Catalog, scalars: tuple[str, ...], vectors: tuple[str, ...]) -> tuple[list[str], list[str]]:
    catalog = catalog.infer_prefix(scalars)

    def bare(tag: str) -> str:
        return tag.removeprefix(parsed.prefix) if (parsed := catalog.parse(tag)) else tag

    return list(map(bare, scalars)), list(map(bare, vectors))
