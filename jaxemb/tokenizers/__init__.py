"""From text to tokens, and the vocabulary that numbers them."""
