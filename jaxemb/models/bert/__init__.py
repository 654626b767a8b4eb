"""BERT: an encoder that fills in masked tokens, and tells whether one passage follows another."""
