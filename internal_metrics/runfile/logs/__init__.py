"""Logs that other tools have written, turned into run files so that every command reads them."""

from .convert import convert
from .find import is_log, logs_in

__all__ = ["convert", "is_log", "logs_in"]
