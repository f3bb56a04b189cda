"""The faults. Importing a module registers its cases."""

from . import batches, instability, parameters, ranks, slow, speed

__all__ = ["batches", "instability", "parameters", "ranks", "slow", "speed"]
