"""Launches a run on processes, a TPU slice, Slurm or SkyPilot, and plans its step."""
