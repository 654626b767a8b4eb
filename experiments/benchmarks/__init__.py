"""Races against peers. Run them from the root of the checkout, with `python -m`."""
