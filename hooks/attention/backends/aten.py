"""torch's efficient and cuDNN kernels, where a model or xformers calls them without SDPA."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels import KernelCall
from ..softmax import document_of


class SdpaKernelCall(KernelCall):
    """The flash, efficient and cuDNN kernels that SDPA picks from, and the CPU's."""

    pattern = r"aten::_scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?"
    heads_first = True

    @property
    def from_end(self) -> bool:
        # SDPA gives flash-attn's kernel a causal call of unequal lengths only for `causal_lower_right`.
        return self.name.endswith("flash_attention")


class EfficientCall(KernelCall):
    """Tensors are [batch, length, heads, dim], with a batch of 1 for packed documents."""

    pattern = "aten::_efficient_attention_forward"
    beyond_scores: ClassVar[tuple[str, ...]] = ("seqlen_k",)

    @property
    def window(self) -> tuple[int | None, int | None]:
        size = self.get("window_size")  # counts the query's own key
        return size - 1 if size else None, 0 if self.get("custom_mask_type") else None

    @property
    def from_end(self) -> bool:
        return self.get("custom_mask_type") == 2

    def idle_queries(self) -> Tensor | None:
        """Those whose window holds no key. Their LSE is 0, as a real one may be."""
        q, (left, right), documents = self.get("q"), self.window, self.documents
        queries, keys = q.shape[1], self.get("k").shape[1]
        used = self.get("seqlen_k")
        if queries <= keys if documents is None else used is None and documents[0] is documents[1]:
            return None
        own = torch.arange(queries, device=q.device)
        if documents is not None:
            cu_q, cu_k = documents
            document = document_of(cu_q, queries).clamp(max=len(cu_q) - 2)
            own, queries = own - cu_q[document], cu_q.diff()[document]
            keys = (cu_k.diff() if used is None else used)[document]
        own = own + keys - queries if self.from_end else own
        first = torch.zeros_like(own) if left is None else (own - left).clamp(min=0)
        return first >= keys if right is None else (first >= keys) | (own + right < 0)


class CudnnCall(KernelCall):
    """Tensors are [batch, heads, length, dim], or [tokens, heads, dim] for packed documents."""

    pattern = "aten::_cudnn_attention_forward"
    heads_first = True

    def lse_of(self, outputs: Sequence[Any]) -> Tensor | None:
        return outputs[1] if self.get("keep_lse") else None

    @property
    def from_end(self) -> bool:
        return False
