"""The step and its phases: collecting on the training thread, and publishing on our own."""
