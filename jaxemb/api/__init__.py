"""The Python interface: a file for each command, and the Model that they return."""
