"""The healthy recipes. Importing a module registers its cases."""

from . import long, on_purpose, recipes

__all__ = ["long", "on_purpose", "recipes"]
