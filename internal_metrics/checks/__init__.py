"""One file per check: what it measures, its rule and its advice."""
