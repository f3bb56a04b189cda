"""One optimizer step under each engine. Each scenario gives the monitor's record; `alone` gives one process's."""

import functools
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import internal_metrics
from internal_metrics.sinks import JsonlSink
from tests.support import training_of

from ..engines import zero as deepspeed_cases
from ..readback import described
from ..support import build, checkpointed, padded

LENGTHS = [12, 3, 7, 10]
RATE = 0.5
# transformers 4 loops over its experts. A rank that leaves one unused breaks DDP and FSDP2, monitored or not.
MOE = "llama" if transformers.__version__.startswith("4.") else "qwen3_moe"


class Monitor(internal_metrics.Monitor):
    """On rank 0, its record also has the `model` of the run file's header."""

    def __init__(self, *args, **kwargs):
        self.folder = tempfile.TemporaryDirectory()
        super().__init__(*args, **kwargs, sinks=[JsonlSink(self.folder.name)])

    def latest(self):
        with self.folder as folder:
            is_main_rank = not dist.is_initialized() or dist.get_rank() == 0
            return super().latest() | ({"model": described(folder)["model"]} if is_main_rank else {})


def new_model(name=MOE, **overrides):
    # The embedding and the head are larger than the sample that `update_ratio` takes.
    return build(name, num_hidden_layers=2, vocab_size=1101, initializer_range=0.1, use_cache=False, **overrides)


def rows(part=0, parts=1):
    """A data-parallel rank's rows of the global batch, with unequal numbers of tokens."""
    return {key: value.chunk(parts)[part] for key, value in padded(LENGTHS).items() if key != "labels"}


def loss(logits, batch):
    """A sum over real tokens, so that it splits over ranks."""
    return (logits.logsumexp(-1) * batch["attention_mask"]).sum() / sum(LENGTHS)


def step(model, part=0, parts=1, micro_batches=2):
    optimizer = torch.optim.SGD(model.parameters(), RATE, foreach=False)
    with Monitor(model, optimizer=optimizer, preset="full", strict=True) as monitor, monitor.step():
        for index in range(micro_batches):
            batch = {key: value.chunk(micro_batches)[index] for key, value in rows(part, parts).items()}
            (loss(model(**batch).logits, batch) * parts).backward()
        optimizer.step()
        optimizer.zero_grad()
    return monitor.latest()


@functools.cache
def alone(name=MOE):
    return step(new_model(name))


def ddp(folder):
    return step(nn.parallel.DistributedDataParallel(checkpointed(new_model(), True)), dist.get_rank(), 2)


def fsdp1(folder, kind, offload=None):
    model = new_model()
    options = {"use_orig_params": kind == "orig", "device_id": torch.device("cpu")}
    options["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP if kind == "orig" else ShardingStrategy.FULL_SHARD
    options["cpu_offload"] = CPUOffload(offload_params=bool(offload))
    model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]), **options)
    with (  # offloading expects an accelerator
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, **_: tensor.clone()),
        mock.patch.object(torch.cpu.Stream, "synchronize", create=True),
    ):
        return step(model, dist.get_rank(), 2, 1 if offload else 2)  # offloaded gradients do not accumulate


def offload_devices(folder):
    """Where FSDP1 and FSDP2 are found to compute, without offload and with it."""
    cpu, mesh, models = torch.device("cpu"), init_device_mesh("cpu", (2,)), []
    for offload in (False, True):
        with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, **_: tensor.clone()):
            models.append(FullyShardedDataParallel(nn.Linear(2, 2), device_id=cpu, cpu_offload=CPUOffload(offload)))
        options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
        models.append(fully_shard(nn.Linear(2, 2), mesh=mesh, **options))
    return [training_of(model).compute_device() for model in models]


