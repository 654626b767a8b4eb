"""Tables of word vectors: queries and file formats. Nothing here imports JAX."""
