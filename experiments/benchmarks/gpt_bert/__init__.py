"""Races GPT and BERT against transformers on PyTorch."""
