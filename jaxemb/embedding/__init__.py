"""From texts to vectors: words, windows, batches and pooling."""
