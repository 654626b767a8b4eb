"""`python -m jaxemb`."""

from jaxemb.cli.main import program

program()
