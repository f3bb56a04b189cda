"""Skips, rewinds and stops in a plain loop, and what is said of them."""

import functools
import json
import math
from types import SimpleNamespace

import pytest
import torch

from internal_metrics import Monitor, load_history, load_run
from internal_metrics.rescue import copies, rescue
from internal_metrics.sinks import JsonlSink, TensorBoardSink

from ..readback import tensorboard_points
from .support import OPTIMIZERS, Loop, are_equal, network, spoil_gradient, spoil_weights, state_of

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_healthy_run_is_the_bare_one(optimizer):
    rescued, bare = Loop(optimizer).run(25), Loop(optimizer).train(25)
    assert (are_equal(rescued.states[25], bare.states[25]), rescued.actions) == (True, [])


@pytest.mark.parametrize("how", ["plain", "closure", "scaler"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_skipped_step_changes_no_bit(optimizer, how):
    loop = Loop(optimizer)
    loop.has_closure, loop.scaler = how == "closure", torch.amp.GradScaler("cpu", 4.0) if how == "scaler" else None
    loop.after_backward = {25: functools.partial(spoil_gradient, value=1e9), 28: spoil_gradient}
    loop.run(30)
    assert [step for step in range(2, 31) if are_equal(loop.states[step], loop.states[step - 1])] == [25, 28]
    assert loop.actions == [("skip", 25), ("skip", 28)][: 1 if loop.scaler else 2]  # an overflow is the scaler's own
    assert "found_inf" not in vars(loop.optimizer)


@pytest.mark.parametrize("optimizer", ["adamw", "fused sgd"])
def test_the_first_step_can_be_skipped(optimizer):
    loop = Loop(optimizer)
    loop.after_backward = {1: spoil_gradient}
    assert are_equal(loop.run(3).states[1], [one.detach() for one in network().parameters()])
    assert all(one.isfinite().all() for one in loop.states[3])


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("value", [math.nan, 50.0])
@pytest.mark.parametrize("optimizer", ["adamw", "fused"])
def test_a_rewind_restores_a_trusted_copy_in_place(monkeypatch, optimizer, value, lag):
    monkeypatch.setitem(rescue.LAG, "cpu", lag)  # as on a GPU
    loop = Loop(optimizer)
    places = [one.data_ptr() for one in loop.model.parameters()]
    loop.before = {43: functools.partial(spoil_weights, value=value)}
    loop.run(70)
    (rewind,) = [one for record in loop.sink.records for one in record["actions"] if one["kind"] == "rewind"]
    assert (rewind["value"], rewind["since"]) == (30, 43)
    assert are_equal(loop.states[rewind["step"]], loop.states[30])
    assert not are_equal(loop.states[70], loop.states[69])
    assert (loop.losses[70] < 0.5, [one.data_ptr() for one in loop.model.parameters()]) == (True, places)


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_buffers_go_back_too(tmp_path, in_a_folder):
    loop = Loop()
    loop.before = {23: lambda loop: loop.model[0].weight.data.fill_(math.nan)}
    loop.run(30, rescue_folder=tmp_path if in_a_folder else None)
    assert all(one.isfinite().all() for one in state_of(loop.model, loop.optimizer, buffers=True))
    assert not list(tmp_path.iterdir())


def test_one_batch_of_outliers_is_skipped_although_its_loss_is_as_high():
    loop = Loop()
    loop.spoil = lambda x, y: (x, y + 1e6 * (loop.step == 33))
    assert loop.run(40).actions == [("skip", 33)]


@pytest.mark.slow
def test_frequent_bad_batches_cost_one_rewind_and_are_no_all_clear(cli, tmp_path):
    loop = Loop()
    loop.spoil = lambda x, y: (x, y + 1e6 * (loop.step > 40 and loop.step % 4 == 0))
    loop.run(153, sinks=[JsonlSink(tmp_path)])
    assert ([kind for kind, _ in loop.actions if kind != "skip"], loop.losses[153] < 0.5) == (["rewind"], True)
    assert cli("summary", tmp_path, "--json").json["status"] == "trouble"


def test_a_wild_gradient_is_skipped_on_a_solved_task():
    loop = Loop()
    loop.spoil = lambda x, y: (x, x.sum(1, keepdim=True) / 3)
    loop.after_backward = {90: functools.partial(spoil_gradient, value=1e12)}
    assert (loop.run(92).actions, loop.losses[89] < loop.losses[1] / 20) == ([("skip", 90)], True)


@pytest.mark.parametrize(("kinds", "status"), [(True, "rescued"), (["skip"], "trouble")])
def test_a_batch_that_spoils_only_buffers(cli, tmp_path, kinds, status):
    loop = Loop()
    loop.spoil = lambda x, y: (x * (math.nan if loop.step == 23 else 1), y)
    loop.run(40, rescue=kinds, sinks=[JsonlSink(tmp_path)])
    assert bool(loop.model[1].running_mean.isfinite().all()) == (status == "rescued")
    assert cli("summary", tmp_path, "--json").json["status"] == status


def test_a_moment_that_shows_in_no_loss_is_found_with_the_next_copy():
    loop = Loop()
    loop.before = {23: lambda loop: loop.optimizer.state[loop.model[0].weight]["exp_avg_sq"].fill_(math.inf)}
    assert loop.run(40).actions == [("rewind", 32)]
    assert are_equal(loop.states[32], loop.states[20])


def test_damage_by_the_last_update_is_no_all_clear(cli, tmp_path):
    loop = Loop()
    loop.before = {15: lambda loop: loop.optimizer.param_groups[0].update(lr=math.nan)}
    loop.run(15, sinks=[JsonlSink(tmp_path)])
    assert cli("summary", tmp_path, "--json").json["verdict"].startswith("Not rescued: could not undo the damage")


@pytest.mark.slow
@pytest.mark.parametrize("is_other", [lambda step: step % 100 >= 85, lambda step: step > 60 and step % 10 == 0])
def test_a_second_task_that_keeps_coming_is_learnt(is_other):
    def train(rescue):
        loop = Loop()
        loop.model[1].eval()  # or it would take the second task's mark out again
        loop.spoil = lambda x, y: (x + 3 * torch.eye(8)[0] * is_other(loop.step), y - 6 * is_other(loop.step))
        loop.run(490, rescue=rescue)
        return loop

    rescued, bare = train(True), train(False)
    assert (rescued.step, max([step for _, step in rescued.actions], default=0) < 300) == (490, True)
    assert rescued.losses[490] < 2 * bare.losses[490]


@pytest.mark.parametrize(("last", "ends_at"), [(90, 140), (999, 124)])
def test_a_stretch_of_nan_labels_is_waited_out_but_not_for_ever(last, ends_at):
    loop = Loop()
    loop.spoil = lambda x, y: (x, y * (math.nan if 23 <= loop.step <= last else 1))
    loop.run(140)
    assert (loop.step, [kind for kind, _ in loop.actions].count("skip") > 2) == (ends_at, True)


def test_unfreezing_keeps_the_trusted_copy():
    loop = Loop()
    loop.model[0].requires_grad_(False)
    loop.before = {23: spoil_weights, 24: lambda loop: loop.model[0].requires_grad_(True)}
    assert (loop.run(40).actions[-1], loop.losses[40] < 2) == (("rewind", 25), True)


def test_sparse_momentum_is_copied():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    with Monitor(model, optimizer=optimizer, rescue=True, strict=True, checks=False) as monitor:
        for step in range(30):
            with monitor.step():
                model[1].weight.data *= math.nan if step == 22 else 1
                model(torch.arange(9)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert model[1].weight.isfinite().all()


def test_bad_data_is_waited_out():
    loop = Loop()
    loop.spoil = lambda x, y: (x, y + 4 * (43 <= loop.step < 63))
    loop.run(80)
    assert are_equal(loop.states[62], loop.states[55])
    assert (loop.losses[64] < 0.5, are_equal(loop.states[70], loop.states[69])) == (True, False)


@pytest.mark.slow
def test_a_lasting_change_of_the_data_is_learnt_in_the_end(cli, tmp_path):
    loop = Loop()
    loop.spoil = lambda x, y: (x, y + 2 * (loop.step >= 43))
    loop.run(220, sinks=[JsonlSink(tmp_path)])
    assert (loop.actions[-1][0], loop.losses[220] < 0.5) == ("new_level", True)
    assert "went on at the new level" in cli("summary", tmp_path, "--json").json["verdict"]


@pytest.mark.slow
def test_the_rate_is_halved_on_top_of_the_schedule_and_given_back():
    loop, rates = Loop(), {}
    loop.before = dict.fromkeys([23, 45], spoil_weights)
    with loop.monitor() as monitor:
        loop.train(1, monitor)
        loop.optimizer.register_step_pre_hook(lambda own, *_: rates.update({loop.step: own.param_groups[0]["lr"]}))
        loop.train(260, monitor)
    first = min(step for step, rate in rates.items() if rate < 1e-2)
    assert 45 < first < 50
    assert rates[first] == pytest.approx(5e-3, rel=0.01)
    assert (rates[first] < rates[150] < rates[260] == 1e-2, loop.optimizer.param_groups[0]["lr"]) == (True, 1e-2)


def test_a_rate_that_has_jumped_is_brought_back_to_that_of_the_copy():
    loop, rates = Loop(), {}
    loop.before = {43: lambda loop: loop.optimizer.param_groups[0].update(lr=10.0)}
    with loop.monitor() as monitor:
        loop.train(1, monitor)
        loop.optimizer.register_step_pre_hook(lambda own, *_: rates.update({loop.step: own.param_groups[0]["lr"]}))
        loop.train(90, monitor)
    assert [kind for kind, _ in loop.actions if kind != "skip"] == ["rewind", "rewind"]
    assert (1e-2 < rates[90] < 1.3e-2, loop.losses[90] < 0.5) == (True, True)


def test_after_three_tries_it_stops_with_the_good_state(cli, tmp_path):
    loop = Loop()
    loop.before = dict.fromkeys(range(33, 200, 4), spoil_weights)
    loop.run(200, sinks=[JsonlSink(tmp_path)])
    assert [kind for kind, _ in loop.actions if kind != "skip"] == ["rewind"] * 4 + ["stop"]
    assert are_equal(loop.states[loop.step], loop.states[20])
    found = cli("summary", tmp_path, "--json").json
    assert (found["status"], found["verdict"][:12]) == ("trouble", "Not rescued:")
    assert "with the state of step 20 in the model" in found["verdict"]


def test_skipping_alone_never_stands_still_in_silence():
    loop = Loop()
    loop.before = {5: spoil_weights}
    loop.run(200, rescue=["skip"])
    assert (loop.actions[-1][0], loop.step < 70) == ("stop", True)


def test_a_gradient_that_stays_large_is_applied_again():
    loop = Loop()
    loop.after_backward = dict.fromkeys(range(30, 70), lambda loop: [p.grad.mul_(1e4) for p in loop.model.parameters()])
    loop.run(60, rescue="skip")
    assert [kind for kind, _ in loop.actions] == ["skip", "new_level"]
    assert not are_equal(loop.states[60], loop.states[59])


def test_an_action_reaches_every_reader_and_the_incident_stays(cli, tmp_path):
    loop = Loop()
    loop.before = {43: spoil_weights}
    loop.run(70, sinks=[JsonlSink(tmp_path), TensorBoardSink(tmp_path)])
    found = cli("summary", tmp_path, "--json").json
    assert found["status"] == "rescued"
    assert found["verdict"].startswith("Rescued: skipped steps 43 to 44; went back from step 45 to 30.")
    assert "nonfinite" in [alert["kind"] for alert in found["alerts"]]
    assert [(one["kind"], one["step"]) for record in load_run(tmp_path) for one in record["actions"]] == loop.actions
    assert [one["kind"] for one in found["actions"]] == ["skip", "rewind"]
    assert load_history(tmp_path)["rescue/lr_factor"][42:46] == [0, 0, 0, 1]
    assert (44, 0) in tensorboard_points(tmp_path)["step/rescue/lr_factor"]
    assert "went back from step 45 to 30" in " ".join(cli("summary", tmp_path).out.split())


def test_the_state_survives_a_resume():
    whole, parts = Loop(), Loop()
    for loop in (whole, parts):
        loop.before = dict.fromkeys([23, 45], spoil_weights)
        loop.after_backward = {62: functools.partial(spoil_gradient, value=1e9)}
    with parts.monitor() as monitor:
        parts.train(60, monitor)
        state = json.dumps(monitor.state_dict(), allow_nan=False)
    with parts.monitor() as monitor:
        monitor.load_state_dict(json.loads(state))
        parts.train(70, monitor)
    assert are_equal(parts.states[70], whole.run(70).states[70])
    assert parts.actions[-1] == ("skip", 62)


def test_a_restore_that_is_interrupted_is_completed(monkeypatch):
    loop, restore, calls = Loop(), copies.Copies.restore, []

    def halfway(own, prepared):
        calls.append(own)
        restore(own, prepared if len(calls) > 1 else [prepared[0], prepared[1][:2]])
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(copies.Copies, "restore", halfway)
    loop.before = {23: spoil_weights}
    with pytest.raises(KeyboardInterrupt):
        loop.run(30)
    assert are_equal(state_of(loop.model, loop.optimizer), loop.states[10])


def test_too_little_memory_is_refused_with_the_figures(monkeypatch):
    monkeypatch.setattr(copies, "host_room", lambda: 1000)
    with pytest.raises(ValueError, match=r"needs 4\.\d+ KiB .* has 1,?000 B.* rescue_folder="):
        Loop().monitor()
    Loop().run(1, rescue=["skip"])


def test_the_room_for_a_gpus_weights_is_that_of_pinned_memory(monkeypatch, tmp_path):
    class OnAGpu(torch.nn.Parameter):
        is_cuda = True

    def check_room(folder):
        kept = copies.Copies(torch.nn.Module(), folder)
        kept.follow([], [OnAGpu(torch.zeros(count)) for count in (257, 256, 0)])
        kept.check_room()

    monkeypatch.setattr(copies, "host_room", lambda: 6 * (2048 + 1024) - 1)
    with pytest.raises(ValueError, match=r"needs 18(\.0)? KiB"):
        check_room(None)
    monkeypatch.setattr(copies.shutil, "disk_usage", lambda _: SimpleNamespace(free=6 * 513 * 4))
    check_room(tmp_path)


def test_what_it_needs_is_asked_for():
    with pytest.raises(ValueError, match="needs a torch optimizer"):
        Monitor(network(), rescue=True)
    with pytest.raises(ValueError, match="rewind"):
        Monitor(network(), rescue=["rewnd"])
