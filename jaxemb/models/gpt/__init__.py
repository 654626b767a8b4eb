"""GPT: a transformer that predicts each token from those before it."""
