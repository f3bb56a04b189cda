"""FlexAttention. Its score and mask functions exist only while Dynamo traces it, so all of this is traced."""

import math
from typing import Any

import torch
from torch import Tensor

from ....compat import flex_masks
from ....compat.dynamo import flex_modifiers
from .. import softmax
from ..readings import KnownRows, MaterializedScores, NotReadable, Readable
from .base import Backend, Call


class Flex(Backend):
    """The operator gives the largest score itself, and the entropy as the LSE of other scores."""

    def matches(self, name: str) -> bool:
        return name == "higher_order::flex_attention"

    def note(self, call: Call, result: Any, spy: None) -> Readable | None:
        if not torch.compiler.is_dynamo_compiling():  # this is the traced graph itself, running
            return None
        operator, args, wanted = call.func, call.args, call.wanted
        q, k = args[0].detach(), args[1].detach()
        score_mod, block_mask, scale, options = args[3:7]
        output, dim = result[0], q.shape[-1]
        if options.get("BACKEND") == "FLASH":
            return NotReadable("FlexAttention's FLASH backend is not supported")
        with torch.no_grad():
            if softmax.prefers_tiles(q):  # compiled for a CPU, it cannot return an LSE
                keys = k.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1)
                scores = flex_modifiers(score_mod, block_mask[-1], q.float() @ keys.mT * scale)
                return MaterializedScores(scores, output, dim, output.shape[-1])
            v, lse, largest, entropy = args[2].detach(), result[1], None, None
            again = {**options, "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": wanted.max_logits}
            if wanted.max_logits or not options["OUTPUT_LOGSUMEXP"]:
                _, lse, largest = operator(q, k, v, score_mod, block_mask, scale, again)
                largest = largest * math.log(2) if wanted.max_logits else None
            lse = lse.detach() * math.log(2)  # the operator works in base 2
            if wanted.entropy:
                # H = Σ p · gap with gap = LSE − score, which is the normaliser of the scores log(gap) − gap.
                def surprise(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                    gap = (lse[b, h, i] - score_mod(score, b, h, i, j)).clamp(1e-30, 1e4)
                    return gap.log() - gap

                entropy = operator(q, k, v, surprise, block_mask, scale, {**again, "OUTPUT_MAX": False})[1].exp2()
            near = flex_masks.neighbours(score_mod, block_mask, q) if q.shape[2] == k.shape[2] else None
        return KnownRows(output, lse, largest, entropy, k.shape[2], dim, flex_masks.most_keys(block_mask), near)
