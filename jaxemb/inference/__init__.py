"""What a trained model answers: embeddings, queries of words, senses and generated text."""
