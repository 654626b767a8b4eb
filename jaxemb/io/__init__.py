"""Opens a path or a URL, reads text and tables, and writes atomically."""
