"""Take each update through the ranks' vote, and carry out its result.

Code here is of two kinds. What works something out may fail: that rank then says so in the next vote, where Rescue
stops on all ranks before any of them has acted on it. What follows from a vote must happen everywhere, so it is small,
can be repeated, and is tried again (`surely`).
"""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from ..alerts.objective import Objective
from ..compat.autograd import in_backward
from ..compat.dispatch import run_unobserved
from ..compat.process_groups import joining_group
from ..core.run import Run
from ..guard import Guard, described
from ..record import Alert
from ..runfile.rescued import CLIPPED, RATE
from .actions import action
from .copies import Copies
from .optimizer_hooks import OptimizerHooks
from .policy import Evidence, Memory, Plan, Policy
from .qk_clip import QkClip
from .rate import Rate, rate_of
from .refusals import refuse_if_unfit, stepping_optimizers
from .surely import surely
from .updates import skips_on_the_device
from .vote import SIZE, Arrival, Ballot, Measurer, cast_ballot, is_skipped, norm_of, reduce

Result = TypeVar("Result")
LAG = {"cuda": 2}
"""By the kind of device: how many steps later the host reads a vote, so that it need not wait for it."""
_LOWEST_FACTOR, _STEPS_BETWEEN_HALVINGS = 1 / 16, 5  # where QK-clip cannot keep up
_SETTLING_VOTES, _LAST_SETTLING_VOTE = 3, 30
_REMINDER_STEPS = 100
_MEMORY = TypeAdapter(Memory)  # not in mid-run: pydantic swallows a Ctrl-C that lands while it builds this


@dataclasses.dataclass
class _Vote:
    """What one step's votes have left for the host to read."""

    step: int
    factor: float
    is_overflow: bool = False
    totals: list[Arrival] = dataclasses.field(default_factory=list)
    """Each has a `Ballot`, perhaps QK-clip's products, and whether the update was skipped."""
    logits: Arrival | None = None
    """Each head's logit, factor and limit."""
    settles_last: bool = False
    lowers: bool = False


