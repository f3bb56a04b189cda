"""Two copies of this rank's trainable weights, buffers and optimizer state, on the host."""

import contextlib
import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..hooks.channel import local
from ..memory import host_room
from ..parameters.norms import sums_of_squares
from ..units import size
from .updates import held_by

_MOMENTS = 2  # for each weight, as Adam has. The state does not exist before the first step
_BYTES_A_STEP, _SHORTEST_PERIOD = 2**28, 10
_Key = tuple[Any, ...]


@dataclass
class _Slot:
    step: int = -1
    tensors: dict[_Key, Tensor] = field(default_factory=dict)
    others: dict[_Key, Any] = field(default_factory=dict)
    """What the optimizers hold beside tensors, such as a count of steps."""


class Copies:
    """On a GPU, weights and moments are copied on a stream of their own, beside the next forward and backward pass."""

    def __init__(self, model: nn.Module, folder: str | None) -> None:
        self._model, self._folder = model, folder
        self.optimizers: list[Any] = []
        self.parameters: list[Tensor] = []
        """Those that train, as of `follow`."""
        self._slots = _Slot(), _Slot()
        self._finite_buffers = {key for key, one in self._state() if key[0] == "buffer" and _is_finite(one)}
        self._streams: dict[torch.device, Any] = {}

    def follow(self, optimizers: list[Any], tensors: list[Tensor]) -> bool:
        """Whether other parameters or optimizers train than before."""
        trained = list({id(one): one for one in (*tensors, *held_by(optimizers)) if one.requires_grad}.values())
        is_same = list(map(id, (*trained, *optimizers))) == list(map(id, (*self.parameters, *self.optimizers)))
        self.parameters, self.optimizers = trained, optimizers
        return not is_same

    def _bytes_of_one(self, bytes_of: Callable[[Tensor], int]) -> int:
        """An estimate."""
        return (1 + _MOMENTS) * sum(map(bytes_of, self.parameters)) + sum(map(bytes_of, self._model.buffers()))

    def _bytes_on_the_host(self, tensor: Tensor) -> int:
        """Of this rank's part. torch rounds each block of pinned memory up to a power of two."""
        own = _bytes(local(tensor))
        return 1 << (own - 1).bit_length() if own and tensor.is_cuda and self._folder is None else own

    def period(self, shards: int) -> int:
        """The steps between two copies. It follows from sizes alone, so it is the same on all ranks."""
        return max(_SHORTEST_PERIOD, self._bytes_of_one(_bytes) // shards // _BYTES_A_STEP)

    def check_room(self) -> None:
        """Raise if two copies do not fit."""
        needed = len(self._slots) * self._bytes_of_one(self._bytes_on_the_host)
        if self._folder is not None:
            os.makedirs(self._folder, exist_ok=True)
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        room = host_room() if self._folder is None else shutil.disk_usage(self._folder).free // ranks
        if needed > room:
            where = "the host's memory" if self._folder is None else self._folder
            raise ValueError(
                f"rescue needs {size(needed)} for two copies of this rank's weights and optimizer state, and {where} "
                f"has {size(room)} left for it. Give rescue_folder= a folder with room on a fast local disk, or do "
                "without rewinds: rescue=['skip', 'qk_clip']."
            )

    def take(self, step: int, keeping: int | None) -> None:
        """Copy the state, in place of any other than that of step `keeping`."""
        slot = next(slot for slot in self._slots if slot.step != keeping)
        slot.step, old, slot.tensors, slot.others = -1, slot.tensors, {}, {}
        for key, value in self._state():
            self._keep(slot, key, value, old.pop(key, None))
        slot.step = step

    def add_new_weights(self, step: int) -> None:
        """To the copy of that step. They have not trained since."""
        slot = next(slot for slot in self._slots if slot.step == step)
        for key, value in self._state():
            if key[0] == "weight" and key not in slot.tensors:
                self._keep(slot, key, value, None)

    def _keep(self, slot: _Slot, key: _Key, value: Any, room: Tensor | None) -> None:
        if not _is_dense(value):
            slot.others[key] = copy.deepcopy(value)
            return
        source = local(value.detach())
        fits = room is not None and (room.shape, room.dtype) == (source.shape, source.dtype)
        slot.tensors[key] = room if room is not None and fits else self._room_for(source)
        # The next forward pass may change a buffer, so that is copied in the order of the model's own stream.
        with self._beside_training(source) if source.is_cuda and key[0] != "buffer" else contextlib.nullcontext():
            slot.tensors[key].copy_(source, non_blocking=source.is_cuda)

    def before_update(self) -> None:
        """The device, and not the host, waits for a copy that is still under way."""
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)

    def is_damaged(self, device: torch.device) -> Tensor:
        """Whether a weight, a moment or a buffer is no longer finite. A buffer may be a mask of -inf from the start."""
        state = (value for key, value in self._state() if key[0] != "buffer" or key in self._finite_buffers)
        tensors = [local(one.detach()) for one in state if _is_dense(one) and one.is_floating_point() and one.ndim]
        return ~sums_of_squares(tensors, device).isfinite().all()

    def prepare(self, step: int) -> list[Any]:
        """All that can fail of a restore, without a change: its assignments."""
        slot, now = next(slot for slot in self._slots if slot.step == step), dict(self._state())
        pairs = []
        for key, saved in slot.tensors.items():
            own = local(now[key].detach()) if isinstance(now.get(key), Tensor) else None
            if own is not None and own.shape == saved.shape:
                pairs.append((own, saved))
            elif key[0] == "state" and key in now:  # a cache may have grown, and a weight may be frozen or gone
                raise RuntimeError("the optimizer's state has changed its form since the copy was taken")
        return [slot, pairs]

    def restore(self, prepared: list[Any]) -> None:
        """In place. After an interruption, it can be called again."""
        slot, pairs = prepared
        self.before_update()
        for own, saved in pairs:
            own.copy_(saved)
        for optimizer in self.optimizers:
            for parameter, state in list(optimizer.state.items()):
                for name in list(state):
                    if (key := ("state", id(optimizer), id(parameter), name)) in slot.others:
                        state[name] = copy.deepcopy(slot.others[key])
                    elif key not in slot.tensors:
                        del state[name]
                if not state:
                    del optimizer.state[parameter]
            for number, group in enumerate(optimizer.param_groups):
                if type(group.get("step")) is int:
                    group["step"] = slot.others.get(("group", id(optimizer), number), 0)

    def _state(self) -> Iterator[tuple[_Key, Any]]:
        yield from ((("weight", id(one)), one) for one in self.parameters)
        for module in self._model.modules():
            yield from (
                (("buffer", id(module), name), one)
                for name, one in module.named_buffers(recurse=False)
                if not one.is_inference()
            )
        for optimizer in self.optimizers:
            for parameter, state in optimizer.state.items():
                yield from ((("state", id(optimizer), id(parameter), name), one) for name, one in state.items())
            for number, group in enumerate(optimizer.param_groups):
                if type(group.get("step")) is int:
                    yield ("group", id(optimizer), number), group["step"]

    def _room_for(self, tensor: Tensor) -> Tensor:
        if self._folder is None or not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:  # the mapping outlives its name
            mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
        return mapped.view(tensor.shape)

    def _beside_training(self, source: Tensor) -> Any:
        stream = self._streams.get(source.device) or self._streams.setdefault(
            source.device, torch.cuda.Stream(source.device)
        )
        stream.wait_stream(torch.cuda.current_stream(source.device))
        source.record_stream(stream)
        return torch.cuda.stream(stream)


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_finite(buffer: Tensor) -> bool:
    """With room to spare: a mask may hold the dtype's lowest value."""
    return _is_dense(buffer) and buffer.is_floating_point() and bool((local(buffer).abs().float() < 1e15).all())
