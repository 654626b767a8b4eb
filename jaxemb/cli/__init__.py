"""The command line: arguments in, one call to the Python interface, results out."""
