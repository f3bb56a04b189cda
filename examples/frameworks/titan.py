"""In place of `torchtitan.train`, with its arguments:

torchrun --nproc-per-node 2 titan.py --module llama3 --config llama3_debugmodel --training.disable_cuda_graphs
"""

from torchtitan.config import ConfigManager
from torchtitan.tools.logging import init_logger

from internal_metrics.integrations.torchtitan import attach

init_logger()
trainer = ConfigManager().parse_args().build()
attach(trainer, interval=5)  # the one line
try:
    trainer.train()
finally:
    trainer.close()
