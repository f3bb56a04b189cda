"""Signals, the table of steps, and their exchange between ranks."""
