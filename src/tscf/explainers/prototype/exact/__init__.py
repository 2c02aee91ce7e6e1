"""Searches that prove: each returns a true lower bound, which meets its cost if it finishes."""
