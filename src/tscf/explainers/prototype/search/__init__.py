"""Compiled searches for a `Problem`. `stages` says which one serves which case."""
