"""Races fine-tuning against transformers on PyTorch."""
