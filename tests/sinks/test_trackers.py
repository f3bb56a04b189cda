"""A trainer's loggers become sinks. tests/integrations has the real trainers."""

import sys
from unittest.mock import Mock

import pytest
from torch.utils.tensorboard import SummaryWriter

from internal_metrics.sinks.trackers import sinks_for


def logger(name, **attributes):
    """An instance of a user's subclass of the class `name`."""
    return type("Subclass", (type(name, (), attributes),), {})()


def test_tensorboard_loggers_are_joined_in_order_and_others_are_skipped(tmp_path):
    with SummaryWriter(tmp_path / "a") as first, SummaryWriter(tmp_path / "c") as third:
        loggers = [
            logger("TensorBoardCallback", tb_writer=first),
            logger("EarlyStoppingCallback"),
            logger("TensorBoardCallback", tb_writer=None, logging_dir=tmp_path / "b"),
            logger("TensorBoardLogger", experiment=third),
        ]
        assert [sink.describe() for sink in sinks_for(loggers)] == [f"TensorBoard ({tmp_path / n})" for n in "abc"]


@pytest.mark.parametrize(
    ("name", "axis"), [("WandbCallback", "train/global_step"), ("WandbLogger", "trainer/global_step")]
)
def test_wandb_uses_each_trainers_x_axis(name, axis, monkeypatch):
    run = Mock()
    monkeypatch.setattr("wandb.run", run if name == "WandbCallback" else None)
    (sink,) = sinks_for([logger(name, experiment=run)])
    sink.write({"step": 3, "scalars": {"act_max/a": 1.0}, "vectors": {}, "alerts": []})
    run.log.assert_called_once_with({"act_max/a": 1.0, axis: 3})


def test_a_tracker_that_gets_nothing_is_named(monkeypatch):
    from transformers.integrations import ClearMLCallback, CometCallback

    for cls in (ClearMLCallback, CometCallback):
        with pytest.warns(UserWarning, match=f"{cls.__name__} gets none of the metrics"):
            assert sinks_for([object.__new__(cls)]) == []
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.warns(UserWarning, match=r"Subclass gets none.*internal-metrics\[wandb\]"):
        assert sinks_for([logger("WandbCallback")]) == []


def test_a_tensorboard_callback_that_has_not_started_is_an_error():
    with pytest.raises(ValueError, match="after TensorBoardCallback"):
        sinks_for([logger("TensorBoardCallback", tb_writer=None)])
