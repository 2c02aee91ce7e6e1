"""Saved results: one writer, and one reader for each format."""
