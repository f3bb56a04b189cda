"""Stay out of the way while a CUDA graph is captured."""

import torch


def is_capturing() -> bool:
    """Whether a graph is being captured, which would replay whatever we launch now on every step."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
