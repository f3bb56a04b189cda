"""`torch.amp.GradScaler`."""

from ..compat.autograd import loss_scale
from .base import Adapter, LossScales, Setup


class GradScaler(Adapter):
    """The scaler that was given, or else the one that accelerate keeps on its optimizer."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._optimizers = setup.optimizers
        scalers = (setup.scaler, *(getattr(optimizer, "scaler", None) for optimizer in setup.optimizers))
        self._scaler = next(filter(None, scalers), None)

    @property
    def scales_loss(self) -> bool:
        return self._scaler is not None and self._scaler.is_enabled()

    def loss_scales(self) -> LossScales | None:
        """`unscale_` takes the scale off one optimizer's gradients at a time."""
        if not self.scales_loss:
            return None
        scale, unscaled = loss_scale(self._scaler)
        known = [optimizer for optimizer in self._optimizers if id(optimizer) in unscaled]
        if scale is None or len(known) < len(unscaled):
            return None
        done = {id(parameter) for item in known for group in item.param_groups for parameter in group["params"]}
        return lambda parameter: 1.0 if id(parameter) in done or (known and parameter is None) else scale
