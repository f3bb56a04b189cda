"""A small dense model in OLMo-core, on random tokens: `python olmo.py runs/olmo`."""

import sys

import torch
from olmo_core.data import DataCollator, TextDataLoaderBase
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.train_module import TransformerTrainModuleConfig

from internal_metrics.integrations.olmo_core import InternalMetricsCallback

ROWS, LENGTH, VOCABULARY = 4, 32, 128


class RandomTokens(TextDataLoaderBase):
    total_batches = 1000

    def get_mock_batch(self):
        return {"input_ids": torch.randint(1, VOCABULARY, (self.rank_batch_size // LENGTH, LENGTH))}

    def _iter_batches(self):
        return (self.get_mock_batch() for _ in range(self.total_batches))

    def reshuffle(self, epoch=None, **kwargs):
        self._epoch = epoch

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass


if __name__ == "__main__":
    model = TransformerConfig.llama_like(d_model=32, vocab_size=VOCABULARY, n_layers=2, n_heads=4)
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=2 * LENGTH, max_sequence_length=LENGTH, optim=AdamWConfig()
    )
    data = RandomTokens(collator=DataCollator(pad_token_id=0), work_dir=sys.argv[1], global_batch_size=ROWS * LENGTH)
    config = TrainerConfig(save_folder=sys.argv[1], max_duration=Duration.steps(5), no_checkpoints=True, no_evals=True)
    config.add_callback("internal_metrics", InternalMetricsCallback(interval=2))  # the one line
    config.build(module.build(model.build(init_device="meta")), data).fit()