class Rescue:
    """Its methods belong to the training thread."""

    def __init__(self, model: nn.Module, run: Run) -> None:
        self._run, self._context, self._kinds = run, run.parts.collector.context, run.config.rescue
        refuse_if_unfit(model, self._context)
        self._world, self._hooks = run.exchange.world, OptimizerHooks(self._before_update, run.say)
        self._copies = Copies(model, run.config.rescue_folder)
        self._follow_parameters()
        if "rewind" in self._kinds:
            self._copies.check_room()
        is_sharded = any(hasattr(one, "to_local") for one in self._copies.parameters)
        self._period = self._copies.period(self._world if is_sharded else 1)
        self._clip = QkClip(self._context, self._say_on_rank_0) if "qk_clip" in self._kinds else None
        self._clip = self._clip if self._clip is not None and self._clip.layers else None
        self._measurer = Measurer(self._context, lambda: run.parts.collector.metrics.all)
        self._failure: str | None = None  # of this rank
        self.is_on, self._votes = True, 0
        self.load_state_dict({})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The weights are a checkpoint's now, so the copies are dropped."""
        memory = _MEMORY.validate_python(state["memory"]) if state else Memory()
        if (objective := self._run.config.objective) is not None:
            memory.objective = Objective(objective == "rl")
        skips, rewinds = "skip" in self._kinds, "rewind" in self._kinds
        self._policy = Policy(
            self._run.config.thresholds, skips=skips, rewinds=rewinds, memory=memory, period=self._period
        )
        self._rate = Rate(**state.get("rate", {}))
        self._applied_rate: float | None = None
        if self._clip is not None and len(first := state.get("first_logits") or ()) == self._clip.heads:
            self._clip.first = torch.tensor([-math.inf if one is None else one for one in first], device="cpu")
        self._pending: deque[_Vote] = deque()
        self._vote: _Vote | None = None
        self._skips: Tensor | None = None
        self._factors: Tensor | None = None
        self._was_skipped, self._logged_factor, self._samples_next = False, 1.0, False
        self.stopped_at: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        self._read_votes(0)
        first = None if self._clip is None or self._clip.first is None else self._clip.first.tolist()
        return {
            "memory": json.loads(json.dumps(dataclasses.asdict(self._policy.memory))),
            "rate": dataclasses.asdict(self._rate),
            "first_logits": first and [one if math.isfinite(one) else None for one in first],
        }

    def begin_step(self) -> None:
        """After the monitor's own."""
        surely(self._hooks.leave)
        if self.is_on:
            surely(lambda: self._hooks.follow(stepping_optimizers(self._context)))
            self._try(self._prepare)

    def end_step(self) -> bool:
        """Before the monitor's own. Whether the next step is to be sampled."""
        surely(self._hooks.leave)
        if self.is_on and self._vote is None and self._context.training.scales_loss:
            run_unobserved(self._hold_vote, None)  # the scaler has skipped the optimizer, perhaps for dead weights
        if self._factors is not None:
            run_unobserved(self._clip_heads)
        if self._vote is not None:
            self._pending.append(self._vote)
        self._vote = self._skips = None
        fused = all(map(skips_on_the_device, self._hooks.optimizers))
        self._read_votes(LAG.get(self._context.stats.device.type, 0) * fused)
        if self.is_on and self.stopped_at is None:
            self._try(self._copy_if_due, self._context.step)
        elif self.stopped_at is not None and (self._context.step - self.stopped_at) % _REMINDER_STEPS == 1:
            self._say_on_rank_0(
                f"rescue has stopped training at step {self.stopped_at:,}, so step {self._context.step:,} changed no "
                "weight. End the loop when monitor.should_stop is set"
            )
        samples_next, self._samples_next = self._samples_next, False
        return samples_next

    def close(self) -> dict[str, Any] | None:
        """Write the last actions, and let go of the optimizers and the copies. Gives the last `state_dict`."""
        try:
            surely(self._hooks.leave)
            state = self.state_dict() if self._run.is_live else None
            self._try(lambda: self._report(self._policy.flush()))
            if self.is_on and self._votes and self._run.is_live and not self._run.has_failed:
                self._try(self._look_at_the_end)
            return state
        finally:
            self._hooks.close()
            vars(self).clear()

    def _look_at_the_end(self) -> None:
        """No vote follows the last update."""
        if self._copies.is_damaged(torch.device("cpu")):
            self._report(self._policy.damage_action(self._run.state.done, "the run has ended"))

    def _try(self, function: Callable[..., Result], /, *args: Any) -> Result | None:
        """For what may fail."""
        if self._failure is None:
            with Guard(self._fail):
                return run_unobserved(function, *args)
        return None

    def _fail(self, error: Exception) -> None:
        self._failure = described(error)
        if self._run.config.strict:
            raise error

    def _follow_parameters(self) -> bool:
        optimizers = stepping_optimizers(self._context)
        inner = [
            own for item in optimizers if (own := vars(item).get("optim")) is not None
        ]  # ZeroRedundancyOptimizer's
        return self._copies.follow([*optimizers, *inner], self._context.parameters.tensors)

    def _prepare(self) -> None:
        policy = self._policy
        if self._follow_parameters():
            policy.forget_norms()
            policy.candidate = None
            if policy.trusted is not None:
                self._copies.add_new_weights(policy.trusted.step)
        if policy.trusted is None and policy.trouble is None:
            self._copy_if_due(self._run.state.done)

    def _copy_if_due(self, step: int) -> None:
        policy = self._policy
        if policy.is_copy_due(step):
            self._copies.take(step, policy.trusted.step if policy.trusted else None)
            policy.note_copy(step, self._applied_rate)

    def _before_update(self, optimizer: Any) -> None:
        if self.is_on:
            self._run.state.timed(run_unobserved, self._hold_vote, optimizer)

    def _hold_vote(self, optimizer: Any) -> None:
        """Every rank makes the same collectives here, whatever has failed on it."""
        step, device, is_first = self._context.step, self._context.stats.device, self._vote is None
        rate = rate_of(self._hooks.optimizers)
        vote = self._vote = self._vote or _Vote(step, self._rate.factor(step, rate))
        self._applied_rate = rate and rate * vote.factor
        vote.is_overflow = optimizer is None or (vote.is_overflow or "found_inf" in vars(optimizer))
        clip, self._votes = self._clip if is_first and optimizer is not None else None, self._votes + is_first
        settles = clip is not None and (self._votes <= _SETTLING_VOTES or self._votes == _LAST_SETTLING_VOTE)
        vote.settles_last |= self._votes == _LAST_SETTLING_VOTE
        plan, prepared, totals = self._try(self._ballot, optimizer, is_first, settles) or (Plan(), None, None)
        if totals is None:
            totals = torch.zeros(SIZE + (clip.sums if clip and settles else 0), dtype=torch.float64, device=device)
            totals[0] = 1
        reduce(totals, self._world)
        if clip is not None and self._run.count.is_due:
            self._vote_on_logits(clip, vote)
        surely(self._carry_out, optimizer, vote, totals, plan, prepared)

    def _ballot(self, optimizer: Any, is_first: bool, settles: bool) -> tuple[Plan, Any, Tensor]:
        if in_backward() or joining_group(self._context.training.ddp) is not None:
            raise RuntimeError("rescue does not work with an optimizer inside backward, or under DDP.join()")
        policy, device = self._policy, self._context.stats.device
        plan = (
            policy.plan()
            if is_first and self.stopped_at is None
            else policy.plan()._replace(rewinds=False, stops=False)
        )
        prepared = self._copies.prepare(policy.trusted.step) if plan.rewinds and policy.trusted else None
        looks = is_first and not plan.rewinds and policy.is_look_due(self._context.step)
        numbers = [
            0.0,
            self._copies.is_damaged(device).double() if looks else 0.0,
            float(plan.rewinds or plan.stops),
            *self._measurer.measure(self._hooks.optimizers, optimizer),
        ]
        ballot = cast_ballot(numbers, device)
        return plan, prepared, torch.cat([ballot, self._clip.products()]) if self._clip and settles else ballot

    def _vote_on_logits(self, clip: QkClip, vote: _Vote) -> None:
        own = self._try(clip.logits)
        own = torch.zeros(clip.heads, dtype=torch.float64, device=self._context.stats.device) if own is None else own
        largest = torch.cat([own, own.new_full((1,), float(self._failure is not None))])
        reduce(largest, self._world, largest=True)

        def decide() -> None:
            factors, limits = clip.factors(largest[:-1])
            self._factors = factors.where(largest[-1] == 0, 1.0)
            vote.logits = Arrival(torch.cat([largest[:-1], self._factors, limits]))

        surely(decide)

    def _carry_out(self, optimizer: Any, vote: _Vote, totals: Tensor, plan: Plan, prepared: Any) -> None:
        """A rank that has failed has no plan, and needs none, since the vote then stops all."""
        self._hooks.changes.undo()
        skips = is_skipped(totals, plan, skips_nonfinite="skip" in self._kinds)
        if (plan.rewinds or plan.stops) and Ballot(*totals[:SIZE].tolist()).ready == self._world:
            self._go_back(vote, plan, prepared)
            skips = torch.ones_like(skips)
        elif self.stopped_at is not None:
            skips = torch.ones_like(skips)
        skips = self._skips = skips if self._skips is None else skips | self._skips
        arrival = Arrival(torch.cat([totals, skips.reshape(1)]))
        if optimizer is not None:
            self._copies.before_update()
            if vote.factor < 1:
                self._hooks.changes.scale_rates(optimizer, vote.factor)
            if skips_on_the_device(optimizer):
                self._hooks.changes.skip_if(optimizer, skips)
            elif arrival.read()[-1]:
                self._hooks.changes.skip(optimizer)
        vote.totals.append(arrival)

    def _go_back(self, vote: _Vote, plan: Plan, prepared: Any) -> None:
        step, tries = vote.step, self._policy.memory.tries
        if prepared is not None:
            self._copies.restore(prepared)
        if tries and self._policy.memory.last_rewind != step:  # or this call is a repetition
            self._rate.halve(step, self._policy.trusted.rate if self._policy.trusted else None)
        self._factors, self._samples_next = None, True
        self.stopped_at = step if plan.stops else None
        self._try(self._note_going_back, step, plan)

    def _note_going_back(self, step: int, plan: Plan) -> None:
        policy, factor = self._policy, self._rate.factor(step, rate_of(self._hooks.optimizers))
        if policy.memory.last_rewind != step:
            actions = policy.note_rewind(step, factor) if plan.rewinds else policy.flush()
            self._report([*actions, *([policy.stop_action(step)] if plan.stops else [])])
            policy.memory.last_rewind = step

    def _clip_heads(self) -> None:
        """One tensor at a time, each through a new value, so that doing it again changes nothing."""
        clip, factors, self._factors = self._clip, self._factors, None
        assert clip is not None
        assert factors is not None
        on_host = None if factors.device.type in LAG else factors.tolist()
        for tensor, factor in surely(lambda: list(clip.scalings(factors, on_host))):
            surely(Tensor.copy_, tensor, surely(torch.mul, tensor, factor))

    def _read_votes(self, leaving: int) -> None:
        while len(self._pending) > leaving:
            vote = self._pending.popleft()
            totals, logits = surely(self._read, vote)
            if any(own[0] for own in totals):
                self._stop_for_good(vote.step)
            elif self.is_on:
                self._try(self._judge, vote, totals, logits)

    def _read(self, vote: _Vote) -> tuple[list[list[float]], list[list[float]]]:
        """Which steps are sampled must be the same on all ranks too."""
        totals, logits = [arrival.read() for arrival in vote.totals], list[list[float]]()
        if self._clip is not None and vote.logits is not None:
            values, heads = vote.logits.read(), self._clip.heads
            logits = [values[start : start + heads] for start in range(0, len(values), heads)]
            may_lower = vote.step - self._rate.since >= _STEPS_BETWEEN_HALVINGS and vote.factor > 2 * _LOWEST_FACTOR
            if may_lower and "rewind" in self._kinds and self._clip.is_outrun(logits[0], logits[2]):
                self._rate.halve(self._context.step)
                vote.lowers = True
            self._samples_next |= self._clip.is_near(logits[0], logits[2])
        was_skipped = bool(totals and totals[-1][-1]) and not vote.is_overflow and self.stopped_at is None
        self._samples_next |= self._was_skipped and not was_skipped  # so that the action soon has a record
        self._was_skipped = was_skipped
        return totals, logits

    def _judge(self, vote: _Vote, totals: list[list[float]], logits: list[list[float]]) -> None:
        ballots, was_skipped, clip = [Ballot(*own[:SIZE]) for own in totals], bool(totals[-1][-1]), self._clip
        norms = [norm_of(ballot) for ballot in ballots]
        norm = max(norms) if math.isfinite(sum(norms)) else math.nan
        loss = ballots[0].loss / ballots[0].losses if ballots[0].losses else None
        is_overflow = vote.is_overflow and not 0 < norm < math.inf
        evidence = Evidence(
            vote.step,
            loss,
            math.nan if is_overflow else norm,
            was_skipped or is_overflow,
            is_overflow,
            bool(ballots[0].damaged),
        )
        numbers: dict[str, Tensor | float] = {}
        if clip is not None and len(totals[0]) > SIZE + 1:
            clip.settle(totals[0][SIZE:-1], is_last=vote.settles_last)
        if clip is not None and logits and (clipped := clip.count(logits[1])):
            numbers[CLIPPED] = clipped
            self._report(list(clip.actions(vote.step, logits[0], logits[1])))
        if vote.lowers:
            what = f"went on from step {vote.step:,} with {vote.factor / 2:.2g} times the learning rate for now"
            why = "one update moved the attention logits further than QK-clip can hold them"
            self._report([action("lower_rate", vote.step, what, why, value=vote.factor / 2)])
        if self.stopped_at is None:
            self._report(self._policy.observe(evidence))
        factor = 0.0 if was_skipped and not (is_overflow and math.isfinite(loss or 0.0)) else vote.factor
        if factor != 1 or self._logged_factor != 1:
            numbers[RATE], self._logged_factor = factor, factor
        self._run.note_rescue(vote.step, numbers, has_acted=factor == 0)

    def _stop_for_good(self, step: int) -> None:
        if self.is_on:
            self.is_on = False
            why = f"it failed ({self._failure})" if self._failure else "it failed on another rank"
            with Guard():
                self._report([action("failure", step, "rescue is off from here on, and training goes on", why)])
            self._run.say(f"rescue has stopped on all ranks at step {step:,}, since {why}. Training goes on without it")

    def _report(self, actions: list[Alert]) -> None:
        if actions:
            self._run.add_actions(actions)

    def _say_on_rank_0(self, text: str) -> None:
        if not self._run.exchange.rank:
            self._run.say(text)
