"""Downstream tasks, written once for every model."""
