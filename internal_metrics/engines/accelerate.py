"""accelerate's `device_map`, which leaves offloaded parameters on `meta` between forward passes."""

from typing import Any

import torch
from torch import nn

from .base import Adapter


class Accelerate(Adapter):
    """Knows where an offloaded module runs."""

    def compute_device(self) -> torch.device | None:
        if not all(parameter.is_meta for parameter in self.model.parameters()):
            return None
        devices = (execution_device(module) for module in self.model.modules())
        return next((torch.device(device) for device in devices if device is not None), None)


def execution_device(module: nn.Module) -> Any:
    """The device to which accelerate brings a module's parameters for its forward pass, or None."""
    return getattr(vars(module).get("_hf_hook"), "execution_device", None)
