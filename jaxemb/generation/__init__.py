"""Continuing a prompt, given any model of the next token."""
