"""Scores for word vectors on published benchmarks."""
