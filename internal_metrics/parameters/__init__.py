"""The table of parameters, and what is read through it: gradients, samples of the weights, and optimizer state."""
