"""Splice: blend a few stretches of a series toward stretches of real series."""
