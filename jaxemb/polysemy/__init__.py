"""Whether a model tells a word's meanings apart: the WiC score, and groups of sentences."""
