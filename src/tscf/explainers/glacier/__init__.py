"""Guided gradient search, for any model."""
