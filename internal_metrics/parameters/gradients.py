"""Each parameter's gradient norm in one step, as its optimizer applied it."""

import functools
import itertools
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.tree import version_of, with_gradient_hooks
from ..engines.optimizers import parameter_ids
from ..engines.shards import Shard
from ..engines.training import Training, no_loss_scale, own_gradient
from ..hooks.types import Unreadable
from ..signals.statistics import upload
from .members import Member, Members
from .norms import SquareSums, as_statistic, sums_of_squares

MANY_PARAMETERS = 4096
"""With more tensors than this, reading them after every micro-batch would cost too much of the host's time."""
_SPOT_CHECKS = 64
UPDATED_IN_BACKWARD = (
    "a hook uses up gradients inside the backward pass, before they can be read. They are read if it calls the step() "
    "of a torch optimizer"
)


class _Reading(NamedTuple):
    positions: list[int]
    squares: Tensor


class StepGradients:
    """Reads the gradients once for all metrics. Values are this rank's, without the loss scale.

    A later reading replaces an earlier one, unless the parameter's optimizer stepped in between and never after. A
    parameter that has lost its gradient since an earlier reading keeps the value from then.
    """

    def __init__(self, parameters: Members, training: Training, tensor_ranks: int) -> None:
        self._parameters, self._training, self._tensor_ranks = parameters, training, tensor_ranks
        self.device = parameters.device
        self.members: list[Member] = []
        """`parameters.everything()` at the step's first reading. Positions count along it."""
        self.copies: list[float] = []
        """By position: how many ranks hold the same elements of the gradient."""
        self.may_wait = True
        """Cleared once a loop is seen to change or clear its gradients before clipping or the optimizer."""
        self._position_of: dict[int, int] = {}
        self._trainable: list[int] = []
        self._plain: list[Any] | None = None  # the parameters, if each simply has its gradient in `.grad`
        self._index: tuple[list[int], Tensor] | None = None
        self._sums: dict[bool, tuple[list[int], SquareSums]] = {}  # the latest for all gradients, and for some
        self._handles: list[Any] = []
        self.release()

    def begin_step(self, is_fresh: bool) -> None:
        """`is_fresh`: whether the parameters have just been refreshed."""
        self._is_fresh = is_fresh
        # Somebody's hook on a parameter may use up its gradient, so note which of those backward reaches.
        for parameter in () if self._training.engine_finishes else with_gradient_hooks(self._parameters.tensors):
            if parameter.requires_grad:
                self._handles.append(parameter.register_hook(functools.partial(_note, self._reached, parameter)))

    def release(self) -> None:
        """The step is over or abandoned."""
        while self._handles:
            self._handles.pop().remove()
        self._reached: dict[int, tuple[Any, int]] = {}  # by id: a parameter with hooks, and its version at the time
        self._is_lost = self.was_read = False
        self.partials: dict[int, Tensor] = {}
        """By position: gradients that have yet to be summed over ranks, and only then squared."""
        self.changed: Tensor | None = None
        """If the reading was put off: 1 if the gradients had been changed by then, else 0."""
        self._readings: list[_Reading] = []
        self._applied: list[tuple[int, Any]] = []  # for each optimizer's step, the readings before it
        self._spot_check: _Reading | None = None
        self._began = self._is_fresh = False
        self._result: tuple[Tensor, list[bool]] | None = None

    def read(self) -> None:
        """Take the gradients as they are now."""
        self._begin()
        if self._spot_check is not None:
            then, self._spot_check = self._spot_check, None
            now = self._vector(self._take(then.positions))
            changed = ((now - then.squares).abs() > 1e-3 * then.squares).any().double()
            self.changed = changed if self.changed is None else torch.maximum(self.changed, changed)
        readings = self._take(self._trainable)
        self._check_none_lost(readings)
        if self._readings and not self._applied:
            renewed = {position for reading in readings for position in reading.positions}
            self._readings = [old for old in self._readings if not renewed.issuperset(old.positions)]
        self._readings += readings
        self.was_read, self._result = True, None

    def read_in_backward(self, optimizer: Any) -> None:
        """Take the gradients of an optimizer that is about to step inside the backward pass."""
        self._begin()
        self._readings += self._take(self._positions(optimizer))
        for key in parameter_ids(optimizer) if self._reached else ():
            self._reached.pop(key, None)
        self.was_read, self._result = not self._is_lost, None

    def put_off(self) -> bool:
        """As a backward pass ends: whether the reading can wait. If so, a few gradients are read as a spot check."""
        self._begin()
        if not self.may_wait or self._handles or len(self._trainable) <= MANY_PARAMETERS:
            return False
        positions = self._trainable[:: len(self._trainable) // _SPOT_CHECKS]
        self._spot_check = _Reading(positions, self._vector(self._take(positions)))
        return True

    @property
    def is_waiting(self) -> bool:
        """Whether a reading that was put off has yet to be made."""
        return self._spot_check is not None

    def applied_by(self, optimizer: Any) -> None:
        """An optimizer has stepped with the gradients that were last read."""
        self._applied.append((len(self._readings), optimizer))

    def squares(self) -> Tensor:
        """float64, by position: the sum of the squares of this rank's elements. 0 without a gradient."""
        return self._settle()[0]

    def found(self) -> list[bool]:
        """By position: whether it has a value in `squares`."""
        return self._settle()[1]

    def not_applied(self) -> set[int]:
        """The positions whose optimizer has sat this step out, as in a GAN whose two take turns."""
        idle = [] if self._training.scales_loss else self._training.idle_optimizers()  # a scaler skips for a reason
        positions = {position for optimizer in idle for position in self._positions(optimizer)}
        return positions.difference(*(self._positions(optimizer) for _, optimizer in self._applied if positions))

    def _begin(self) -> None:
        if self._began:
            return
        self._began = True
        # A callback may have unfrozen a layer since the step began.
        (self._parameters.refresh_trainable if self._is_fresh else self._parameters.refresh)()
        if (members := self._parameters.everything()) is not self.members:
            self.copies, self._index = [member.shard.copies for member in members], None
            self._position_of = {id(member.shard.parameter): position for position, member in enumerate(members)}
            self._trainable = [position for position, member in enumerate(members) if member.shard.trainable]
            self._sums = {}
            is_plain = all(type(member.shard) is Shard for member in members)
            self._plain = [member.shard.parameter for member in members] if is_plain else None
            self.members = members  # last, so that after Ctrl-C all this is done again

    def _positions(self, optimizer: Any) -> list[int]:
        return [self._position_of[each] for each in parameter_ids(optimizer) if each in self._position_of]

    def _check_none_lost(self, readings: list[_Reading]) -> None:
        if self._reached:
            found = {position for reading in readings for position in reading.positions} | set(self.partials)
            for key, (parameter, version) in self._reached.items():
                is_missing = key in self._position_of and self._position_of[key] not in found
                self._is_lost |= is_missing or version_of(parameter) != version
            self._reached.clear()
        if self._is_lost:
            self.was_read = False
            raise Unreadable(UPDATED_IN_BACKWARD)

    def _take(self, positions: list[int]) -> list[_Reading]:
        read, scale_of = self._training.gradient_reader(), self._training.loss_scales()
        if self._plain is not None and read is own_gradient and scale_of is no_loss_scale:
            grads = [self._plain[position].grad for position in positions]
            tensors = [grad for grad in grads if grad is not None]
            # The usual case, which needs no call for each tensor.
            if not any(map(operator.attrgetter("is_sparse"), tensors)):
                found = [position for position, grad in zip(positions, grads, strict=True) if grad is not None]
                plan = self._sums.get(positions is self._trainable)
                if plan is None or plan[0] != found:
                    plan = self._sums[positions is self._trainable] = found, SquareSums(tensors, self.device)
                return [_Reading(found, plan[1](tensors))] if found else []
        device, members, copies = self.device, self.members, self.copies
        by_scale: dict[Tensor | float, tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
        for position in positions:
            shard = members[position].shard
            if (gradient := read(shard)) is None:
                continue
            scale = scale_of(shard.parameter)
            if gradient.partial:
                scale = as_statistic(scale, device) if isinstance(scale, Tensor) else scale
                replicas = gradient.copies / self._tensor_ranks
                self.partials[position] = as_statistic(gradient.values, device) / (scale * replicas)
            else:
                found, tensors = by_scale[scale]
                found.append(position)
                tensors.append(gradient.values)
                copies[position] = gradient.copies
        readings = []
        for scale, (found, tensors) in by_scale.items():
            squares = sums_of_squares(tensors, device)
            if isinstance(scale, Tensor) or scale != 1:
                squares = squares / (as_statistic(scale, device) if isinstance(scale, Tensor) else float(scale)) ** 2
            readings.append(_Reading(found, squares))
        return readings

    def _settle(self) -> tuple[Tensor, list[bool]]:
        if self._result is None:
            readings, found = self._as_applied(), [False] * len(self.members)
            for position in itertools.chain.from_iterable(reading.positions for reading in readings):
                found[position] = True
            self._result = self._vector(readings), found
        return self._result

    def _as_applied(self) -> list[_Reading]:
        """One reading that has, for each parameter, the last before its optimizer's last step, or else the last."""
        if len(self._readings) <= 1:
            return self._readings
        limits = {position: count for count, optimizer in self._applied for position in self._positions(optimizer)}
        chosen: dict[int, int] = {}
        start = 0
        for number, (positions, _) in enumerate(self._readings):
            places = enumerate(positions, start)
            chosen |= {position: place for place, position in places if number < limits.get(position, number + 1)}
            start += len(positions)
        squares, positions = torch.cat([reading.squares for reading in self._readings]), sorted(chosen)
        index = upload([chosen[position] for position in positions], squares.device, torch.int64)
        return [_Reading(positions, squares.index_select(0, index))]

    def _vector(self, readings: list[_Reading]) -> Tensor:
        """Readings of different parameters, as one value for each position."""
        if len(readings) == 1 and len(readings[0].positions) == len(self.members):
            return readings[0].squares
        vector = torch.zeros(len(self.members), dtype=torch.float64, device=self.device)
        for positions, squares in readings:
            if self._index is None or self._index[0] != positions:
                self._index = positions, upload(positions, vector.device, torch.int64)
            vector.index_copy_(0, self._index[1], squares)
        return vector


def _note(reached: dict[int, tuple[Any, int]], parameter: Any, gradient: Tensor | None) -> None:
    if gradient is not None:
        reached[id(parameter)] = parameter, version_of(parameter)
