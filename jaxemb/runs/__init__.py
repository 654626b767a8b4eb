"""The run directory: it is created, resumed and read here alone."""
