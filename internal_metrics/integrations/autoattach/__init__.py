"""`internal-metrics run`: attach to a training script that knows nothing of us.

`launch.py` replaces our process with the command. `boot/sitecustomize.py` starts in each Python process under it, and
calls `install.py` once that process has imported torch. From there, a file for each trainer adds our callback, and
`loop.py` follows any other training loop.
"""
