"""The tags, read back from a real local MLflow, Trackio and SwanLab."""

import math
import os
import tempfile

import pytest

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "MLFLOW_ALLOW_FILE_STORE": "true"}
os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "SWANLAB_MODE": "offline"}
_HOME = tempfile.TemporaryDirectory()
os.environ |= {"TRACKIO_DIR": _HOME.name, "SWANLAB_SAVE_DIR": _HOME.name}  # read on import
for _name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL", "MLFLOW_RUN_ID"):
    os.environ.pop(_name, None)

import mlflow  # noqa: E402
import swanlab  # noqa: E402
from lightning.pytorch.loggers import MLFlowLogger  # noqa: E402
from swanlab.proto.swanlab.record.v1.record_pb2 import Record  # noqa: E402
from swanlab.sdk.internal.core_python.store import DataStoreReader  # noqa: E402
from trackio.sqlite_storage import SQLiteStorage  # noqa: E402
from transformers import TrainerCallback  # noqa: E402
from transformers.integrations import MLflowCallback  # noqa: E402

from internal_metrics import InternalMetricsCallback, load_run  # noqa: E402
from internal_metrics.lightning import InternalMetricsCallback as LightningCallback  # noqa: E402
from internal_metrics.sinks.mlflow import MlflowSink  # noqa: E402

from ..integrations import data  # noqa: E402
from ..integrations.test_lightning import Module, fit  # noqa: E402
from ..sinks.records import log  # noqa: E402


class PoisonAndStop(TrainerCallback):
    """Step 6 is sampled and has NaNs. Step 7 is the last, and is not sampled."""

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 5:
            model.lm_head.weight.data.fill_(math.nan)
        control.should_training_stop |= state.global_step == 7


def train(folder, tracker, layers=False, **options):
    callbacks = InternalMetricsCallback(interval=3, strict=True, mlflow_layers=layers), PoisonAndStop()
    run = data.trainer(folder, *callbacks, report_to=[tracker], max_steps=20, **options)
    run.train()
    return run


def is_a_layers(tag):
    return any(name in tag for name in ("model.", "lm_head"))


def assert_holds_the_run(points, folder, section="", layers=True):
    """`points` has name -> [(step, value)]."""
    expected = {"step/tokens": list(data.history_of(folder, "tokens").items())}
    for record in load_run(folder):
        for tag, value in record["scalars"].items():
            expected.setdefault(tag, []).append((record["step"], value))
    assert len(expected) > 30
    assert [step for step, _ in expected["step/tokens"]] == [1, 2, 3, 4, 5, 6, 7]
    for tag, series in expected.items():
        if is_a_layers(tag) and not layers:
            assert section + tag not in points
            continue
        found = sorted(points[section + tag])
        assert [step for step, _ in found] == [step for step, _ in series], tag
        assert dict(found) == pytest.approx(dict(series), nan_ok=True), tag


@pytest.fixture
def client(tmp_path):
    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
    yield mlflow.MlflowClient()
    mlflow.set_tracking_uri(None)


def mlflow_points(client, run_id):
    names = client.get_run(run_id).data.metrics
    return {name: [(one.step, one.value) for one in client.get_metric_history(run_id, name)] for name in names}


@pytest.mark.parametrize("layers", [False, True])
def test_mlflow_under_the_trainer(tmp_path, client, layers):
    run = train(tmp_path, "mlflow", layers)
    mlflow.flush_async_logging()
    (found,) = client.search_runs(["0"])
    points = mlflow_points(client, found.info.run_id)
    assert_holds_the_run(points, tmp_path, "internal_metrics/", layers)
    assert math.isnan(dict(points["internal_metrics/grad_norm/total"])[6])
    assert dict(points["grad_norm"]) == pytest.approx(data.logged(run, "grad_norm"), nan_ok=True)


def test_mlflow_under_lightning_beside_names_that_are_our_families(tmp_path, client):
    module, logger = Module(), MLFlowLogger(tracking_uri=client.tracking_uri)
    module.on_train_batch_end = lambda *_: module.log_dict({"grad_norm": 1.0, "tokens": 2.0})
    callback = LightningCallback(interval=3, strict=True)
    fit(tmp_path, callback, module=module, logger=logger, max_steps=7, log_every_n_steps=1)
    points = mlflow_points(client, logger.run_id)
    assert_holds_the_run(points, tmp_path, "internal_metrics/", layers=False)
    assert points["tokens"] == [(step, 2.0) for step in range(7)]


def test_mlflows_rules_for_names_and_batches(client):
    odd = ["step/pass@1", "step/pass#1", "step/reward", "step/reward/std", "step/..", "a/", f"a/{'é' * 300}"]
    tags = [*odd, f"a/{'é' * 301}", *(f"act_max/layers.{layer}" for layer in range(1100))]
    scalars, run_id = {tag: float(number) for number, tag in enumerate(tags)}, client.create_run("0").info.run_id
    sink = MlflowSink(client, run_id)
    sink.with_layers = True
    log(sink, [{"step": 3, "scalars": scalars, "vectors": {}, "alerts": []}])
    found = client.get_run(run_id).data.metrics
    assert sorted(found.values()) == list(scalars.values())
    assert (found["internal_metrics/step/pass_1"], found["internal_metrics/step/reward.std"]) == (0, 3)


def test_an_mlflow_callback_that_has_not_started_is_named(tmp_path, client):
    with pytest.warns(UserWarning, match="MLflowCallback gets none of the metrics.*after it"):
        data.trainer(tmp_path, InternalMetricsCallback(), MLflowCallback(), max_steps=1).train()
    mlflow.flush_async_logging()


def test_trackio_under_the_trainer(tmp_path):
    run, points = train(tmp_path, "trackio", project="test", run_name="a"), {}
    rows = SQLiteStorage.get_logs("test", "a")
    for row in rows:
        for name in row.keys() - {"timestamp"}:
            points.setdefault(name, []).append((row["train/global_step"], float(row[name])))
    assert_holds_the_run(points, tmp_path)
    assert dict(points["train/loss"]) == pytest.approx(data.logged(run, "loss"), nan_ok=True)
    assert sorted(row["step"] for row in rows if "train/loss" in row) == list(range(7))  # as without us
    assert all(row["step"] == row["train/global_step"] for row in rows if "step/tokens" in row)


def test_swanlab_under_the_trainer(tmp_path):
    # transformers' callback cannot start a run of this SwanLab by itself.
    swanlab.init(project="test", mode="offline", log_dir=str(tmp_path / "swanlog"))
    try:
        run = train(tmp_path, "swanlab")
    finally:
        swanlab.finish()
    reader, points = DataStoreReader(), {}
    reader.open(next(tmp_path.rglob("*.swanlab")))
    for record in map(Record.FromString, reader):
        if record.HasField("scalar"):
            points.setdefault(record.scalar.key, []).append((record.scalar.step, record.scalar.value.number))
    reader.close()
    assert_holds_the_run(points, tmp_path)
    assert dict(points["train/loss"]) == pytest.approx(data.logged(run, "loss"), nan_ok=True)
