"""Each task's targets, loss, decoding and scores."""
