"""Scores on published benchmarks and on held-out text, for one model or several side by side."""
