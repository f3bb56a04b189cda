import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from internal_metrics.sinks import JsonlSink, load_run, worker
from internal_metrics.sinks.group import SinkGroup

from .records import record


class Keeper:
    def __init__(self):
        self.records, self.closed, self.threads = [], 0, set()

    def write(self, record):
        self.records.append(record)
        self.threads.add(threading.current_thread())

    def close(self):
        self.closed += 1


class Failing(Keeper):
    def write(self, record):
        super().write(record)
        record["scalars"].clear()
        if record["step"] == 3:
            raise RuntimeError("no route")


class Hanging(Keeper):
    def __init__(self):
        super().__init__()
        self.entered, self.release = threading.Event(), threading.Event()

    def write(self, record):
        self.entered.set()
        self.release.wait()
        super().write(record)


def feed(group, records):
    for one in records:
        group.write(one)
    group.flush()


def test_records_arrive_in_order_off_the_calling_thread():
    sink = Keeper()
    group = SinkGroup([sink, sink], strict=True)
    feed(group, map(record, range(50)))
    assert sink.records == [record(step) for step in range(50)]
    assert threading.current_thread() not in sink.threads
    group.close()
    group.close()
    assert (sink.closed, group.describe()) == (1, "Keeper")
    (thread,) = sink.threads
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("sinks", "message"),
    [(["runs/a"], "is not a sink"), ([JsonlSink], "Pass an instance"), (Keeper(), "takes a list"), ("a", "a list")],
)
def test_what_is_no_sink_is_refused(sinks, message):
    with pytest.raises(TypeError, match=message):
        SinkGroup(sinks, strict=False)


def test_a_failing_sink_warns_once_and_costs_the_others_nothing(caplog, recwarn):
    failing, healthy = Failing(), Keeper()
    group = SinkGroup([failing, healthy], strict=False)
    feed(group, map(record, range(1, 11)))
    group.raise_pending()
    group.close()
    (warning,) = recwarn
    assert str(warning.message).startswith("internal-metrics: Failing failed (RuntimeError: no route)")
    assert "8 of 10 records were dropped" in caplog.text
    assert (len(failing.records), failing.closed) == (3, 1)
    assert healthy.records == [record(step) for step in range(1, 11)]


def test_strict_raises_on_the_calling_thread():
    group = SinkGroup([Failing()], strict=True)
    feed(group, [record(3)])
    with pytest.raises(RuntimeError, match="no route"):
        group.raise_pending()
    group.close()


@pytest.mark.parametrize(("limit", "size"), [("MAX_RECORDS", 5), ("MAX_VALUES", 5 * 11)])
def test_a_stuck_sink_holds_a_bounded_queue_and_keeps_alerts(monkeypatch, caplog, recwarn, limit, size):
    monkeypatch.setattr(worker, limit, size)
    stuck = Hanging()
    group = SinkGroup([stuck], strict=False)
    group.write(record(1))
    stuck.entered.wait()
    for step in range(2, 101):
        group.write(record(step, alert="look" if step == 7 else None))
    assert not group.flush(timeout=0.01)
    stuck.release.set()
    group.close()
    assert [one["step"] for one in stuck.records] == [1, 7, 97, 98, 99, 100]
    assert ["not keeping up" in str(warning.message) for warning in recwarn] == [True]
    assert "94 of 100 records were dropped" in caplog.text


class Counting(Keeper):
    def write(self, record):
        time.sleep(0.01)
        super().write(record)

    def state_dict(self):
        return {"rows": len(self.records)}

    def resume(self, step, state):
        self.records.append((step, state))


def test_a_users_sink_is_saved_after_its_queued_records_and_resumed_before_new_ones():
    group = SinkGroup([Counting(), Keeper(), Counting()], strict=True)
    for step in range(1, 6):
        group.write(record(step))
    state = group.state_dict()
    group.close()
    assert state == {"Counting": {"rows": 5}, "Counting 2": {"rows": 5}}
    sinks = [Counting(), Counting(), Counting()]
    group = SinkGroup(sinks, strict=True)
    group.resume(5, state)
    group.write(record(6))
    group.close()
    assert [sink.records for sink in sinks] == [[(5, saved), record(6)] for saved in ({"rows": 5}, {"rows": 5}, None)]


@pytest.mark.parametrize(
    ("state_dict", "strict", "message"),
    [
        (lambda: {"path": Path()}, False, "is not JSON"),
        (lambda: {"path": Path()}, True, "is not JSON"),
        (lambda: 1 / 0, False, "failed (ZeroDivisionError"),
    ],
)
def test_a_bad_state_warns_once_and_the_checkpoint_goes_on(recwarn, state_dict, strict, message):
    bad = Counting()
    bad.state_dict = state_dict
    group = SinkGroup([bad, Counting()], strict=strict)
    assert json.dumps(group.state_dict()) == json.dumps(group.state_dict()) == '{"Counting 2": {"rows": 0}}'
    feed(group, [record(1)])
    group.close()
    (warning,) = recwarn
    assert f"Counting.state_dict() {message}" in str(warning.message)
    assert bad.records == [record(1)]


def test_a_sink_that_cannot_resume_is_disabled_alone():
    bad, healthy = Counting(), Counting()
    bad.resume = lambda step, state: state["rows"]
    group = SinkGroup([bad, healthy], strict=False)
    with pytest.warns(UserWarning, match=r"Counting failed \(TypeError.* is disabled"):
        group.resume(5, None)
    group.write(record(6))
    group.close()
    assert (bad.records, healthy.records) == ([], [(5, None), record(6)])


def run_script(script, folder):
    prelude = (
        "import atexit, sys\n"
        "from internal_metrics.sinks import JsonlSink, worker\n"
        "from internal_metrics.sinks.group import SinkGroup\n"
        "from tests.sinks.records import record\n"
    )
    command = [sys.executable, "-c", prelude + script, folder]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


def test_the_process_exits_though_a_sink_hangs(tmp_path):
    script = """
import threading
class Hanging:
    def write(self, record): threading.Event().wait()
    def close(self): pass
worker.STALL_SECONDS = 2
group = SinkGroup([Hanging(), JsonlSink(sys.argv[1])], strict=False)
atexit.register(group.close)
for step in range(1, 21): group.write(record(step))
"""
    result = run_script(script, tmp_path)
    assert result.returncode == 0
    assert "Hanging did not finish in time: 20 of 20 records were dropped" in result.stderr
    assert len(load_run(tmp_path)) == 20


def test_a_sink_with_load_state_dict_is_resumed_and_one_with_neither_is_named():
    class Saved(Keeper):
        def state_dict(self):
            return 7

    class Loaded(Saved):
        def load_state_dict(self, state):
            self.records.append(state)

    sinks = [Loaded(), Saved()]
    group = SinkGroup(sinks, strict=True)
    with pytest.warns(UserWarning, match="Saved is not resumed"):
        group.resume(5, group.state_dict())
    group.resume(5, None)
    group.close()
    assert sinks[0].records == [7]
