"""Adjust: the fewest named edits that meet the target."""
