"""The run file, without torch: its lines, their reader, and the verdict on a run."""
