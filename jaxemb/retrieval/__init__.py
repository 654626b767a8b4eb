"""Ranks a collection's documents for a query: by vectors, by BM25, or by both. Finds duplicates."""