def _fully_shard(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(folder, compiled=None):
    model = new_model()
    for layer in model.model.layers if compiled else ():
        layer.compile(fullgraph=True, backend="aot_eager")
    return step(_fully_shard(checkpointed(model, False), init_device_mesh("cpu", (2,))), dist.get_rank(), 2)


def hsdp(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    return step(_fully_shard(new_model(), mesh), dist.get_rank(), 4, 1)


def _tensor_parallel(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def tensor(folder):
    return step(_tensor_parallel(new_model("llama"), init_device_mesh("cpu", (2,))))


def sequence(folder):
    """Tensor parallelism with a norm that each rank applies to half of the sequence."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model = _tensor_parallel(new_model("llama"), mesh)
    norm = parallelize_module(model.model.layers[0].post_attention_layernorm, mesh, SequenceParallel())
    split = lambda _, args: DTensor.from_local(args[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)])  # noqa: E731
    norm.register_forward_pre_hook(split, prepend=True)
    norm.register_forward_hook(lambda _, args, out: out.full_tensor())
    return step(model)


def fsdp2_tensor(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return step(
        _fully_shard(_tensor_parallel(new_model("llama"), mesh["tp"]), mesh["dp"]), mesh["dp"].get_local_rank(), 2
    )


def transformers_plan(folder, kind):
    """transformers' own tensor and expert parallelism."""
    config = getattr(pytest.importorskip("transformers.distributed"), "DistributedConfig", None)
    if not hasattr(config, "ep_size"):
        pytest.skip("this transformers has no DistributedConfig(ep_size=...)")
    if dist.get_rank() == 0:
        with mock.patch.object(dist, "is_initialized", return_value=False):
            new_model().save_pretrained(folder)
    dist.barrier()
    sizes = {"tp_size": 2} if kind == "tp" else {"fsdp_size": 2, "ep_size": 2}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config(**sizes)).train()
    # Its TP plan all-reduces the norms' accumulated gradients in each backward, so it cannot take two.
    return step(model, micro_batches=1) if kind == "tp" else step(model, dist.get_rank(), 2)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return _AllReduce.apply(gradient)


def _gather(tensor, dim):
    """Both ranks' tensors side by side, differentiably."""
    pair = [tensor, torch.zeros_like(tensor)]
    return _AllReduce.apply(torch.cat(pair[::-1] if dist.get_rank() else pair, dim))


def _finish_by_hand(model, monitor, backward, own=()):
    """Sum the replicated gradients after backward, as hand-written engines do."""
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    with monitor, monitor.step():
        backward()
        for parameter in model.parameters():
            if not any(parameter is other for other in own):
                dist.all_reduce(parameter.grad)
        monitor.read_gradients()
        optimizer.step()
    return monitor.latest()


def expert(folder):
    """Each rank has its own tokens and half of the experts, as plain tensors."""
    model, rank, own = new_model(), dist.get_rank(), []
    if MOE == "llama":
        pytest.skip("this transformers has lists of experts")

    def forward(experts, x, chosen, weights):
        x, chosen = _gather(x, 0), _gather(chosen, 0)
        gate, up = torch.einsum("nd,eid->nei", x, experts.gate_up_proj).chunk(2, -1)
        outputs = _gather(torch.einsum("nei,edi->ned", experts.act_fn(gate) * up, experts.down_proj), 1)
        home = outputs.gather(1, chosen[..., None].expand(-1, -1, x.shape[1])).chunk(2)[rank]
        return (home * weights[..., None]).sum(1)

    for layer in model.model.layers:
        experts = layer.mlp.experts
        for name, parameter in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(parameter.detach().chunk(2)[rank].clone()))
        experts.forward = functools.partial(forward, experts)
        own += experts.parameters()
    batch, mesh = rows(rank, 2), init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    monitor = Monitor(model, preset="full", strict=True, mesh=mesh)
    return _finish_by_hand(model, monitor, lambda: loss(model(**batch).logits, batch).backward(), own)


def context(folder):
    """Each rank has half of every sequence, and gathers the keys and values."""
    from transformers import AttentionInterface

    model, rank, whole = new_model(), dist.get_rank(), rows()
    visible = (torch.ones(12, 12).tril().bool() & whole["attention_mask"].bool()[:, None, None]).chunk(2, 2)[rank]

    def attend(module, q, k, v, attention_mask, scaling, **_):
        out = nn.functional.scaled_dot_product_attention(
            q, _gather(k, 2), _gather(v, 2), visible, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("gathered", attend)
    model.config._attn_implementation = "gathered"
    batch = {key: value.chunk(2, 1)[rank] for key, value in (whole | {"position_ids": torch.arange(12)[None]}).items()}
    monitor = Monitor(model, preset="full", strict=True, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("cp",)))
    return _finish_by_hand(model, monitor, lambda: loss(model(**batch).logits, batch).backward())


class Stage(nn.Module):
    """Half of the model, under the whole one's names."""

    def __init__(self, whole, first):
        super().__init__()
        self.model, self.config = nn.Module(), whole.config
        self.model.embed_tokens = whole.model.embed_tokens if first else None
        self.model.layers = nn.ModuleDict({str(1 - first): whole.model.layers[1 - first]})
        self.model.rotary_emb = whole.model.rotary_emb
        self.model.norm, self.lm_head = (None, None) if first else (whole.model.norm, whole.lm_head)

    def forward(self, x, attention_mask):
        x = self.model.embed_tokens(x) if self.model.embed_tokens else x
        mask = torch.ones(12, 12).tril().bool() & attention_mask.bool()[:, None, None]
        for layer in self.model.layers.values():
            x = layer(x, attention_mask=mask, position_embeddings=self.model.rotary_emb(x, torch.arange(12)[None]))
        return self.lm_head(self.model.norm(x)) if self.lm_head else x


def pipeline(folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    if torch.__version__ < "2.10":
        pytest.skip("this torch's pipelines do not start over gloo")
    parts = dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", (2, parts), mesh_dim_names=("pp", "dp"))
    stage_number, batch = mesh["pp"].get_local_rank(), rows(mesh["dp"].get_local_rank(), parts)
    model = Stage(new_model(), stage_number == 0)
    if parts > 1:
        for module in (*model.model.layers.values(), model):
            fully_shard(module, mesh=mesh["dp"])
    stage = PipelineStage(model, stage_number, 2, torch.device("cpu"), group=mesh.get_group("pp"))
    schedule = ScheduleGPipe(stage, 2, lambda logits, mask: 2 * parts * loss(logits, {"attention_mask": mask}))
    optimizer, mask = torch.optim.SGD(model.parameters(), RATE), batch["attention_mask"]
    with Monitor(model, preset="full", strict=True, mesh=mesh) as monitor, monitor.step():
        if stage_number == 0:
            schedule.step(batch["input_ids"], attention_mask=mask)
        else:
            schedule.step(attention_mask=mask, target=mask)
        optimizer.step()
    return monitor.latest()


def _deepspeed(model, stage, **config):
    return deepspeed_cases.initialize(model, torch.optim.SGD(model.parameters(), RATE), int(stage), **config)


def zero_case(folder, function, *options):
    return getattr(deepspeed_cases, function)(*options)


def zero(folder, stage):
    engine = _deepspeed(new_model(), stage, gradient_accumulation_steps=2)
    with Monitor(engine, preset="full", strict=True) as monitor, monitor.step():
        for index in range(2):
            batch = rows(2 * dist.get_rank() + index, 4)
            engine.backward(4 * loss(engine(**batch).logits, batch))
            engine.step()
    return monitor.latest()


def gpt2_blocks(folder, engine):
    """GPT-2 has no `nn.Linear` in its blocks, and these engines leave no parameter with two dimensions."""
    model = build("gpt2", num_hidden_layers=2)
    if engine == "zero":
        model = _deepspeed(model, "3")
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    with Monitor(model, strict=True) as monitor, monitor.step():
        model(**rows())
    return monitor.latest()["scalars"]


def autotp(folder, stage):
    """DeepSpeed's tensor parallelism. Its groups last for the process, and no engine without them can follow."""
    model, ranks = new_model("llama"), dist.get_world_size() // 2
    engine = _deepspeed(model, stage, tensor_parallel={"autotp_size": 2})
    with Monitor(engine, preset="full", strict=True) as monitor, monitor.step():
        batch = rows(dist.get_rank() // 2, ranks)
        engine.backward(ranks * loss(engine(**batch).logits, batch))
        engine.step()
    return monitor.latest()


def three_four(folder, engine):
    """A weight of [3, 4] with a gradient of [3, 4], one element on each rank, and clipping at 1."""
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[3.0, 4.0]])
    if engine == "dtensor":
        model.weight = nn.Parameter(distribute_tensor(model.weight.data, init_device_mesh("cpu", (2,)), [Shard(1)]))
    else:
        model = _deepspeed(model, "3", gradient_clipping=1.0)
    with Monitor(model, strict=True) as monitor, monitor.step():
        if engine != "dtensor":
            model.backward(model(torch.tensor([[3.0, 4.0]])).sum())
            model.step()
    return monitor.latest()["scalars"]
