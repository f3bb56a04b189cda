"""`pytest -m gpu`: the engines on one real GPU. They share one subprocess, which has a process group of one rank."""

import contextlib
import copy
import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from internal_metrics import Monitor

from ..gpu import DEVICE, never_waiting
from ..reference import mismatches
from ..toys import Nano, tokens
from . import zero

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("engines on a GPU")]
CASES = ["mfu", "ddp", "scaler", "fsdp2", "fsdp1", "replay"]
CASES += [f"deepspeed-{case}" for case in ("2-bf16", "2-fp16", "3-bf16", "3-fp16", "2-bf16-offload", "3-bf16-offload")]
CASES += ["deepspeed-0-fp16", "deepspeed-2-autocast16"]


class Model(Nano):
    def forward(self, idx):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1], device=idx.device))
        for block in self.transformer.h:
            x = block(x)
        return self.lm_head(x)


def loss_of(model, batch):
    return model(batch).float().square().mean()


def model_and_reference():
    """The model on the CPU, a batch on the device, and float64 values of their step."""
    model, batch = Model(), tokens()
    exact = copy.deepcopy(model).double()
    exact(batch).square().mean().backward()
    block = list(exact.transformer.h[1].parameters())
    expected = {
        "grad_norm/total": torch.cat([p.grad.flatten() for p in exact.parameters() if p.grad is not None]).norm(),
        "weight_rms/transformer.h.1": torch.cat([p.flatten() for p in block]).square().mean().sqrt(),
    }
    return model, batch.to(DEVICE), {tag: value.item() for tag, value in expected.items()}


def train(model, batch, expected, scaler=None):
    """Two sampled steps and one between them. The weights stay as they are."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Monitor(model, optimizer=optimizer, scaler=scaler, preset="full", interval=3, strict=True) as monitor:
        with never_waiting():
            for _ in range(3):
                with monitor.step():
                    loss = loss_of(model, batch)
                    (scaler.scale(loss) if scaler else loss).backward()
                    if scaler:
                        scaler.step(optimizer)
                        scaler.update()
                    else:
                        optimizer.step()
                    optimizer.zero_grad()
        assert monitor._run.parts.collector.context.stats.device == DEVICE
    assert monitor.latest()["step"] == 3
    assert not mismatches(monitor.latest(), expected, 2e-3), mismatches(monitor.latest(), expected, 2e-3)
    return monitor


def mfu():
    model, batch, expected = model_and_reference()
    monitor = train(model.to(DEVICE), batch, expected)
    if reason := monitor.coverage()["throughput/mfu"]:
        assert "H100" not in reason
        pytest.skip(reason)
    assert 0 < monitor.latest()["scalars"]["throughput/mfu"] < 1


def ddp():
    model, batch, expected = model_and_reference()
    train(nn.parallel.DistributedDataParallel(model.to(DEVICE)), batch, expected)


def scaler():
    model, batch, expected = model_and_reference()
    train(model.to(DEVICE), batch, expected, torch.amp.GradScaler(DEVICE.type))


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    (model, batch, expected), mesh = model_and_reference(), init_device_mesh(DEVICE.type, (1,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda"))
    train(model, batch, expected)
    assert all(parameter.is_cpu for parameter in model.parameters())


def fsdp1():
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model, batch, expected = model_and_reference()
    options = {"auto_wrap_policy": ModuleWrapPolicy([type(model.transformer.h[0])]), "device_id": DEVICE}
    model = FullyShardedDataParallel(model, cpu_offload=CPUOffload(offload_params=True), **options)
    train(model, batch, expected)
    assert all(parameter.is_cpu for parameter in model.parameters())


def replay():
    model, x = nn.Linear(2, 1, bias=False, device=DEVICE), torch.tensor([[3.0, 4.0]], device=DEVICE)
    optimizer, graph, stream = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(x).sum().backward()
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with Monitor(model, optimizer=optimizer, strict=True) as monitor:
        with torch.cuda.graph(graph):
            model(x).sum().backward()
        with monitor.step():
            graph.replay()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            training = monitor._run.parts.collector.context.training
            assert (training.replayed_graph, training.optimizer_stepped) == (True, True)
    assert monitor.latest()["scalars"]["grad_norm/total"] == pytest.approx(5)


def deepspeed(*case):
    engine = zero.new_engine(*case)
    with Monitor(engine, interval=1, strict=True) as monitor, never_waiting():
        for _ in range(2):
            with monitor.step():
                zero.train_step(engine)
    assert monitor._run.parts.collector.context.stats.device == DEVICE
    assert not mismatches(monitor.latest(), zero.reference(1), 1e-4), (monitor.latest(), zero.reference(1))
    assert not monitor.latest()["alerts"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    env = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    env |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    with (folder / "log").open("w") as log, contextlib.suppress(subprocess.TimeoutExpired):
        command = [sys.executable, "-m", __name__, str(folder)]
        subprocess.run(command, env=env, cwd=Path(__file__).parents[2], stdout=log, stderr=log, timeout=120)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_engine(outcomes, case):
    assert (outcomes / case).exists(), (outcomes / "log").read_text()[-3000:]
    outcome, text = pickle.loads((outcomes / case).read_bytes())
    if outcome == "skipped":
        pytest.skip(text)
    assert outcome == "passed", text


if __name__ == "__main__":
    results = Path(sys.argv[1])
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    backend = "cuda:nccl,cpu:gloo" if DEVICE.type == "cuda" else "gloo"  # as accelerate chooses for offload
    dist.init_process_group(backend, init_method=(results / "store").as_uri(), rank=0, world_size=1)
    for name in CASES:
        function, *arguments = name.split("-")
        try:
            result = "passed", globals()[function](*arguments)
        except pytest.skip.Exception as skip:
            result = "skipped", str(skip)
        except Exception:
            result = "failed", traceback.format_exc()
        (results / name).write_bytes(pickle.dumps(result))
    os._exit(0)
