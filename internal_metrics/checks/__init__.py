"""One file per check: what it measures for its rule in `alerts/rules/`."""
