"""`pytest -m gpu`: a fused optimizer skips on the device, votes are read late, and copies have their own stream."""

import functools
import math

import pytest
import torch

from ..gpu import DEVICE, on_gpu
from . import test_qk_clip as qk
from .support import OPTIMIZERS, Loop, are_equal, spoil_gradient, spoil_weights

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_healthy_run_is_the_bare_one(optimizer):
    rescued, bare = Loop(optimizer, device=DEVICE).run(25), Loop(optimizer, device=DEVICE).train(25)
    assert (are_equal(rescued.states[25], bare.states[25]), rescued.actions) == (True, [])


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_skipped_step_changes_no_bit(optimizer, scales):
    loop = Loop(optimizer, device=DEVICE)
    loop.scaler = torch.amp.GradScaler(DEVICE.type, 4.0) if scales else None
    loop.after_backward = {25: functools.partial(spoil_gradient, value=1e9), 28: spoil_gradient}
    loop.run(30)
    assert [step for step in range(2, 31) if are_equal(loop.states[step], loop.states[step - 1])] == [25, 28]
    assert loop.actions == [("skip", 25), ("skip", 28)][: 1 if scales else 2]


@pytest.mark.parametrize("in_a_folder", [False, True])
@pytest.mark.parametrize("value", [math.nan, 50.0])
@pytest.mark.parametrize("optimizer", ["adamw", "fused"])
def test_a_rewind_restores_a_trusted_copy(tmp_path, optimizer, value, in_a_folder):
    loop = Loop(optimizer, device=DEVICE)
    loop.before = {43: functools.partial(spoil_weights, value=value)}
    loop.run(70, rescue_folder=tmp_path if in_a_folder else None)
    (rewind,) = [one for record in loop.sink.records for one in record["actions"] if one["kind"] == "rewind"]
    assert are_equal(loop.states[rewind["step"]], loop.states[30])
    assert loop.losses[70] < 0.5


@pytest.mark.parametrize("layout", qk.LAYOUTS)
def test_qk_clip_does_what_it_does_on_the_cpu(monkeypatch, layout):
    qk.grow(grown := qk.model_of(layout))

    def clipped(model):
        assert qk.clipped(model, qk.LIMIT, between=lambda model: model.load_state_dict(grown.state_dict()))[1]
        return model.cpu().state_dict()

    expected = clipped(qk.model_of(layout))
    monkeypatch.setattr(qk, "BATCH", on_gpu(qk.BATCH))
    torch.testing.assert_close(clipped(qk.model_of(layout).to(DEVICE)), expected, rtol=1e-3, atol=1e-5)
