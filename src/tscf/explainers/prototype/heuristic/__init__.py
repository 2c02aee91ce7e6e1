"""Searches that only propose: each returns a mix, and claims nothing about cheaper ones."""
