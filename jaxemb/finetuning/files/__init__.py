"""Reads labelled examples."""
