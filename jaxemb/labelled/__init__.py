"""Labelled examples, from the files that people have or from Python."""
