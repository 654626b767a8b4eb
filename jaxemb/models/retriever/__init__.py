"""A static table for search, trained on a collection's text alone."""
