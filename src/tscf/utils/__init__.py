"""Compilation, parallel work, deadlines and option checks."""
