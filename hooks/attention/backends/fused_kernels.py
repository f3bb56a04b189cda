"""The fused kernels whose calls can be read."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..kernels import KernelCall
from .aiter import AiterCall
from .aten import CudnnCall, EfficientCall, SdpaKernelCall
from .flash import FlashCall
from .transformer_engine import TransformerEngineCall
from .xformers import XformersFlashCall, XformersRocmCall

KERNELS: list[type[KernelCall]] = [
    AiterCall,
    EfficientCall,
    CudnnCall,
    FlashCall,
    SdpaKernelCall,
    TransformerEngineCall,
    XformersFlashCall,
    XformersRocmCall,
]


@functools.lru_cache(maxsize=4096)
def kernel_class(name: str) -> type[KernelCall] | None:
    """The class that reads `namespace::operator`, if that is the forward of a fused attention kernel."""
    return next((cls for cls in KERNELS if re.fullmatch(cls.pattern, name)), None)


def kernel_call(name: str, kernel: Callable[..., Any], arguments: Mapping[str, Any]) -> KernelCall:
    """A call of a kernel that `kernel_class` knows."""
    cls = kernel_class(name)
    assert cls is not None
    return cls(name, kernel, arguments)


def python_kernels() -> dict[str, tuple[str, str]]:
    """The `functions` of all classes."""
    return {name: place for cls in KERNELS for name, place in cls.functions.items()}
