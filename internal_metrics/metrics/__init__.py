"""One file per metric: tensors in, signals out, and from their totals, tags."""
