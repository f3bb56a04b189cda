"""The healthy recipes. Importing a module registers its cases."""

from . import on_purpose, recipes

__all__ = ["on_purpose", "recipes"]
