"""Compilation, parallel work, deadlines, progress bars and option checks."""
