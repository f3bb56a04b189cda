"""`watch_compiles`: what `torch.compile` compiled, why, and which `generate()` calls it slowed down."""
