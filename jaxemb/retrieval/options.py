"""Apart from the rest, so that `--help` imports no NumPy."""

MODES = ("hybrid", "dense", "bm25")
