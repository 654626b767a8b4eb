"""Races the NNLM against the same model on PyTorch."""
