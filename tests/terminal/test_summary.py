import io
import math
import sys

import pytest

from internal_metrics.catalog import Family
from internal_metrics.terminal.curve import BLOCKS, Curve, Point, draw

from .files import RELEASED, append, finding, header, history, run, sample


def curve_line(done, name):
    return next(line for line in done.out.splitlines() if line.startswith(f"{name} "))


def test_a_healthy_run_with_a_note(cli, tmp_path):
    lines = [history(1, loss=[8.0, 7, 6, 5, 4, 3, 2, 1]), sample(1, {"act_max/a": 2, "act_max/b": 1})]
    lines += [sample(5, {"act_max/a": 1, "act_max/b": 9}, notes=[finding("loss_spike", 3, row=5)])]
    done = cli("summary", run(tmp_path / "a.jsonl", *lines))
    assert done.status == 0
    assert "No alerts up to step 8. Notes (1) loss_spike at step 3: row 5" in done.text
    assert curve_line(done, "loss") == "loss            █▇▆▅▄▃▂▁ 8 to 1"
    assert curve_line(done, "act_max") == "act_max         ▁▁▁▁█    2 to 9"
    assert "highest 9 at step 5 in b" in done.text


def test_a_flood_of_one_kind_hides_no_other_and_all_are_counted(cli, tmp_path):
    lines = [sample(step, alerts=[finding("recompile", step)]) for step in range(1, 151)]
    file = run(tmp_path / "a.jsonl", *lines, sample(900, alerts=[finding("nonfinite", 900, "Gone.", value=math.nan)]))
    done, result = cli("summary", file), cli("summary", file, "--json")
    assert done.status == result.status == 1
    assert all(words in done.text for words in ("since step 900: nonfinite", "Alerts (151)", "Gone. and 143 more"))
    assert result.json["alert_counts"] == {"recompile": 150, "nonfinite": 1}
    assert result.json["worst"]["value"] == "NaN"


def test_a_run_that_died_without_an_alert_fails_and_a_resume_from_before_clears_it(cli, tmp_path):
    file = run(tmp_path / "a.jsonl", history(1, loss=[2.0, 1.0, math.nan, math.nan]), sample(1), sample(4))
    done = cli("summary", file)
    assert done.status == 1
    assert curve_line(done, "loss") == "loss            █▁!! 2 to NaN"
    assert "first NaN at step 3" in done.text
    assert cli("summary", append(file, header(2))).status == 0


def test_an_alerts_family_leads_with_its_own_worse_end(cli, tmp_path):
    own = header(prefix="p/", own=[Family("rank", "", worse="low")])
    alerts = [finding("low_rank", 1, evidence="rank")]
    tags = {"act_max/a": 1, "rank/a": 5, "rank/b": 2, "grad_norm/total": 9, "grad_norm/a": 3}
    file = append(tmp_path / "a.jsonl", own, sample(1, tags, alerts, prefix="p/"))
    curves = cli("summary", file, "--json").json["curves"]
    worst = [(name, curve["worst"]["value"], curve["worst"]["layer"]) for name, curve in curves.items()]
    assert worst == [("rank", 2, "b"), ("grad_norm", 9, None), ("act_max", 1, "a")]


def test_a_released_file(cli):
    done = cli("summary", RELEASED / "resumed")
    assert done.status == 1
    assert "since step 6: attn_logit_growth in layers.0.attn, head 0" in done.text


def test_a_run_without_a_record_says_so(cli, tmp_path):
    done = cli("summary", run(tmp_path / "a.jsonl"))
    assert done.status == 0
    assert "No record yet" in done.text
    assert cli("summary", tmp_path, "--json").json["status"] == "empty"


@pytest.mark.parametrize(("encoding", "drawn"), [("utf-8", "█▁"), ("ascii", "#_"), ("latin-1", "#_")])
def test_any_encoding_and_a_narrow_terminal(cli, tmp_path, monkeypatch, encoding, drawn):
    lines = history(1, loss=[2.0] * 50 + [1.0] * 50), sample(100, alerts=[finding("mine", 1, "Δ is 3× 大 " * 20)])
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    assert cli("summary", run(tmp_path / "a.jsonl", *lines)).status == 1
    text = stream.buffer.getvalue().decode(encoding)
    assert drawn[0] * 17 + drawn[1] * 17 in text
    assert max(map(len, text.splitlines())) <= 50


def test_a_long_curve_keeps_its_mean_its_spike_and_its_nan_in_place():
    curve = Curve()
    for step in range(1, 20_001):
        curve.add(Point(step, {5250: 50.0, 15_250: math.nan}.get(step, 2.0 + 2 * (step % 2))))
    means = curve.columns(1, 20_000, 40, mean=True)
    assert [point.value for point in means[:10]] == pytest.approx([3.0] * 10)
    assert draw(curve.columns(1, 20_000, 40, mean=False), BLOCKS) == "▁" * 10 + "█" + "▁" * 19 + "!" + "▁" * 9
    assert curve.worst.step == 15_250
    curve.forget_after(15_249)
    assert curve.worst == Point(5250, 50.0)
    assert 15_249 - 20_000 / 256 < curve.last.step <= 15_249
