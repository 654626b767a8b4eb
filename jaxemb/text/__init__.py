"""From raw text to token ids: sources, tokenizers, the vocabulary and the stored corpus."""
