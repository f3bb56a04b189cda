"""Text, one character to a token, and pictures. Nothing is downloaded."""

import functools
import random
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor

from internal_metrics.demo.toy import python_manual

VOCAB, PAD, EOS = 128, 0, 2
ROWS, LENGTH = 8, 32

Batch = dict[str, Any]


@functools.cache
def text() -> str:
    return python_manual().encode("ascii", "ignore").decode()


@functools.cache
def _tokens() -> Tensor:
    return torch.tensor(list(text().encode()))


def tokenizer() -> Any:
    names = {PAD: "<pad>", EOS: "<eos>"}
    vocabulary = {names.get(number, chr(number)): number for number in range(VOCAB)}
    characters = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    characters.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    characters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<eos>")


def phrases(seed: int, count: int, shortest: int = 10, longest: int = 32) -> list[str]:
    """Pieces of the text, of varying lengths, that begin with a word."""
    draw = random.Random(seed)
    starts = [text().index(" ", draw.randrange(len(text()) - 200)) + 1 for _ in range(count)]
    return [text()[start : start + draw.randint(shortest, longest)] for start in starts]


class Stream:
    """Seeded batches."""

    def __init__(self, seed: int) -> None:
        self.random = torch.Generator().manual_seed(seed)

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.random)

    def text(self, rows: int = ROWS, length: int = LENGTH) -> Batch:
        windows = _tokens().unfold(0, length, 1)
        tokens = windows[self.integers(len(windows), rows)]
        return {"input_ids": tokens, "labels": tokens.clone()}

    def packed(self) -> Batch:
        """Three documents to a row. Only the positions say where each begins."""
        tokens, positions = [], []
        for first, second in (6 + self.integers(7, ROWS, 2)).tolist():
            lengths = first, second, LENGTH - first - second
            tokens.append(torch.cat([self.text(1, length)["input_ids"][0] for length in lengths]))
            positions.append(torch.cat([torch.arange(length) for length in lengths]))
        tokens, positions = torch.stack(tokens), torch.stack(positions)
        return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}

    def pictures(self, rows: int) -> Batch:
        """Noisy stripes of 16 × 16 pixels. The label is one of four directions."""
        labels = self.integers(4, rows)
        angle, axis = labels[:, None, None] * torch.pi / 4, torch.arange(16.0)
        phase = 2 * torch.pi * torch.rand(rows, 1, 1, generator=self.random)
        stripes = torch.sin(angle.cos() * axis + angle.sin() * axis[:, None] + phase)
        noise = torch.randn(rows, 3, 16, 16, generator=self.random)
        return {"pixel_values": stripes[:, None] + noise, "labels": labels}


def examples(batch: Batch) -> list[Batch]:
    """A batch's rows, as a data set for a Trainer."""
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
