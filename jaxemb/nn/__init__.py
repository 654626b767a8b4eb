"""The Flax layers that more than one model is built from."""
