"""Guided gradient search, for any classifier."""
