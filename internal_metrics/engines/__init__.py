"""What is particular to each training engine: one `Adapter` in each file, and `Training`, which asks them all."""
