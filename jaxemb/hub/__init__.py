"""Models in the folders that transformers and sentence-transformers read and write."""
