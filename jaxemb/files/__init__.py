"""Opening and writing files: compression, text encodings and atomic replacement."""
