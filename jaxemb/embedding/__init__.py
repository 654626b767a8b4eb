"""From texts to vectors: what a model gives for each word, and pooling on top."""
