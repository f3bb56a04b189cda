"""Read the scalars of TensorBoard's event files."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...extras import require
from ..unchecked import MONITOR
from .values import Log, Value, role_of

_HEADER, _CHECKSUM_BYTES = struct.Struct("<QI"), 4


def read_events(log: Log) -> Iterator[Value]:
    """The files of a folder, or of the Trainer's `runs` in it, by the times in their names."""
    events, messages = (
        require(module, "tensorboard", "Reading a TensorBoard folder")
        for module in ("tensorboard.compat.proto.event_pb2", "google.protobuf.message")
    )
    path = log.path
    files = (list(path.glob("*tfevents*")) or list(path.glob("runs/*/*tfevents*"))) if path.is_dir() else [path]
    for file in sorted(filter(Path.is_file, files), key=lambda file: file.name):
        try:
            for event in map(events.Event.FromString, _records(file)):
                for value in event.summary.value:
                    log.names.add(name := value.tag)
                    if role_of(name) and (number := _number(value)) is not None:
                        yield "", name, event.step, number
        except messages.DecodeError:
            log.remarks[MONITOR] = f"the end of {file.name}, which is damaged"


def _records(path: Path) -> Iterator[bytes]:
    """TensorBoard's own reader computes each checksum in Python, which takes minutes on a long run."""
    left = path.stat().st_size
    with path.open("rb") as file:
        while left >= _HEADER.size:
            length = _HEADER.unpack(file.read(_HEADER.size))[0]
            if (left := left - _HEADER.size - length - _CHECKSUM_BYTES) >= 0:  # else it is being written
                yield file.read(length + _CHECKSUM_BYTES)[:length]


def _number(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.tensor_shape.dim:
        return None
    packed = {4: "<f", 8: "<d"}.get(len(tensor.tensor_content))
    numbers = struct.unpack(packed, tensor.tensor_content) if packed else [*tensor.float_val, *tensor.double_val]
    return float(numbers[0]) if numbers else None
