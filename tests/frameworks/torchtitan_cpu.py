"""Import this first to run torchtitan's Trainer on a CPU, on random tokens.

What stands in for a GPU: its memory statistics, uncompiled FlexAttention, and sums where NCCL would premultiply.
"""

import dataclasses
import types

import torch
from torch.nn.attention import flex_attention

torch._utils._get_available_device_type = lambda: "cpu"
torch.cpu.get_device_name = lambda *_: "cpu"
torch.cpu.get_device_properties = lambda *_: types.SimpleNamespace(total_memory=1 << 32)
torch.cpu.memory_stats = lambda *_: {}
torch.cpu.empty_cache = torch.cpu.reset_peak_memory_stats = lambda *_: None
flex_attention._validate_device = lambda *_: None

from torchtitan.tools import utils  # noqa: E402

utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda _: 1e12

from torchtitan import trainer as titan  # noqa: E402
from torchtitan.components.dataloader import BaseDataLoader  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.models.common import attention  # noqa: E402

attention.FlexAttention._compiled_flex_attn = flex_attention.flex_attention
attention._compiled_create_block_mask = flex_attention.create_block_mask
titan.dist_utils.set_pg_timeouts = lambda **_: None
titan.time = types.SimpleNamespace(**vars(titan.time) | {"sleep": lambda _: None})  # it waits two seconds at the end
ROWS, LENGTH = 2, 16


class RandomTokens(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        batches: int = 1000

    def __init__(self, config, *, dp_rank, local_batch_size, **_):
        self.batches, self.rows, self.seed = config.batches, local_batch_size, dp_rank

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed)
        for ids in torch.randint(1000, (self.batches, self.rows, LENGTH + 1), generator=generator):
            positions = torch.arange(LENGTH).repeat(self.rows, 1)
            yield {"input": ids[:, :-1].clone(), "positions": positions}, ids[:, 1:].clone()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, *_, **__):
        pass

    encode = decode = get_vocab_size = None


def _build(trainer, config, _init=titan.Trainer.__init__):
    if not isinstance(config.dataloader, RandomTokens.Config):
        config.dataloader = RandomTokens.Config()
    config.tokenizer, config.model_spec.state_dict_adapter = NoTokenizer.Config(), None
    config.parallelism.spmd_backend = "partial_dtensor"  # its default needs a later torch
    config.training.local_batch_size, config.training.seq_len = ROWS, LENGTH
    _init(trainer, config)
    for module in (module for part in trainer.model_parts for module in part.modules()):
        if hasattr(module, "set_force_sum_reduction_for_comms"):
            module.set_force_sum_reduction_for_comms(True)
    if trainer.parallel_dims.pp_enabled:
        _take_micro_batches(trainer.pp_schedule)


def _take_micro_batches(schedule):
    """torchtitan hands over micro-batches, which only a later torch's schedules take."""
    whole_step = schedule.step

    def step(*, arg_mbs, kwarg_mbs, target_mbs, **rest):
        schedule._split_inputs = lambda *_: (arg_mbs or [() for _ in kwarg_mbs], kwarg_mbs)
        return whole_step(target=torch.cat(target_mbs) if target_mbs else None, **rest)

    schedule.step = step


titan.Trainer.__init__ = _build
