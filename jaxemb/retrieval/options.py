"""Apart from the rest, so that `--help` imports no NumPy."""

MODES = ("hybrid", "dense", "bm25")
THRESHOLD = 0.9  # The lowest score of a near-duplicate, by default.
