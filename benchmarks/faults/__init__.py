"""Planted faults and healthy recipes, to measure what the alerts find. See docs/fault-benchmark.md."""
