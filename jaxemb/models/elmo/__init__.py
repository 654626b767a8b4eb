"""ELMo: a deep language model in each direction, over words read by their characters."""
