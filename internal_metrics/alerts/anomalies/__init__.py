"""Jumps, drifts and collapses of the loss, the gradient norm and each block's output, by one detector."""

from .anomaly import Anomaly
from .tracker import NEGLIGIBLE_NORM, Tracker

__all__ = ["NEGLIGIBLE_NORM", "Anomaly", "Tracker"]
