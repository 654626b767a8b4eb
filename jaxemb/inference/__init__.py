"""What a trained model answers: embeddings, senses and generated text."""
