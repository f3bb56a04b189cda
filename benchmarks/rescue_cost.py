"""What `rescue=True` adds while it takes no action. A round has one copy of the weights and the optimizer's state."""

import argparse
import contextlib

import torch
from pairs import compare
from workloads import Training, dense, monitored, reference

QWEN3_06B = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN3_06B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--gpu", action="store_true", help="Qwen3-0.6B's sizes in bfloat16, for the reference workload")
    options = parser.parse_args()
    device, steps = ("cuda", 13) if options.gpu else ("cpu", 10)

    def training() -> Training:
        if options.gpu:
            return Training(dense(**QWEN3_06B), (2, 4096), device=device, dtype=torch.bfloat16)
        return Training(reference())

    with contextlib.ExitStack() as stack:

        def round_of(**settings):
            step = monitored(stack, training(), "standard", steps, **settings)
            return lambda: ([step() for _ in range(steps)], torch.get_device_module(device).synchronize())

        candidates = {"monitored": round_of(), "again (control)": round_of(), "rescue": round_of(rescue=True)}
        for name, ratio in compare(candidates, options.rounds).items():
            print(f"{name:20}{ratio}  {ratio.seconds / steps:.3f} s a step")


if __name__ == "__main__":
    main()
