"""Several models side by side: scores on the same items, and the report."""
