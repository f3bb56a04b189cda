"""Memory on every step, and `memory_growth`."""

import mmap
import random
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from internal_metrics import Monitor, memory
from internal_metrics.checks import memory_growth as check
from internal_metrics.checks.memory_growth import Level, MemoryLevels
from internal_metrics.core import crash
from internal_metrics.sinks import JsonlSink
from internal_metrics.steps import Step
from tests.support import ListSink

from .test_every_step import judge

pytestmark = pytest.mark.filterwarnings("ignore:internal-metrics. found no attention")
MB, GB = 2**20, 2**30


def alerts(used, count=1000, batch=lambda step: 100, graphs=lambda step: 0, **options):
    noise, steps = random.Random(0), [Step(number) for number in range(1, count + 1)]
    for step in steps:
        level = 2 * GB + used(step.number) + noise.uniform(0, 20 * MB)
        levels = {"device": Level(level, 16 * GB - level, 3)}
        step.add_fact(MemoryLevels(levels, graphs(step.number), batch(step.number)))
    return judge(steps, **options)[0]


@pytest.mark.parametrize("resuming", [False, True])
def test_a_leak_gives_the_step_at_which_memory_runs_out(resuming):
    (alert,) = alerts(lambda step: 2 * MB * step, resuming=resuming)
    assert (alert["kind"], alert["rank"], alert["step"]) == ("memory_growth", 3, 192)
    step = int(alert["message"].partition("near step ")[2].partition(".")[0].replace(",", ""))
    assert step == pytest.approx(14 * GB / (2 * MB), rel=0.05)


@pytest.mark.parametrize(
    ("used", "count", "by_step"),
    [
        (lambda step: 150 * MB * step, 90, 32),
        (lambda step: 4 * MB * max(0, step - 600), 1000, 850),
        (lambda step: 256 * MB * (step // 500), 10_000, 7000),
    ],
    ids=["fast", "late", "in stairs"],
)
def test_other_leaks(used, count, by_step):
    assert alerts(used, count)[0]["step"] <= by_step


@pytest.mark.parametrize(
    "options",
    [
        {"used": lambda step: 0},
        {"used": lambda step: 8 * MB * min(step, 120)},
        {"used": lambda step: 2 * GB * (1 - 0.99**step)},
        {"used": lambda step: 3 * GB * (step > 300)},
        {"used": lambda step: 10 * MB * (step % 100)},
        {"used": lambda step: 4 * MB * step, "batch": lambda step: 100 + step},
        {"used": lambda step: 4 * MB * step, "batch": lambda step: 5000 + step},
    ],
    ids=[
        "flat",
        "a cache",
        "a cache that slows",
        "a second phase",
        "a buffer that is emptied",
        "longer rows",
        "slowly longer",
    ],
)
def test_what_is_no_leak(options):
    assert not alerts(**options)


@pytest.mark.parametrize("kept", ["loss", "output", "detached"])
def test_graphs_that_are_kept_alive(monkeypatch, kept):
    model, held = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    monkeypatch.setattr(check, "host_memory", lambda: (GB + len(held) * MB // 4,) * 2)
    monkeypatch.setattr(check, "host_room", lambda: 100 * GB)
    with Monitor(
        model, sinks=[sink := ListSink()], mute=["slowdown", "data_stall"], checks=True, alerts=False
    ) as monitor:
        for _ in range(100):
            with monitor.step():
                loss = (output := model(torch.randn(2, 4))).square().mean()
                (loss / 1).backward()
                model.zero_grad()
            held.append({"loss": loss, "output": output, "detached": loss.detach()}[kept])
    found = [alert["message"] for record in sink.records for alert in record["alerts"]]
    assert ["earlier steps are still alive" in text and "detach" in text for text in found] == [True] * (
        kept != "detached"
    )


def test_the_hosts_resident_size_is_in_the_history():
    model = nn.Linear(4, 4)
    with Monitor(model, interval=2) as monitor:
        for size in (1, 1, 1, 200 * MB):
            with monitor.step():
                held = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8).fill_(1)  # malloc may reuse pages
                model(torch.ones(1, 4)).sum().backward()
                resident = psutil.Process().memory_info().rss
    before, after = monitor.latest()["history"]["memory/host"]
    assert after == pytest.approx(resident, abs=20 * MB)
    assert after - before > 0.5 * held.numel()


@pytest.fixture
def accelerator(monkeypatch):
    """Answers as `torch.cuda` does, for tensors on the CPU. It has no function that resets a peak."""
    counts = {
        "allocated_bytes": {"all": {"current": 3 * GB, "peak": 7 * GB}},
        "reserved_bytes": {"all": {"current": 9 * GB}},
    }
    backend = SimpleNamespace(
        memory_stats_as_nested_dict=lambda device: counts,
        get_device_properties=lambda device: SimpleNamespace(total_memory=10 * GB),
    )
    monkeypatch.setattr(memory, "torch", SimpleNamespace(cpu=backend))
    assert crash.device_memory is memory.device_memory


def test_a_devices_counts_and_what_held_its_memory(accelerator, tmp_path, cli):
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with pytest.raises(torch.OutOfMemoryError), Monitor(model, sinks=[JsonlSink(tmp_path)]) as monitor:  # noqa: PT012
        for rows in (2, 2, 2):
            with monitor.step():
                model(torch.ones(rows, 512)).mean().backward()
                optimizer.step()
        with monitor.step():
            model(torch.ones(2, 512))
            raise torch.OutOfMemoryError("CUDA out of memory")
    history = monitor.latest()["history"]
    assert [history[f"memory/{name}"] for name in ("allocated", "reserved", "peak")] == [[3 * GB], [9 * GB], [7 * GB]]
    verdict = cli("summary", tmp_path, "--json").json["verdict"]
    assert "Of 3 GiB in use on cpu, weights held 2 MiB, gradients 2 MiB, optimizer state 2 MiB, and the rest" in verdict
    assert "Another 6 GiB was reserved but free" in verdict
    assert "usual shape [2, 512]" in verdict


@pytest.mark.gpu
def test_on_a_gpu_the_counts_are_torchs_and_the_peak_stays():
    model = nn.Linear(512, 512).cuda()
    torch.empty(256 * MB, dtype=torch.uint8, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    with Monitor(model) as monitor, monitor.step():
        model(torch.ones(4, 512, device="cuda")).sum().backward()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    history = monitor.latest()["history"]
    assert history["memory/peak"] == [peak] == [torch.cuda.max_memory_allocated()]
    assert history["memory/allocated"] == [pytest.approx(allocated, abs=4 * MB)]
    assert history["memory/reserved"] == [pytest.approx(reserved, abs=32 * MB)]
