"""Starts a run on this machine's processes, on a TPU slice or on Slurm."""
