"""The work of a step: the formulas, which `profile` shares, the matrices of a model, and the peaks of devices."""
