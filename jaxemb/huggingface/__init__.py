"""The folders of transformers and sentence-transformers."""
