"""Draws what `compare` and `senses` found."""
